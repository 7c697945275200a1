"""Prints a syntax tree, for `klc compile --emit ast`."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction

from klc.lang.syntax import ast


def dump(module: ast.Module) -> str:
    """One node a line, indented under its parent. Layout and spans leave no trace."""
    return "".join(f"{line}\n" for line in _lines(module, "", ""))


def _lines(node: ast.Node, indent: str, role: str) -> Iterator[str]:
    words = [f"{indent}{role}{type(node).__name__}"]
    children = []
    for name, part in node.parts().items():
        items = part if isinstance(part, tuple) else (part,)
        if items and isinstance(items[0], ast.Node):
            children += [(name, item) for item in items]
        elif isinstance(part, Fraction):
            words.append(f"{name}={part}")
        elif part not in (None, (), ""):
            words.append(f"{name}={part!r}")
    yield " ".join(words)
    for name, child in children:
        yield from _lines(child, indent + "  ", f"{name}: ")
