"""Backward slices of a block, which take each of its own operations whole or not at all."""

from __future__ import annotations

from collections.abc import Iterable

from klc.lang.analysis.effects import State, effects
from klc.lang.ir.ops import Block, Check, Op
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import blocks, contains, definitions, free_values, state, walk
from klc.lang.ir.values import Value

Needs = Iterable[Value | State]


def inputs_of(block: Block) -> list[Value | State]:
    return [*free_values(block), *effects(block).reads]


def slice_for(block: Block, needs: Needs, also: Iterable[Op] = ()) -> Block:
    """The operations that `needs` come from, with those of `also` and all that they come from."""
    live, wanted, kept = set[object](needs), set(also), []
    for op in reversed(block):
        writes = effects((op,)).writes
        declared = state(op) if op.effect.declares else ()
        results = () if blocks(op) else definitions(op)
        if op in wanted or not live.isdisjoint((*results, *declared, *writes)):
            kept.append(op)
            live.update(inputs_of((op,)), writes)
    return tuple(reversed(kept))


def depends_on(block: Block, needs: Needs, value: Value) -> bool:
    needs = list(needs)
    return value in needs or value in free_values(slice_for(block, needs))


def checks_in(block: Block) -> list[Op]:
    return [op for op in block if contains((op,), Check)]


def are_alike(first: Block, second: Block, renaming: dict[Value, Value], *results: Value) -> bool:
    """Whether two blocks are one computation, and their two `results` one value of it."""
    renamer, pairs = Rewriter(), [*zip(walk(first), walk(second), strict=False)]
    renamer.replacements.update(renaming)
    for one, other in pairs:
        if type(one) is not type(other):
            return False
        renamer.replacements.update(zip(definitions(one), definitions(other), strict=False))
        if one.effect.declares:
            renamer.replacements.update(zip(state(one), state(other), strict=True))
        for name, field in vars(one).items():
            theirs = getattr(other, name)
            if name in one.nested:
                field, theirs = len(field), len(theirs)
            if name not in ("span", "access") and renamer.mapped(field) != theirs:
                return False
    return len(first) == len(second) and renamer.mapped(results[0]) is results[1]
