"""Replaces the names of `type`s and `struct`s in a written type by what they stand for.

The rest of the checker then meets only elements, tensors and tuples. A record's type is a tuple's
that knows its `struct`, and a `struct`'s name, when called, is a function that returns its fields.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import TYPE_CHECKING, Any

from klc.lang.check.model import limits
from klc.lang.check.model.items import Callee
from klc.lang.phrases import listed
from klc.lang.syntax import ast

if TYPE_CHECKING:
    from klc.lang.check.model.modules import Namespace

_Named = ast.Alias | ast.Struct
_MOST_PARTS = 8 * limits.TUPLE_ITEMS


def of_type(module: Namespace, node: ast.Type, is_local: Callable[[str], object]) -> ast.Type:
    """A type that is written where the names that `is_local` hide the file's."""
    try:
        return _TypeExpander(module, is_local).type(node)
    except _ExpansionError as error:
        return error.node


def of_header(module: Namespace, node: Callee, is_local: Callable[[str], object]) -> Callee:
    """A function or a kernel, with each type in its header expanded."""
    own = {each.name.name for each in (*node.generics, *node.parameters)}

    def expanded(written: ast.Type) -> ast.Type:
        return of_type(module, written, lambda name: name in own or is_local(name))

    def typed(parameters: Sequence[ast.Parameter]) -> tuple[ast.Parameter, ...]:
        return tuple(replace(each, type=expanded(each.type)) for each in parameters)

    generics, parameters = _bounded(module, node.generics), typed(node.parameters)
    node = replace(node, generics=generics, parameters=parameters)
    if isinstance(node, ast.Kernel):
        return replace(node, results=typed(node.results))
    return replace(node, result=node.result and expanded(node.result))


def callee(module: Namespace, node: Callee | ast.Struct) -> Callee:
    """What a call runs, for a declaration at the top of a file."""
    if isinstance(node, ast.Struct):
        return _constructor(module, node)
    return of_header(module, node, lambda _: False)


def choices(module: Namespace, written: Sequence[ast.Type]) -> tuple[ast.Type, ...]:
    """The classes and the element types that a generic's bound lists."""
    try:
        expander = _TypeExpander(module, lambda _: False)
        return tuple(choice for each in written for choice in expander.choices(each))
    except _ExpansionError as error:
        return (error.node,)


def _bounded(module: Namespace, generics: Sequence[ast.Generic]) -> tuple[ast.Generic, ...]:
    return tuple(
        replace(each, choices=choices(module, each.choices))
        if isinstance(each, ast.TypeParameter)
        else each
        for each in generics
    )


def _constructor(module: Namespace, node: ast.Struct) -> ast.Function:
    own = {each.name.name: each.name for each in node.generics}
    expander = _TypeExpander(module, lambda _: False, own, (node,))
    parameters = []
    for each in node.fields.items:
        try:
            parameters.append(replace(each, type=expander.type(each.type)))
        except _ExpansionError as error:
            parameters.append(replace(each, type=error.node))
    end = replace(node.span, start=node.span.end)
    record = ast.RecordLiteral(tuple(each.name for each in parameters), node, span=node.name.span)
    body = ast.Block((ast.Return(record, span=end),), span=end)
    generics = _bounded(module, node.generics)
    return ast.Constructor(
        node.name, generics, tuple(parameters), None, body, doc=node.doc, span=node.span
    )


class _ExpansionError(Exception):
    def __init__(self, code: str, message: str, at: ast.Node, hint: str = "") -> None:
        self.node = ast.Unexpanded(code=code, message=message, hint=hint, span=at.span)


