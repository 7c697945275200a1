"""Removes what no effect depends on, from tensor IR or lane IR.

That covers unread cells, unread local buffers with their stores, unused loads with their bounds,
and the control flow that is left empty. An operation that is not known here is an effect.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from klc.compiler.lane import Permute, Pick, Read, Vote
from klc.lang.ir.ops import (
    Accumulate,
    AccumulateAt,
    Allocate,
    Assume,
    Atomic,
    Block,
    Check,
    Clear,
    Compute,
    Declare,
    Element,
    For,
    Forall,
    Generate,
    Get,
    If,
    Load,
    Op,
    Prefix,
    Set,
    Store,
    While,
)
from klc.lang.ir.traverse import blocks, definitions, operands, with_blocks

_PURE = frozenset(
    {Compute, Get, Load, Element, Prefix, If, For, While, Forall, Read, Permute, Pick, Vote}
)


def remove_dead_code(block: Block) -> Block:
    liveness = _Liveness()
    liveness.index(block, None, None)
    return _kept(block, liveness.live())


class _Liveness:
    def __init__(self) -> None:
        self._effects: list[Op] = []
        self._parents: dict[Op, Op | None] = {}
        self._makers: dict[object, list[Op]] = defaultdict(list)
        """For each value, cell, tensor or operation, the operations that live if it does."""

    def index(self, block: Block, parent: Op | None, lazy: Generate | None) -> None:
        makers = self._makers
        for op in block:
            self._parents[op] = parent
            for value in definitions(op):
                makers[value].append(op)
            if type(op) not in _PURE:
                self._classify(op, parent, lazy)
            for inner in blocks(op):
                self.index(inner, op, op if isinstance(op, Generate) else lazy)

    def _classify(self, op: Op, parent: Op | None, lazy: Generate | None) -> None:
        owners: tuple[object, ...] = ()
        match op:
            case Declare(cell=own) | Allocate(buffer=own) | Generate(tensor=own):
                self._makers[own].append(op)
                return
            case Set():
                owners = (op.cell,)
            case Accumulate():
                owners = op.cells
            case Store() | AccumulateAt() | Clear():
                owners = (op.buffer,)
            case Check():
                owners = (lazy and lazy.tensor,)
            case Assume() if parent is not None:
                self._makers[parent].append(op)
                return
        if owners and all(owner in self._makers for owner in owners):
            for owner in owners:
                self._makers[owner].append(op)
        else:
            self._effects.append(op)

    def live(self) -> set[Op]:
        live: set[Op] = set()
        pending = list(self._effects)
        while pending:
            op = pending.pop()
            if op not in live:
                live.add(op)
                if (parent := self._parents[op]) is not None:
                    pending.append(parent)
                for needed in (op, *operands(op), *_state(op)):
                    pending += self._makers.pop(needed, ())
        return live


def _state(op: Op) -> Iterator[object]:
    """The cells and tensors that `op` cannot do without."""
    match op:
        case Compute():
            pass
        case Get(cell=state) | For(running=state) | Element(tensor=state) | Generate(tensor=state):
            yield state
        case Load() | Atomic():
            yield op.buffer
        case Accumulate():
            yield from op.cells


def _kept(block: Block, live: set[Op]) -> Block:
    return tuple(
        with_blocks(op, [_kept(each, live) for each in inner]) if (inner := blocks(op)) else op
        for op in block
        if op in live
    )
