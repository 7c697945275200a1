"""How messages speak of items, shapes and pieces of source."""

from __future__ import annotations

from collections.abc import Iterable

from klc.lang.check.model.derived import DerivedKernel
from klc.lang.check.model.items import (
    Declared,
    ElemKind,
    Item,
    PaletteEntry,
    Record,
    Scalar,
    Tensor,
    Untyped,
    UntypedKind,
    Variable,
)
from klc.lang.elements import Elem
from klc.lang.ir.ops import Index, Opcode
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import Value
from klc.lang.syntax import ast

_LONGEST_QUOTE = 40


def source_text(node: ast.Node) -> str:
    """A node's text on one line, cut short if it is long."""
    if isinstance(node, ast.TupleItem) and node.span is node.base.span:
        # Nobody wrote it: it stands for one item of a tuple that was written whole.
        base = source_text(node.base)
        return (
            f"({base}).{node.position}"
            if isinstance(node.base, ast.Conditional)
            else f"{base}.{node.position}"
        )
    text = " ".join(node.span.text.split())
    return text if len(text) <= _LONGEST_QUOTE else f"{text[: _LONGEST_QUOTE - 3]}..."


def extent_text(extent: Poly) -> str:
    def atom_text(value: Value) -> str:
        needs_brackets = extent.atom is not value and not value.name and " " in value.spelling
        return f"({value.spelling})" if needs_brackets else _value_name(value)

    return extent.spelled(atom_text)


def namesake_hint(a: Poly, b: Poly) -> str:
    """A hint for two different extents that read alike, or nothing if they do not."""
    if (text := extent_text(a)) != extent_text(b):
        return ""
    return f"`{text}` is computed twice, and may differ: name one with `let`, and use it for both"


def shape_text(shape: Index) -> str:
    return f"[{', '.join(map(extent_text, shape))}]"


def type_text(item: Item) -> str:
    """The type of a value, as a signature would spell it."""
    match item:
        case Scalar() | Untyped() | PaletteEntry():
            return _kind_text(item.kind)
        case Variable():
            return str(item.elem)
        case Tensor():
            elem = f"atomic[{item.elem}]" if item.is_atomic else _kind_text(item.kind)
            return elem + shape_text(item.shape) if item.shape else elem
        case Record():
            fields = (
                f"{name}: {type_text(part)}" for name, part in zip(item.names, item, strict=True)
            )
            return f"{item.struct.name.name} {{ {', '.join(fields)} }}"
        case tuple():
            return f"({', '.join(map(type_text, item))})"
    return described(item)


def described(item: Item) -> str:
    """A noun phrase for any item."""
    match item:
        case Untyped() | PaletteEntry():
            return f"{'an' if item.kind is UntypedKind.INT else 'a'} {item.kind.value} constant"
        case Scalar() | Variable():
            return f"`{type_text(item)}`"
        case Tensor():
            return f"the tensor `{type_text(item)}`"
        case tuple():
            return f"the {'record' if isinstance(item, Record) else 'tuple'} `{type_text(item)}`"
        case Elem():
            return f"the type `{item}`"
        case str():
            return "text"
        case Declared(node=ast.Constructor(name)):
            return f"the type `{name.name}`"
        case Declared(node=node):
            return (
                f"the {'kernel' if isinstance(node, ast.Kernel) else 'function'} `{node.name.name}`"
            )
        case None:
            return "a call that gives nothing"
    return item.description


def suggestion(name: str, known: Iterable[str]) -> str:
    """A hint that names the likeliest intended spelling, or nothing."""
    import difflib

    by_folded = {candidate.lower(): candidate for candidate in known}
    shuffled = [each for each in by_folded if sorted(each) == sorted(name.lower())]
    nearest = difflib.get_close_matches(name.lower(), by_folded, n=1, cutoff=0.7) or shuffled
    return f"did you mean `{by_folded[nearest[0]]}`?" if nearest else ""


def _kind_text(kind: ElemKind) -> str:
    return f"{{{kind.value}}}" if isinstance(kind, UntypedKind) else str(kind)


def _value_name(value: Value) -> str:
    op = value.definition
    if value.name or value.spelling:
        return value.name or value.spelling
    if op is None:
        return "?" if value.constant is None else str(value.constant)
    operands = [
        extent_text(Poly.of(arg)) if arg.poly is not None else _value_name(arg)
        for arg in op.args
        if arg.name or arg.spelling or arg.poly is not None or arg.definition is None
    ]
    if len(operands) < len(op.args):
        return "?"
    return operands[0] if op.opcode is Opcode.CAST else f"{op.opcode.value}({', '.join(operands)})"


def header_text(node: ast.Function | ast.Kernel | ast.Test) -> str:
    """A declaration up to its body, on one line."""
    if isinstance(node, DerivedKernel):
        return node.source.text
    written = node.span.source.text[node.span.start : node.body.span.start]
    if isinstance(node, ast.Test):
        return written.strip()
    text = " ".join(
        word for line in written.splitlines() for word in line.partition("#")[0].split()
    )
    for loose, tight in (
        ("( ", "("),
        ("[ ", "["),
        (", )", ")"),
        (", ]", "]"),
        (" )", ")"),
        (" ]", "]"),
    ):
        text = text.replace(loose, tight)
    return text
