"""The steps of a script that read Python's objects into the binder's frame, or make new ones.

Those that read give whether they could, and those that make give a new reference or null. Either
may leave an exception set when it fails.
"""

from __future__ import annotations

import ctypes

from klc.compiler.abi.binder import MAX_RANK, BatchRecord, TensorRecord
from klc.compiler.abi.script import NUMPY_WRITEABLE, InterpreterState, NumpyArray, ScriptStep
from klc.compiler.abi.structures import DLTensor, words
from klc.compiler.abi.variant import ADDRESS_MODULUS
from klc.compiler.native import cpython
from klc.compiler.native.integers import checked
from klc.compiler.native.tensors import describe_tensor
from klc.compiler.native.words import (
    GlobalStruct,
    StructView,
    Word,
    WordOperand,
    WordVariable,
    choose,
    each,
    give_if,
    greatest,
    local,
    routine,
    stack,
    when,
)

INTERPRETER = GlobalStruct("kl.interpreter", InterpreterState)

LARGEST_RESULT = 1 << 62
LARGEST_OFFSET = 1 << 44
"""No view starts so far into its storage, and most addresses are higher."""


class ExchangeApi(ctypes.Structure):
    """`DLPackExchangeAPI`, version 1."""

    _fields_ = words("header", count=2) + words(
        "allocate", "export_owned", "import_owned", "export_borrowed", "current_stream"
    )


def exchange_api() -> StructView:
    return StructView(ExchangeApi, INTERPRETER().exchange_api)


def read_number(step: StructView, value: Word, target: Word) -> Word:
    target[0] = value
    return (cpython.error_occurred() == 0) & (step.low <= value) & (value <= step.high)


def read_numpy(step: StructView, thing: Word, record: Word) -> Word:
    array = StructView(NumpyArray, thing)
    fault = describe_tensor(
        record, array.data, step.size, array.ndim, array.shape, array.strides, 1
    )
    is_allowed = array.flags & step.high == step.low
    return (fault == 0) & is_allowed & cpython.equal(array.dtype, step.detail)


@routine
def read_torch(address: Word, thing: Word, record: Word) -> WordOperand:
    step, tensor = StructView(ScriptStep, address), local(DLTensor)
    give_if(exchange_api().export_borrowed(thing, tensor.address).as_int(), False)
    expected = StructView(DLTensor, step.detail)
    for field in ("device_type", "device_id", "code", "bits", "lanes"):
        give_if(getattr(tensor, field) != getattr(expected, field), False)
    data, size = tensor.data + tensor.byte_offset, step.size
    give_if(describe_tensor(record, data, size, tensor.ndim, tensor.shape, tensor.strides, size))
    # A tensor with no memory, as under `vmap` or once it is freed, lies at its offset from null.
    described = StructView(TensorRecord, record)
    give_if((data >= LARGEST_OFFSET) | (described.low == described.high), True)
    offset = cpython.call(step.function, thing)
    give_if(offset == 0, False)
    has_memory = (data != 0) & (data != cpython.int_value(offset) * size)
    cpython.decref(offset)
    return has_memory


@routine
def read_layout(layout: Word, size: Word, record: Word) -> WordOperand:
    data, shape, strides = (cpython.tuple_item(layout, position) for position in range(3))
    rank, extents, steps = cpython.length(shape), stack(MAX_RANK), stack(MAX_RANK)
    give_if(rank > MAX_RANK, False)
    with each(rank) as axis:
        extents[axis] = cpython.int_value(cpython.tuple_item(shape, axis))
        steps[axis] = cpython.int_value(cpython.tuple_item(strides, axis))
    fault = describe_tensor(record, cpython.int_value(data), size, rank, extents, steps, 1)
    return (fault == 0) & (cpython.error_occurred() == 0)


def _result_shape(step: StructView, frame: Word) -> tuple[Word, Word, Word]:
    """Its extents, rank and bytes. Returns from the routine if those are too many."""
    batch, shape = StructView(BatchRecord, frame + 8 * step.batch), stack(MAX_RANK)
    leading = choose(step.batch, batch.rank, 0)
    rank, overflowed = leading + step.named, WordVariable(False)
    give_if(rank > MAX_RANK)
    size, is_empty = WordVariable(step.size), WordVariable(False)
    with each(rank) as axis:
        inner = batch.shape + 8 * (leading - 1 - axis)
        own = frame + 8 * (step.place + axis - leading)
        shape[axis] = extent = choose(axis < leading, inner, own)[0]
        size.set(checked("mul", size, greatest(extent, 1), overflowed))
        is_empty.set(is_empty | (extent == 0))
    give_if(overflowed | (size >= LARGEST_RESULT))
    return shape, rank, choose(is_empty, 0, size)


@routine
def new_numpy(address: Word, frame: Word) -> WordOperand:
    """A view that starts on a cache line, of an array of bytes that is a little longer."""
    step, python, padded = StructView(ScriptStep, address), INTERPRETER(), stack(1)
    shape, rank, size = _result_shape(step, frame)

    def new(dtype: Word, rank: WordOperand, shape: Word, data: WordOperand, flags: int) -> Word:
        cpython.incref(dtype)
        return python.new_array(python.array_type, dtype, rank, shape, 0, data, flags, 0)

    padded[0] = size + ADDRESS_MODULUS
    memory = new(python.byte_dtype, 1, padded, 0, 0)
    give_if(memory == 0)
    start = (StructView(NumpyArray, memory).data + (ADDRESS_MODULUS - 1)) & -ADDRESS_MODULUS
    array = new(step.detail, rank, shape, start, NUMPY_WRITEABLE)
    with when(array):
        # It takes over our reference, even if it fails.
        give_if(python.set_base(array, memory).as_int() == 0, array)
    cpython.decref(choose(array, array, memory))
    return 0


@routine
def new_array(address: Word, frame: Word) -> WordOperand:
    step = StructView(ScriptStep, address)
    shape, rank, size = _result_shape(step, frame)
    extents, array = cpython.new_tuple(rank), WordVariable(0)
    give_if(extents == 0)
    with each(rank) as axis:
        cpython.set_tuple_item(extents, axis, cpython.new_int(shape[axis]))
    with when(cpython.error_occurred() == 0):
        array.set(cpython.call(choose(size > step.high, step.detail, step.function), extents))
    cpython.decref(extents)
    return array


@routine
def call_function(address: Word, objects: Word) -> WordOperand:
    step = StructView(ScriptStep, address)
    count = step.detail[0]
    arguments = stack(count)
    with each(count) as position:
        arguments[position] = objects[step.detail[1 + position]]
    return cpython.vectorcall(step.function, arguments, count, 0)


@routine
def new_tuple(indices: Word, objects: Word) -> WordOperand:
    items = cpython.new_tuple(indices[0])
    with when(items), each(indices[0]) as position:
        cpython.incref(item := objects[indices[1 + position]])
        cpython.set_tuple_item(items, position, item)
    return items
