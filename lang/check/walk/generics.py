"""Chooses a callee's generics: by name, from the types of the arguments, or by default."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from klc.lang.check.model import newcomers, patterns
from klc.lang.check.model.arguments import Given
from klc.lang.check.model.context import Context, Frame, RefusedError
from klc.lang.check.model.items import (
    Callee,
    Declared,
    ElemKind,
    Item,
    Scalar,
    ScalarOperand,
    Untyped,
    UntypedKind,
)
from klc.lang.check.model.wording import described, source_text, suggestion
from klc.lang.check.operands import conversions
from klc.lang.check.walk import constants, expressions, functions, parameters, types
from klc.lang.elements import ELEMS, Elem, wide
from klc.lang.phrases import listed
from klc.lang.syntax import ast


def allowed(cx: Context, generic: ast.TypeParameter) -> tuple[Elem, ...]:
    """The types that a generic may take."""
    found: list[Elem] = []
    for choice in generic.choices:
        if isinstance(choice, ast.TensorType):
            hint = "a choice lists classes and element types, as in `f16 | int`"
            raise cx.error(
                "type-mismatch", "a tensor cannot be one of the choices", choice, hint=hint
            )
        if not isinstance(choice, ast.Name):
            found.append(types.element(cx, choice))
            continue
        if choice.name not in types.CLASSES and choice.name not in ELEMS:
            hint = newcomers.NAMES.get(choice.name) or f"the classes are {listed(types.CLASSES)}"
            raise cx.error(
                "unknown-name", f"there is no class or type `{choice.name}`", choice, hint=hint
            )
        found += types.CLASSES.get(choice.name) or [ELEMS[choice.name]]
    return tuple(dict.fromkeys(found))


def named(cx: Context, callee: Callee, written: Sequence[ast.Argument]) -> dict[str, Given]:
    """The generics that a call gives by name."""
    known = [generic.name.name for generic in callee.generics]
    found: dict[str, Given] = {}
    for argument in written:
        assert argument.name is not None
        name = argument.name.name
        if name not in known:
            hint = suggestion(name, known) or (f"it has {listed(known)}" if known else "")
            raise cx.error(
                "bad-generic",
                f"`{callee.name.name}` has no generic `{name}`",
                argument.name,
                hint=hint,
            )
        if name in found:
            raise cx.error("bad-generic", f"`{name}` is given twice", argument)
        found[name] = Given(constants.value(cx, argument.value, "a generic"), argument.value)
    return found


def choose(
    cx: Context,
    frame: Frame,
    callee: Callee,
    given: Mapping[str, Given],
    named: Mapping[str, Given],
    at: ast.Node,
) -> None:
    """Binds every type generic in `frame`, and the values that are given by name."""
    parts = parameters.parts_of(cx, frame, callee, given) if callee.generics else []
    for generic in callee.generics:
        one = named.get(generic.name.name)
        item: Item
        if isinstance(generic, ast.TypeParameter):
            with cx.within(frame):
                choices = allowed(cx, generic)
            item = (
                types.as_element(cx, one.item, one.node)
                if one
                else _inferred(cx, callee, generic, choices, parts, at)
            )
            if item not in choices:
                raise outside(cx, callee, generic, item, one.node if one else at)
        elif isinstance(generic, ast.FunctionParameter):
            item = _function(cx, frame, callee, generic, one, at)
        elif one:
            item = as_value(cx, one.item, one.node)
        else:
            continue
        with cx.within(frame):
            cx.bind(generic.name, item, "generic")


def default_function(cx: Context, name: ast.Name, default: ast.Expr) -> Item:
    return functions.require_callable(cx, expressions.value(cx, default), name.name, default)


def _function(
    cx: Context,
    frame: Frame,
    callee: Callee,
    generic: ast.FunctionParameter,
    given: Given | None,
    at: ast.Node,
) -> Item:
    if given is None:
        if generic.default is None:
            raise unknown(cx, callee, generic, at)
        with cx.within(frame):
            return default_function(cx, generic.name, generic.default)
    stands_alone = isinstance(callee, ast.Kernel) or frame.module.has_rule(callee)
    if stands_alone and isinstance(given.item, Declared) and given.item.closure:
        message = f"`{callee.name.name}` takes only a function from the top of a file"
        raise cx.error("bad-generic", message, given.node, hint="move it there")
    return functions.require_callable(cx, given.item, generic.name.name, given.node)


def as_value(cx: Context, item: Item, at: ast.Node) -> Untyped | Scalar:
    """A `const` generic is an untyped number or a `bool`, whatever it was given as."""
    is_complex = isinstance(item, ScalarOperand) and conversions.is_complex(item.kind)
    if isinstance(item, Untyped) and not is_complex:
        return item
    if is_complex or (number := constants.number_of(item)) is None:
        kind = "real number" if is_complex else "number"
        message = f"a `const` generic is a {kind} or a `bool`, not {described(item)}"
        raise cx.error("bad-generic", message, at)
    return constants.of_number(number)


def default_of(cx: Context, node: ast.Expr) -> Untyped | Scalar:
    return as_value(cx, constants.value(cx, node, "a default"), node)


def take_defaults(cx: Context, callee: Callee, unless_in: Iterable[ast.Node] = ()) -> None:
    """Gives unbound `const` generics their defaults, but for those that these types mention."""
    waiting = [
        g
        for g in callee.generics
        if isinstance(g, ast.ConstParameter) and not cx.frame.find(g.name.name)
    ]
    if not waiting:
        return
    mentioned = {name.name for root in unless_in for name in patterns.names_in(root)}
    for generic in waiting:
        if generic.default and generic.name.name not in mentioned:
            cx.bind(generic.name, default_of(cx, generic.default), "generic")


def require_chosen(cx: Context, frame: Frame, callee: Callee, at: ast.Node) -> None:
    for generic in callee.generics:
        if not frame.find(generic.name.name):
            raise unknown(cx, callee, generic, at)


def unknown(cx: Context, callee: Callee, generic: ast.Generic, at: ast.Node) -> RefusedError:
    """Reports that nothing decides a generic."""
    name = generic.name.name
    hint = f"give it by name: `{callee.name.name}[{name} = ...](...)`"
    return cx.error("bad-generic", f"no argument tells what `{name}` is", at, hint=hint)


def outside(
    cx: Context, callee: Callee, generic: ast.TypeParameter, found: Item | ElemKind, at: ast.Node
) -> RefusedError:
    """Reports a type that a generic does not allow."""
    text = f"a constant {found.value}" if isinstance(found, UntypedKind) else f"`{found}`"
    message = f"`{callee.name.name}` takes `{source_text(generic)}`, which leaves out {text}"
    return cx.error("bad-generic", message, at, hint="cast the argument to a type that it takes")


def _inferred(
    cx: Context,
    callee: Callee,
    generic: ast.TypeParameter,
    choices: Sequence[Elem],
    parts: Sequence[parameters.ArgumentPart],
    at: ast.Node,
) -> Elem:
    """The type for a generic. Written tensors decide, or else other tensors, or else scalars."""
    name = generic.name.name
    own = [part for part in parts if element_name(part.type, False) == name]
    own = own or [part for part in parts if element_name(part.type, True) == name]
    if not own:
        raise unknown(cx, callee, generic, at)
    tensors = [
        s for s in own if isinstance(s.type, ast.TensorType) and isinstance(s.item.kind, Elem)
    ]
    deciding = [part for part in tensors if part.parameter.mutable] or tensors or own
    kinds = [part.item.kind for part in deciding]
    typed = [kind for kind in kinds if isinstance(kind, Elem)]
    adapts = typed and all(
        conversions.is_implicit(k, typed[0]) for k in kinds if isinstance(k, UntypedKind)
    )
    found = conversions.common(cx, typed if adapts else kinds, at)
    preferred = [found] if tensors or isinstance(callee, ast.Kernel) else [wide(found), found]
    fallbacks = [wide(found), cx.frame.default_float, *sorted(choices, key=lambda e: e.size < 4)]
    for elem in preferred + fallbacks:
        is_reached = elem in preferred or all(
            conversions.is_implicit(k, elem) and k is not wide(elem) for k in kinds
        )
        if elem in choices and is_reached:
            return elem
    raise outside(
        cx, callee, generic, kinds[0] if len(set(kinds)) == 1 else found, deciding[0].node
    )


def element_name(node: ast.Type, through_derived: bool) -> str | None:
    """The name that a written type has for its element, if it has one."""
    while isinstance(node, ast.TensorType | ast.AtomicType) or (
        through_derived and isinstance(node, ast.DerivedType)
    ):
        node = node.element
    return node.name if isinstance(node, ast.Name) else None
