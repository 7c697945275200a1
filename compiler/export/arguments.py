"""How arguments cross from C. Floats that C lacks are passed as `float`, and rounded."""

from __future__ import annotations

from klc.compiler.abi.binder import MAX_RANK, TensorFault, TensorRecord
from klc.compiler.abi.structures import DL_CPU, DL_CUDA_HOST, DL_CUDA_MANAGED, DLTensor
from klc.compiler.abi.type_codes import dlpack_code
from klc.compiler.export.status import attempt, failing, refuse_if, say, say_shape
from klc.compiler.native.floats import bits_of
from klc.compiler.native.tensors import describe_tensor
from klc.compiler.native.words import StructView, Word, choose, instruction, routine, string
from klc.lang.elements import Elem


def c_type(elem: Elem) -> str:
    if elem.is_float:
        return "double" if elem is Elem.F64 else "float"
    if elem.is_int:
        return f"{'int' if elem.is_signed else 'uint'}{8 * elem.size}_t"
    return "bool"


def llvm_type(elem: Elem) -> str:
    return c_type(elem) if elem.is_float else f"i{8 * elem.size}"


def receive_scalar(parameter: str, elem: Elem) -> Word:
    """The integer in a parameter of the IR, or the bits of its `float` or `double`."""
    if elem is Elem.F64:
        return bits_of(parameter)
    if elem.is_float:
        parameter, elem = instruction("bitcast float {} to i32", parameter), Elem.U32
    extend = "sext" if elem.is_signed else "zext"
    cast = "bitcast" if elem.size == 8 else extend
    number = Word(instruction("{} {} {} to i64", cast, llvm_type(elem), parameter))
    return number != 0 if elem is Elem.BOOL else number


def receive_tensor(
    status: Word, record: Word, given: Word, name: str, elem: Elem, device_type: int
) -> None:
    """Fills in `record` from the `DLTensor` at `given`, or returns from the function."""
    label, code = string(f"`{name}`"), dlpack_code(elem)
    attempt(check_kind(status, given, label, device_type, string(str(elem)), code, elem.size))
    attempt(read_tensor(status, given, label, record, elem.size))


@routine
def check_kind(
    status: Word, given: Word, label: Word, device_type: Word, elem: Word, code: Word, size: Word
) -> None:
    source, name = StructView(DLTensor, given), (label,)
    refuse_if(given == 0, status, name, " is a null pointer")
    kind, on_cpu = source.device_type, device_type == DL_CPU
    with failing((kind != device_type) & (kind != choose(on_cpu, DL_CUDA_HOST, DL_CUDA_MANAGED))):
        wanted = choose(on_cpu, string("kDLCPU"), string("kDLCUDA"))
        say(status, name, " must be on ", (wanted,), ", but has device type ", kind)
    with failing((source.code != code) | (source.bits != 8 * size) | (source.lanes != 1)):
        say(status, name, " must hold ", (elem,), ", the dtype {", code, ", ", 8 * size, ", 1}, ")
        say(status, "but has {", source.code, ", ", source.bits, ", ", source.lanes, "}")


@routine
def read_tensor(status: Word, given: Word, label: Word, record: Word, size: Word) -> None:
    source, name, tensor = StructView(DLTensor, given), (label,), StructView(TensorRecord, record)
    rank, data = source.ndim, source.data + source.byte_offset
    refuse_if((rank > 0) & (source.shape == 0), status, name, " has a null shape")
    fault = describe_tensor(record, data, size, rank, source.shape, source.strides, size)
    refuse_if(fault == TensorFault.RANK, status, name, " has ", rank, f" axes, not 0 to {MAX_RANK}")
    with failing(fault == TensorFault.EXTENT):
        say(status, name, " has a negative or overflowing extent in its shape ")
        say_shape(status, source.shape, rank, 1)
    refuse_if(fault, status, name, " spans too many bytes")
    refuse_if((source.data == 0) & (tensor.low != tensor.high), status, name, " has null data")
