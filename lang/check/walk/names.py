"""Name lookup: locals, then declarations and imports, then the built-in names and `math`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn

from klc.lang.check.model import modules, newcomers, precision
from klc.lang.check.model.builtin import Builtin
from klc.lang.check.model.context import Context, RefusedError, Scope
from klc.lang.check.model.items import Declared, Item, Untyped, truth
from klc.lang.check.model.modules import Namespace
from klc.lang.check.model.wording import suggestion
from klc.lang.check.operands import exact
from klc.lang.check.walk import constants, types
from klc.lang.elements import ELEMS
from klc.lang.syntax import ast

CONSTANTS = {"inf": Untyped(math.inf), "nan": Untyped(math.nan), "pi": Untyped(exact.PI)}
_ALSO_IN_MATH = "min", "max", "fma", *CONSTANTS
_MOST_HINTS = 100
"""Each searches every name in scope."""


@dataclass(frozen=True)
class _Constant:
    """A `const` or a `type` that has been found, but not evaluated."""

    module: Namespace
    node: ast.Const | ast.Alias


def resolve(cx: Context, node: ast.Name, is_type: bool = False) -> Item:
    """What a name stands for. Refuses one that is unknown."""
    if binding := cx.frame.find(node.name):
        if binding.role == "refused":
            raise RefusedError
        if binding.role == "absent":
            hint = f"use it only under `if {node.name} is not None`"
            also = [(binding.name, "it is optional")]
            raise cx.error("absent-tensor", f"`{node.name}` is absent", node, hint=hint, also=also)
        if binding.role == "outer variable":
            message = f"`{node.name}` can change, so a function that is declared here cannot see it"
            hint = "name its value with `let` before the function, or pass it as an argument"
            also = [(binding.name, "declared here")]
            raise cx.error("bad-capture", message, node, hint=hint, also=also)
        if cx.recorder:
            cx.recorder.local(node, binding)
        precision.note_use(cx, binding.item)
        return binding.item
    module = cx.frame.module
    if node.name in module.imported:
        module_name, bound = module.imported[node.name]
        origin = module.module(module_name.name)
        assert origin is not None
        if bound is module_name:
            return _noted(cx, node, origin)
        with cx.within(cx.frame_of(module)):
            member = _member(cx, origin, bound)
        return _noted(cx, node, member)
    found = _find(cx, node.name)
    if found is None:
        if node.name in module.refused:
            raise RefusedError
        raise cx.error(
            "unknown-name",
            f"there is no {'type' if is_type else 'name'} `{node.name}`",
            node,
            hint=_hint(cx, node, is_type),
        )
    return _noted(cx, node, found)


def resolve_member(cx: Context, module: Namespace, node: ast.Name) -> Item:
    return _noted(cx, node, _member(cx, module, node))


def peek(cx: Context, callee: ast.Expr) -> Item:
    """The function that a callee names, if it plainly names one. Nothing is reported."""
    found: Item | _Constant = None
    match callee:
        case ast.Name(name):
            binding = cx.frame.find(name)
            found = binding.item if binding else _find(cx, name)
        case ast.Member(ast.Name(base), ast.Name(name)) if not cx.frame.find(base):
            module = cx.frame.module.module(base) if base in cx.frame.module.imported else None
            found = module and _in_module(cx, module, name)
    return found if isinstance(found, Declared | Builtin) else None


def is_known(cx: Context, name: str) -> bool:
    """Whether a name is in scope. Nothing is reported."""
    module = cx.frame.module
    is_declared = cx.frame.find(name) or name in module.imported or name in module.refused
    return bool(is_declared) or _find(cx, name) is not None


def refuse_undeclared_target(cx: Context, node: ast.Name) -> NoReturn:
    """`x = 1` with no `x`. It is taken as declared from here on."""
    hint = suggestion(node.name, _locals(cx)) or (
        f"declare it: `let {node.name} = ...`, or `var {node.name} = ...` if it will change"
    )
    cx.bind(node, None, "refused")
    raise cx.error("unknown-name", f"there is no variable `{node.name}`", node, hint=hint)


def library_function(cx: Context, name: str) -> Declared:
    found = _in_module(cx, modules.math(), name)
    assert isinstance(found, Declared)
    return found


def _find(cx: Context, name: str) -> Item | _Constant:
    module = cx.frame.module
    if name in module.definitions or name in module.imported or name in module.refused:
        return _in_module(cx, module, name)
    if name.startswith("_"):
        if not module.is_library:
            return None
        flags = {
            "_FAST": cx.builder.fast,
            "_APPROXIMATE": cx.builder.fast and cx.machine.approximates,
            "_GPU": cx.machine.is_gpu,
            "_DEVICE_SCOPE": cx.place.scope is Scope.DEVICE,
            "_LANE_SCOPE": cx.place.scope is Scope.LANE,
        }
        return truth(flags[name]) if name in flags else cx.builtins.get(name)
    return ELEMS.get(name) or _predefined(cx, name) or _in_module(cx, modules.math(), name)


def _predefined(cx: Context, name: str) -> Item:
    return CONSTANTS.get(name) or cx.builtins.get(name)


def _in_module(cx: Context, module: Namespace, name: str) -> Item | _Constant:
    if name in module.refused:
        return None
    if node := module.definitions.get(name):
        if isinstance(node, ast.Const | ast.Alias):
            return _Constant(module, node)
        callee = module.callees[node] if isinstance(node, ast.Struct) else node
        return Declared(module.home_of(callee), callee)
    if name in module.imported:
        module_name, bound = module.imported[name]
        origin = module.module(module_name.name)
        return origin if bound is module_name or origin is None else _in_module(cx, origin, name)
    return _predefined(cx, name) if name in _ALSO_IN_MATH and module is modules.math() else None


def _member(cx: Context, module: Namespace, node: ast.Name) -> Item | _Constant:
    name = node.name
    if name.startswith("_") and name in module.definitions:
        message = f"`{name}` is private to `{module.name}`"
        raise cx.error(
            "private-name", message, node, hint="a name that starts with `_` is not exported"
        )
    is_own = name in module.definitions or module is modules.math()
    if is_own and (found := _in_module(cx, module, name)) is not None:
        return found
    if name in module.refused:
        raise RefusedError
    hint = suggestion(name, module.exported())
    if _predefined(cx, name) or name in modules.math().exported():
        hint = f"`{name}` is always in scope"
    raise cx.error("unknown-name", f"`{module.name}` has no `{name}`", node, hint=hint)


def _noted(cx: Context, node: ast.Name, found: Item | _Constant) -> Item:
    """The item for what a lookup found, which the language server hears of."""
    definition = None
    if isinstance(found, _Constant):
        module, declaration = found.module, found.node
        if isinstance(declaration, ast.Const):
            definition, found = declaration, constants.declared(cx, module, declaration, node)
        else:
            if cx.recorder:
                cx.recorder.named_type(node, declaration)
            with cx.within(cx.frame_of(module)):
                found = types.aliased(cx, declaration)
    if cx.recorder:
        cx.recorder.declared(node, found, definition)
    if definition and cx.place.keeps_digits and not cx.frame.module.is_library:
        found = precision.in_full(found)
    precision.note_use(cx, found)
    return found


def _locals(cx: Context) -> Iterator[str]:
    for scope in cx.frame.scopes:
        yield from scope


def _hint(cx: Context, node: ast.Name, is_type: bool) -> str:
    name, module = node.name, cx.frame.module
    if len(cx.diagnostics) > _MOST_HINTS:
        return ""
    if name in newcomers.NAMES:
        return newcomers.NAMES[name]
    if (
        node.span.source.text[: node.span.start].rstrip(" ").endswith("//")
        and name.islower()
        and len(name) > 2
    ):
        return suggestion(name, _locals(cx)) or "`//` divides; a comment starts with `#`"
    if name in cx.frame.ended:
        return f"`{name}` ends with its block; to keep a value, declare `var {name}` before that"
    if is_type and name[0].isupper() and len(name) <= 2:
        return f"declare it as a generic, as in `[{name}: float]`"
    for each in modules.library_names():
        found = modules.library(each)
        if name == each:
            return f"add `import {name}`"
        if found and name in found.exported():
            return f"add `from {each} import {name}`"
    public = [each for each in cx.builtins if not each.startswith("_")]
    known = [
        *ELEMS,
        *CONSTANTS,
        *public,
        *modules.math().exported(),
        *module.definitions,
        *module.imported,
        *_locals(cx),
    ]
    nearest = (
        suggestion(name, ELEMS if is_type else known)
        if len(name) > 1 or name.swapcase() in known
        else ""
    )
    if not nearest and name[0].isupper() and not is_type:
        return "a dimension must appear in the shape of a parameter"
    return nearest
