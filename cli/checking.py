"""The commands that only read source: `check`, `explain`, `fmt` and `lsp`."""

from __future__ import annotations

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from klc.cli.errors import DataError, UsageError
from klc.cli.options import Includes, Paths, source_files, source_of
from klc.cli.terminal import FAULT, show, show_markdown, tell, tell_diagnostics, tell_error
from klc.cli.writing import rewrite
from klc.lang.diagnostics import Diagnostic
from klc.lang.errors import CompileError
from klc.lang.phrases import counted

JSON_FIELDS = ("severity", "code", "message", "file", "line", "column")


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


def check(
    paths: Paths,
    style: Annotated[
        Format, typer.Option("--format", help="json prints a list on standard output.")
    ] = Format.TEXT,
    includes: Includes = None,
) -> None:
    """Report every error, for every type that a generic allows.

    Examples:
        klc check softmax.kl
        klc check samples --format json
    """
    from klc.compiler.schedule.vocabulary import review
    from klc.lang.imports import search_path
    from klc.lang.program import Program

    # A module that several of the files import is reported once.
    found: dict[Diagnostic, None] = {}
    unreadable = False
    for file in source_files(paths):
        try:
            program = Program(source_of(file), search_path(includes or ()))
            found |= dict.fromkeys(program.check(review=review))
        except CompileError as error:
            found |= dict.fromkeys(error.diagnostics)
        except OSError as error:
            tell_error(error)
            unreadable = True

    errors = sum(diagnostic.severity == "error" for diagnostic in found)
    if style is Format.JSON:
        print(json.dumps([{name: getattr(d, name) for name in JSON_FIELDS} for d in found]))
    elif found:
        tell_diagnostics(found)
        tell(f"{counted(errors, 'error')}, {counted(len(found) - errors, 'warning')}")
    if errors or unreadable:
        raise typer.Exit(FAULT)


def _codes() -> list[str]:
    from klc.lang.explain import codes

    return list(codes())


def explain(
    code: Annotated[
        str | None,
        typer.Argument(metavar="CODE", help="Leave it out to list them.", autocompletion=_codes),
    ] = None,
) -> None:
    """Show the cause of a diagnostic, a failing example and its cure.

    Examples:
        klc explain data-race
    """
    from difflib import get_close_matches

    from klc.lang.explain import explanation

    if code is None:
        show("\n".join(_codes()))
    elif text := explanation(code):
        show_markdown(text)
    else:
        near = get_close_matches(code, _codes(), 1)
        cure = f"did you mean `{near[0]}`?" if near else "`klc explain` lists them"
        raise UsageError(f"there is no diagnostic `{code}`; {cure}")


def fmt(
    paths: Paths,
    only_check: Annotated[
        bool, typer.Option("--check", help="Change nothing; fail if a file is not formatted.")
    ] = False,
) -> None:
    """Format source files in place.

    Examples:
        klc fmt softmax.kl
        klc fmt --check samples
    """
    failed = False
    for file in source_files(paths):
        try:
            if _format(file, write=not only_check):
                show(f"{file} is not formatted" if only_check else f"formatted {file}")
                failed |= only_check
        except (CompileError, OSError) as error:
            tell_error(error)
            failed = True
    if failed:
        raise typer.Exit(FAULT)


def _format(file: Path, *, write: bool) -> bool:
    """Whether the file differs from its formatted text. Its kind of line ending does not count."""
    from klc.lang.syntax.formatter import format_source

    source = source_of(file)
    text = format_source(source)
    if write and text != source.text:
        rewrite(file, text.encode())
    return text != source.text


def lsp(
    # Some editors pass this to every server.
    stdio: Annotated[bool, typer.Option("--stdio", hidden=True)] = False,
) -> None:
    """Serve an editor over standard input and output."""
    from importlib.util import find_spec

    if not find_spec("pygls"):
        raise DataError("the language server needs pygls; run `pip install pygls`")
    from klc.cli.lsp import serve

    serve()
