"""Keeps a row between the loops of a group, rather than load or compute it again.

Where a later loop over the same extent needs what an earlier one had, the earlier one leaves it
in a tile. A GPU keeps loads and costly values, and such tiles go in registers. A CPU has its
caches for the loads, and keeps only costly values and gathers.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

from klc.compiler.passes.cost import cost
from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.loops import accesses_in, tiles_in, uses_planes
from klc.compiler.schedule.ops import Grid
from klc.lang.elements import Elem
from klc.lang.ir.ops import (
    Access,
    Allocate,
    Block,
    Check,
    Compute,
    Declare,
    Forall,
    Get,
    If,
    Load,
    Op,
    Opcode,
    Set,
    Store,
)
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import assigned_cells, blocks, contains, defined_in, with_blocks
from klc.lang.ir.values import Buffer, Cell, Role, Value

_Fits = Callable[[Poly], bool]
_Keeps = Callable[[Load, Forall], bool]


def keep_rows(grid: Grid, fits: _Fits, keeps: _Keeps, context: Scheduling) -> Grid:
    """`fits` says whether there is room for a row so long, and `keeps` which loads are worth it."""
    body = _keep(grid.body, fits, keeps, context.policy.costly_value)
    has_kept = len(tiles_in(body)) > len(tiles_in(grid.body))
    if has_kept and not context.choose("keep_rows", grid.span, SWITCH, True):
        body = grid.body
    return replace(grid, body=remove_dead_code(body))


def _keep(block: Block, fits: _Fits, keeps: _Keeps, costly: int) -> Block:
    numbering = _Numbering()
    rows: dict[Op, _Pass] = {}
    first_seen: dict[tuple[Poly, _ValueClass], tuple[_Pass, Op]] = {}
    for op in block:
        if not (isinstance(op, Forall) and len(op.indices) == 1) or uses_planes(op):
            numbering.skip(op)
            continue
        row = rows[op] = _Pass(op)
        for definition, term in numbering.terms_of(op).items():
            is_wanted = term.cost >= costly or (
                isinstance(definition, Load) and keeps(definition, op)
            )
            if term.varies and is_wanted:
                earlier, original = first_seen.setdefault((op.extents[0], term), (row, definition))
                if earlier is not row and fits(op.extents[0]):
                    row.taken[definition] = earlier.keep(original)
    ops: list[Op] = []
    for op in block:
        if op in rows:
            ops += rows[op].rewritten()
        elif isinstance(op, Forall):
            ops.append(op)
        else:
            ops.append(with_blocks(op, [_keep(each, fits, keeps, costly) for each in blocks(op)]))
    return tuple(ops)


def _result(op: Op) -> Value:
    assert isinstance(op, Compute | Get | Load)
    return op.result


class _Pass:
    """A loop, with the values that it leaves in tiles and those that it takes from them."""

    def __init__(self, loop: Forall) -> None:
        self._loop = loop
        self._kept: dict[Op, Buffer] = {}
        self.taken: dict[Op, Buffer] = {}

    def keep(self, op: Op) -> Buffer:
        name, span = ("kept", self._loop.span)
        if isinstance(op, Load):
            name, span = op.buffer.name, op.access.span
        tile = Buffer(name, _result(op).elem, self._loop.extents, Role.LOCAL, span)
        return self._kept.setdefault(op, tile)

    def rewritten(self) -> list[Op]:
        loop, access = self._loop, Access(self._loop.span)
        index, local = (Poly.of(loop.indices[0]),), defined_in(loop.body)
        early: list[Op] = []
        body: list[Op] = []
        for op in loop.body:
            if op in self.taken:
                body.append(Load(_result(op), self.taken[op], index, access))
            elif op not in self._kept:
                body.append(op)
            elif isinstance(op, Load) and self._may_load_early(op, local):
                early.append(self._loader(op))
                body.append(Load(op.result, self._kept[op], index, access))
            else:
                body += op, Store(self._kept[op], index, _result(op), access)
        return [*map(Allocate, self._kept.values()), *early, replace(loop, body=tuple(body))]

    def _may_load_early(self, op: Load, local: set[Value]) -> bool:
        is_addressable = not any(v in local for each in op.index for v in each.values())
        is_written = any(
            other.buffer is op.buffer and not isinstance(other, Load)
            for other in accesses_in(self._loop.body)
        )
        return is_addressable and not is_written and not contains(self._loop.body, Check)

    def _loader(self, op: Load) -> Forall:
        """A loop that only loads, so that the whole row is in flight before any of it is used."""
        index, value = Value(Elem.I64, "j"), Value(op.result.elem)
        at = tuple(each.at({self._loop.indices[0]: Poly.of(index)}) for each in op.index)
        store = Store(self._kept[op], (Poly.of(index),), value, Access(op.access.span))
        return replace(
            self._loop, indices=(index,), body=(replace(op, result=value, index=at), store)
        )


@dataclass(frozen=True, eq=False)
class _ValueClass:
    """Stands for all values that are the same function of their loop's index."""

    varies: bool
    cost: int = 0
    symbol: Poly = field(default_factory=lambda: Poly.of(Value(Elem.I64)))
    """Stands for it in subscripts."""


