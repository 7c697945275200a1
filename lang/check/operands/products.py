"""`a @ b`, with NumPy's rules for vectors and for leading axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from klc.lang.check.model.context import Context
from klc.lang.check.model.items import Operand, Scalar, Tensor
from klc.lang.check.model.wording import described, extent_text, shape_text
from klc.lang.check.operands import conversions, tensors
from klc.lang.check.operands.reductions import reduced
from klc.lang.elements import Elem, wide
from klc.lang.ir.builder import Builder
from klc.lang.ir.operators import builtin
from klc.lang.ir.ops import Index, Opcode, Operator
from klc.lang.ir.values import Value
from klc.lang.syntax import ast


def matrix_product(
    cx: Context, a: Operand, b: Operand, at: ast.Node, nodes: Sequence[ast.Node]
) -> Operand:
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
            hint=f"the inner extents `{extent_text(inner)}` and `{extent_text(other)}` differ",
            also=[(node, shape_text(x.shape)) for node, x in zip(nodes, (a, b), strict=True)],
        )
    batch = tensors.joint_shape(cx, [a.shape[:-2], b.shape[:-2]], at)
    elem = wide(conversions.common(cx, [a.kind, b.kind], at))

    def term(index: Index) -> list[Value]:
        builder, lead, k = cx.builder, index[: len(batch)], index[-1]
        row, column = index[len(batch) :][: len(rows)], index[len(batch) + len(rows) : -1]
        factors = (
            tensors.element(cx, a, (*lead, *row, k), at),
            tensors.element(cx, b, (*lead, k, *column), at),
        )
        values = [conversions.convert(cx, factor, elem, at).value for factor in factors]
        return [
            builder.compute(Opcode.AND if elem is Elem.BOOL else Opcode.MUL, *values, fast=True)
        ]

    operator = _fusing(builtin(Opcode.OR if elem is Elem.BOOL else Opcode.ADD, elem))
    shape = *batch, *rows, *columns, inner
    result = reduced(
        cx, operator, shape, [len(shape) - 1], term, lambda totals: Scalar(totals[0]), at
    )
    assert isinstance(result, Operand)
    return result


def _fusing(operator: Operator) -> Operator:
    """The same addition, free to fuse with the multiplication that feeds it."""
    builder = Builder(fast=True)
    assert isinstance(operator.kind, Opcode)
    results = (builder.compute(operator.kind, *operator.left, *operator.right),)
    return replace(operator, body=tuple(builder.ops), results=results)
