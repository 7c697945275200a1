"""The words of `klc tune`, and what it prints and writes."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

import klc
from klc.cli.errors import DataError, UsageError
from klc.cli.options import (
    Hardware,
    Includes,
    Seed,
    ThreadsOption,
    Words,
    assignments,
    check_seconds,
    generics_from,
    source_of,
)
from klc.cli.terminal import duration, progress, show, show_table, tell, warn
from klc.cli.writing import rewrite
from klc.lang.imports import source_from_text
from klc.lang.phrases import counted
from klc.lang.signature import ConstGeneric, Generics, Signature
from klc.lang.source import Source

if TYPE_CHECKING:
    from klc.cli.tuning.search import Finding

_TIMINGS = 500
"""The search's seconds are divided by this for one timing, up to `_LONGEST_TIMING`."""
_LONGEST_TIMING = 0.2
_MOST_COMBINATIONS = 4096


def tune(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A .kl file.")],
    words: Words = None,
    target: Annotated[Hardware, typer.Option(help="Where to run.")] = Hardware.CPU,
    defines: Annotated[
        list[str] | None,
        typer.Option(
            "-D",
            "--define",
            metavar="NAME=VALUE",
            help="Choose a generic, or list the values to try for a const: T=bf16, ROWS=64,128.",
        ),
    ] = None,
    includes: Includes = None,
    seconds: Annotated[float, typer.Option(help="How long to search.")] = 30.0,
    write: Annotated[bool, typer.Option("--write", help="Put the lines in the file.")] = False,
    seed: Seed = 0,
    threads: ThreadsOption = None,
) -> None:
    """Search the scheduler's choices for faster code, and give the `@schedule` lines.

    Examples:
        klc tune softmax.kl 'x=randn(4096,4096)'
        klc tune ops.kl blur 'x=randn(4096,4096)' -D ROWS=64,128 --target cuda --write
    """
    from klc.cli.call import CommandCall
    from klc.cli.tuning.search import Search
    from klc.cli.tuning.trials import Rig

    check_seconds(seconds)
    source_of(file)  # Refuses a compiled module.
    if write and not os.access(file, os.W_OK):
        raise DataError(f"{file} is read-only, so --write cannot change it")
    lists = {n: text.split(",") for n, text in assignments(defines or (), "NAME=VALUE").items()}
    call = CommandCall.parse(file, words, [f"{n}={each[0]}" for n, each in lists.items()], includes)
    signature, source = call.signature, call.unit.bundle.root
    consts = _combinations({n: each for n, each in lists.items() if len(each) > 1}, signature)
    if threads:
        klc.set_num_threads(threads)

    with progress() as begin:
        begin("reading the arguments")
        timing = min(seconds / _TIMINGS, _LONGEST_TIMING)
        rig = Rig(call, call.arguments(seed), target.value, timing)
        search = Search(rig, signature, source, begin)
        found = search.run(consts, seconds)

    for label, reason in search.rejected.items():
        warn(f"left out {label}: {reason}")
    ending = "" if search.is_exhausted else "; more --seconds would try more"
    gain = f"{found.before / found.after:.2f}x" if found.after < found.before else "none"
    show_table(
        [
            ("kernel", f"{signature.name} on {target}"),
            ("tried", counted(search.tried, "candidate") + ending),
            ("before", duration(found.before)),
            ("after", duration(found.after)),
            ("gain", gain),
        ]
    )
    if found.consts:
        chosen = (f"-D {name}={str(value).lower()}" for name, value in found.consts.items())
        show(Text("\ncall it with", "bold"), *chosen)
    for number, text in found.lines.items():
        show(Text(f"\nabove line {number}:\n", "bold") + Text(text))
    if write:
        _write(file, source, found)


def _combinations(lists: Mapping[str, list[str]], signature: Signature) -> list[Generics]:
    """Each choice of one value from every list, that of all their first values first."""
    consts = {each.name for each in signature.generics if isinstance(each, ConstGeneric)}
    if others := [name for name in lists if name not in consts]:
        raise UsageError(f"only a `const` takes a list of values, and `{others[0]}` is not one")
    if (count := math.prod(map(len, lists.values()))) > _MOST_COMBINATIONS:
        raise UsageError(f"the lists make {count} combinations; the limit is {_MOST_COMBINATIONS}")
    return [
        generics_from(dict(zip(lists, texts, strict=True)), [signature])
        for texts in dict.fromkeys(product(*lists.values()))
    ]


def _write(file: Path, source: Source, found: Finding) -> None:
    from klc.cli.tuning.lines import applied

    saved = file.read_bytes().decode(errors="replace")
    if source_from_text(saved).text != source.text:
        raise DataError(f"{file} has changed since the search began, so it is left as it is")
    if (text := applied(saved, found.edits)) == saved:
        tell(f"{file} is unchanged")
    else:
        rewrite(file, text.encode())
        tell(f"wrote {file}")
