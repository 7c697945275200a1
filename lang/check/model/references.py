"""What each name in a file stands for, for the language server."""

from __future__ import annotations

from dataclasses import dataclass

from klc.lang.check.model.builtin import Builtin
from klc.lang.check.model.context import Binding
from klc.lang.check.model.items import Declared, Item
from klc.lang.check.model.modules import Namespace
from klc.lang.check.model.wording import header_text, type_text
from klc.lang.elements import Elem
from klc.lang.source import Source, Span
from klc.lang.syntax import ast


@dataclass(frozen=True)
class Reference:
    """One appearance of a name, with what it stands for."""

    use: Span
    """Where the name is used, or bound."""
    definition: Span | None
    type_text: str
    """Such as `let row: f32[N]`, or a function's header. A generic shows one of its types."""
    doc: str


class Recorder:
    """Collects the references in one file while it is checked."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.references: dict[int, Reference] = {}
        """By where the use starts. The first record of each is kept."""

    def local(self, use: ast.Name, binding: Binding) -> None:
        item = binding.item
        if isinstance(item, Declared) and binding.role == "let":
            self.declared(use, item, None)
            return
        what = f" = {item}" if isinstance(item, Elem) else f": {type_text(item)}"
        self._add(use, binding.name.span, f"{binding.role} {use.name}{what}", "")

    def named_type(self, use: ast.Name, definition: ast.Alias | ast.Struct) -> None:
        self._add(use, definition.name.span, definition.span.text, definition.doc)

    def field(self, use: ast.Name, definition: ast.Parameter, item: Item) -> None:
        self._add(use, definition.name.span, f"{use.name}: {type_text(item)}", "")

    def declared(self, use: ast.Name, item: Item, definition: ast.Const | None) -> None:
        match item:
            case _ if definition:
                self._add(
                    use,
                    definition.name.span,
                    f"const {use.name}: {type_text(item)}",
                    definition.doc,
                )
            case Declared(node=node):
                self._add(use, node.name.span, header_text(node), node.doc)
            case Builtin():
                self._add(use, None, f"fn {item.parameters.usage}", item.doc)
            case Namespace():
                self._add(use, Span(item.source, 0, 0), f"import {item.name}", "")
            case Elem():
                self._add(use, None, str(item), "An element type. Called, it casts.")
            case _:
                self._add(use, None, f"const {use.name}: {type_text(item)}", "")

    def _add(self, use: ast.Name, definition: Span | None, text: str, doc: str) -> None:
        if use.span.source is self._source:
            self.references.setdefault(use.span.start, Reference(use.span, definition, text, doc))
