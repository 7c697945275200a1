"""`klc inspect`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from klc.cli.building import ARCHS, Hardware, choose_archs
from klc.cli.options import Defines, DeviceName, File, Includes, Words
from klc.cli.terminal import show
from klc.lang.source import Source

if TYPE_CHECKING:
    from klc.compiler.lane.ops import Note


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
    """Show what each source line became: widths, loads, checks, tiles and launches.

    With no arguments, it shows the code for large, packed and aligned arrays.

    Examples:
        klc inspect softmax.kl
        klc inspect softmax.kl 'x=randn(512,4099)' -D T=bf16 --arch sm_90
    """
    from klc.cli.call import CommandCall
    from klc.compiler.pipeline import plan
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
    notes = plan(program, request).notes

    generics = "".join(f", {name} = {value}" for name, value in request.generics.items())
    show(Text(f"{signature.name} for {chosen}{generics}", "bold"))
    body = program.written_out(signature.name)
    lines = range(body.line, body.source.position(body.end)[0] + 1)
    _show_annotated(body.source, lines, notes)


def _show_annotated(source: Source, lines: range, notes: Iterable[Note]) -> None:
    """A note on inlined code goes under the kernel's own line that brought the code in."""
    by_line: dict[int, dict[str, None]] = defaultdict(dict)
    for note in notes:
        span = note.span
        while span.called_from:
            span = span.called_from
        is_own = span.source == source and span.line in lines
        by_line[span.line if is_own else lines[0]][note.text] = None

    texts, width = source.text.split("\n"), len(str(lines[-1]))
    for number in lines:
        text = texts[number - 1].expandtabs(4)
        show(Text(f"{number:>{width}} |", "dim"), text)
        indent = " " * (len(text) - len(text.lstrip()))
        for remark in by_line[number]:
            show(Text(f"{'':>{width}} |", "dim"), Text(f"{indent}^ {remark}", "cyan"))
