"""A loaded program: its sources, its signatures, and any code that came with it.

Signatures are cached on disk beside a note of how each import resolved. While those still
resolve alike, loading parses nothing.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from klc.compiler.abi.build import COMPILING
from klc.compiler.abi.variant import Variant
from klc.lang.errors import CompileError
from klc.lang.imports import Resolver, read_source, search_path, source_from_text
from klc.lang.signature import Signature
from klc.lang.source import Source
from klc.runtime import cache
from klc.runtime.code import codec
from klc.runtime.code.sources import Bundle

if TYPE_CHECKING:
    from klc.lang.program import Program

Folders = Iterable[str | os.PathLike[str]]


@dataclass(frozen=True, eq=False, repr=False)
class Unit:
    bundle: Bundle
    signatures: Mapping[str, Signature]
    tests: Mapping[str, Signature]
    prebuilt: Mapping[str, Sequence[Variant]] = field(default_factory=dict)
    """Variants from a `.klm`, under `klc.runtime.code.variants.request_key`."""

    @cached_property
    def program(self) -> Program:
        from klc.lang.program import Program

        return Program(self.bundle.root, self.bundle.resolve)

    def signature(self, name: str) -> Signature:
        """That of a kernel, a test or a `gradient_key`. The last may raise `CompileError`."""
        if declared := self.signatures.get(name) or self.tests.get(name):
            return declared
        key = cache.digest("gradient", self.bundle.fingerprint, name)
        entry = cache.cached(key, lambda: codec.encode(self.program.gradient(name)))
        gradient: Signature = codec.decode(entry)
        return gradient

    def __reduce__(self) -> tuple[object, ...]:
        return unit_from_bundle, (self.bundle,)


def open_unit(path: str | os.PathLike[str], include_dirs: Folders = ()) -> Unit:
    """The `.kl` or `.klm` file at `path`."""
    if Path(path).suffix == ".klm":
        from klc.runtime.code.klm import read_module

        return read_module(path)
    return checked_unit(read_source(path), _resolver(include_dirs))


def unit_from_text(text: str, path: str = "<source>", include_dirs: Folders = ()) -> Unit:
    return checked_unit(source_from_text(text, path), _resolver(include_dirs))


_from_bundles: WeakValueDictionary[str, Unit] = WeakValueDictionary()


def unit_from_bundle(bundle: Bundle) -> Unit:
    if (unit := _from_bundles.get(bundle.fingerprint)) is None:
        unit = _from_bundles[bundle.fingerprint] = checked_unit(bundle.root, bundle.resolve)
    return unit


def checked_unit(root: Source, resolver: Resolver) -> Unit:
    """Raises `CompileError` if the program has errors."""
    key = cache.digest("signatures", root.path, root.text)
    for entry in cache.read(key):
        links, signatures, tests = codec.decode(entry)
        if (bundle := _resolved_alike(root, resolver, links)) is not None:
            return Unit(bundle, dict(signatures), dict(tests))

    with COMPILING:
        # Under the lock too: a child forked during an import would wait for it for ever.
        from klc.lang.program import Program

        program = Program(root, resolver)
        diagnostics = program.check(every_type=False)
    if errors := [found for found in diagnostics if found.severity == "error"]:
        raise CompileError(errors)
    links = [(*link, _identity(found)) for link, found in program.imports.items()]
    summary = (links, list(program.signatures.items()), list(program.tests.items()))
    cache.write(key, codec.encode(summary))
    unit = Unit(Bundle.of(root, program.imports), dict(program.signatures), dict(program.tests))
    vars(unit)["program"] = program
    return unit


def _resolver(include_dirs: Folders) -> Resolver:
    # Text is iterable too, and would be searched letter by letter.
    if isinstance(include_dirs, str | os.PathLike):
        return search_path([include_dirs])
    return search_path(include_dirs)


def _resolved_alike(
    root: Source, resolver: Resolver, links: Iterable[tuple[str, str, str]]
) -> Bundle | None:
    """The bundle of `root`, if every import still finds the file that `links` recorded."""
    imports = {}
    for importer, name, identity in links:
        # A resolver goes by the importer's path alone.
        found = resolver(Source(importer, ""), name)
        if found is None or _identity(found) != identity:
            return None
        imports[importer, name] = found
    return Bundle.of(root, imports)


def _identity(source: Source) -> str:
    return cache.digest(source.path, source.text)
