"""Moves a read that can fail into the branches that use it, so that it fails only where needed.

After `let v = x[i + 1]`, `if i + 1 < N { y[i] = v }` then passes its check.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from klc.lang.analysis.effects import effects
from klc.lang.ir.ops import Block, Compute, Declare, Element, Get, If, Kernel, Load, Op, Opcode, Set
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import blocks, free_values, operands, walk, with_blocks
from klc.lang.ir.values import Cell, Value, constant

_MAX_COPIES = 8

_Side = tuple[int, int]
"""The position of a branch or a select in its block, and which side of it."""


def sink_reads(kernel: Kernel) -> Kernel:
    if not any(map(_can_fail, walk(kernel.body))):
        return kernel
    sinker = _Sinker()
    body = sinker.block(kernel.body)
    # Copying gives values of their own to the operations that went to several places.
    return Rewriter().kernel(replace(kernel, body=body)) if sinker.has_moved else kernel


class _Sinker:
    def __init__(self) -> None:
        self.has_moved = False

    def block(self, block: Block) -> Block:
        homes = _homes(block)
        self.has_moved |= bool(homes)
        arrivals: dict[_Side, list[Op]] = defaultdict(list)
        ops: list[Op] = []
        for at, op in enumerate(block):
            if op in homes:
                for side in homes[op]:
                    arrivals[side].append(op)
                continue
            is_host = arrivals[at, 0] or arrivals[at, 1]
            for part in _as_branch(op) if is_host and isinstance(op, Compute) else [op]:
                sides = ((*arrivals[at, side], *each) for side, each in enumerate(blocks(part)))
                ops.append(with_blocks(part, list(map(self.block, sides))))
        return tuple(ops)


def _as_branch(select: Compute) -> list[Op]:
    condition, then, otherwise = select.args
    cell = Cell(select.result.elem)
    return [
        Declare(cell, constant(cell.elem, 0)),
        If(condition, (Set(cell, then),), (Set(cell, otherwise),)),
        Get(select.result, cell),
    ]


def _can_fail(op: Op) -> bool:
    return isinstance(op, Load | Element) and bool(op.access.bounds)


def _fallible(ops: Iterable[Op]) -> dict[Op, Value]:
    """The reads that can fail and what is computed from them, each with its result."""
    found: dict[Op, Value] = {}
    results: set[Value] = set()
    for op in ops:
        if isinstance(op, Compute | Load | Element) and (
            _can_fail(op) or (results and not results.isdisjoint(operands(op)))
        ):
            found[op] = op.result
            results.add(op.result)
    return found


def _homes(block: Block) -> dict[Op, set[_Side]]:
    """For each operation that is to move, the sides that need it."""
    homes: dict[Op, set[_Side]] = {}
    if not (fallible := _fallible(block)):
        return homes
    users: dict[Value, set[_Side | None]] = defaultdict(set)
    next_write: dict[object, int] = {}
    for at, op in reversed(list(enumerate(block))):
        if (result := fallible.get(op)) and None not in users[result]:
            sides = set(filter(None, users[result]))
            branches = {position for position, _ in sides}
            limit = next_write.get(op.buffer, len(block)) if isinstance(op, Load) else len(block)
            if 0 < len(sides) == len(branches) <= _MAX_COPIES and max(branches) <= limit:
                homes[op] = sides
                for value in operands(op):
                    users[value] |= sides
                continue
        for value, side in _uses(op):
            users[value].add(None if side is None else (at, side))
        next_write |= dict.fromkeys(effects((op,)).writes, at)
    # Arithmetic moves only to follow a read.
    return {op: homes[op] for op in _fallible(reversed(homes))}


def _uses(op: Op) -> Iterator[tuple[Value, int | None]]:
    """What `op` needs, each with the side that needs it, or None if it is always needed."""
    if isinstance(op, Compute) and op.opcode is Opcode.SELECT:
        yield from zip(op.args, (None, 0, 1), strict=True)
        return
    yield from ((value, None) for value in operands(op))
    for side, inner in enumerate(blocks(op)):
        yield from ((value, side if isinstance(op, If) else None) for value in free_values(inner))
