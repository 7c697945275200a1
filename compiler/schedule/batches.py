"""Gives each `*B` the axes that it has in this call.

A loop over the whole of a batch becomes a loop over those axes, so that the index algebra can
cancel the divisions that take a batch subscript apart.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from klc.compiler.abi.slots import BatchExtent, Slot
from klc.compiler.schedule.loops import is_ordered, uses_planes
from klc.lang.ir.ops import AccumulateAt, Atomic, Forall, Index, KernelIR, Load, Op, Store
from klc.lang.ir.poly import Poly, flatten, product, unflatten
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.values import Buffer, Dimension, Value


def expand_batches(
    kernel: KernelIR, ranks: Mapping[str, int]
) -> tuple[KernelIR, dict[Value, Slot]]:
    """The kernel with a dimension for each axis of each batch that has several, and their slots."""
    axes: dict[Dimension, tuple[Dimension, ...]] = {}
    slots: dict[Value, Slot] = {}
    for batch in kernel.dimensions:
        if (rank := ranks.get(batch.name, 1)) > 1:
            extents = [BatchExtent(batch.name, axis) for axis in range(rank)]
            axes[batch] = tuple(Dimension(str(extent)) for extent in extents)
            slots.update(zip(axes[batch], extents, strict=True))
    if not axes:
        return kernel, slots
    expander = _BatchExpander(kernel, axes)
    expander.inline(kernel.body)
    expanded = replace(
        kernel,
        dimensions=tuple(part for whole in kernel.dimensions for part in axes.get(whole, [whole])),
        parameters=expander.mapped(kernel.parameters),
        results=expander.mapped(kernel.results),
        body=tuple(expander.builder.ops),
    )
    return expanded, slots


class _BatchExpander(Rewriter):
    def __init__(self, kernel: KernelIR, axes: dict[Dimension, tuple[Dimension, ...]]) -> None:
        super().__init__()
        self._axes: dict[object, Index] = {
            batch: tuple(map(Poly.of, parts)) for batch, parts in axes.items()
        }
        self.bind(axes, map(product, self._axes.values()))
        for buffer in (*kernel.parameters, *kernel.results):
            if isinstance(buffer, Buffer):
                leading = self._axes.get(buffer.batch, ())
                shape = leading + self.mapped(buffer.shape[bool(leading) :])
                self.replacements[buffer] = replace(buffer, shape=shape)

    def visit(self, op: Op) -> None:
        match op:
            case Load() | Store() | Atomic() | AccumulateAt() if op.buffer.batch in self._axes:
                position, *rest = op.index
                leading = unflatten(position, self._axes[op.buffer.batch])
                self.copy(replace(op, index=(*leading, *rest)))
            case Forall() if not is_ordered(op) and not uses_planes(op):
                self._split(op)
            case _:
                self.copy(op)

    def _split(self, loop: Forall) -> None:
        shapes = [self._axes.get(extent.atom, (self.mapped(extent),)) for extent in loop.extents]
        with self.like(loop, tuple(extent for shape in shapes for extent in shape)) as indices:
            parts = map(Poly.of, indices)
            positions = [flatten([next(parts) for _ in shape], shape) for shape in shapes]
            self.bind(loop.indices, positions)
            self.inline(loop.body)
