"""From a checked program to native code: the whole pipeline, in order.

    source -check-> tensor IR -passes-> tensor IR -schedule-> lane IR -emit-> object, PTX

A fault of the compiler's own leaves here as an `InternalError` that names the kernel and the stage.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal

from klc.compiler.abi.entry import ENTRY
from klc.compiler.abi.targets import TARGETS
from klc.compiler.abi.variant import AliasRefusedError, LaunchInfo, Request, Variant
from klc.compiler.lane.ops import Plan
from klc.compiler.limits import check_limits
from klc.compiler.passes.in_place import merge_aliases
from klc.compiler.passes.sequence import PASSES
from klc.compiler.schedule.scheduler import schedule
from klc.lang.environment import standard_environment
from klc.lang.errors import Error, InternalError
from klc.lang.ir.ops import Kernel
from klc.lang.machine import Machine
from klc.lang.program import Program


def optimise(program: Program, request: Request) -> Kernel:
    """Tensor IR as the scheduler gets it. With `KLC_VERIFY` set, each pass is checked."""
    target = TARGETS[request.arch]
    machine = Machine(target.vector_bytes, approximates=target.is_gpu)
    with _stage("check", request):
        kernel = _verified(program.instantiate(request.kernel, request.generics, machine))
    for name, run in PASSES:
        with _stage(name, request):
            kernel = _verified(run(kernel))
    with _stage("in place", request):
        return _verified(merge_aliases(kernel, request.aliases)) if request.aliases else kernel


def plan(program: Program, request: Request) -> Plan:
    kernel = optimise(program, request)
    with _stage("schedule", request):
        planned = schedule(kernel, request)
    check_limits(planned, kernel.span)
    return planned


def lower_variant(program: Program, request: Request, entry: str = ENTRY) -> tuple[Variant, str]:
    """A variant that lacks its object code, and the LLVM IR that becomes that code."""
    from klc.compiler.llvm import artefacts, emit

    planned = plan(program, request)
    with _stage("emit", request):
        launches = (LaunchInfo(each.symbol, each.label, each.threads) for each in planned.launches)
        variant = Variant(
            slots=planned.slots,
            needs=planned.needs,
            prefers=planned.prefers,
            launches=tuple(launches),
            sites=planned.sites,
            object_code=b"",
            ptx=artefacts.ptx(planned),
        )
        return variant, emit.host_module(planned, TARGETS[request.host_arch], entry)


def compile_variant(program: Program, request: Request) -> Variant:
    from klc.compiler.llvm import toolchain

    variant, module = lower_variant(program, request)
    with _stage("LLVM", request):
        code = toolchain.object_code(TARGETS[request.host_arch], module)
    return replace(variant, object_code=code)


def emit(program: Program, request: Request, kind: Literal["ir", "llvm", "asm", "ptx"]) -> str:
    """One stage's output, for people to read. For a GPU, `asm` is its PTX."""
    from klc.compiler.llvm import artefacts
    from klc.lang.ir.printer import show

    if kind == "ir":
        return show(optimise(program, request))
    planned, host = plan(program, request), TARGETS[request.host_arch]
    with _stage("emit", request):
        if kind == "llvm":
            return artefacts.llvm_text(planned, host)
        return artefacts.ptx(planned) or artefacts.assembly(planned, host)


def _verified(kernel: Kernel) -> Kernel:
    if os.environ.get("KLC_VERIFY"):
        from klc.lang.ir.verifier import verify

        verify(kernel)
    return kernel


@contextmanager
def _stage(name: str, request: Request) -> Iterator[None]:
    try:
        with standard_environment():
            yield
    except (Error, AliasRefusedError, MemoryError):
        raise
    except Exception as fault:
        raise InternalError(
            f"klc failed in its pass '{name}' on kernel `{request.kernel}`. "
            f"This is a fault in klc, not in your program: {fault!r}"
        ) from fault
