"""Finds the reductions in a `for` whose order cannot matter, as in `m = max(m, x[j])`.

Those are extremes, and all that combines integers. A float sum rounds, so it keeps its order.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from klc.lang.elements import wide
from klc.lang.ir.builder import Builder
from klc.lang.ir.operators import builtin
from klc.lang.ir.ops import Accumulate, Block, Compute, For, Get, Op, Opcode, Operator, Set
from klc.lang.ir.traverse import Users, blocks, users_in, walk, with_blocks
from klc.lang.ir.values import Cell, Value
from klc.lang.source import Span

_EXTREMES = Opcode.MIN, Opcode.MAX
_OF_INTEGERS = Opcode.ADD, Opcode.MUL, Opcode.AND, Opcode.OR, Opcode.XOR


class _Fold(NamedTuple):
    """`cell = operator(cell, term)`, perhaps under a condition."""

    cell: Cell
    ops: Block
    """From the `Get` to the `Set`."""
    operator: Operator
    term: Value
    condition: Value | None


def with_accumulations(loop: For, cells: set[Cell], span: Span) -> For | None:
    """`loop` with an `Accumulate` for each change of `cells`, if it uses them for nothing else."""
    users = users_in(loop.body)
    folds = {fold.ops[-1]: fold for fold in _folds(loop.body, cells, users)}
    operators = {op: fold.operator for fold in folds.values() for op in fold.ops}
    for cell in cells:
        found = {_exact(op) or operators.get(op) for op in users[cell]}
        if len(found) != 1 or None in found:
            return None

    def rewritten(block: Block) -> Block:
        builder = Builder()
        for op in block:
            if op in folds:
                cell, _, operator, term, condition = folds[op]
                term = builder.select(condition, term, operator.identity[0]) if condition else term
                builder.emit(Accumulate(operator, (cell,), (term,), span))
            elif op not in operators:
                builder.ops.append(with_blocks(op, [*map(rewritten, blocks(op))]))
        return tuple(builder.ops)

    return replace(loop, body=rewritten(loop.body))


def _folds(block: Block, cells: set[Cell], users: Users) -> Iterator[_Fold]:
    for op in block:
        for inner in blocks(op):
            yield from _folds(inner, cells, users)
        fold = _fold(op, users) if isinstance(op, Get) and op.cell in cells else None
        if fold and fold.ops[-1] in block:
            between = block[block.index(op) : block.index(fold.ops[-1])]
            if [each for each in walk(between) if each in users[fold.cell]] == [op]:
                yield fold


def _fold(get: Get, users: Users) -> _Fold | None:
    old = get.result
    steps: Block
    match users[old]:
        case [Compute() as step]:
            steps, new, condition = (step,), step.result, None
        case [Compute() as step, Compute(opcode=Opcode.SELECT) as choice]:
            if choice.args[1:] != (step.result, old) or users[step.result] != [choice]:
                return None
            steps, new, condition = (step, choice), choice.result, choice.args[0]
        case _:
            return None
    match users[new]:
        case [Set() as end] if end.cell is get.cell and _is_exact(step.opcode, old):
            [term] = (arg for arg in step.args if arg is not old)
            operator = builtin(step.opcode, old.elem)
            return _Fold(get.cell, (get, *steps, end), operator, term, condition)
    return None


def _exact(op: Op) -> Operator | None:
    match op:
        case Accumulate(operator=Operator(kind=Opcode() as opcode), values=[term]):
            return op.operator if _is_exact(opcode, term) else None
    return None


def _is_exact(opcode: Opcode, value: Value) -> bool:
    is_wide = wide(value.elem) is value.elem
    return is_wide and (opcode in _EXTREMES or (opcode in _OF_INTEGERS and not value.elem.is_float))
