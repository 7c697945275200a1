"""Parses a standard-library module one declaration at a time, so a program pays for what it uses.

This relies on the layout that `klc fmt` gives: a line starts with a keyword or `@` exactly when
it starts a declaration or its attribute. The library declares no `type` and no `struct`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from klc.lang.errors import CompileError
from klc.lang.source import Source
from klc.lang.syntax import ast
from klc.lang.syntax.parser import parse

Definition = ast.Const | ast.Alias | ast.Struct | ast.Function | ast.Kernel

_HEAD = re.compile(r"^(?:@.*\n(?:[\s#)].*\n)*)*(const|fn|kernel|import|from|test) (\w*)", re.M)
_RULE = re.compile(r"^@(?:derivative|gradient)\(of = (\w+)\)", re.M)


class Library(Mapping[str, Definition]):
    """The definitions in a formatted module, by name."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._extents: dict[str, tuple[int, int]] = {}
        self._parsed: dict[str, Definition] = {}
        self.rules: dict[str, str] = {}
        """For each name that a `@derivative` or a `@gradient` is of, that rule's own name."""
        imports = []
        heads = list(_HEAD.finditer(source.text))
        ends = [head.start() for head in heads[1:]] + [len(source.text)]
        for head, end in zip(heads, ends, strict=False):
            if head[1] in ("import", "from"):
                declaration = self._parse(head.start(), end)
                assert isinstance(declaration, ast.Import | ast.FromImport)
                imports.append(declaration)
            elif head[1] != "test":
                self._extents[head[2]] = head.start(), end
                self.rules |= dict.fromkeys(_RULE.findall(head[0]), head[2])
        self.imports = tuple(imports)

    def __getitem__(self, name: str) -> Definition:
        if name not in self._parsed:
            declaration = self._parse(*self._extents[name])
            assert isinstance(declaration, Definition)
            self._parsed[name] = declaration
        return self._parsed[name]

    def __contains__(self, name: object) -> bool:
        return name in self._extents

    def __iter__(self) -> Iterator[str]:
        return iter(self._extents)

    def __len__(self) -> int:
        return len(self._extents)

    def _parse(self, start: int, end: int) -> ast.Decl:
        module, diagnostics = parse(self.source, start, end)
        if diagnostics:
            raise CompileError(diagnostics)
        return module.declarations[0]
