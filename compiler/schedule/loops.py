"""Questions about a `Forall` that several steps of scheduling ask."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from klc.compiler.schedule.extents import greatest_over
from klc.compiler.schedule.ops import LaneLoop
from klc.lang.analysis.places import axes
from klc.lang.elements import Elem, int_range
from klc.lang.ir.facts import Facts
from klc.lang.ir.ops import (
    Accessor,
    Accumulate,
    Allocate,
    Block,
    Compute,
    Declare,
    Forall,
    Get,
    If,
    Op,
    Opcode,
    Operator,
    Plane,
    Prefix,
    Set,
)
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import blocks, contains, defined_in, find, walk, with_blocks
from klc.lang.ir.values import Buffer, Cell, Value

ARITHMETIC = Compute | Declare | Get | Set | If
"""The operations that touch no memory, cannot fail and do not loop."""


def accesses_in(block: Block) -> list[Accessor]:
    return [op for op in walk(block) if isinstance(op, Accessor)]


def tiles_in(block: Block) -> list[Buffer]:
    """The buffers that `block` allocates, at any depth."""
    return [op.buffer for op in find(block, Allocate)]


def axis_facts(loop: Forall) -> Facts:
    """The ranges of the indices of `loop` alone."""
    facts = Facts()
    for index, extent in axes(loop).items():
        facts.assume_index(Poly.of(index), extent)
    return facts


def index_facts(block: Block) -> Facts:
    """The ranges of the indices of all the loops in `block`, anywhere inside its outermost."""
    facts, (least, _) = Facts(), int_range(Elem.I64)
    for loop in walk(block):
        for index, extent in axes(loop).items():
            if loop in block:
                facts.assume_index(Poly.of(index), extent)
                continue
            # An inner loop may be empty, so that its extent is positive must not become a fact.
            facts.assume_nonnegative(Poly.of(index))
            if facts.interval(extent)[0] >= least:
                facts.assume_nonnegative(extent - 1 - Poly.of(index))
    return facts


def is_in_bounds(access: Accessor, facts: Facts) -> bool:
    return all(map(facts.in_range, access.index, access.buffer.shape))


def longest(extent: Poly, loop: Forall) -> Poly:
    """The most that an extent is in any iteration of `loop`, if it only grows or shrinks."""
    return greatest_over(extent, axes(loop))


def reductions(loop: Forall) -> dict[tuple[Cell, ...], Operator]:
    """The cells outside `loop` that it accumulates into, with their operators."""
    own = {op.cell for op in find(loop.body, Declare)}
    return {op.cells: op.operator for op in find(loop.body, Accumulate) if op.cells[0] not in own}


def ordered_step(loop: Forall) -> Prefix | Accumulate | None:
    """The scan, or the reduction that does not commute, for which `loop` keeps its order."""
    for op in loop.body:
        match op:
            case Prefix():
                return op
            case Accumulate() if not op.operator.commutative and op.cells in reductions(loop):
                return op
    return None


def is_ordered(loop: Forall) -> bool:
    return ordered_step(loop) is not None


def combines(loop: Forall) -> bool:
    """Whether its iterations feed a reduction or a scan."""
    return bool(reductions(loop)) or is_ordered(loop)


def uses_planes(loop: Forall) -> bool:
    """Whether the last axis of `loop` is the one that plane operations work across."""
    is_elementwise = isinstance(loop, LaneLoop) or loop.construct == "elementwise"
    return is_elementwise and contains(loop.body, Plane)


def is_pinned(loop: Forall) -> bool:
    """Whether the source insists that iterations along the last axis are neighbouring lanes."""
    return uses_planes(loop) or (loop.simd is not None and loop.construct != "parallel")


def outermost_loops(block: Block) -> Iterator[Forall]:
    for op in block:
        if isinstance(op, Forall):
            yield op
        else:
            for inner in blocks(op):
                yield from outermost_loops(inner)


def replace_loops(block: Block, change: Callable[[Forall], Block]) -> Block:
    """`block` with each outermost `Forall` replaced."""
    ops: list[Op] = []
    for op in block:
        if isinstance(op, Forall):
            ops += change(op)
        else:
            ops.append(with_blocks(op, [replace_loops(inner, change) for inner in blocks(op)]))
    return tuple(ops)


def operation_count(loop: Forall) -> int:
    return sum(1 for _ in walk(loop.body))


def range_tests(loop: Forall) -> tuple[list[Compute], list[Compute]]:
    """The `IN_RANGE` tests that hold for a whole vector if they hold at both its ends.

    First come those that move with the lanes, then those that all lanes share.
    """
    local, index = defined_in(loop.body), loop.indices[-1]
    moving: list[Compute] = []
    shared: list[Compute] = []
    for op in find(loop.body, Compute):
        if op.opcode is Opcode.IN_RANGE:
            subscript, extent = map(Poly.of, op.args)
            slope = gentle_slope(subscript, index)
            is_outside = local.isdisjoint([*subscript.values(), *extent.values()])
            if slope is not None and is_outside and not extent.mentions(index):
                (moving if slope else shared).append(op)
    return moving, shared


def away_from_edges(value: Value) -> Poly:
    """What a clamped or wrapped subscript is, wherever its range test holds."""
    match value.definition:
        case Compute(opcode=Opcode.SELECT, args=(test, inside, _)) if (
            test.definition and test.definition.opcode is Opcode.IN_RANGE
        ):
            return Poly.of(inside).substitute(away_from_edges)
    return Poly.of(value)


def gentle_slope(poly: Poly, index: Value) -> int | None:
    """Its slope, if that is a constant too small for it to wrap between two corners of a tile."""
    slope = None if (found := poly.slope(index)) is None else found.constant
    return slope if slope is not None and abs(slope) < 1 << 32 else None
