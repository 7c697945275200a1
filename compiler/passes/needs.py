"""Finds when the result of each operation is needed.

A value is needed where an effect uses it: a write to memory or to a variable of an outer block, a
check, output, or the control flow around one of those. Whatever goes into a needed value is needed
too, but for the side that a select does not pick, and the elements of a lazy tensor that nothing
takes. The answer is exact where only loops, which may be empty, stand between a value and its uses.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from operator import or_

from klc.lang.analysis.effects import effects
from klc.lang.analysis.places import axes
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import (
    Block,
    Call,
    Check,
    Compute,
    Declare,
    Element,
    For,
    Generate,
    Get,
    If,
    Load,
    Op,
    Opcode,
    Set,
    While,
)
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import blocks, contains, operands, state, walk
from klc.lang.ir.values import Cell, Lazy, Value

NonEmpty = frozenset[Poly]
"""The condition that each of these extents is positive, so that loops over them run."""


@dataclass(frozen=True)
class Need:
    """A necessary and a sufficient condition for something to be needed."""

    only_if: NonEmpty = frozenset()
    surely_if: NonEmpty | None = None
    """None if no condition on extents suffices."""

    @staticmethod
    def inside(extents: Iterable[Poly]) -> Need:
        """That of a use which loops over `extents` always reach."""
        doubtful = frozenset(extent for extent in extents if (extent.constant or 0) < 1)
        return Need(doubtful, doubtful)

    def __or__(self, other: Need) -> Need:
        """That of something with both uses."""
        sufficient = (each for each in (self.surely_if, other.surely_if) if each is not None)
        return Need(self.only_if & other.only_if, min(sufficient, key=len, default=None))

    def __and__(self, other: Need) -> Need:
        """That of a use that counts only when both hold."""
        if self.surely_if is None or other.surely_if is None:
            return Need(self.only_if | other.only_if)
        return Need(self.only_if | other.only_if, self.surely_if | other.surely_if)

    def guard(self, is_given: Callable[[Poly], bool]) -> NonEmpty | None:
        """The condition that it equals where the given extents are positive, if there is one."""
        if self.surely_if is None:
            return None
        rest = frozenset(extent for extent in self.surely_if if not is_given(extent))
        return rest if rest <= self.only_if else None


ALWAYS = Need.inside(())
PERHAPS = Need()

_Input = Value | Cell | Lazy
_Uses = dict[_Input, Need]


def all_positive(builder: Builder, extents: NonEmpty) -> Value:
    """Writes the condition that `extents` stand for."""
    ordered = sorted(extents, key=str)
    return builder.all_of(*(builder.relate(Opcode.LT, 0, extent) for extent in ordered))


def find_needs(block: Block) -> dict[Op, Need]:
    """The need for each operation, at any depth, given that its own block runs."""
    analysis = _NeedAnalysis()
    analysis.block(block, {})
    return analysis.needs


class _NeedAnalysis:
    def __init__(self) -> None:
        self.needs: dict[Op, Need] = {}

    def block(self, block: Block, uses: _Uses) -> _Uses:
        """Extends `uses`, which are those after `block`, back to its start."""
        own = {op.cell for op in block if isinstance(op, Declare)}
        for op in reversed(block):
            need = self.needs[op] = _need_for(op, own, uses)
            for item, use in self._uses(op):
                _add(uses, item, need & use)
        return uses

    def _uses(self, op: Op) -> Iterable[tuple[_Input, Need]]:
        """What `op` takes from outside itself, given that it is needed."""
        direct: list[_Input] = [*operands(op)]
        if op.effect.reads:
            direct += [each for each in state(op) if isinstance(each, Cell | Lazy)]
        inner: _Uses = {}
        match op:
            case Compute(opcode=Opcode.SELECT, args=(condition, then, otherwise)):
                return (condition, ALWAYS), (then, PERHAPS), (otherwise, PERHAPS)
            case Generate():
                return self.block(op.body, dict.fromkeys(direct, ALWAYS)).items()
            case While():
                later = dict.fromkeys(self.block(op.body, {}), PERHAPS)
                return self.block(op.head, later | {op.condition: ALWAYS}).items()
            case If():
                inner = _in_either(self.block(op.then, {}), self.block(op.otherwise, {}))
            case _ if op.nested:
                runs = Need.inside(axes(op).values())
                if isinstance(op, For) and op.running:
                    runs &= PERHAPS
                for body in blocks(op):
                    for item, use in self.block(body, {}).items():
                        _add(inner, item, runs & use)
        return (inner | dict.fromkeys(direct, ALWAYS)).items()


def _need_for(op: Op, own: set[Cell], uses: _Uses) -> Need:
    """From the `uses` after `op`, which lose those that it defines. `own` are its block's cells."""
    match op:
        case Compute() | Call() | Get() | Load() | Element():
            return uses.pop(op.result, PERHAPS)
        case Generate():
            return uses.pop(op.tensor, PERHAPS) if effects(op.body).is_pure else ALWAYS
        case Declare() | Set() if op.cell in own:
            return uses.pop(op.cell, PERHAPS)
    if op.nested:
        made = effects((op,))
        # One that just computes scalars, as a reduction or `a if c else b` does, is no effect.
        if made.writes <= own and not (made.communicates or contains((op,), Check)):
            needs = [uses[cell] for cell in _written_cells(op) if cell in uses]
            return reduce(or_, needs) if needs else PERHAPS
    return ALWAYS


def _written_cells(op: Op) -> list[Cell]:
    """In the order of the text, so that a tie between their needs always breaks one way."""
    written = (each for inner in walk((op,)) if inner.effect.writes for each in state(inner))
    return [each for each in written if isinstance(each, Cell)]


def _in_either(then: _Uses, otherwise: _Uses) -> _Uses:
    """The uses by a branch, from those by its sides."""
    uses = {item: use & PERHAPS for item, use in (then | otherwise).items()}
    for item in then.keys() & otherwise.keys():
        first, second = then[item], otherwise[item]
        uses[item] = Need(first.only_if & second.only_if, (first & second).surely_if)
    return uses


def _add(uses: _Uses, item: _Input, use: Need) -> None:
    uses[item] = uses[item] | use if item in uses else use
