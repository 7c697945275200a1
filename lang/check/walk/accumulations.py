"""Recognises reductions in a parallel body: `s += e` or `v = op(v, e)`, declared outside it.

Whether the body does anything else to the same variable is for `klc.lang.analysis` to say.
"""

from __future__ import annotations

from klc.lang.check.model import patterns
from klc.lang.check.model.builtin import Builtin
from klc.lang.check.model.context import Context
from klc.lang.check.model.items import (
    Declared,
    Item,
    Scalar,
    Tensor,
    Variable,
    leaves,
    nesting,
    shape_of,
)
from klc.lang.check.model.wording import described
from klc.lang.check.operands import conversions, tensors, views
from klc.lang.check.operands.updates import IndexedUpdate
from klc.lang.check.walk import combiners, complex_numbers, expressions, names, operators
from klc.lang.elements import Elem, wide
from klc.lang.ir.operators import builtin
from klc.lang.ir.ops import Access, Accumulate, AccumulateAt, Index, Opcode, Operator
from klc.lang.ir.values import Buffer, Value, constant
from klc.lang.syntax import ast

_SYMBOLS = "+", "-", "*", "&", "|", "^"


def accumulate(cx: Context, target: Item, node: ast.Assign) -> bool:
    """Writes the assignment as a reduction and returns true, if it has the form of one."""
    parts = list(leaves(target))
    is_shared = isinstance(target, Tensor) and _is_shared_view(cx, target, node.target)
    if not (is_shared or (parts and all(_is_outer(cx, part) for part in parts))):
        return False
    form = _form(cx, target, node)
    if form is None or (isinstance(target, tuple) and not _combines_variables(form[0], parts)):
        return False
    combiner, value_node = form
    item = expressions.value(cx, value_node)
    item = tensors.snapshot(cx, item, value_node) if is_shared else item
    if nesting(item) != nesting(target):
        message = f"{described(item)} cannot be combined into {described(target)}"
        raise cx.error("type-mismatch", message, value_node)
    values = [expressions.as_operand(cx, leaf, value_node) for leaf in leaves(item)]
    for value, part in zip(values, parts, strict=True):
        tensors.require_stretches(cx, shape_of(value), shape_of(part), value_node, node.target)
    operator = _operator(cx, combiner, target, node)
    value_nodes = patterns.leaf_nodes(item, value_node)

    def terms(index: Index) -> tuple[Value, ...]:
        found = []
        for value, elem, at in zip(values, operator.elems, value_nodes, strict=True):
            each = tensors.element(cx, value, index, value_node)
            if isinstance(combiner, str):
                operators.require_operands(cx, combiner, Scalar(constant(elem, 0)), each, node)
            term = conversions.convert(cx, each, elem, at).value
            found.append(cx.builder.compute(Opcode.NEG, term) if combiner == "-" else term)
        return tuple(found)

    span = cx.site(node.target)
    if isinstance(target, Tensor):
        buffer = views.memory(target)

        def update(index: Index) -> None:
            [term] = terms(index)

            def add(_: Tensor, place: Index, access: Access) -> None:
                cx.builder.emit(IndexedUpdate(operator, buffer, place, term, access))

            if is_shared:
                views.reach(cx, target, index, add, node.target)
            else:
                cx.builder.emit(AccumulateAt(operator, buffer, index, term, Access(span)))

        tensors.for_each(cx, target.shape, update, node.target)
        return True
    variables = [part for part in parts if isinstance(part, Variable)]
    cx.builder.emit(Accumulate(operator, tuple(each.cell for each in variables), terms(()), span))
    cx.unrounded += [v for v in variables if v.elem is not v.cell.elem and v not in cx.unrounded]
    return True


def _is_outer(cx: Context, item: Item) -> bool:
    match item:
        case Variable() | Tensor(origin=Buffer(), shape=[_, *_]):
            return item.depth < cx.place.depth
    return False


def _is_shared_view(cx: Context, target: Tensor, at: ast.Node) -> bool:
    """Whether it is an element or a slice that several iterations were found to write."""
    spans = views.subscript_spans(target)
    is_view = bool(spans) and not target.scatters and not views.is_unordered(target)
    return is_view and not cx.shared_updates.isdisjoint([cx.site(at), *spans])


def _combines_variables(combiner: str | Declared, parts: list[Item]) -> bool:
    return isinstance(combiner, Declared) and all(isinstance(part, Variable) for part in parts)


def _form(cx: Context, target: Item, node: ast.Assign) -> tuple[str | Declared, ast.Expr] | None:
    """The operator and the new term."""
    if node.operator is not None:
        return (node.operator, node.value) if node.operator in _SYMBOLS else None
    is_flag = isinstance(target, Variable) and target.elem is Elem.BOOL
    combiner: str | Declared
    match node.value:
        case ast.Binary(combiner, left, right) if combiner in _SYMBOLS:
            pass
        case ast.Logical(word, left, right) if is_flag:
            combiner = "&" if word == "and" else "|"
        case ast.Call(callee, (), [ast.Argument(None, left), ast.Argument(None, right)]):
            match names.peek(cx, callee):
                case Builtin(name="min" | "max" as combiner):
                    pass
                case Declared() as combiner if combiners.commutes(combiner):
                    pass
                case _:
                    return None
        case _:
            return None
    if ast.are_alike(left, node.target):
        return combiner, right
    return (combiner, left) if ast.are_alike(right, node.target) and combiner != "-" else None


def _operator(cx: Context, combiner: str | Declared, target: Item, at: ast.Assign) -> Operator:
    elems = [wide(part.elem) for part in leaves(target) if isinstance(part, Variable | Tensor)]
    if isinstance(target, Tensor) and target.elem.is_complex and combiner not in ("+", "-"):
        message = "a loop can only add to a complex tensor that its iterations share"
        raise cx.error("bad-operator", message, at, hint="use `prod` or `reduce` along an axis")
    if isinstance(combiner, str):
        if elems[0].is_complex and combiner not in complex_numbers.OPERATORS:
            raise complex_numbers.refused(cx, combiner, at)
        opcode = Opcode.ADD if combiner == "-" else operators.OPCODES[combiner]
        return builtin(operators.opcode_on(opcode, elems[0]), elems[0])
    operator = combiners.of_function(cx, combiner, target, elems, at.value)
    if list(operator.elems) != elems:
        message = f"{described(combiner)} does not work in the type of {described(target)}"
        raise cx.error("bad-operator", message, at.value, hint="give both the same wide type")
    return operator
