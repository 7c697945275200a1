"""`a @ b`, with NumPy's rules for vectors and for leading axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from klc.lang.check.model.context import Context
from klc.lang.check.model.items import Operand, Scalar, Tensor
from klc.lang.check.model.wording import described, extent_text, namesake_hint, shape_text
from klc.lang.check.operands import conversions, tensors
from klc.lang.elements import Elem, wide
from klc.lang.ir.builder import Builder
from klc.lang.ir.operators import builtin
from klc.lang.ir.ops import Accumulate, Index, Opcode, Operator
from klc.lang.syntax import ast


def matrix_product(
    cx: Context, a: Operand, b: Operand, at: ast.Node, nodes: Sequence[ast.Node]
) -> Operand:
    """`a @ b`: for each element, a loop whose `Accumulate` names its factors."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        found = described(b if isinstance(a, Tensor) else a)
        raise cx.error("bad-operand", f"`@` takes tensors, not {found}", at, hint="scale with `*`")
    rows, columns = a.shape[-2:-1], b.shape[-1:] if len(b.shape) > 1 else ()
    inner, other = a.shape[-1], b.shape[-1 - len(columns)]
    if not tensors.same_extent(cx, inner, other):
        raise cx.error(
            "shape-mismatch",
            f"{shape_text(a.shape)} @ {shape_text(b.shape)} has no meaning",
            at,
            hint=namesake_hint(inner, other)
            or f"the inner extents `{extent_text(inner)}` and `{extent_text(other)}` differ",
            also=[(node, shape_text(x.shape)) for node, x in zip(nodes, (a, b), strict=True)],
        )
    batch = tensors.joint_shape(cx, [a.shape[:-2], b.shape[:-2]], at)
    elem = wide(conversions.common(cx, [a.kind, b.kind], at))

    multiply, add = (Opcode.AND, Opcode.OR) if elem is Elem.BOOL else (Opcode.MUL, Opcode.ADD)
    builder, operator, span = cx.builder, _fusing(add, elem), cx.site(at)

    def factor(source: Tensor, index: Index) -> Scalar:
        """An element in its own type, or if it has none in that of the product."""
        element = tensors.element(cx, source, index, at)
        return (
            element if isinstance(element, Scalar) else conversions.convert(cx, element, elem, at)
        )

    def total(index: Index) -> Scalar:
        lead, rest = index[: len(batch)], index[len(batch) :]
        row, column = rest[: len(rows)], rest[len(rows) :]
        cell = builder.declare(operator.identity[0], operator.name)

        def step(k: Index) -> None:
            x, y = factor(a, (*lead, *row, *k)), factor(b, (*lead, *k, *column))
            converted = [conversions.convert(cx, each, elem, at).value for each in (x, y)]
            term = builder.compute(multiply, *converted, fast=True)
            builder.emit(Accumulate(operator, (cell,), (term,), span, (x.value, y.value)))

        tensors.for_each(cx, (inner,), step, at)
        return Scalar(builder.get(cell, span))

    return tensors.tabulate(cx, (*batch, *rows, *columns), total, at)


def _fusing(add: Opcode, elem: Elem) -> Operator:
    """The operator that adds, free to fuse with the multiplication that feeds it."""
    builder, operator = Builder(fast=True), builtin(add, elem)
    results = (builder.compute(add, *operator.parameters),)
    return replace(operator, body=tuple(builder.ops), results=results)
