"""Native routines that read and check `DLTensor` arguments, whatever the kernel."""

from __future__ import annotations

import ctypes

from klc.compiler.abi.structures import DL_CPU, DLTensor, words
from klc.compiler.export.formulas import Calculator
from klc.compiler.export.status import failing, refuse_if, say, say_shape
from klc.compiler.native.words import (
    Operand,
    Variable,
    View,
    Word,
    choose,
    each,
    give_if,
    greatest,
    least,
    routine,
    string,
    when,
)
from klc.lang.elements import Elem, plain
from klc.lang.signature import EXTENT_LIMIT

MAX_RANK = 32
DL_CUDA_HOST, DL_CUDA_MANAGED = 3, 13

_FLOAT_CODES = {Elem.BF16: 4, Elem.F8E4M3: 10, Elem.F8E5M2: 12}


def dlpack_code(elem: Elem) -> int:
    elem = plain(elem)
    if elem.is_float:
        return _FLOAT_CODES.get(elem, 2)
    return 6 if elem is Elem.BOOL else 0 if elem.is_signed else 1


class Tensor(ctypes.Structure):
    """What is expected of an argument, then what came.

    It has `named` axes after any batch. Strides are in bytes, and made ordinary where they are
    never used. It spans the addresses from `low` up to `high`, which are equal if it is empty.
    """

    _fields_ = [
        *words("name", "elem_name", "code", "size", "named"),
        *words("data", "rank", "low", "high", "ordinal"),
        *words("shape", "strides", count=MAX_RANK),
    ]


class Batch(ctypes.Structure):
    _fields_ = words("name", "rank", "length") + words("shape", count=MAX_RANK)


def _called(tensor: View) -> tuple[str, tuple[Word], str]:
    return "`", (tensor.name,), "`"


@routine
def read_tensor(status: Word, address: Word, given: Word, device_type: Word) -> None:
    tensor, source = View(Tensor, address), View(DLTensor, given)
    name = _called(tensor)
    refuse_if(given == 0, status, *name, " is a null pointer")

    kind, on_cpu = source.device_type, device_type == DL_CPU
    is_reachable = (kind == device_type) | choose(
        on_cpu, kind == DL_CUDA_HOST, kind == DL_CUDA_MANAGED
    )
    wanted = choose(on_cpu, string("kDLCPU"), string("kDLCUDA"))
    refuse_if(
        is_reachable == 0, status, *name, " must be on ", (wanted,), ", but has device type ", kind
    )
    with failing(
        (source.code != tensor.code) | (source.bits != 8 * tensor.size) | (source.lanes != 1)
    ):
        say(status, *name, " must hold ", (tensor.elem_name,), ", the dtype {", tensor.code, ", ")
        say(status, 8 * tensor.size, ", 1}, but has {", source.code, ", ", source.bits, ", ")
        say(status, source.lanes, "}")
    rank = source.ndim
    refuse_if(
        (rank < 0) | (rank > MAX_RANK), status, *name, " has ", rank, f" axes, not 0 to {MAX_RANK}"
    )
    refuse_if((rank > 0) & (source.shape == 0), status, *name, " has a null shape")

    tensor.data, tensor.rank = source.data + source.byte_offset, rank
    tensor.ordinal = source.device_id
    is_empty = Variable(False)
    with each(rank) as axis:
        tensor.shape[axis] = extent = source.shape[axis]
        is_wrong = (extent < 0) | (extent >= EXTENT_LIMIT)
        refuse_if(is_wrong, status, *name, " has the negative or overflowing extent ", extent)
        is_empty.set(is_empty | (extent == 0))
    refuse_if((source.data == 0) & (is_empty == 0), status, *name, " has null data")
    is_misaligned = (tensor.data & (tensor.size - 1) != 0) & (on_cpu == 0) & (is_empty == 0)
    refuse_if(is_misaligned, status, *name, " is not aligned to its elements, as a GPU needs")
    refuse_if(measure(address, source.strides, is_empty), status, *name, " spans too many bytes")


@routine
def measure(address: Word, given_strides: Word, is_empty: Word) -> Operand:
    """Fills in the strides and the span. Gives whether they overflow."""
    tensor, exact = View(Tensor, address), Calculator()
    packed, low, high = Variable(tensor.size), Variable(0), Variable(tensor.size)
    with each(tensor.rank) as from_end:
        axis = tensor.rank - 1 - from_end
        extent, stride = tensor.shape[axis], Variable(packed)
        with when((given_strides != 0) & (extent > 1) & (is_empty == 0)):
            stride.set(exact.apply("*", given_strides[axis], tensor.size))
        tensor.strides[axis] = stride
        reach = exact.apply("*", stride, extent - 1)
        low.set(exact.apply("+", low, least(reach, 0)))
        high.set(exact.apply("+", high, greatest(reach, 0)))
        packed.set(exact.apply("*", packed, greatest(extent, 1)))
    exact.apply("-", high, low)
    tensor.low = tensor.data + choose(is_empty, 0, low)
    tensor.high = tensor.data + choose(is_empty, 0, high)
    return exact.overflowed & (is_empty == 0)


