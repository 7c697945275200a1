"""Reads source files, and finds the file that an `import` names."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from klc.lang.diagnostics import Diagnostic, Label
from klc.lang.errors import CompileError
from klc.lang.source import Source, Span

Resolver = Callable[[Source, str], Source | None]
"""Gives the module that a source imports under a name, or None if there is none."""

MAX_SOURCE_BYTES = 4 << 20
LIBRARY_FOLDER = Path(__file__).parent.with_name("stdlib")


def source_from_text(text: str, path: str = "<source>") -> Source:
    """`text` as it would read from a file: no byte-order mark, and plain newlines."""
    return Source(path, text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))


def read_source(path: str | os.PathLike[str]) -> Source:
    """The file at `path`. Raises `OSError`, or `CompileError` if it is not UTF-8 or too large."""
    name = os.fspath(path)
    with Path(name).open("rb") as file:
        data = file.read(MAX_SOURCE_BYTES + 1)
    if len(data) > MAX_SOURCE_BYTES:
        raise CompileError([too_large(name)])
    try:
        return source_from_text(data.decode(), name)
    except UnicodeDecodeError as error:
        offset = len(source_from_text(data[: error.start].decode()).text)
        place = Span(source_from_text(data.decode(errors="replace"), name), offset, offset + 1)
        label = Label(place, f"the byte 0x{data[error.start]:02X} is not valid here")
        fault = Diagnostic("not-utf8", "this file is not UTF-8 text", (label,), "save it as UTF-8")
        raise CompileError([fault]) from None


def too_large(path: str) -> Diagnostic:
    """The refusal of a source of more than `MAX_SOURCE_BYTES`."""
    return Diagnostic(
        "source-limit",
        f"this source is larger than {MAX_SOURCE_BYTES >> 20} MiB",
        (Label(Span(Source(path, ""), 0, 0)),),
        "split it into modules, and pass large tables as arguments",
    )


@cache
def library_source(name: str) -> Source | None:
    """The standard library's module `name`."""
    return _module_in(LIBRARY_FOLDER, name)


def search_path(include_dirs: Iterable[str | os.PathLike[str]] = ()) -> Resolver:
    """Looks beside the importer, then in `include_dirs`, then in the standard library."""
    folders = [Path(folder) for folder in include_dirs]

    def resolve(importer: Source, name: str) -> Source | None:
        home = Path(importer.path).parent
        # The library must mean the same to everyone, and `<source>` has nothing beside it.
        if home != LIBRARY_FOLDER:
            beside = [] if importer.path.startswith("<") else [home]
            for folder in beside + folders:
                if found := _module_in(folder, name):
                    return found
        return library_source(name)

    return resolve


def _module_in(folder: Path, name: str) -> Source | None:
    path = folder / f"{name}.kl"
    # Unlike `Path.is_file`, this does not raise for an overlong name or a closed folder.
    return read_source(path) if os.path.isfile(path) else None  # noqa: PTH113
