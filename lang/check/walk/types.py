"""Written types: what they resolve to, and making a value fit one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from klc.lang.check.model import expansion, patterns
from klc.lang.check.model.context import Context, Frame, RefusedError
from klc.lang.check.model.items import (
    Item,
    NamedType,
    Operand,
    Record,
    ScalarOperand,
    grouped_like,
    shape_of,
    struct_of,
)
from klc.lang.check.model.wording import described, shape_text
from klc.lang.check.operands import integers, tensors, views
from klc.lang.check.walk import expressions, generics, names
from klc.lang.elements import ELEMS, Elem, plain, real, wide
from klc.lang.ir.ops import Index
from klc.lang.phrases import listed
from klc.lang.syntax import ast

CLASSES = {
    "float": (Elem.F16, Elem.BF16, Elem.F32, Elem.F64),
    "int": tuple(elem for elem in Elem if elem.is_int),
    "complex": (Elem.C64, Elem.C128),
    "any": tuple(elem for elem in Elem if not (elem.is_atomic or elem.is_complex)),
}
CLASSES["number"] = CLASSES["float"] + CLASSES["int"]

ANY_VALUE = "_Value"
"""In the library, the type of a parameter that takes its argument as it is."""


@dataclass(frozen=True)
class Shaped:
    """A tensor's type, or with no axes a scalar's."""

    elem: Elem
    shape: Index = ()


ResolvedType: TypeAlias = "Shaped | tuple[ResolvedType, ...]"


def leaf_types(node: ast.Type) -> Iterator[ast.Type]:
    if isinstance(node, ast.TupleType):
        for item in node.items:
            yield from leaf_types(item)
    else:
        yield node


def takes_anything(frame: Frame, node: ast.Type) -> bool:
    """Whether this is the library's type for an argument that is taken as it is."""
    return isinstance(node, ast.Name) and node.name == ANY_VALUE and frame.module.is_library


def element(cx: Context, node: ast.Type, may_be_atomic: bool = False) -> Elem:
    """The element of a scalar or tensor type."""
    match node:
        case ast.Name():
            return named_element(cx, node)
        case ast.Member():
            return as_element(cx, expressions.reference(cx, node), node)
        case ast.Quoted(inner) if isinstance(inner, ast.Type):
            with cx.within(expressions.frame_of_quoted(cx, node)):
                return element(cx, inner)
        case ast.TensorType() if not isinstance(node.element, ast.TensorType):
            return element(cx, node.element, may_be_atomic)
        case ast.DerivedType() if not isinstance(node.element, ast.TensorType):
            return (wide if node.function == "wide" else real)(element(cx, node.element))
        case ast.AtomicType() if not isinstance(node.element, ast.TensorType):
            return _atomic(cx, node, may_be_atomic)
        case ast.Unexpanded():
            raise cx.error(node.code, node.message, node, hint=node.hint)
        case ast.Invalid():
            raise RefusedError
    hint = "a tensor is written `f32[M, N]`, and holds neither tensors nor tuples"
    if isinstance(node, ast.RecordType):
        hint = "a tensor holds no records: give the record tensors as fields"
    elif isinstance(node, ast.FunctionType):
        hint = "only a function's parameter can be a function"
    raise cx.error("type-mismatch", "an element type is needed here", node, hint=hint)


def named_element(cx: Context, node: ast.Name) -> Elem:
    module = cx.frame.module
    is_own = (
        cx.frame.find(node.name) or node.name in module.definitions or node.name in module.imported
    )
    if node.name in CLASSES and not is_own:
        example = {"int": "i32", "complex": "c64"}.get(node.name, "f32")
        hint = f"write a type such as `{example}`, or declare a generic: `[T: {node.name}]`"
        message = f"`{node.name}` is a class of types, not a type"
        raise cx.error("type-mismatch", message, node, hint=hint)
    return as_element(cx, names.resolve(cx, node, is_type=True), node)


def as_element(cx: Context, item: Item, at: ast.Node) -> Elem:
    if isinstance(item, Elem):
        return item
    raise cx.error(
        "type-mismatch", f"a type such as `f32` is needed here, not {described(item)}", at
    )


def _atomic(cx: Context, node: ast.AtomicType, is_allowed: bool) -> Elem:
    if not is_allowed:
        hint = "only a result, a `mut` parameter or a `var` can be atomic"
        raise cx.error("bad-atomic", "nothing could update this atomically", node, hint=hint)
    inner = element(cx, node.element)
    if f"atomic[{inner}]" not in ELEMS:
        hint = f"choose from {listed((plain(e) for e in Elem if e.is_atomic), 'and')}"
        raise cx.error("bad-atomic", f"there is no `atomic[{inner}]`", node, hint=hint)
    return ELEMS[f"atomic[{inner}]"]


