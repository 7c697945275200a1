"""Lets a result share the memory of parameters, where that cannot be told from a fresh result.

It runs after the other passes. By then every read stands where it will happen, and a result that
needs its zeros has a loop that writes them, which counts against it like any other write. A
request that cannot be met raises `AliasRefusedError`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from klc.compiler.abi.variant import AliasRefusedError
from klc.lang.analysis.dependence import Dependence
from klc.lang.analysis.touches import survey
from klc.lang.ir.ops import KernelIR
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.values import Buffer, Role


def merge_aliases(kernel: KernelIR, aliases: Mapping[str, tuple[str, ...]]) -> KernelIR:
    """Gives each result and its parameters one mutable buffer, named as the first parameter."""
    if not aliases:
        return kernel
    buffers = {b.name: b for b in kernel.parameters + kernel.results if isinstance(b, Buffer)}
    shared = {*aliases, *(name for names in aliases.values() for name in names)}
    dependence = Dependence(survey(kernel.body, {buffers[name] for name in shared}.__contains__))
    merged: dict[object, Buffer] = {}
    for result, parameters in aliases.items():
        for name in parameters:
            if not _may_overwrite(buffers[result], buffers[name], dependence):
                raise AliasRefusedError(result, name)
        both = replace(buffers[parameters[0]], role=Role.MUTABLE)
        merged |= {buffers[name]: both for name in (result, *parameters)}
    rewriter = Rewriter()
    rewriter.replacements |= merged
    return replace(
        rewriter.kernel(kernel),
        parameters=tuple(dict.fromkeys(rewriter.mapped(kernel.parameters))),
        results=tuple(result for result in kernel.results if result not in merged),
        aliases=dict(aliases),
    )


def _may_overwrite(result: Buffer, parameter: Buffer, dependence: Dependence) -> bool:
    """Whether each element of `parameter` is read before the write to that element of `result`."""
    touches = dependence.survey.touches
    writes = [touch for touch in touches[result] if touch.writes]
    return (
        parameter.role is Role.INPUT
        and (parameter.elem, len(parameter.shape)) == (result.elem, len(result.shape))
        and not any(
            dependence.clobbering_write(read, writes, since=0) for read in touches[parameter]
        )
    )
