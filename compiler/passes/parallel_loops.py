"""Makes a `for` parallel where no iteration can tell, as in `for j in N { y[j] = 2 * x[j] }`.

A loop that could fail stays in order, so that it reports its first failure.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.passes.exact_folds import with_accumulations
from klc.lang.analysis.dependence import keeps_to_itself
from klc.lang.analysis.effects import effects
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
from klc.lang.ir.values import Cell


def parallelise_loops(kernel: KernelIR) -> KernelIR:
    if not contains(kernel.body, For):
        return kernel
    return replace(kernel, body=_parallelised(kernel.body, in_device_scope=True))


def _parallelised(block: Block, in_device_scope: bool) -> Block:
    ops: list[Op] = []
    for op in block:
        if isinstance(op, For) and _would_gain(op, in_device_scope):
            op = _in_any_order(op) or op
        is_outside = in_device_scope and not isinstance(op, Forall)
        ops.append(with_blocks(op, [_parallelised(each, is_outside) for each in blocks(op)]))
    return tuple(ops)


def _would_gain(loop: For, in_device_scope: bool) -> bool:
    """Not if the workers have enough to share already, in a way that they would lose."""
    if contains(loop.body, Allocate):
        return False
    inner = find(loop.body, Forall)
    if not in_device_scope:
        return not inner
    is_product = any(op.factors for op in find(loop.body, Accumulate))
    return not any(
        each.construct or each.label or (is_product and contains(each.body, Forall))
        for each in inner
    )


def _in_any_order(loop: For) -> Forall | None:
    use = effects((loop,))
    if (
        loop.span is None
        or loop.running
        or use.communicates
        or not use.writes
        or contains(loop.body, Check, Atomic, AccumulateAt, While)
        or any(isinstance(op, Accessor) and op.access.unordered for op in walk(loop.body))
    ):
        return None
    cells = {each for each in use.writes if isinstance(each, Cell)}
    if (folded := with_accumulations(loop, cells, loop.span) if cells else loop) is None:
        return None
    if not keeps_to_itself(loop, (use.writes - cells).__contains__):
        return None
    return Forall((loop.index,), (Poly.of(loop.count),), folded.body, loop.span)
