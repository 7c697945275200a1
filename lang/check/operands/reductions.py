"""The IR of a reduction: cells, and a `Forall` that accumulates into them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from klc.lang.check.model.context import Context
from klc.lang.check.model.items import Item
from klc.lang.check.operands import tensors
from klc.lang.ir.ops import Accumulate, Index, Operator
from klc.lang.ir.poly import product, unflatten
from klc.lang.ir.values import Value
from klc.lang.syntax import ast

Contribution = Callable[[Index], Sequence[Value]]
"""What the element at an index contributes."""


def reduced(
    cx: Context,
    operator: Operator,
    shape: Index,
    axes: Sequence[int],
    term: Contribution,
    finish: Callable[[Sequence[Value]], Item],
    at: ast.Node,
) -> Item:
    """Combines along `axes`, which are in order. `finish` makes an element of the totals."""
    builder, span = cx.builder, cx.site(at)
    extents = tuple(shape[axis] for axis in axes)
    # An operator that does not commute needs one axis, whose order it keeps.
    is_flattened = not operator.commutative and len(axes) > 1

    def total(kept: Index) -> Item:
        if not axes:
            return finish(term(kept))
        cells = tuple(builder.declare(value, operator.name) for value in operator.identity)

        def step(along: Index) -> None:
            index = list(kept)
            for axis, position in zip(
                axes, unflatten(along[0], extents) if is_flattened else along, strict=True
            ):
                index.insert(axis, position)
            builder.emit(Accumulate(operator, cells, tuple(term(tuple(index))), span))

        tensors.for_each(cx, (product(extents),) if is_flattened else extents, step, at)
        return finish([builder.get(cell, span) for cell in cells])

    return tensors.generate(
        cx, tuple(e for axis, e in enumerate(shape) if axis not in axes), total, at
    )
