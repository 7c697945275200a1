"""`klc bench`."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Annotated

import typer

import klc
from klc.cli.options import (
    Defines,
    File,
    Hardware,
    Includes,
    Seed,
    ThreadsOption,
    Words,
    check_seconds,
)
from klc.cli.terminal import duration, progress, show_table

if TYPE_CHECKING:
    from klc.cli.call import CommandCall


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

    check_seconds(seconds)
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
    operations = _product_operations(call, arguments, target)
    flops = operations / timing.median
    if as_json:
        figures = {"seconds": timing.median, "calls": timing.calls, "bytes": timing.moved}
        rates = {"gbps": rate, "copy_gbps": copy, "share_of_copy": rate / copy}
        rates |= {"operations": operations, "flops": flops} if operations else {}
        print(json.dumps({"kernel": name, "target": target.value} | figures | rates))
        return
    rows = [
        ("kernel", f"{name} on {target}"),
        ("median", f"{duration(timing.median)} over {timing.calls} calls"),
        ("bandwidth", f"{rate:.1f} GB/s, reading and writing {timing.moved:,} bytes"),
        ("share of copy", f"{rate / copy:.0%} of {copy:.1f} GB/s"),
    ]
    if operations:
        rows.append(("products", f"{_flop_rate(flops)}, for {operations:,} operations"))
    show_table(rows)


def _product_operations(call: CommandCall, arguments: dict[str, object], target: Hardware) -> int:
    """0 if they cannot be counted."""
    from klc.compiler.pipeline import checked
    from klc.compiler.schedule.run_counts import product_operations
    from klc.runtime.call.ahead import request_for
    from klc.runtime.devices.architectures import arch_for

    request = request_for(call.signature, arguments, arch_for(target.value))
    return product_operations(checked(call.unit.program, request), request.example) or 0


def _flop_rate(flops: float) -> str:
    return f"{flops / 1e12:.1f} TFLOP/s" if flops >= 1e12 else f"{flops / 1e9:.1f} GFLOP/s"
