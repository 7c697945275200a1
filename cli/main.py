"""Puts the commands together."""

from __future__ import annotations

import inspect
import io
import os
import sys
from typing import Annotated

import typer

from klc.cli import building, checking, housekeeping, inspecting, running, testing, timing
from klc.cli.terminal import reporting_errors
from klc.cli.tuning.command import tune

COMMANDS = (
    checking.check,
    building.compile,
    running.run,
    testing.test,
    timing.bench,
    inspecting.inspect,
    tune,
    checking.explain,
    checking.fmt,
    checking.lsp,
    housekeeping.info,
    housekeeping.cache,
)

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode="markdown",
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for command in COMMANDS:
    summary, _, examples = (inspect.getdoc(command) or "").partition("\n\nExamples:\n")
    listed = "\n\n".join(f"`{example.strip()}`" for example in examples.splitlines())
    epilog = f"**Examples**\n\n{listed}" if examples else None
    app.command(help=summary, epilog=epilog)(reporting_errors()(command))


@reporting_errors()
def _print_version(asked: bool) -> None:
    if asked:
        print("klc", housekeeping.version_of("kl-lang"))
        raise typer.Exit


@app.callback(epilog="Try `klc run samples/softmax.kl 'x=randn(2,4)'`, or `klc COMMAND --help`.")
def klc(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """The compiler of KL, a kernel language for CPU SIMD and the GPU."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file's name or a comment may hold what the terminal cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            app(prog_name="klc")
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        sys.exit(1)
    except OSError as error:
        sys.exit(f"error: {error.strerror}")
    finally:
        _drop_unwritable_output()


def _drop_unwritable_output() -> None:
    """Keeps Python from trying a closed pipe or a full disk once more, noisily, as it exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
