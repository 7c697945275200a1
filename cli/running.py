"""`klc run`."""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import klc
from klc.cli.errors import UsageError
from klc.cli.options import (
    Defines,
    DeviceName,
    File,
    Includes,
    Seed,
    TargetOption,
    ThreadsOption,
    Words,
)
from klc.cli.writing import write_together

if TYPE_CHECKING:
    from klc.runtime.native.tracing import TraceSpan


def run(
    file: File,
    words: Words = None,
    target: TargetOption = DeviceName.CPU,
    defines: Defines = None,
    includes: Includes = None,
    out: Annotated[
        list[str] | None,
        typer.Option(
            "--out",
            "-o",
            metavar="name=FILE",
            help="Write a result or a mut parameter to a .npy, .safetensors, .csv or .png file.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    seed: Seed = 0,
    threads: ThreadsOption = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the launches as a Chrome trace.")
    ] = None,
) -> None:
    """Run a kernel on literals, generated arrays or files.

    Examples:
        klc run softmax.kl x=[1,2,3]
        klc run softmax.kl 'x=randn(4,8)' -D T=bf16 --target cuda
        klc run ops.klm rmsnorm x=x.npy w=model.safetensors:norm.weight --out y=y.npy
    """
    import numpy as np

    from klc.cli import outputs
    from klc.cli.call import CommandCall
    from klc.runtime.native import tracing
    from klc.runtime.python.kernel import Kernel

    call = CommandCall.parse(file, words, defines, includes)
    signature = call.signature
    paths = outputs.destinations(out or (), signature)
    _refuse_clashes([file, *paths.values(), *([trace] if trace else [])])
    arguments = call.arguments(seed)
    if threads:
        klc.set_num_threads(threads)

    with ExitStack() as stack:
        spans = stack.enter_context(tracing.trace()) if trace else []
        returned = Kernel(call.unit, signature.name)(**arguments, device=target.value)

    named = arguments | call.results(returned)
    arrays = {name: np.asarray(named[name]) for name in outputs.output_names(signature)}

    files = {path: outputs.array_writer(path, name, arrays[name]) for name, path in paths.items()}
    if trace:
        files[trace] = _chrome_trace(spans).encode()
    write_together(files)
    if as_json:
        outputs.print_json(arrays)
    else:
        outputs.show_outputs(arrays, paths)


def _refuse_clashes(paths: list[Path]) -> None:
    resolved = [path.resolve() for path in paths]
    for path, place in zip(paths, resolved, strict=True):
        if resolved.count(place) > 1:
            raise UsageError(f"{path} is named twice, so one would overwrite the other")


def _chrome_trace(spans: Iterable[TraceSpan]) -> str:
    events = [
        {"name": span.label, "cat": span.device, "ph": "X", "pid": 0, "tid": 0}
        | {"ts": span.start_us, "dur": span.duration_us}
        for span in spans
    ]
    return json.dumps({"traceEvents": events}, indent=1) + "\n"
