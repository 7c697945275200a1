"""`klc inspect`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from klc.cli.options import (
    ARCHS,
    Defines,
    DeviceName,
    File,
    Hardware,
    Includes,
    Words,
    choose_archs,
)
from klc.cli.terminal import show
from klc.lang.advice import Option, spelled
from klc.lang.source import Source, Span

if TYPE_CHECKING:
    from klc.compiler.lane.ops import Note
    from klc.compiler.schedule.bottlenecks import Bottleneck
    from klc.compiler.schedule.choices import Choice

_MOST_BOTTLENECKS = 6


def inspect(
    file: File,
    words: Words = None,
    target: Annotated[DeviceName | None, typer.Option(help="cpu by default. Needs no GPU.")] = None,
    arch: Annotated[
        str | None, typer.Option("--arch", metavar="ARCH", help=f"{', '.join(ARCHS)}.")
    ] = None,
    defines: Defines = None,
    includes: Includes = None,
) -> None:
    """Show what is likely to cost time, and what each source line became.

    With no arguments, it shows the code for large, packed and aligned arrays.

    Examples:
        klc inspect softmax.kl
        klc inspect softmax.kl 'x=randn(512,4099)' -D T=bf16 --arch sm_90
    """
    from klc.cli.call import CommandCall
    from klc.compiler.pipeline import bottlenecks, lowered, schedule
    from klc.runtime.call.ahead import generic_choices, request_for, typical_request
    from klc.runtime.devices.architectures import arch_for

    if target is DeviceName.SIM:
        target, arch = DeviceName.CUDA, arch or arch_for("sim")
    (chosen,) = choose_archs(
        [Hardware(target)] if target else [], [arch] if arch else [], Hardware.CPU
    )
    call = CommandCall.parse(file, words, defines, includes)
    signature, program = call.signature, call.unit.program
    if call.texts:
        request = request_for(signature, call.arguments(seed=0), chosen)
    else:
        request = typical_request(signature, generic_choices(signature, call.generics)[0], chosen)
    scheduled = schedule(program, request)
    notes = lowered(scheduled, request).notes

    generics = "".join(f", {name} = {value}" for name, value in request.generics.items())
    show(Text(f"{signature.name} for {chosen}{generics}", "bold"))
    if not call.texts and (sizes := [n for n in signature.dimensions if n in request.example]):
        assumed = ", ".join(f"{name} = {request.example[name]}" for name in sizes)
        show(Text(f"with {assumed}; give arguments to see the code for other sizes", "dim"))
    body = program.written_out(signature.name)
    lines = range(body.line, body.source.position(body.end)[0] + 1)
    _show_bottlenecks(body.source, lines, bottlenecks(program, request, scheduled))
    _show_annotated(body.source, lines, notes, scheduled.choices)


def _own_line(span: Span, source: Source, lines: range) -> int:
    """For inlined code, the kernel's own line that brought the code in."""
    while span.called_from:
        span = span.called_from
    return span.line if span.source == source and span.line in lines else lines[0]


def _show_bottlenecks(source: Source, lines: range, found: Iterable[Bottleneck]) -> None:
    listed = [*dict.fromkeys((_own_line(each.span, source, lines), each.text) for each in found)]
    if not listed:
        return
    texts = source.text.split("\n")
    show(Text("\nLikely to cost time:", "bold"))
    for number, text in listed[:_MOST_BOTTLENECKS]:
        show(Text(f"  line {number}: {text}", "yellow"))
        show(Text(f"      {texts[number - 1].strip()}", "dim"))
    show("")


def _settings(choices: Mapping[Choice, Option], lines: range) -> dict[int, list[str]]:
    """For each line, in the words of `@schedule`. A line with several loops may differ in them."""
    taken: dict[tuple[int, str], dict[str, None]] = defaultdict(dict)
    for choice, option in choices.items():
        number = choice.site.line if choice.site.line in lines else lines[0]
        taken[number, choice.site.name][spelled(option)] = None
    settings = defaultdict(list)
    for (number, name), options in taken.items():
        settings[number].append(f"{name} = {' and '.join(options)}")
    return settings


def _show_annotated(
    source: Source, lines: range, notes: Iterable[Note], choices: Mapping[Choice, Option]
) -> None:
    by_line: dict[int, dict[str, None]] = defaultdict(dict)
    for note in notes:
        by_line[_own_line(note.span, source, lines)][note.text] = None
    for number, settings in _settings(choices, lines).items():
        by_line[number][f"choices: {', '.join(settings)}"] = None

    texts, width = source.text.split("\n"), len(str(lines[-1]))
    for number in lines:
        text = texts[number - 1].expandtabs(4)
        show(Text(f"{number:>{width}} |", "dim"), text)
        indent = " " * (len(text) - len(text.lstrip()))
        for remark in by_line[number]:
            show(Text(f"{'':>{width}} |", "dim"), Text(f"{indent}^ {remark}", "cyan"))