class _Numbering:
    """Value numbering across loops. A branch numbers like a select, so it hides nothing."""

    def __init__(self) -> None:
        self._interned: dict[Hashable, _ValueClass] = {}
        self._terms: dict[Value, _ValueClass] = {}
        self._position = _ValueClass(varies=True)
        self._writes: Counter[Buffer] = Counter()

    def skip(self, op: Op) -> None:
        self._writes.update(
            each.buffer for each in accesses_in((op,)) if not isinstance(each, Load)
        )

    def terms_of(self, loop: Forall) -> dict[Op, _ValueClass]:
        """The term of each operation directly in `loop` that could be kept."""
        self._terms[loop.indices[0]] = self._position
        self._run(loop.body, {})
        return {
            op: self._terms[op.result]
            for op in loop.body
            if isinstance(op, Compute | Get | Load) and op.result.poly is None
        }

    def _run(self, block: Block, cells: dict[Cell, _ValueClass]) -> None:
        for op in block:
            match op:
                case Compute():
                    key = op.opcode, op.result.elem, op.fast
                    term = self._intern(key, [*map(self._term, op.args)], cost((op,)))
                    self._terms[op.result] = term
                case Load() if not op.access.unordered:
                    self._terms[op.result] = self._load(op)
                case Load():
                    self._terms[op.result] = _ValueClass(varies=True)
                case Declare():
                    cells[op.cell] = self._term(op.initial)
                case Set():
                    cells[op.cell] = self._term(op.value)
                case Get():
                    self._terms[op.result] = cells.setdefault(op.cell, _ValueClass(varies=True))
                case If():
                    self._branch(op, cells)
                case _:
                    self.skip(op)
                    for cell in assigned_cells((op,)):
                        cells[cell] = _ValueClass(varies=True)

    def _branch(self, op: If, cells: dict[Cell, _ValueClass]) -> None:
        then, otherwise = dict(cells), dict(cells)
        self._run(op.then, then)
        self._run(op.otherwise, otherwise)
        for cell in cells:
            if then[cell] is not otherwise[cell]:
                sides = [self._term(op.condition), then[cell], otherwise[cell]]
                cells[cell] = self._intern(Opcode.SELECT, sides, 1)

    def _load(self, op: Load) -> _ValueClass:
        values = dict.fromkeys(value for subscript in op.index for value in subscript.values())
        terms = [self._term(value) for value in values]
        pattern = tuple(each.substitute(lambda v: self._term(v).symbol) for each in op.index)
        return self._intern((op.buffer, self._writes[op.buffer], pattern), terms, 0)

    def _term(self, value: Value) -> _ValueClass:
        return self._terms.setdefault(value, _ValueClass(varies=False))

    def _intern(self, key: Hashable, operands: list[_ValueClass], price: int) -> _ValueClass:
        varies = any(term.varies for term in operands)
        depth = max((term.cost for term in operands), default=0) + price if varies else 0
        return self._interned.setdefault((key, *operands), _ValueClass(varies, depth))
