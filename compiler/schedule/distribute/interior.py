"""Gives loops over a tile a second version, for when their masks let every element through.

A comparison that is linear in the indices holds throughout the tile if it does at two corners.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from klc.compiler.passes.cost import cost
from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.loops import gentle_slope
from klc.lang.analysis.places import axes
from klc.lang.elements import Elem
from klc.lang.ir.facts import conjuncts
from klc.lang.ir.ops import Block, Compute, Forall, If, Op, Opcode
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import defined_in, find, walk
from klc.lang.ir.values import FALSE, TRUE, Value

_Corner = dict[Value, Poly]


def with_interior(loops: Block) -> Block:
    """`loops`, or a choice between them and a copy with their comparisons settled."""
    local, settler = defined_in(loops), _Settler()
    extents = {
        index: extent
        for each in find(loops, Forall)
        for index, extent in axes(each).items()
        if local.isdisjoint(extent.values())
    }
    builder, conditions = settler.builder, []
    for test, truth in _expectations(loops):
        sides = [*map(Poly.of, test.args)]
        if not (local - extents.keys()).isdisjoint(v for side in sides for v in side.values()):
            continue
        for corner in _corners(test, truth, extents):
            holds = builder.relate(test.opcode, *(side.at(corner) for side in sides))
            conditions.append(holds if truth else builder.compute(Opcode.NOT, holds))
            settler.settled[test] = TRUE if truth else FALSE
    if not conditions:
        return loops
    is_interior = builder.all_of(*conditions)
    builder.branch(is_interior, lambda: settler.inline(loops), lambda: builder.splice(loops))
    return remove_dead_code(tuple(builder.ops))


def _expectations(block: Block) -> Iterator[tuple[Compute, bool]]:
    """Comparisons of `i64`s, each with the outcome that leads to real work, not to a constant."""
    for op in walk(block):
        match op:
            case If():
                claims = conjuncts(op.condition, cost(op.then) >= cost(op.otherwise))
            case Compute(opcode=Opcode.SELECT, args=(condition, then, _)):
                claims = conjuncts(condition, then.constant is None)
            case _:
                continue
        for value, truth in claims:
            if (test := value.definition) and test.args[0].elem is Elem.I64:
                yield test, truth


def _corners(test: Compute, truth: bool, extents: Mapping[Value, Poly]) -> list[_Corner]:
    """The two where its sides are nearest and furthest apart, or none if that proves nothing."""
    is_range = test.opcode is Opcode.IN_RANGE and truth
    if not (is_range or test.opcode in (Opcode.LT, Opcode.LE)):
        return []
    left, right = map(Poly.of, test.args)
    corners: list[_Corner] = [{}, {}]
    for index, extent in extents.items():
        slopes = [gentle_slope(side, index) for side in (left, right)]
        if slopes[0] is None or slopes[1] is None or (is_range and slopes[1]):
            return []
        rises = slopes[0] > slopes[1]
        corners[rises][index], corners[not rises][index] = extent - 1, ZERO
    return corners


class _Settler(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.settled: dict[Op, Value] = {}

    def visit(self, op: Op) -> None:
        if isinstance(op, Compute) and op in self.settled:
            self.replacements[op.result] = self.settled[op]
        else:
            self.copy(op)
