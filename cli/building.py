"""`klc compile`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from klc.cli.errors import DataError, UsageError
from klc.cli.options import (
    ARCHS,
    Defines,
    File,
    Hardware,
    Includes,
    assignments,
    choose_archs,
    generics_from,
    kernel_named,
    source_of,
)
from klc.cli.terminal import progress, tell
from klc.cli.writing import write_together
from klc.compiler.abi.targets import TARGETS
from klc.lang.errors import CompileError
from klc.lang.signature import Generics, Signature

if TYPE_CHECKING:
    from klc.compiler.pipeline import Form
    from klc.runtime.code.unit import Unit


class Emit(StrEnum):
    KLM = "klm"
    AST = "ast"
    CHECKED = "checked"
    IR = "ir"
    GRIDS = "grids"
    LAYOUT = "layout"
    LANES = "lanes"
    LLVM = "llvm"
    ASM = "asm"
    PTX = "ptx"
    OBJECT = "object"
    SHARED = "shared"


SUFFIXES = {Emit.KLM: ".klm", Emit.OBJECT: ".o", Emit.SHARED: ".so"}
LISTINGS: dict[Emit, Form] = {
    Emit.CHECKED: "checked",
    Emit.IR: "ir",
    Emit.GRIDS: "grids",
    Emit.LAYOUT: "layout",
    Emit.LANES: "lanes",
    Emit.LLVM: "llvm",
    Emit.ASM: "asm",
    Emit.PTX: "ptx",
}


def compile(
    file: File,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="OUT", help="The file to write.")
    ] = None,
    emit: Annotated[
        Emit,
        typer.Option(
            metavar="KIND",
            help="klm; or object, shared with a C header; or a stage as text: "
            "ast, checked, ir, grids, layout, lanes, llvm, asm, ptx.",
        ),
    ] = Emit.KLM,
    targets: Annotated[
        list[Hardware] | None, typer.Option("--target", help="cpu by default. May repeat.")
    ] = None,
    archs: Annotated[
        list[str] | None,
        typer.Option(
            "--arch",
            metavar="ARCH",
            help=f"{', '.join(ARCHS)}. May repeat.",
            autocompletion=lambda: list(ARCHS),
        ),
    ] = None,
    kernels: Annotated[
        list[str] | None,
        typer.Option("-k", "--kernel", metavar="KERNEL", help="Only this kernel. May repeat."),
    ] = None,
    defines: Defines = None,
    includes: Includes = None,
) -> None:
    """Write a .klm module or a C library, or show the generated code. Needs no GPU.

    Examples:
        klc compile softmax.kl --target cpu --target cuda
        klc compile ops.kl -k softmax -D T=bf16 --emit ptx --arch sm_90
        klc compile ops.kl --emit shared -o libops.so
    """
    from klc.runtime.code.unit import open_unit

    if emit in SUFFIXES:
        output = output or file.with_suffix(SUFFIXES[emit])
    if output and output.resolve() == file.resolve():
        raise UsageError(f"the output would overwrite {file}; choose another with -o")
    if emit is Emit.AST:
        _deliver(_syntax_tree(file), output)
        return

    default = Hardware.CUDA if emit is Emit.PTX else Hardware.CPU
    chosen_archs = choose_archs(targets or (), archs or (), default)
    unit = open_unit(file, includes or ())
    names = dict.fromkeys(kernels or unit.signatures)
    signatures = [kernel_named(name, unit.signatures, file) for name in names]
    if not signatures:
        raise DataError(f"{file} has no kernel")
    generics = generics_from(assignments(defines or (), "NAME=VALUE"), signatures)

    if output is None or emit in LISTINGS:
        _deliver(_listing(unit, signatures, generics, _only(chosen_archs, emit), emit), output)
    elif emit is Emit.KLM:
        from klc.runtime.call.ahead import build_module

        if output.suffix != ".klm":
            raise UsageError(f"a module's name must end in .klm, but got {output}")
        with progress() as begin:
            build_module(unit, output, chosen_archs, list(names), generics, begin)
        tell(f"wrote {output} for {', '.join(chosen_archs)}")
    else:
        header = _export(unit, signatures, generics, _only(chosen_archs, emit), emit, output)
        tell(f"wrote {output} and {header}")


def _only(archs: Sequence[str], emit: Emit) -> str:
    if len(archs) > 1:
        raise UsageError(f"--emit {emit} is for one target at a time, but got {', '.join(archs)}")
    if emit is Emit.PTX and not TARGETS[archs[0]].is_gpu:
        raise UsageError("--emit ptx is for --target cuda; for the CPU use --emit asm")
    return archs[0]


def _syntax_tree(file: Path) -> str:
    from klc.lang.syntax.dump import dump
    from klc.lang.syntax.parser import parse

    module, diagnostics = parse(source_of(file))
    if any(diagnostic.severity == "error" for diagnostic in diagnostics):
        raise CompileError(diagnostics)
    return dump(module)


def _listing(
    unit: Unit,
    signatures: Sequence[Signature],
    generics: Generics,
    arch: str,
    emit: Emit,
) -> str:
    """Each kernel's code for a large, packed and aligned call, with its first choice of types."""
    from klc.compiler import pipeline
    from klc.runtime.call.ahead import generic_choices, typical_request

    requests = (
        typical_request(signature, generic_choices(signature, generics)[0], arch)
        for signature in signatures
    )
    return "\n".join(pipeline.emit(unit.program, request, LISTINGS[emit]) for request in requests)


def _export(
    unit: Unit,
    signatures: Sequence[Signature],
    generics: Generics,
    arch: str,
    emit: Emit,
    output: Path,
) -> Path:
    from klc.compiler.export import export
    from klc.runtime.call.ahead import generic_choices
    from klc.runtime.host import host_arch

    header = output.with_suffix(".h")
    if header == output:
        raise UsageError(
            f"{output} is the header's name; give -o a name like kernels{SUFFIXES[emit]}"
        )
    kernels = {signature.name: generic_choices(signature, generics) for signature in signatures}
    host = host_arch() if TARGETS[arch].is_gpu else arch
    with progress() as begin:
        begin(str(output))
        made = export(unit.program, kernels, arch, host, output, shared=emit is Emit.SHARED)
    write_together({output: made.code, header: made.header.encode()})
    return header


def _deliver(text: str, output: Path | None) -> None:
    text = text.rstrip("\n") + "\n"
    if output is None:
        sys.stdout.write(text)
    else:
        write_together({output: text.encode()})
