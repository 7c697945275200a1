"""`klc bench` and `klc inspect`."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

import klc
from klc.cli.building import ARCHS, Hardware, choose_archs
from klc.cli.errors import UsageError
from klc.cli.options import Defines, DeviceName, File, Includes, Seed, ThreadsOption, Words
from klc.cli.terminal import progress, show, show_table
from klc.lang.source import Source

if TYPE_CHECKING:
    from klc.compiler.lane.ops import Note


def bench(
    file: File,
    words: Words = None,
    target: Annotated[Hardware, typer.Option(help="Where to run.")] = Hardware.CPU,
    defines: Defines = None,
    includes: Includes = None,
    seconds: Annotated[float, typer.Option(help="How long to keep calling.")] = 1.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    seed: Seed = 0,
    threads: ThreadsOption = None,
) -> None:
    """Time a kernel, and compare its bandwidth with a copy's on the same device.

    Examples:
        klc bench softmax.kl 'x=randn(4096,4096)'
        klc bench softmax.kl 'x=randn(32768,4096)' -D T=bf16 --target cuda
    """
    from klc.cli.call import CommandCall
    from klc.runtime.python.kernel import Kernel
    from klc.runtime.python.timing import copy_bandwidth, time_calls

    if not 0 < seconds <= 3600:
        raise UsageError("--seconds must be above 0, and at most 3600")
    call = CommandCall.parse(file, words, defines, includes)
    name = call.signature.name
    if threads:
        klc.set_num_threads(threads)
    with progress(3) as begin:
        begin("reading the arguments")
        arguments = call.arguments(seed)
        begin(f"timing {name}")
        timing = time_calls(Kernel(call.unit, name), arguments, target.value, seconds)
        begin("timing a copy")
        copy = copy_bandwidth(target.value) / 1e9

    rate = timing.moved / timing.median / 1e9
    if as_json:
        figures = {"seconds": timing.median, "calls": timing.calls, "bytes": timing.moved}
        rates = {"gbps": rate, "copy_gbps": copy, "share_of_copy": rate / copy}
        print(json.dumps({"kernel": name, "target": target.value} | figures | rates))
        return
    show_table(
        [
            ("kernel", f"{name} on {target}"),
            ("median", f"{_duration(timing.median)} over {timing.calls} calls"),
            ("bandwidth", f"{rate:.1f} GB/s, reading and writing {timing.moved:,} bytes"),
            ("share of copy", f"{rate / copy:.0%} of {copy:.1f} GB/s"),
        ]
    )


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.4g} {unit}"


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
