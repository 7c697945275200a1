"""A root file with all that it imports, cut loose from the file system.

A `Bundle` is what a module is compiled from, long after its files may have changed, and what
travels in a pickle or a `.klm`. The standard library is not part of it: that comes with klc.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from klc.lang.imports import library_source
from klc.lang.source import Source
from klc.runtime.cache import digest

Imports = Mapping[tuple[str, str], Source]
"""Keyed by the importer's path and the name that it imports."""


@dataclass(frozen=True)
class Bundle:
    root: Source
    imports: Imports

    @classmethod
    def of(cls, root: Source, imports: Imports) -> Bundle:
        own = {key: found for key, found in imports.items() if found != library_source(key[1])}
        return cls(root, dict(sorted(own.items(), key=lambda item: item[0])))

    def resolve(self, importer: Source, name: str) -> Source | None:
        return self.imports.get((importer.path, name)) or library_source(name)

    @cached_property
    def sources(self) -> tuple[Source, ...]:
        """Each file once, the root first."""
        return tuple(dict.fromkeys([self.root, *self.imports.values()]))

    @cached_property
    def fingerprint(self) -> str:
        links = [(*key, found.path) for key, found in self.imports.items()]
        return digest([(source.path, source.text) for source in self.sources], links)

    def anonymous(self) -> Bundle:
        """The same program, with paths that tell nothing of the machine that it came from."""
        renamed: dict[str, Source] = {}
        for number, source in enumerate(self.sources):
            name = Path(source.path).name
            taken = any(other.path == name for other in renamed.values())
            renamed[source.path] = Source(f"{number}/{name}" if taken else name, source.text)
        imports = {
            (renamed[importer].path, name): renamed[found.path]
            for (importer, name), found in self.imports.items()
        }
        return Bundle.of(renamed[self.root.path], imports)
