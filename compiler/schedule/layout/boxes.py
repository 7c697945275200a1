"""Finds whether the rows of a tile are a box of a tensor, over several of its axes."""

from __future__ import annotations

from itertools import product

from klc.compiler.lane.engine import MAX_RANK
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.layout.layouts import FIRST_ROW, EngineView
from klc.compiler.schedule.ops import LaneLoop
from klc.compiler.schedule.runs import by_runs
from klc.lang.ir.facts import conjuncts
from klc.lang.ir.ops import Accessor, Compute, If, Load, Opcode
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.traverse import defined_in, find


def box_view(
    access: Accessor, loop: LaneLoop, shape: tuple[int, int], rows: int, context: Scheduling
) -> EngineView | None:
    """For the one access of a loop over a tile of `shape`. The engine moves `rows` at a time."""
    facts, (row, column), buffer = context.assumptions.facts, loop.indices, access.buffer
    with facts.scope():
        facts.assume_index(Poly.of(column), Poly.of(shape[1]))
        *leading, last = index = [by_runs(at, facts) for at in access.index]
    *strides, stride = context.geometry.strides(buffer)
    if (
        len(index) > MAX_RANK
        or stride != buffer.elem.size
        or last.slope(column) != 1
        or last.mentions(row)
        or any(at.mentions(column) for at in leading)
        or not defined_in(loop.body).isdisjoint(value for at in index for value in at.values())
    ):
        return None
    # The rows are a box if they count through it in order, and so the last is its far corner.
    moves = [
        tuple((at.at({row: Poly.of(number)}) - at.at({row: ZERO})).constant for at in leading)
        for number in range(shape[0])
    ]
    whole, box = ([(move or 0) + 1 for move in moves[count - 1]] for count in (shape[0], rows))
    if not all(0 < side <= shape[0] for side in whole) or moves != [*product(*map(range, whole))]:
        return None
    corner = tuple(at.at({row: Poly.of(FIRST_ROW), column: ZERO}) for at in reversed(index))
    return EngineView(
        buffer, ZERO, buffer.shape[::-1], tuple(strides[::-1]), corner, tuple(box[::-1])
    )


def only_pads(loop: LaneLoop, load: Load) -> bool:
    """Whether its branches skip `load` only outside the tensor, where the engine gives zeros."""
    bounds, branches = set(zip(load.index, load.buffer.shape, strict=True)), find(loop.body, If)

    def is_bound(test: Compute | None) -> bool:
        if test is None or test.opcode not in (Opcode.IN_RANGE, Opcode.LT):
            return False
        return tuple(map(Poly.of, test.args)) in bounds

    parts = (part for op in branches for part in conjuncts(op.condition, True))
    has_else = any(op.otherwise for op in branches)
    return not has_else and all(truth and is_bound(part.definition) for part, truth in parts)