@routine
def refuse_shape(status: Word, address: Word) -> None:
    """Ends a message that has said what the shape should be."""
    tensor = View(Tensor, address)
    say(status, ", but has shape ")
    say_shape(status, tensor.shape, tensor.rank)


@routine
def check_apart(status: Word, written: Word, other: Word) -> None:
    first, second = View(Tensor, written), View(Tensor, other)
    overlap = greatest(first.low, second.low) < least(first.high, second.high)
    refuse_if(overlap, status, *_called(first), " is written, but overlaps ", *_called(second))


@routine
def check_distinct_elements(status: Word, address: Word) -> None:
    """Each axis must step over all that the axes with shorter steps span."""
    tensor = View(Tensor, address)
    give_if(tensor.low == tensor.high)

    def step(axis: Word) -> Word:
        return greatest(tensor.strides[axis], -tensor.strides[axis])

    with each(tensor.rank) as axis, when(tensor.shape[axis] > 1):
        span = Variable(tensor.size)
        with each(tensor.rank) as inner, when((inner != axis) & (step(inner) <= step(axis))):
            span.set(span + step(inner) * (tensor.shape[inner] - 1))
        with failing(step(axis) < span):
            say(status, *_called(tensor), " is written, but its elements may share their memory")


# Batches


def _own_axis(tensor: View, batch: View, axis: Word) -> Word:
    """The tensor's axis that lines up with one of the batch. Negative if it has none."""
    return axis - batch.rank + tensor.rank - tensor.named


@routine
def broadcast(status: Word, into: Word, address: Word) -> None:
    batch, tensor = View(Batch, into), View(Tensor, address)
    with each(tensor.rank - tensor.named - batch.rank):
        with each(batch.rank) as from_end:
            batch.shape[batch.rank - from_end] = batch.shape[batch.rank - from_end - 1]
        batch.shape[0] = 1
        batch.rank += 1
    length, exact = Variable(1), Calculator()
    with each(batch.rank) as axis:
        own = _own_axis(tensor, batch, axis)
        with when(own >= 0), when(tensor.shape[own] != 1):
            with failing((batch.shape[axis] != 1) & (batch.shape[axis] != tensor.shape[own])):
                say(
                    status, *_called(tensor), " must broadcast with the arguments before it over `*"
                )
                say(status, (batch.name,), "`")
                refuse_shape(status, address)
            batch.shape[axis] = tensor.shape[own]
        length.set(exact.apply("*", length, batch.shape[axis]))
    batch.length = length
    is_too_long = exact.overflowed | (length >= EXTENT_LIMIT)
    refuse_if(is_too_long, status, "the length of `*", (batch.name,), "` overflows")


@routine
def check_unstretched(status: Word, whole: Word, address: Word, is_result: Word) -> None:
    """A `mut` argument may leave out leading axes of length 1. A result may not."""
    batch, tensor = View(Batch, whole), View(Tensor, address)
    differs = Variable(is_result & (tensor.rank - tensor.named != batch.rank))
    with each(batch.rank) as axis:
        own = _own_axis(tensor, batch, axis)
        extent = choose(own >= 0, tensor.shape[greatest(own, 0)], 1)
        differs.set(differs | (extent != batch.shape[axis]))
    with failing(differs):
        say(status, *_called(tensor), " is written, so its shape must start with ")
        say_shape(status, batch.shape, batch.rank)
        say(status, " for `*", (batch.name,), "`")
        refuse_shape(status, address)


@routine
def merge_axes(whole: Word, tensors: Word, count: Word, table: Word, room: Word) -> Operand:
    """Finds the fewest axes that walk a batch, and gives their number, which may exceed `room`.

    `table` gets a row for each, innermost first: its extent, then each tensor's stride.
    The rest of its `room + 1` rows have the extent 1.
    """
    batch, used, width = View(Batch, whole), Variable(0), count + 1

    def row(number: Word) -> Word:
        return table + 8 * width * number

    def ordinary(number: Word) -> None:
        row(number)[0] = choose(number, 1, batch.length)
        with each(count) as k:
            tensor = View(Tensor, tensors[k])
            packed = Variable(tensor.size)
            with each(tensor.rank, start=tensor.rank - tensor.named) as axis:
                packed.set(packed * greatest(tensor.shape[axis], 1))
            row(number)[1 + k] = packed

    with each(choose(batch.length, batch.rank, 0)) as from_end:
        axis = batch.rank - 1 - from_end
        with when(batch.shape[axis] != 1):
            new, inner, continues = row(used), row(greatest(used - 1, 0)), Variable(used > 0)
            new[0] = batch.shape[axis]
            with each(count) as k:
                tensor = View(Tensor, tensors[k])
                own, new[1 + k] = _own_axis(tensor, batch, axis), 0
                with when(own >= 0), when(tensor.shape[own] != 1):
                    new[1 + k] = tensor.strides[own]
                continues.set(continues & (new[1 + k] == inner[1 + k] * inner[0]))
            inner[0] *= choose(continues, new[0], 1)
            used.set(used + (continues == 0))
            give_if(used > room, used)
    with each(room, start=used) as number:
        ordinary(number)
    return greatest(used, 1)
