"""Messages, tables and progress for people to read. Text is never taken for markup."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from klc.cli.errors import UsageError
from klc.lang.diagnostics import Diagnostic
from klc.lang.errors import CompileError, CompileWarning, Error
from klc.lang.render import printable, render

FAULT = 1
WRONG_USAGE = 2
INTERRUPTED = 130


def _console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        # Whatever reads a pipe wants whole lines.
        console.width = 10_000
    return console


def _sanitised(part: str | Text) -> str | Text:
    """Plain strings may hold a user's text, and in it characters that a terminal would obey."""
    return part if isinstance(part, Text) else "\n".join(map(printable, part.split("\n")))


def line_width() -> int:
    """Of standard output."""
    return _console().width


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.4g} s"
    return f"{seconds * 1e3:.4g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.4g} us"


def show(*parts: str | Text) -> None:
    """One line on standard output."""
    _console().print(*map(_sanitised, parts), soft_wrap=True)


def show_markdown(text: str) -> None:
    from rich.markdown import Markdown

    console = _console()
    console.print(Markdown(text) if console.is_terminal else text.rstrip())


def show_table(rows: Iterable[Iterable[str | Text]]) -> None:
    """Columns with no rules, the first in bold."""
    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*map(_sanitised, row))
    table.columns[0].style = "bold"
    for column in table.columns:
        column.overflow = "fold"
    console = _console()
    for line in console.render_lines(table, pad=False):
        text = Text.assemble(*((part.text, part.style or "") for part in line))
        text.rstrip()
        console.print(text)


def tell(*parts: str | Text) -> None:
    """One line on standard error."""
    _console(stderr=True).print(*map(_sanitised, parts), soft_wrap=True)


def warn(text: str) -> None:
    tell(Text("warning:", "bold yellow"), text)


def tell_diagnostics(diagnostics: Iterable[Diagnostic]) -> None:
    console = _console(stderr=True)
    for diagnostic in diagnostics:
        console.print(render(diagnostic), soft_wrap=True)
        console.print()


def tell_error(error: Exception) -> None:
    if isinstance(error, CompileError):
        tell_diagnostics(error.diagnostics)
    elif diagnostic := getattr(error, "diagnostic", None):
        tell_diagnostics([diagnostic])
    else:
        tell(Text("error:", "bold red"), _cause(error))


def _cause(error: Exception) -> str:
    match error:
        case Error():
            return str(error)
        case MemoryError():
            return f"out of memory. {error}".strip()
        case OSError(strerror=str(reason)):
            return f"{error.filename}: {reason}" if error.filename else reason
        case _:
            return f"a bug in klc, not in your program: {type(error).__name__}: {error}"


@contextmanager
def _reporting_warnings() -> Iterator[None]:
    """Draws the compiler's as diagnostics, once for each place however much code is made."""
    told: set[tuple[str, int]] = set()

    def show_warning(warning: Warning | str, *details: Any) -> None:
        if not isinstance(warning, CompileWarning):
            usual(warning, *details)
        elif (place := (warning.diagnostic.file, warning.diagnostic.span.start)) not in told:
            told.add(place)
            tell_diagnostics([warning.diagnostic])

    with warnings.catch_warnings(action="always", category=CompileWarning):
        usual, warnings.showwarning = warnings.showwarning, show_warning  # type: ignore[assignment]
        yield


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Turns whatever stops a command into a message and an exit status."""
    try:
        with _reporting_warnings():
            yield
        sys.stdout.flush()
    except typer.Exit:
        raise
    except KeyboardInterrupt:
        tell("interrupted")
        raise typer.Exit(INTERRUPTED) from None
    except BrokenPipeError:
        raise typer.Exit(FAULT) from None
    except Exception as error:
        if os.environ.get("KLC_TRACEBACK"):
            raise
        tell_error(error)
        raise typer.Exit(WRONG_USAGE if isinstance(error, UsageError) else FAULT) from None


@contextmanager
def progress(steps: int | None = None) -> Iterator[Callable[[str], None]]:
    """Gives a function that names the step now starting. Only a terminal sees it."""
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    console = _console(stderr=True)
    if not console.is_terminal:
        yield lambda step: None
        return
    label = TextColumn("{task.description}", markup=False)
    columns = SpinnerColumn(), BarColumn(20), TimeElapsedColumn(), label
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        task = bar.add_task("", total=steps, completed=-1)
        yield lambda step: bar.update(task, description=printable(step), advance=1)
