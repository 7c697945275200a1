"""The binder's routines on tensors and batches. `klc.compiler.abi.binder` says what each does."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from klc.compiler.abi.binder import (
    MAX_RANK,
    BatchRecord,
    Filling,
    Sharing,
    TensorFault,
    TensorRecord,
)
from klc.compiler.native.integers import checked, floor_divide, magnitude_of
from klc.compiler.native.words import (
    StructView,
    Word,
    WordOperand,
    WordVariable,
    choose,
    each,
    give,
    give_if,
    greatest,
    least,
    routine,
    when,
)
from klc.lang.signature import EXTENT_LIMIT


@routine
def describe_tensor(
    address: Word, data: Word, size: Word, rank: Word, shape: Word, strides: Word, unit: Word
) -> WordOperand:
    """Fills in a record, or gives a `TensorFault`. Strides count `unit` bytes, or are null."""
    give_if((rank < 0) | (rank > MAX_RANK), TensorFault.RANK)
    tensor, overflowed = StructView(TensorRecord, address), WordVariable(False)
    packed, below = WordVariable(size), WordVariable(0)
    span, low_bits = WordVariable(size), WordVariable(data)
    is_empty, is_nested = WordVariable(False), WordVariable(True)
    with each(rank) as axis:
        given = rank - 1 - axis
        extent, stride = shape[given], WordVariable(packed)
        give_if(extent & -EXTENT_LIMIT, TensorFault.EXTENT)
        is_empty.set(is_empty | (extent == 0))
        with when(extent > 1):
            with when(strides):
                stride.set(checked("mul", strides[given], unit, overflowed))
            step = greatest(checked("sub", 0, stride, overflowed), stride)
            reach = checked("mul", step, extent - 1, overflowed)
            is_nested.set(is_nested & (step >= span))
            below.set(below + choose(stride < 0, reach, 0))
            span.set(checked("add", span, reach, overflowed))
            packed.set(checked("mul", packed, extent, overflowed))
            low_bits.set(low_bits | stride)
        tensor.shape[axis], tensor.strides[axis] = extent, stride
    with when(is_empty):
        with when(strides):
            give(describe_tensor(address, data, size, rank, shape, 0, unit))
        for unused in (span, low_bits, overflowed):
            unused.set(0)
    tensor.data, tensor.size, tensor.rank = data, size, rank
    tensor.low, tensor.high = data - below, data - below + span
    tensor.misalignment, tensor.is_nested = low_bits & (size - 1), is_nested | is_empty
    return choose(overflowed, TensorFault.SPAN, 0)


# Batches


def _leading_extent(tensor: StructView, axis: Word) -> Word:
    """The tensor's extent along an axis of its batch, which is 1 where it has no such axis."""
    own = tensor.named + axis
    return choose(own < tensor.rank, tensor.shape[least(own, MAX_RANK - 1)], 1)


@routine
def broadcast(batch_address: Word, address: Word, named: Word) -> WordOperand:
    batch, tensor = StructView(BatchRecord, batch_address), StructView(TensorRecord, address)
    length = WordVariable(1)
    tensor.named, rank = named, greatest(batch.rank, tensor.rank - named)
    with each(rank) as axis:
        so_far, own = choose(axis < batch.rank, batch.shape[axis], 1), _leading_extent(tensor, axis)
        give_if((so_far != own) & (so_far != 1) & (own != 1), False)
        batch.shape[axis] = extent = choose(own == 1, so_far, own)
        # It saturates, since a later extent may be 0.
        overflowed = WordVariable(False)
        product = checked("mul", length, extent, overflowed)
        length.set(choose(overflowed, EXTENT_LIMIT, product))
    batch.rank, batch.length = rank, length
    return True


@routine
def filling(batch_address: Word, address: Word, named: Word) -> WordOperand:
    batch, tensor = StructView(BatchRecord, batch_address), StructView(TensorRecord, address)
    tensor.named, lacking = named, batch.rank - (tensor.rank - named)
    give_if(lacking < 0, Filling.DIFFERENT)
    with each(batch.rank) as axis:
        give_if(_leading_extent(tensor, axis) != batch.shape[axis], Filling.DIFFERENT)
    return choose(lacking, Filling.LACKS_ONES, Filling.EXACT)


