"""The part of a block that some of its outcomes depend on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from klc.lang.ir.ops import Assume, Block, Check, Generate, Op
from klc.lang.ir.traverse import blocks, definitions, keeping, operands, state


def slice_of(block: Block, wanted: Iterable[object], keeps_checks: bool = False) -> Block:
    """What gives the `wanted` values, and writes the wanted cells and tensors.

    A check stays if its block does, since later code may rely on it. With `keeps_checks`, it
    also keeps that block, unless it is in a lazy tensor.
    """
    makers: dict[object, list[Op]] = defaultdict(list)
    parents: dict[Op, Op | None] = {}

    def index(block: Block, parent: Op | None, is_lazy: bool) -> None:
        for op in block:
            parents[op] = parent
            written = state(op) if op.effect.writes or op.effect.declares else ()
            for made in (*definitions(op), *written):
                makers[made].append(op)
            if isinstance(op, Check | Assume):
                is_root = keeps_checks and isinstance(op, Check) and not is_lazy
                makers[None if is_root else parent].append(op)
            for inner in blocks(op):
                index(inner, op, is_lazy or isinstance(op, Generate))

    index(block, None, is_lazy=False)
    live: set[Op] = set()
    pending = [op for each in (None, *wanted) for op in makers.pop(each, ())]
    while pending:
        if (op := pending.pop()) not in live:
            live.add(op)
            if parent := parents[op]:
                pending.append(parent)
            for used in (op, *operands(op), *state(op)):
                pending += makers.pop(used, ())
    return keeping(block, live)
