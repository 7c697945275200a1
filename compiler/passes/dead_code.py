"""Removes what no effect depends on, from tensor IR or lane IR.

That covers unread cells, unread local buffers with their stores, unused loads with their bounds,
and the control flow that is left empty.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from klc.lang.ir.ops import PURE, Assume, Block, Generate, Op
from klc.lang.ir.traverse import blocks, definitions, keeping, operands, state
from klc.lang.ir.values import Value


def remove_dead_code(block: Block, results: Iterable[Value] = ()) -> Block:
    """`block` without what neither its effects nor `results` need."""
    liveness = _Liveness()
    liveness.index(block, None, None)
    return keeping(block, liveness.live(results))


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
            if op.effect is not PURE or isinstance(op, Assume):
                self._classify(op, parent, lazy)
            for inner in blocks(op):
                self.index(inner, op, op if isinstance(op, Generate) else lazy)

    def _classify(self, op: Op, parent: Op | None, lazy: Generate | None) -> None:
        effect = op.effect
        if effect.declares:
            self._makers[state(op)[0]].append(op)
        elif effect.is_atomic or effect.communicates:
            self._effects.append(op)
        elif effect.writes:
            self._serves(op, state(op))
        elif effect.stops:
            self._serves(op, (lazy.tensor,) if lazy else ())
        elif isinstance(op, Assume):
            (self._makers[parent] if parent else self._effects).append(op)

    def _serves(self, op: Op, owners: tuple[object, ...]) -> None:
        """Makes `op` live with any of `owners`, or always unless all are local."""
        if owners and all(owner in self._makers for owner in owners):
            for owner in owners:
                self._makers[owner].append(op)
        else:
            self._effects.append(op)

    def live(self, results: Iterable[Value]) -> set[Op]:
        live: set[Op] = set()
        pending = self._effects + [op for value in results for op in self._makers.get(value, ())]
        while pending:
            op = pending.pop()
            if op not in live:
                live.add(op)
                if (parent := self._parents[op]) is not None:
                    pending.append(parent)
                used = state(op) if op.effect.reads or op.effect.declares else ()
                for needed in (op, *operands(op), *used):
                    pending += self._makers.pop(needed, ())
        return live
