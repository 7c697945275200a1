"""Proves that the results do not depend on a maximum, as they do not on one that guards an `exp`.

Its gradient would take two more passes over the row, and come to nothing but rounding.

Let the maximum be `m`. A value that moves with it must be `v + k * m` or `v * exp(k * m)`, for a
constant `k` and some `v` that does not, and none that is stored may move at all.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from klc.lang.gradient.activity import Carrier, flows, smooth_operands
from klc.lang.ir import ops
from klc.lang.ir.ops import Block, Op, Opcode, QualifiedName
from klc.lang.ir.traverse import blocks, state, walk
from klc.lang.ir.values import Cell


class _Motion(NamedTuple):
    """`k` in the one form or the other. At most one is not 0."""

    shift: int = 0
    scale: int = 0


_STILL = _Motion()
_EXP, _LOG = QualifiedName("math", "exp"), QualifiedName("math", "log")


def cancels(block: Block, cell: Cell) -> bool:
    """Whether nothing that `block` stores depends on what is reduced into `cell`."""
    uses = Counter(each for op in walk(block) for each in state(op))
    motions: dict[Carrier, _Motion] = {cell: _Motion(shift=1)}
    local: set[Carrier] = set()
    """The sums that start after `cell`, and so see one value of it, and that are still unread."""
    scope = _scope_of(block, cell)
    # Read in a loop, it could be a running maximum.
    if uses[cell] != 3 or not any(isinstance(op, ops.Get) and op.cell is cell for op in scope):
        return False
    for op in _inside_out(scope):
        if isinstance(op, ops.Declare) and op.initial.constant == 0:
            local.add(op.cell)
        elif isinstance(op, ops.Get):
            local.discard(op.cell)
        for target, sources in flows(op):
            if target is cell or motions.keys().isdisjoint(sources):
                continue
            motion = _motion(op, motions)
            # A sum has one declaration, one update and one read.
            is_shared = isinstance(target, Cell) and (target not in local or uses[target] != 3)
            if motion is None or is_shared:
                return False
            if motion != _STILL:
                motions[target] = motion
    # A lazy tensor around the reduction would carry many values of it out.
    return not any(
        isinstance(op, ops.Generate) and op.value in motions and op.tensor not in motions
        for op in walk(block)
    )


def _scope_of(block: Block, cell: Cell) -> Block:
    """What follows its declaration."""
    return next(
        each[at + 1 :]
        for each in (block, *(inner for op in walk(block) for inner in blocks(op)))
        for at, op in enumerate(each)
        if isinstance(op, ops.Declare) and op.cell is cell
    )


def _inside_out(block: Block) -> Iterator[Op]:
    for op in block:
        for inner in blocks(op):
            yield from _inside_out(inner)
        yield op


def _motion(op: Op, motions: dict[Carrier, _Motion]) -> _Motion | None:
    """That of what `op` makes, or None if it has neither form."""
    match op:
        case ops.Get(cell=source) | ops.Element(tensor=source) | ops.Generate(value=source):
            return motions[source]
        case ops.Accumulate(values=[term]) if op.operator.kind is Opcode.ADD:
            motion = motions.get(term, _STILL)
            return motion if motion.scale else None
        case ops.Call(args=[arg]) if op.function.name in (_EXP, _LOG):
            shift, scale = motions[arg]
            return None if (scale if op.function.name == _EXP else shift) else _Motion(scale, shift)
        case ops.Compute():
            first, *rest = (motions.get(op.args[at], _STILL) for at in smooth_operands(op))
            return _combined(op.opcode, first, rest[0]) if rest else _unary(op, first)
    return None


def _unary(op: ops.Compute, motion: _Motion) -> _Motion | None:
    if op.opcode is Opcode.NEG:
        return motion._replace(shift=-motion.shift)
    return motion if op.opcode is Opcode.CAST else None


def _combined(opcode: Opcode, left: _Motion, right: _Motion) -> _Motion | None:
    sign = -1 if opcode in (Opcode.SUB, Opcode.DIV) else 1
    if opcode in (Opcode.ADD, Opcode.SUB) and left.scale == right.scale:
        return left._replace(shift=left.shift + sign * right.shift)
    if opcode in (Opcode.MUL, Opcode.DIV) and not (left.shift or right.shift):
        return _Motion(scale=left.scale + sign * right.scale)
    return None
