"""From a checked program to native code: the whole pipeline, in order.

    source -check-> tensor IR -passes-> tensor IR -distribute-> grids -lay out-> schedule
           -lower-> lane IR -emit-> object, PTX

With `KLC_VERIFY` set, each form is verified as it is made.

A fault of the compiler's own leaves here as an `InternalError` that names the kernel and the stage.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import takewhile
from typing import Literal, TypeVar

from klc.compiler.abi.entry import ENTRY
from klc.compiler.abi.targets import TARGETS
from klc.compiler.abi.variant import AliasRefusedError, LaunchInfo, Request, Variant
from klc.compiler.lane.ops import Plan
from klc.compiler.lane.verifier import verify_plan
from klc.compiler.limits import check_limits
from klc.compiler.passes.fuse import fuse
from klc.compiler.passes.in_place import merge_aliases
from klc.compiler.passes.sequence import PASSES, REORDERING
from klc.compiler.schedule.adviser import Adviser, is_meant_for
from klc.compiler.schedule.assumptions import Assumptions
from klc.compiler.schedule.bottlenecks import Bottleneck, find_bottlenecks
from klc.compiler.schedule.choices import Chooser, by_default
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.grids import distribute
from klc.compiler.schedule.layout.layouts import Schedule
from klc.compiler.schedule.layout.stage import lay_out
from klc.compiler.schedule.lower.host import lower
from klc.compiler.schedule.verifier import verify_grids, verify_schedule
from klc.lang.advice import Advice
from klc.lang.environment import standard_environment
from klc.lang.errors import CompileWarning, Error, InternalError
from klc.lang.formula import Formula, variables_in
from klc.lang.ir.ops import KernelIR
from klc.lang.ir.verifier import verify
from klc.lang.machine import Machine
from klc.lang.program import Program

Form = Literal["checked", "ir", "grids", "layout", "lanes", "llvm", "asm", "ptx"]
_FormT = TypeVar("_FormT")


def checked(program: Program, request: Request) -> KernelIR:
    """Tensor IR as the checker writes it."""
    target = TARGETS[request.arch]
    machine = Machine(target.vector_bytes, approximates=target.is_gpu, is_gpu=target.is_gpu)
    with _stage("check", request):
        return _verified(program.instantiate(request.kernel, request.generics, machine), verify)


def advised_conditions(program: Program, request: Request) -> list[Formula]:
    """The `when`s of the kernel's `@schedule` lines that only a call can decide, in order."""
    advice, target = checked(program, request).advice, TARGETS[request.arch]
    conditions = (each.when for each in advice if is_meant_for(each, target))
    return list(dict.fromkeys(filter(variables_in, conditions)))


def applying_advice(program: Program, request: Request) -> list[Advice]:
    """The `@schedule` lines that this call follows."""
    advice, assumptions = checked(program, request).advice, Assumptions(request.example)
    return Adviser(advice, TARGETS[request.arch], assumptions).applying


def optimise(program: Program, request: Request) -> KernelIR:
    """Tensor IR as the scheduler gets it."""
    # A call in place may need an order that some passes give up. It skips as few of them as it can.
    for count in range(len(REORDERING)):
        with suppress(AliasRefusedError):
            return _optimised(program, request, skipped=REORDERING[:count])
    return _optimised(program, request, skipped=REORDERING)


def _optimised(program: Program, request: Request, skipped: Container[object]) -> KernelIR:
    kernel = checked(program, request)
    for name, run in PASSES:
        if run not in skipped:
            with _stage(name, request):
                kernel = _verified(run(kernel), verify)
    if not request.aliases:
        return kernel
    with _stage("in place", request):
        return _verified(merge_aliases(kernel, request.aliases), verify)


def distributed(
    program: Program, request: Request, chooser: Chooser = by_default
) -> tuple[KernelIR, Scheduling]:
    """The kernel as grids and lane loops, and the scheduling that is under way."""
    kernel = optimise(program, request)
    with _stage("distribute", request):
        context = Scheduling(kernel, request, chooser)
        grids = distribute(context)
        return _verified(grids, lambda each: verify_grids(each, context.workers)), context


def schedule(program: Program, request: Request, chooser: Chooser = by_default) -> Schedule:
    """The distributed kernel with its layouts. After this, nothing is left to choose."""
    kernel, context = distributed(program, request, chooser)
    with _stage("layout", request):
        scheduled = _verified(lay_out(kernel, context), verify_schedule)
    for found in context.adviser.warnings():
        warnings.warn_explicit(CompileWarning(found), CompileWarning, found.file, found.line)
    return scheduled


def plan(program: Program, request: Request, chooser: Chooser = by_default) -> Plan:
    """Lane IR, for the host and each launch."""
    return lowered(schedule(program, request, chooser), request)


def lowered(scheduled: Schedule, request: Request) -> Plan:
    with _stage("lower", request):
        planned = _verified(lower(scheduled), verify_plan)
    check_limits(planned, scheduled.kernel.span)
    return planned


def bottlenecks(program: Program, request: Request, scheduled: Schedule) -> list[Bottleneck]:
    """What is likely to cost time in the request's own call, the costliest first."""
    written = checked(program, request)
    with _stage("inspect", request):
        for _, run in takewhile(lambda each: each[1] is not fuse, PASSES):
            written = run(written)
        return find_bottlenecks(written, fuse(written), scheduled, request.example)


def lower_variant(program: Program, request: Request, entry: str = ENTRY) -> tuple[Variant, str]:
    """A variant that lacks its object code, and the LLVM IR that becomes that code."""
    return _emitted(plan(program, request), request, entry)


def _emitted(planned: Plan, request: Request, entry: str) -> tuple[Variant, str]:
    from klc.compiler.llvm import artefacts, emit

    with _stage("emit", request):
        launches = (
            LaunchInfo(
                each.symbol, each.label, each.threads, each.dynamic_bytes, len(each.tensor_maps)
            )
            for each in planned.launches
        )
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
    return compiled(plan(program, request), request)


def compiled(planned: Plan, request: Request) -> Variant:
    from klc.compiler.llvm import toolchain

    variant, module = _emitted(planned, request, ENTRY)
    with _stage("LLVM", request):
        code = toolchain.object_code(TARGETS[request.host_arch], module)
    return replace(variant, object_code=code)


def emit(program: Program, request: Request, form: Form) -> str:
    """One stage's output, for people to read. For a GPU, `asm` is its PTX."""
    from klc.compiler.lane.printer import show_plan
    from klc.compiler.llvm import artefacts
    from klc.compiler.schedule.printer import show_grids, show_schedule
    from klc.lang.ir.printer import show

    host = TARGETS[request.host_arch]
    with _stage("emit", request):
        match form:
            case "checked":
                return show(checked(program, request))
            case "ir":
                return show(optimise(program, request))
            case "grids":
                return show_grids(distributed(program, request)[0])
            case "layout":
                return show_schedule(schedule(program, request))
            case "lanes":
                return show_plan(plan(program, request))
            case "llvm":
                return artefacts.llvm_text(plan(program, request), host)
            case "asm" | "ptx":
                planned = plan(program, request)
                return artefacts.ptx(planned) or artefacts.assembly(planned, host)


def _verified(form: _FormT, check: Callable[[_FormT], None]) -> _FormT:
    if os.environ.get("KLC_VERIFY"):
        check(form)
    return form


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