@routine
def merge_axes(address: Word, count: Word, least_rank: Word) -> WordOperand:
    batch, used = StructView(BatchRecord, address), WordVariable(0)

    @contextmanager
    def each_tensor() -> Iterator[StructView]:
        first = address + ctypes.sizeof(BatchRecord)
        with each(count) as index:
            yield StructView(TensorRecord, first + index * ctypes.sizeof(TensorRecord))

    with each(choose(batch.length, batch.rank, 0)) as axis, when(batch.shape[axis] != 1):
        inner, continues = greatest(used - 1, 0), WordVariable(used > 0)
        batch.merged_shape[used] = extent = batch.shape[axis]
        with each_tensor() as tensor:
            own = tensor.strides[least(tensor.named + axis, MAX_RANK - 1)]
            tensor.batch_strides[used] = stride = choose(_leading_extent(tensor, axis) != 1, own, 0)
            step = tensor.batch_strides[inner] * batch.merged_shape[inner]
            continues.set(continues & (stride == step))
        batch.merged_shape[inner] *= choose(continues, extent, 1)
        used.set(used + (continues == 0))
    with each(least_rank, start=used) as padding:
        batch.merged_shape[padding] = choose(padding, 1, batch.length)
        with each_tensor() as tensor:
            tensor.batch_strides[padding] = tensor.size
            with each(tensor.named) as axis:
                tensor.batch_strides[padding] *= greatest(tensor.shape[axis], 1)
    return greatest(used, 1)


# Overlap. These tests are sufficient, not exact: to decide is a knapsack problem.


def _reach(tensor: StructView, axis: Word) -> Word:
    return tensor.strides[axis] * (tensor.shape[axis] - 1)


@routine
def is_distinct(address: Word) -> WordOperand:
    """Each axis must step over all that the axes with shorter steps span."""
    tensor = StructView(TensorRecord, address)
    give_if(tensor.is_nested, True)
    with each(tensor.rank) as axis, when(tensor.shape[axis] > 1):
        step, span = magnitude_of(tensor.strides[axis]), WordVariable(tensor.size)
        with each(tensor.rank) as other:
            is_inside = (other != axis) & (magnitude_of(tensor.strides[other]) <= step)
            span.set(span + is_inside * magnitude_of(_reach(tensor, other)))
        give_if(step < span, False)
    return True


@routine
def sharing(first_address: Word, second_address: Word) -> WordOperand:
    first = StructView(TensorRecord, first_address)
    second = StructView(TensorRecord, second_address)
    give_if(greatest(first.low, second.low) >= least(first.high, second.high), Sharing.APART)
    with when(first.data == second.data):
        give_if(first.rank != second.rank, Sharing.MAY_OVERLAP)
        with each(first.rank) as axis:
            give_if(first.shape[axis] != second.shape[axis], Sharing.MAY_OVERLAP)
            give_if(first.strides[axis] != second.strides[axis], Sharing.MAY_OVERLAP)
        give(Sharing.SAME_VIEW)
    with each(first.rank) as axis:
        period = magnitude_of(first.strides[axis])
        give_if(take_turns(first_address, second_address, period), Sharing.INTERLEAVED)
    return Sharing.MAY_OVERLAP


@routine
def take_turns(first: Word, second: Word, period: Word) -> WordOperand:
    """Whether two tensors keep to different parts of each `period` bytes, as columns do."""
    starts, spans = [], []
    for tensor in (StructView(TensorRecord, first), StructView(TensorRecord, second)):
        starts.append(start := WordVariable(tensor.data))
        spans.append(span := WordVariable(tensor.size))
        with each(tensor.rank) as axis, when(floor_divide(tensor.strides[axis], period)[1]):
            start.set(start + least(_reach(tensor, axis), 0))
            span.set(span + magnitude_of(_reach(tensor, axis)))
    _, gap = floor_divide(starts[1] - starts[0], period)
    return (spans[0] <= gap) & (spans[1] <= period - gap)
