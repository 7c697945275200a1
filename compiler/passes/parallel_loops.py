"""Makes a `for` parallel where no iteration can tell, as in `for j in N { y[j] = 2 * x[j] }`.

A loop that could fail stays in order, so that it reports its first failure.
"""

from __future__ import annotations

from dataclasses import replace

from klc.lang.analysis.dependence import Dependence
from klc.lang.analysis.effects import effects
from klc.lang.analysis.touches import survey
from klc.lang.ir.ops import (
    Accessor,
    Accumulate,
    AccumulateAt,
    Allocate,
    Atomic,
    Block,
    Check,
    For,
    Forall,
    KernelIR,
    Op,
    While,
)
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import blocks, contains, find, walk, with_blocks
from klc.lang.ir.values import Buffer


def parallelise_loops(kernel: KernelIR) -> KernelIR:
    if not contains(kernel.body, For):
        return kernel
    return replace(kernel, body=_parallelised(kernel.body, in_device_scope=True))


def _parallelised(block: Block, in_device_scope: bool) -> Block:
    ops: list[Op] = []
    for op in block:
        if isinstance(op, For) and _would_gain(op, in_device_scope) and _is_independent(op):
            assert op.span is not None
            op = Forall((op.index,), (Poly.of(op.count),), op.body, op.span)
        is_outside = in_device_scope and not isinstance(op, Forall)
        ops.append(with_blocks(op, [_parallelised(each, is_outside) for each in blocks(op)]))
    return tuple(ops)


def _would_gain(loop: For, in_device_scope: bool) -> bool:
    """Not if the workers have enough to share already, in a way that they would lose."""
    if loop.span is None or contains(loop.body, Allocate):
        return False
    inner = find(loop.body, Forall)
    if not in_device_scope:
        return not inner
    is_product = any(op.factors for op in find(loop.body, Accumulate))
    return not any(
        each.construct or each.label or (is_product and contains(each.body, Forall))
        for each in inner
    )


def _is_independent(loop: For) -> bool:
    use = effects((loop,))
    if (
        loop.running
        or use.communicates
        or not use.writes
        or not all(isinstance(state, Buffer) for state in use.writes)
        or contains(loop.body, Check, Atomic, AccumulateAt, While)
        or any(isinstance(op, Accessor) and op.access.unordered for op in walk(loop.body))
    ):
        return False
    dependence = Dependence(survey((loop,), use.writes.__contains__))
    return all(dependence.is_partitioned(loop, each) for each in dependence.survey.touches.values())
