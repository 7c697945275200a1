"""Flattens a call to its slots."""

from __future__ import annotations

from collections.abc import Mapping

from klc.compiler.abi.slots import Address, BatchExtent, Slot, Stride
from klc.lang.elements import Number
from klc.lang.signature import Parameter, Signature
from klc.runtime.arrays.view import ArrayView, Shape, packed_strides
from klc.runtime.call.shapes import Extents


def flatten(
    signature: Signature, extents: Extents, views: Mapping[str, ArrayView]
) -> tuple[dict[Slot, Number], dict[str, int]]:
    """The slots, and how many axes each batch has in them."""
    scalars = [parameter.name for parameter in signature.parameters if parameter.shape is None]
    slots: dict[Slot, Number] = {
        name: extents.values[name] for name in (*signature.dimensions, *scalars)
    }
    tensors = [each for each in signature.parameters + signature.results if each.name in views]

    batch_axes: dict[str, list[tuple[int, int]]] = {}
    ranks = {}
    for batch, shape in extents.batches.items():
        carriers = [tensor for tensor in tensors if tensor.batch == batch]
        merged = _merged(shape, [_stretched(views[each.name], each, shape) for each in carriers])
        ranks[batch] = len(merged)
        slots.update({BatchExtent(batch, k): extent for k, (extent, _) in enumerate(merged)})
        for number, tensor in enumerate(carriers):
            batch_axes[tensor.name] = [(extent, strides[number]) for extent, strides in merged]

    for tensor in tensors:
        view = views[tensor.name]
        first_named = len(view.shape) - len(tensor.shape or ())
        named = zip(view.shape[first_named:], view.strides[first_named:], strict=True)
        axes = [*batch_axes.get(tensor.name, ()), *named]
        shape = tuple(extent for extent, _ in axes)
        slots[Address(tensor.name)] = view.address
        # A stride that is never used is made ordinary, so that it never calls for new code.
        for k, packed in enumerate(packed_strides(shape, view.elem.size)):
            slots[Stride(tensor.name, k)] = (
                axes[k][1] if shape[k] > 1 and 0 not in shape else packed
            )
    return slots, ranks


def _stretched(view: ArrayView, tensor: Parameter, batch: Shape) -> Shape:
    """The strides of `view` along the axes of the whole batch: 0 where it is broadcast."""
    rank = len(view.shape) - len(tensor.shape or ())
    own = (view.strides[k] if view.shape[k] > 1 else 0 for k in range(rank))
    return (*(0,) * (len(batch) - rank), *own)


def _merged(batch: Shape, strides: list[Shape]) -> list[tuple[int, Shape]]:
    """The fewest axes that walk the batch in row-major order, each with every tensor's stride."""
    if 0 in batch:
        return [(0, (0,) * len(strides))]
    axes: list[tuple[int, Shape]] = []
    for k, extent in enumerate(batch):
        steps = tuple(own[k] for own in strides)
        if extent == 1:
            continue
        if axes and axes[-1][1] == tuple(step * extent for step in steps):
            extent *= axes.pop()[0]
        axes.append((extent, steps))
    return axes or [(1, (0,) * len(strides))]
