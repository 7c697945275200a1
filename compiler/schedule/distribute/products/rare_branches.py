"""Takes the rare branches out of a row's loop, which runs again with them if any was wanted.

A thread of a row loop has two lanes and few other warps beside it. Only its other steps can hide a
step's latency, and they cannot overlap while a branch stands between them.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.loops import ARITHMETIC, accesses_in, is_ordered, reductions
from klc.compiler.schedule.ops import LaneLoop
from klc.compiler.schedule.slices import slice_for
from klc.lang.analysis.effects import effects
from klc.lang.elements import Elem
from klc.lang.ir import operators
from klc.lang.ir.ops import Accumulate, Block, If, Load, Op, Opcode, Store
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains, find, walk
from klc.lang.ir.values import FALSE, Buffer


def speculated(loop: LaneLoop, context: Scheduling) -> Block:
    rare = [op for op in loop.body if _is_rare(op)]
    if not (rare and _may_run_twice(loop)):
        return (loop,)
    if not context.choose("speculate", loop.span, SWITCH, True, regroups=False):
        return (loop,)
    copier = Rewriter()
    builder, either = copier.builder, operators.builtin(Opcode.OR, Elem.BOOL)
    starts = {cell: builder.get(cell) for cells in reductions(loop) for cell in cells}
    is_wanted = builder.declare(FALSE, "is_wanted")
    hopeful = (
        Accumulate(either, (is_wanted,), (op.condition,), loop.span)
        if isinstance(op, If) and op in rare
        else op
        for op in loop.body
    )
    copier.copy(replace(loop, body=tuple(hopeful)))

    def again() -> None:
        for cell, start in starts.items():
            builder.set(cell, start)
        copier.copy(loop)

    builder.branch(builder.get(is_wanted), again, expected=False)
    return tuple(builder.ops)


def _is_rare(op: Op) -> bool:
    """A branch with one side that the passes did not turn into selects, as the library has."""
    is_arithmetic = all(isinstance(each, ARITHMETIC) for each in walk((op,)))
    return isinstance(op, If) and not op.otherwise and is_arithmetic


def _may_run_twice(loop: LaneLoop) -> bool:
    """The first time with wrong values, which must then steer no access."""
    own, stores = effects(loop.body), find(loop.body, Store)
    places = (value for op in accesses_in(loop.body) for at in op.index for value in at.values())
    guards = (op.condition for op in find(loop.body, If) if contains((op,), Load))
    steering = slice_for(loop.body, [*places, *guards])
    return (
        not is_ordered(loop)
        and all(isinstance(op, ARITHMETIC | Load | Store | Accumulate) for op in walk(loop.body))
        and not any(isinstance(each, Buffer) for each in own.reads & own.writes)
        and all(op in loop.body and not op.access.unordered for op in stores)
        and not any(map(_is_rare, steering))
    )
