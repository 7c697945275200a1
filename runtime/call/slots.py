"""Flattens a call to its slots, as the native binder does for the calls that it takes."""

from __future__ import annotations

import math
from collections.abc import Mapping

from klc.compiler.abi.slots import Address, BatchExtent, Slot, Stride
from klc.lang.elements import Number
from klc.lang.signature import Parameter, Signature
from klc.runtime.arrays.view import ArrayView, Shape, packed_strides
from klc.runtime.call.shapes import CallExtents


def flatten(
    signature: Signature, extents: CallExtents, views: Mapping[str, ArrayView]
) -> tuple[dict[Slot, Number], dict[str, int]]:
    """The slots, and how many axes each batch has in them."""
    scalars = [parameter.name for parameter in signature.parameters if parameter.shape is None]
    slots: dict[Slot, Number] = {
        name: extents.values[name] for name in (*signature.dimensions, *scalars)
    }
    leading: dict[str, Shape] = {}
    ranks = {}
    for batch, shape in extents.batches.items():
        carriers = [tensor for tensor in signature.tensors.values() if tensor.batch == batch]
        merged = _merged(shape, [_stretched(views[each.name], each, shape) for each in carriers])
        merged = merged or [(math.prod(shape), tuple(_item(views[t.name], t) for t in carriers))]
        ranks[batch] = len(merged)
        slots.update({BatchExtent(batch, k): extent for k, (extent, _) in enumerate(merged)})
        for number, tensor in enumerate(carriers):
            leading[tensor.name] = tuple(strides[number] for _, strides in merged)

    for name, tensor in signature.tensors.items():
        view = views[name]
        named = _ordinary_strides(view)[len(view.shape) - len(tensor.axes) :]
        slots[Address(name)] = view.address
        slots.update({Stride(name, k): s for k, s in enumerate(leading.get(name, ()) + named)})
    return slots, ranks


def _ordinary_strides(view: ArrayView) -> Shape:
    """A stride that is never used becomes a packed tensor's, so that it calls for no new code."""
    packed, is_empty = packed_strides(view.shape, view.elem.size), 0 in view.shape
    axes = zip(view.shape, view.strides, packed, strict=True)
    return tuple(own if extent > 1 and not is_empty else usual for extent, own, usual in axes)


def _item(view: ArrayView, tensor: Parameter) -> int:
    """The stride of a packed batch of tensors like this one."""
    named = view.shape[len(view.shape) - len(tensor.axes) :]
    return packed_strides((1, *named), view.elem.size)[0]


def _stretched(view: ArrayView, tensor: Parameter, batch: Shape) -> Shape:
    """The strides of `view` along the axes of the whole batch: 0 where it is broadcast."""
    rank, strides = len(view.shape) - len(tensor.axes), _ordinary_strides(view)
    own = (strides[k] if view.shape[k] > 1 else 0 for k in range(rank))
    return (*(0,) * (len(batch) - rank), *own)


def _merged(batch: Shape, strides: list[Shape]) -> list[tuple[int, Shape]]:
    """The fewest axes that walk the batch in row-major order, each with every tensor's stride.

    A batch of one element, or of none, needs no axis.
    """
    if 0 in batch:
        return []
    axes: list[tuple[int, Shape]] = []
    for k, extent in enumerate(batch):
        steps = tuple(own[k] for own in strides)
        if extent == 1:
            continue
        if axes and axes[-1][1] == tuple(step * extent for step in steps):
            extent *= axes.pop()[0]
        axes.append((extent, steps))
    return axes
