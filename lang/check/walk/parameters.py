"""Binds a callee's parameters to the arguments of a call."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from klc.lang.check.model import patterns
from klc.lang.check.model.arguments import Given
from klc.lang.check.model.context import Context, Frame
from klc.lang.check.model.items import (
    Callee,
    Item,
    Operand,
    Scalar,
    Tensor,
    map_leaves,
    shaped_like,
    struct_of,
)
from klc.lang.check.model.wording import described, source_text
from klc.lang.check.operands import conversions, tensors
from klc.lang.check.walk import (
    assignments,
    constants,
    dimensions,
    functions,
    generics,
    optionals,
    overlap,
    types,
)
from klc.lang.elements import Elem, plain
from klc.lang.ir.ops import Index
from klc.lang.syntax import ast

Batches = Mapping[str, Index]
"""The caller's axes that each `*B` stands for."""


@dataclass(frozen=True, eq=False)
class ArgumentPart:
    """One scalar or tensor of an argument, with the type written for it."""

    parameter: ast.Parameter
    type: ast.Type
    item: Operand
    node: ast.Node

    @property
    def name(self) -> str:
        return self.parameter.name.name

    @property
    def is_mapped(self) -> bool:
        """Whether a tensor stands where a scalar is taken."""
        return isinstance(self.item, Tensor) and not isinstance(self.type, ast.TensorType)


def signature_types(node: Callee) -> list[ast.Type]:
    if isinstance(node, ast.Kernel):
        return [each.type for each in node.parameters + node.results]
    return [each.type for each in node.parameters] + ([node.result] if node.result else [])


def parts_of(
    cx: Context, frame: Frame, node: Callee, given: Mapping[str, Given]
) -> list[ArgumentPart]:
    """Each scalar and tensor of the arguments, with their tuples taken apart."""
    return [
        part
        for parameter in node.parameters
        if (one := given.get(parameter.name.name))
        and not types.takes_anything(frame, parameter.type)
        and not isinstance(parameter.type, ast.FunctionType)
        for part in _parts(cx, parameter, parameter.type, one.item, one.node)
    ]


def _parts(
    cx: Context, parameter: ast.Parameter, written: ast.Type, item: Item, at: ast.Node
) -> Iterator[ArgumentPart]:
    if (
        isinstance(written, ast.TupleType)
        and isinstance(item, tuple)
        and len(item) == len(written.items)
        and struct_of(item) is struct_of(written)
    ):
        for each in zip(written.items, item, patterns.item_nodes(at, len(item)), strict=True):
            yield from _parts(cx, parameter, *each)
    elif isinstance(item, Operand) and not isinstance(written, ast.TupleType):
        yield ArgumentPart(parameter, written, item, at)
    else:
        message = (
            f"`{parameter.name.name}` is `{source_text(written)}`, and this is {described(item)}"
        )
        raise cx.error("type-mismatch", message, at)


def regrouped(given: Mapping[str, Given], parts: Sequence[ArgumentPart]) -> dict[str, Given]:
    """`given`, with its scalars and tensors replaced by those of the parts."""
    result = dict(given)
    for name in {part.name for part in parts}:
        own = [part.item for part in parts if part.name == name]
        result[name] = Given(shaped_like(given[name].item, own), given[name].node)
    return result


def bind(
    cx: Context, frame: Frame, node: Callee, given: Mapping[str, Given], at: ast.Node
) -> Batches:
    """Binds the parameters, dimensions and remaining generics in `frame`, and gives the batches.

    Scalars go first, since shapes may mention them.
    """
    typed = [_converted(cx, frame, part) for part in parts_of(cx, frame, node, given)]
    shaped = [part for part in typed if isinstance(part.type, ast.TensorType)]
    _bind_all(cx, frame, node, regrouped(given, typed))
    with cx.within(frame):
        generics.take_defaults(cx, node, unless_in=[part.type for part in shaped])
        _take_defaults(cx, node, given)
    batches: Batches = {}
    if shaped:
        overlap.require_apart(
            cx, [part for part in parts_of(cx, frame, node, given) if isinstance(part.item, Tensor)]
        )
        batches, fitted = dimensions.solve(cx, frame, node, shaped, at)
        _bind_all(cx, frame, node, regrouped(given, [fitted.get(part, part) for part in typed]))
    generics.require_chosen(cx, frame, node, at)
    with cx.within(frame):
        optionals.bind_absent(cx, node, given)
        _bind_functions(cx, node, given)
    return batches