def extents(cx: Context, node: ast.TensorType) -> Index:
    """The shape of a tensor type, with `*B` as one axis."""
    nodes = (node.batch, *node.shape) if node.batch else node.shape
    items = expressions.values(cx, nodes)
    shape = tuple(integers.extent(cx, *pair) for pair in zip(items, nodes, strict=True))
    integers.require_shape(cx, shape, node)
    return shape


def resolve(cx: Context, node: ast.Type, may_be_atomic: bool = False) -> ResolvedType:
    """The type that a written one stands for here."""
    match node:
        case ast.TupleType():
            return grouped_like(node, [resolve(cx, item, may_be_atomic) for item in node.items])
        case ast.TensorType():
            return Shaped(element(cx, node, may_be_atomic), extents(cx, node))
    return Shaped(element(cx, node, may_be_atomic))


def annotated(cx: Context, node: ast.Type) -> ast.Type:
    """A type that is written outside a header, which nothing has expanded yet."""
    return expansion.of_type(cx.frame.module, node, cx.frame.find)


def aliased(cx: Context, node: ast.Alias) -> Elem | NamedType:
    """What the name of a `type` is in an expression. Reports what is wrong with its definition."""
    written = annotated(cx, node.name)
    is_class = isinstance(written, ast.Quoted) and written.inner.span.text in CLASSES
    if len(node.choices) > 1 or is_class:
        choices = expansion.choices(cx.frame.module, [node.name])
        generics.allowed(cx, ast.TypeParameter(node.name, choices, span=node.span))
    elif not isinstance(written, ast.FunctionType):
        with cx.apart():
            match resolve(cx, written, may_be_atomic=True):
                case Shaped(elem, ()) if not elem.is_atomic:
                    return elem
    return NamedType(node.name.name)


def spelled(declared: ResolvedType) -> str:
    if isinstance(declared, Record):
        return declared.struct.name.name
    if isinstance(declared, tuple):
        return f"({', '.join(map(spelled, declared))})"
    return f"{declared.elem}{shape_text(declared.shape) if declared.shape else ''}"


def conform(
    cx: Context, item: Item, declared: ResolvedType, at: ast.Node, stretches: bool = False
) -> Item:
    """`item` as a value of the declared type. If it `stretches`, it may broadcast to the shape."""
    if (
        isinstance(declared, tuple)
        and isinstance(item, tuple)
        and len(item) == len(declared)
        and struct_of(item) is struct_of(declared)
    ):
        nodes = patterns.item_nodes(at, len(item))
        parts = zip(item, declared, nodes, strict=True)
        return grouped_like(item, [conform(cx, *part, stretches) for part in parts])
    if isinstance(declared, tuple) or not isinstance(item, Operand):
        message = f"`{spelled(declared)}` is needed here, not {described(item)}"
        raise cx.error("type-mismatch", message, at)
    shape = shape_of(item)
    may_stretch = stretches and len(shape) <= len(declared.shape)
    if not (may_stretch or tensors.same_shape(cx, shape, declared.shape)):
        message = f"`{spelled(declared)}` is needed here, not {described(item)}"
        raise cx.error("shape-mismatch", message, at)
    tensors.require_stretches(cx, shape, declared.shape, at)
    typed = tensors.retyped(cx, item, plain(declared.elem), at)
    if isinstance(typed, ScalarOperand):
        return tensors.filled(cx, declared.shape, typed, at)
    return views.stretched(typed, declared.shape)


def default_float(cx: Context, signature: Iterable[ast.Type]) -> Elem:
    """The type of a float with nothing to adapt to, in a declaration with these types."""
    leaves = [
        leaf
        for written in signature
        for node in (written.children() if isinstance(written, ast.FunctionType) else [written])
        if isinstance(node, ast.Type)
        for leaf in leaf_types(node)
        if not takes_anything(cx.frame, leaf)
    ]
    elems = [plain(element(cx, leaf, may_be_atomic=True)) for leaf in leaves]
    elems += [b.item for b in cx.frame.header.values() if isinstance(b.item, Elem)]
    elems += [cx.frame.closure.default_float] if cx.frame.closure else []
    keeps_digits = cx.place.keeps_digits and not cx.frame.module.is_library
    return Elem.F64 if Elem.F64 in map(real, elems) or keeps_digits else Elem.F32