@dataclass(frozen=True)
class _TypeExpander:
    module: Namespace
    is_local: Callable[[str], object]
    generics: Mapping[str, ast.Node] = field(default_factory=dict)
    """Inside a `struct`, what stands for each of its generics, expanded already."""
    inside: tuple[_Named, ...] = ()
    """The definitions that are being expanded, outermost first."""
    parts: Iterator[int] = field(default_factory=count)

    def type(self, node: ast.Type) -> ast.Type:
        if next(self.parts) > _MOST_PARTS:
            message = f"this type has more than {_MOST_PARTS:,} parts"
            raise _ExpansionError("program-limit", message, node, "use a tensor")
        match node:
            case ast.Name(name) if name in self.generics:
                given = self.generics[name]
                return given if isinstance(given, ast.Type) else self._quoted(node)
            case ast.Name() | ast.Member():
                return self._named(node, (), node)
            case ast.GenericType(base, arguments):
                return self._named(base, arguments, node)
            case ast.TensorType(base, None, extents) if self._takes_generics(base):
                unnamed = [ast.Argument(None, each, span=each.span) for each in extents]
                return self._named(base, unnamed, node)
            case ast.TensorType():
                shape = tuple(map(self._expression, node.shape))
                return replace(node, element=self.type(node.element), shape=shape)
            case ast.DerivedType() | ast.AtomicType():
                return replace(node, element=self.type(node.element))
            case ast.RecordType():
                return node
            case ast.TupleType():
                return replace(node, items=tuple(map(self.type, node.items)))
            case ast.FunctionType(tuple() as parameters, result):
                parameters = tuple(map(self.type, parameters))
                return replace(node, parameters=parameters, result=result and self.type(result))
        return node

    def choices(self, node: ast.Type) -> Iterator[ast.Type]:
        match self._definition(node):
            case module, ast.Alias() as alias:
                inner = self._entered(module, alias, {}, node)
                for found in (found for each in alias.choices for found in inner.choices(each)):
                    yield found if isinstance(found, ast.Name) else replace(found, span=node.span)
            case _:
                expanded = self.type(node)
                yield node if isinstance(node, ast.Name) else expanded

    def _definition(self, node: ast.Type) -> tuple[Namespace, _Named] | None:
        """The `type` or `struct` that `node` names, if it names one, and its file."""
        module: Namespace | None = self.module
        match node:
            case ast.Name(name) if not (self.is_local(name) or name in self.generics):
                origin, bound = self.module.imported.get(name, (None, None))
                if origin is not None and origin is not bound:
                    module = self.module.module(origin.name)
            case ast.Member(ast.Name(base), ast.Name(name)) if not self.is_local(base):
                origin, bound = self.module.imported.get(base, (None, None))
                module = self.module.module(base) if origin and origin is bound else None
            case _:
                return None
        if module is None or module.is_library:
            return None
        if not isinstance(found := module.definitions.get(name), _Named):
            return None
        if module is not self.module and name not in module.exported():
            return None
        self.module.type_uses[node if isinstance(node, ast.Name) else node.name] = found
        return module, found

    def _takes_generics(self, node: ast.Type) -> bool:
        found = self._definition(node)
        return found is not None and isinstance(found[1], ast.Struct) and bool(found[1].generics)

    def _named(self, name: ast.Type, arguments: Sequence[ast.Argument], use: ast.Type) -> ast.Type:
        match self._definition(name):
            case module, ast.Struct() as struct:
                inner = self._entered(
                    module, struct, self._given(module, struct, arguments, use), use
                )
                fields = tuple(inner.type(each.type) for each in struct.fields.items)
                return ast.RecordType(fields, struct, span=use.span)
            case _ if arguments:
                message = f"`{name.span.text}` has no generics"
                raise _ExpansionError("bad-generic", message, use, "only a `struct` can have some")
            case module, ast.Alias(choices=[only]) as alias:
                return replace(self._entered(module, alias, {}, use).type(only), span=use.span)
            case _, ast.Alias():
                message = f"`{name.span.text}` is a choice of types, not a type"
                hint = f"declare a generic: `[T: {name.span.text}]`"
                raise _ExpansionError("type-mismatch", message, use, hint)
        return self._quoted(name) if self.inside else name

    def _entered(
        self, module: Namespace, definition: _Named, given: Mapping[str, ast.Node], use: ast.Node
    ) -> _TypeExpander:
        if definition in self.inside:
            message = f"`{definition.name.name}` is defined in terms of itself"
            raise _ExpansionError("recursion", message, use, "a type cannot hold itself")
        if len(self.inside) >= limits.CALL_DEPTH:
            message = f"types are named inside each other more than {limits.CALL_DEPTH} deep"
            raise _ExpansionError("program-limit", message, use)
        return _TypeExpander(module, lambda _: False, given, (*self.inside, definition), self.parts)

    def _given(
        self,
        module: Namespace,
        struct: ast.Struct,
        arguments: Sequence[ast.Argument],
        use: ast.Node,
    ) -> dict[str, ast.Node]:
        """What stands for each of the generics of `struct`."""
        declared = {each.name.name: each for each in struct.generics}
        positions, title = dict(enumerate(declared)), struct.name.name
        given: dict[str, ast.Node] = {}
        for place, argument in enumerate(arguments):
            name = argument.name.name if argument.name else positions.get(place, "")
            if name not in declared or name in given:
                hint = f"its generics are {listed(declared)}, each given once" if declared else ""
                message = f"`{title}` has no place for this"
                raise _ExpansionError("bad-generic", message, argument, hint)
            if isinstance(declared[name], ast.TypeParameter):
                given[name] = self.type(_as_type(argument.value))
            else:
                given[name] = self._expression(argument.value)
        for name, generic in declared.items():
            if name in given:
                continue
            if isinstance(generic, ast.TypeParameter) or generic.default is None:
                hint = f"give it by name: `{title}[{name} = ...]`"
                raise _ExpansionError("bad-generic", f"nothing tells what `{name}` is", use, hint)
            given[name] = self._entered(module, struct, given, use)._expression(generic.default)
        return given

    def _expression(self, node: Any) -> Any:
        """An extent, or any field of a node in one, that means the same wherever it is put."""
        if isinstance(node, tuple):
            return tuple(map(self._expression, node))
        if not (self.inside and isinstance(node, ast.Node)) or isinstance(node, ast.Int):
            return node
        if isinstance(node, ast.Name) and node.name in self.generics:
            return self.generics[node.name]
        names = (each.name for each in ast.walk(node) if isinstance(each, ast.Name))
        if isinstance(node, ast.Expr) and self.generics.keys().isdisjoint(names):
            return self._quoted(node)
        # The name of a member or of an argument is not looked up.
        parts = {key: part for key, part in node.parts().items() if key != "name"}
        return replace(node, **{key: self._expression(part) for key, part in parts.items()})

    def _quoted(self, node: ast.Node) -> ast.Quoted:
        return ast.Quoted(node, self.module, span=node.span)


def _as_type(node: ast.Expr) -> ast.Type:
    """A type that was parsed as an expression."""
    match node:
        case ast.Name() | ast.Member() | ast.Invalid():
            return node
        case ast.Call(ast.Name("wide" | "real" as function), (), [ast.Argument(None, inner)]):
            return ast.DerivedType(function, _as_type(inner), span=node.span)
    raise _ExpansionError("type-mismatch", "a type such as `f32` is needed here", node)