def _bind_functions(cx: Context, node: Callee, given: Mapping[str, Given]) -> None:
    """They go last, since their types may mention any other name in the header."""
    for parameter in node.parameters:
        if isinstance(parameter.type, ast.FunctionType):
            binding, one = cx.frame.header[parameter.name.name], given.get(parameter.name.name)
            at = one.node if one else parameter.default or parameter
            cx.bind(
                parameter.name, functions.as_declared(cx, parameter, binding.item, at), "parameter"
            )


def _bind_all(cx: Context, frame: Frame, node: Callee, given: Mapping[str, Given]) -> None:
    with cx.within(frame):
        for parameter in node.parameters:
            if one := given.get(parameter.name.name):
                item = one.item
                if isinstance(item, Tensor):
                    item = replace(item, name=parameter.name.name, is_writable=parameter.mutable)
                cx.bind(parameter.name, item, "parameter")


def default_of(cx: Context, parameter: ast.Parameter, node: ast.Expr) -> Item:
    if isinstance(parameter.type, ast.FunctionType):
        return generics.default_function(cx, parameter.name, node)
    if any(isinstance(leaf, ast.TensorType) for leaf in types.leaf_types(parameter.type)):
        hint = "a tensor that may be left out has the default `None`"
        raise cx.error(
            "bad-signature", "only a scalar parameter can have a default", node, hint=hint
        )
    return types.conform(
        cx, constants.value(cx, node, "a default"), types.resolve(cx, parameter.type), node
    )


def _take_defaults(cx: Context, node: Callee, given: Mapping[str, Given]) -> None:
    for parameter in node.parameters:
        if parameter.default and not parameter.is_optional and parameter.name.name not in given:
            cx.bind(
                parameter.name,
                map_leaves(_as_run_time, default_of(cx, parameter, parameter.default)),
                "parameter",
            )


def _as_run_time(item: Item) -> Item:
    """`item` without its standing as a compile-time value, which no parameter has."""
    return Scalar(item.value) if isinstance(item, Scalar) else item


def _converted(cx: Context, frame: Frame, part: ArgumentPart) -> ArgumentPart:
    parameter, item, at = part.parameter, part.item, part.node
    with cx.within(frame):
        elem = types.element(cx, part.type, may_be_atomic=parameter.mutable)
    if part.is_mapped:
        message = f"`{parameter.name.name}` is one `{elem}`, and this is {described(item)}"
        raise cx.error("type-mismatch", message, at, hint="only a `fn` maps over tensors")
    if isinstance(item, Tensor) and item.edge:
        message = f"`{item.edge.mode}` must be followed by a subscript"
        raise cx.error(
            "bad-mode",
            message,
            at,
            hint="pass the tensor, and write the mode where it is subscripted",
        )
    if parameter.mutable:
        return replace(part, item=_lent(cx, part, elem))
    if not isinstance(item, Tensor):
        return replace(part, item=Scalar(conversions.convert(cx, item, elem, at).value))
    typed = tensors.retyped_tensor(cx, item, elem, at)
    return replace(part, item=replace(typed, is_writable=False, is_atomic=False))


def _lent(cx: Context, part: ArgumentPart, elem: Elem) -> Tensor:
    """The argument of a `mut` parameter."""
    name, item, at = part.name, part.item, part.node
    if not isinstance(item, Tensor) or (item.is_writable and item.kind is not plain(elem)):
        message = f"`{name}` is a `mut` tensor of `{plain(elem)}`, and this is {described(item)}"
        raise cx.error("type-mismatch", message, at)
    if not item.is_writable:
        assert isinstance(at, ast.Expr)
        raise assignments.read_only(cx, at)
    if item.scatters:
        message = f"`{name}` is `mut`, and two elements of a gather could be the same memory"
        raise cx.error("mut-overlap", message, at, hint="pass the tensor and the subscripts apart")
    return replace(item, is_atomic=elem.is_atomic)
