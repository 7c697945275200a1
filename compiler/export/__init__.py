"""Kernels as C functions, in an object or a shared library that needs only libc and the driver."""

from __future__ import annotations

import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from klc.compiler import pipeline
from klc.compiler.abi.targets import TARGETS, Target
from klc.compiler.abi.variant import Request
from klc.compiler.export.function import (
    GENERAL_BATCH_RANK,
    CFunction,
    Compiled,
    ExportError,
    control_name,
    functions,
    identifier,
)
from klc.compiler.export.glue import glue
from klc.compiler.export.header import header
from klc.compiler.llvm import toolchain
from klc.lang.environment import default_float_mode
from klc.lang.program import Program
from klc.lang.signature import Generics


class Export(NamedTuple):
    code: bytes
    header: str


@default_float_mode()
def export(
    program: Program,
    kernels: Mapping[str, Sequence[Generics]],
    arch: str,
    host_arch: str,
    output: Path,
    *,
    shared: bool,
) -> Export:
    """What belongs in `output` and in its header. The functions take their names from it."""
    target, host = TARGETS[arch], TARGETS[host_arch]
    linker = _linker(host) if shared else None
    stem = output.name.partition(".")[0]
    if shared:
        stem = stem.removeprefix("lib") or stem
    prefix = identifier(stem)
    chosen = [
        function
        for name, choices in kernels.items()
        for function in functions(prefix, program.signatures[name], choices)
    ]
    public = [function for function in chosen if not function.absent]
    names = Counter([control_name(prefix, target.is_gpu), *(function.name for function in public)])
    if clashes := [name for name, count in names.items() if count > 1]:
        raise ExportError(f"two C functions would be called `{clashes[0]}`; rename a kernel")

    modules: list[str] = []
    variants = [(each, variants_of(program, each, target, host, modules)) for each in chosen]
    text = glue(prefix, variants, host, target.is_gpu)
    code = toolchain.object_code(host, text, *modules)
    return Export(_link(linker, code) if linker else code, header(prefix, public, target))


def variants_of(
    program: Program, function: CFunction, target: Target, host: Target, modules: list[str]
) -> list[Compiled]:
    """In the order to try them, the general one last. Adds their IR to `modules`."""
    general = Request(
        function.signature.name,
        function.generics,
        "cuda" if target.is_gpu else "cpu",
        target.arch,
        host.arch,
        batch_ranks=dict.fromkeys(function.batches, GENERAL_BATCH_RANK),
    )

    conditions = pipeline.advised_conditions(program, general)
    advised = (
        _layouts(program, function, replace(general, granted=each), f"{number}.", modules)
        for number, each in enumerate(conditions)
    )
    return [*chain(*advised), *_layouts(program, function, general, "", modules)]


def _layouts(
    program: Program, function: CFunction, general: Request, prefix: str, modules: list[str]
) -> list[Compiled]:
    """A variant for each way that the tensors may lie."""

    def lower(kind: str, request: Request) -> Compiled:
        symbol = ".".join([function.name, prefix + kind, *function.absent])
        variant, module = pipeline.lower_variant(program, request, entry=symbol)
        modules.append(module)
        return Compiled(symbol, variant, request)

    one_axis = replace(general, batch_ranks=dict.fromkeys(function.batches, 1))
    contiguous = replace(one_axis, example=function.example(aligned=False))
    variants = [lower("contiguous", contiguous), lower("general", general)]
    # Only a GPU needs alignment for its wide accesses.
    if general.device == "cuda":
        request = replace(one_axis, example=function.example(aligned=True))
        aligned = lower("aligned", request)
        if aligned.variant.is_for_some_addresses and request.at_any_address() != contiguous:
            variants.insert(0, lower("strides", request.at_any_address()))
        variants.insert(
            0, replace(aligned, variant=aligned.variant.standing_before(variants[0].variant))
        )
    return variants


def _linker(host: Target) -> list[str]:
    name = "cc" if host.family == platform.machine() else f"{host.family}-linux-gnu-gcc"
    command = shlex.split(os.environ.get("CC") or name)
    if not shutil.which(command[0]):
        raise ExportError(
            f"a shared library is linked by `{command[0]}`, which is not installed; "
            "install a C compiler, name one in CC, or use --emit object"
        )
    return command


def _link(linker: list[str], object_code: bytes) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "kernels.o"), Path(folder, "kernels.so")
        source.write_bytes(object_code)
        # The pool's threads run the library's code for ever, so it must never be unloaded.
        options = ["-shared", "-Wl,-z,nodelete", "-pthread", "-ldl"]
        done = subprocess.run(
            [*linker, source, "-o", library, *options], capture_output=True, text=True
        )
        if done.returncode:
            raise ExportError(f"`{linker[0]}` could not link the library:\n{done.stderr.strip()}")
        return library.read_bytes()
