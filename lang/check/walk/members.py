"""`x.shape`, `module.name`, `pair.0`, and subscripts on what is not a tensor."""

from __future__ import annotations

from dataclasses import replace

from klc.lang.check.model import newcomers
from klc.lang.check.model.builtin import Builtin
from klc.lang.check.model.context import Context
from klc.lang.check.model.items import (
    Declared,
    Item,
    Record,
    ScalarOperand,
    Tensor,
    Untyped,
    Variable,
    shape_of,
)
from klc.lang.check.model.modules import Namespace
from klc.lang.check.model.wording import described, source_text, suggestion
from klc.lang.check.operands import integers, tensors, views
from klc.lang.check.walk import complex_numbers, constants, expressions, names, subscripts
from klc.lang.ir.poly import product
from klc.lang.phrases import counted, listed
from klc.lang.syntax import ast

_QUERIES = "shape", "size", "rank"


def member(cx: Context, base: Item, node: ast.Member) -> Item:
    """`base.name`: a name in a module, a field, a query of a shape, a complex part or `.T`."""
    name = node.name.name
    if isinstance(base, Namespace):
        return names.resolve_member(cx, base, node.name)
    if isinstance(base, Record):
        return _field(cx, base, node.name)
    if isinstance(base, Tensor | ScalarOperand | Variable) and name in _QUERIES:
        shape = shape_of(base)
        if name == "shape":
            return tuple(integers.of_extent(cx, extent) for extent in shape)
        return integers.of_extent(cx, product(shape)) if name == "size" else Untyped(len(shape))
    if isinstance(base, Tensor | ScalarOperand | Variable) and name in complex_numbers.PARTS:
        whole = expressions.as_operand(cx, expressions.contents(cx, base, node.base), node.base)
        return tensors.mapped(
            cx, [whole], lambda z: complex_numbers.part(cx, z, name == "im"), node
        )
    subject = source_text(node.base)
    if isinstance(base, Tensor) and name == "T":
        return _transposed(cx, base, node)
    hint = newcomers.MEMBERS.get(name, "").replace("@", subject)
    if isinstance(base, tuple):
        hint = f"its items are numbered, as in `{subject}.0`"
    elif not hint and names.is_known(cx, name):
        hint = f"there are no methods: write `{name}({subject})`"
    elif not hint:
        hint = suggestion(name, _QUERIES) or "a tensor has `.shape`, `.size` and `.rank`"
    raise cx.error("unknown-name", f"{described(base)} has no `.{name}`", node.name, hint=hint)


def _transposed(cx: Context, matrix: Tensor, node: ast.Member) -> Tensor:
    if len(matrix.shape) != 2:
        hint = "`transpose` reverses all axes, and `permute` puts them in any order"
        message = f"`.T` takes a tensor with two axes, not {described(matrix)}"
        raise cx.error("bad-axis", message, node, hint=hint)
    views.require_no_mode(cx, matrix, f"{matrix.name}.T", node.base)
    return replace(views.permuted(matrix, (1, 0)), name=source_text(node))


def _field(cx: Context, record: Record[Item], node: ast.Name) -> Item:
    if node.name not in record.names:
        hint = suggestion(node.name, record.names) or f"it has {listed(record.names)}"
        message = f"`{record.struct.name.name}` has no field `{node.name}`"
        raise cx.error("unknown-name", message, node, hint=hint)
    place = record.names.index(node.name)
    if cx.recorder:
        cx.recorder.field(node, record.struct.fields.items[place], record[place])
    return record[place]


def tuple_item(cx: Context, base: Item, position: int, at: ast.Node) -> Item:
    if not isinstance(base, tuple):
        hint = f"subscript it with `[{position}]`" if isinstance(base, Tensor) else ""
        raise cx.error("type-mismatch", f"{described(base)} is not a tuple", at, hint=hint)
    if -len(base) <= position < 0:
        message = "only a subscript written with a minus counts from the end"
        raise cx.error("negative-index", message, at, hint=f"write `{position}`")
    if not 0 <= position < len(base):
        message = f"this tuple has {counted(len(base), 'item')}, so none is number {position}"
        raise cx.error("index-out-of-range", message, at, hint="items count from 0")
    return base[position]


def subscripted(cx: Context, base: Item, node: ast.Index) -> Item:
    """`base[...]` where `base` is no tensor: an item of a tuple, or else a fault."""
    match base, node.subscripts:
        case tuple(), [position] if isinstance(position, ast.Expr):
            what = "the position of a tuple's item"
            number = constants.integer(cx, position, what)
            from_end = -len(base) <= number < 0 and subscripts.counts_from_end(position)
            return tuple_item(cx, base, number + len(base) if from_end else number, node)
        case tuple(), _:
            raise cx.error("bad-subscript", "a tuple takes one constant subscript", node)
        case Declared() | Builtin(), _:
            hint = "arguments go in parentheses, and generics are named: `f[K = 2](x)`"
            raise cx.error(
                "bad-subscript", f"{described(base)} takes no subscript", node, hint=hint
            )
    raise cx.error(
        "bad-subscript", f"{described(base)} is not a tensor, so it takes no subscript", node
    )
