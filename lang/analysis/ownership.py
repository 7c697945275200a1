"""The ownership rule: what the iterations of a parallel loop may write."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice, product

from klc.lang.analysis.clipping import unclipped
from klc.lang.analysis.dependence import Dependence
from klc.lang.analysis.effects import effects
from klc.lang.analysis.feasibility import assuming
from klc.lang.analysis.overflow import Magnitudes
from klc.lang.analysis.parity import differ_in_parity
from klc.lang.analysis.touches import Touch, survey
from klc.lang.diagnostics import Diagnostic, Label
from klc.lang.ir.ops import (
    Accumulate,
    AccumulateAt,
    Atomic,
    Block,
    Clear,
    Forall,
    Get,
    Load,
    Op,
    Opcode,
    Set,
    Store,
)
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import defined_in, find, walk
from klc.lang.ir.values import Buffer, Cell, Dimension, Value
from klc.lang.source import Span

_REDUCTION_HINT = (
    "a reduction only updates `{0}`, with one operator, as in `{0} += ...`; read it after the loop"
)
_MAX_PAIRS = 4096
"""Of accesses to one buffer in one loop, that each need a proof of their own."""


class Ownership:
    """The races in a block's parallel loops, and the checks that proving the rest needs."""

    def __init__(self, block: Block) -> None:
        self.guards: dict[Op, dict[Poly, Buffer]] = defaultdict(dict)
        """What must be checked at run time for the proofs to hold."""
        self.racing_writes: set[Span] = set()
        """Each store to a buffer that has a race, in the loop that has it."""
        loops = [loop for loop in find(block, Forall) if loop.construct]
        self._dependence = Dependence(survey(block if loops else ()))
        self._magnitudes = cache(Magnitudes)
        found: dict[Span, Diagnostic] = {}
        for loop in loops:
            written = effects((loop,)).writes
            races = list(_cell_races(loop, {cell for cell in written if isinstance(cell, Cell)}))
            buffers = (buffer for buffer in written if isinstance(buffer, Buffer))
            for buffer in sorted(buffers, key=lambda buffer: buffer.span.start):
                races += self._buffer_race(loop, buffer)
            for race in races:
                found.setdefault(race.span, race)
        self.races = sorted(found.values(), key=lambda race: race.span.start)
        """One error for each cell or buffer that two iterations of a loop could fight over."""

    def _buffer_race(self, loop: Forall, buffer: Buffer) -> list[Diagnostic]:
        dependence, positions = self._dependence, self._dependence.survey.positions
        touches = [
            touch
            for touch in dependence.inside(loop, dependence.survey.touches[buffer])
            # A tensor that was defined before the loop keeps the value that it had then.
            if not touch.through or positions[touch.through[0]].start > positions[loop].start
        ]
        if dependence.is_partitioned(loop, touches):
            return []
        pairs = list(islice(_rivals(touches), _MAX_PAIRS + 1))
        if len(pairs) > _MAX_PAIRS:
            message = f"this loop has more than {_MAX_PAIRS} pairs of accesses to `{buffer.name}`"
            hint = "write them with a loop or a slice, or give each index an axis of its own"
            return [Diagnostic("program-limit", message, (Label(loop.span),), hint)]
        for write, other in pairs:
            if not self._are_apart(write, other, loop):
                self.racing_writes |= {t.op.access.span for t in touches if isinstance(t.op, Store)}
                return [_collision(loop, write, other)]
        return []

    def _are_apart(self, write: Touch, other: Touch, loop: Forall) -> bool:
        """Tries the proofs that cost nothing at run time first."""
        return (
            not self._dependence.collide(write, other, loop)
            or differ_in_parity(write, other, self._dependence.changing(loop))
            or self._are_apart_unless_wrapped(write, other, loop)
            or self._are_apart_in_each_case(write, other, loop)
        )

    def _are_apart_in_each_case(self, write: Touch, other: Touch, loop: Forall) -> bool:
        """Splits both at each `min` and `max`, and asks for checks that nothing there wraps."""
        first, second = (unclipped(t, self._dependence.changing(loop)) for t in (write, other))
        exact = first.unwrapped | second.unwrapped
        pairs = product(first.cases, second.cases)
        if not exact or any(self._dependence.collide(*pair, loop, exact) for pair in pairs):
            return False
        facts = assuming(poly for poly in write.known if poly in other.known)
        doubtful = sorted((poly for poly in exact if not facts.cannot_wrap(poly)), key=str)
        # Twice the magnitude is kept within reach, so that it also fits in an `i64`.
        bounds = [self._magnitudes(loop).of(poly * 2) for poly in doubtful]
        if None in bounds:
            return False
        self.guards[loop] |= dict.fromkeys(filter(None, bounds), write.op.buffer)
        return True

    def _are_apart_unless_wrapped(self, write: Touch, other: Touch, loop: Forall) -> bool:
        """Asks for checks against overflow, if nothing else could make the two collide."""
        bounds = {
            subscript: magnitude
            for touch in (write, other)
            for subscript in self._dependence.inexact(touch)
            if (magnitude := self._magnitudes(loop).of(subscript)) is not None
        }
        if not bounds or self._dependence.collide(write, other, loop, trusted=bounds):
            return False
        self.guards[loop] |= dict.fromkeys(bounds.values(), write.op.buffer)
        return True


def _race(message: str, hint: str, first: Label, second: Label) -> Diagnostic:
    return Diagnostic("data-race", message, (first, second), hint)


def _cell_races(loop: Forall, cells: set[Cell]) -> Iterator[Diagnostic]:
    uses: dict[Cell, list[Get | Set | Accumulate]] = defaultdict(list)
    for op in walk(loop.body) if cells else ():
        if isinstance(op, Get | Set | Accumulate):
            for cell in cells.intersection(op.cells if isinstance(op, Accumulate) else [op.cell]):
                uses[cell].append(op)
    for cell, ops in uses.items():
        hint = _REDUCTION_HINT.format(cell.name)
        if assignment := next((op for op in ops if isinstance(op, Set)), None):
            yield _race(
                f"every iteration of this `{loop.construct}` can assign `{cell.name}`",
                f"declare it inside the loop, or reduce into it: {hint}",
                Label(assignment.span or loop.span, "one iteration assigns it here"),
                Label(loop.span, "while the others run in any order"),
            )
            continue
        update = next(op for op in ops if isinstance(op, Accumulate))
        for op in ops:
            if not isinstance(op, Accumulate) or op.operator.kind != update.operator.kind:
                clash = "reads it" if isinstance(op, Get) else "updates it with another operator"
                yield _broken_reduction(cell.name, update.span, op.span or loop.span, clash)
                break


def _broken_reduction(name: str, update: Span, other: Span, clash: str) -> Diagnostic:
    return _race(
        f"`{name}` is being reduced across iterations, and has no value until the loop ends",
        _REDUCTION_HINT.format(name),
        Label(other, f"one iteration {clash} here"),
        Label(update, "while another updates it here"),
    )


def _rivals(touches: Sequence[Touch]) -> Iterator[tuple[Touch, Touch]]:
    """Each write with each access that it must not meet, leaving out those that are alike."""
    kinds: dict[object, dict[object, Touch]] = defaultdict(dict)
    for touch in touches:
        op = touch.op
        operator = op.operator.kind if isinstance(op, AccumulateAt) else None
        alike = kinds[type(op), touch.writes, operator, _is_unordered(touch)]
        if alike.setdefault((touch.index, touch.known, touch.zeros), touch) is not touch:
            continue
        for kind in kinds.values():
            for earlier in kind.values():
                write, other = (touch, earlier) if touch.writes else (earlier, touch)
                if not write.writes or _are_compatible(write, other):
                    break
                yield write, other


def _is_unordered(touch: Touch) -> bool:
    return not isinstance(touch.op, Clear) and touch.op.access.unordered


def _are_compatible(write: Touch, other: Touch) -> bool:
    """Whether the language lets the two reach one element."""
    match write.op, other.op:
        case Atomic(), Atomic():
            return True
        case AccumulateAt(operator=first), AccumulateAt(operator=second):
            return first.kind == second.kind
        case (AccumulateAt(), _) | (_, AccumulateAt()):
            return False
        case _, Load():
            return _is_unordered(write) or _is_unordered(other)
    return _is_unordered(write) and _is_unordered(other)


def _accumulates_in_place(loop: Forall, write: Touch) -> bool:
    """Whether the iterations along some axis read the buffer, and write the same place in it."""
    data = defined_in(loop.body).difference(*(op.indices for op in find(loop.body, Forall)))
    mentioned = {value for subscript in write.index for value in subscript.values()}
    is_shared = data.isdisjoint(mentioned) and not mentioned.issuperset(loop.indices)
    return is_shared and write.op.buffer in effects((loop,)).reads


def _unknown_stride(loop: Forall, write: Touch) -> Poly | None:
    """A stride that is made of more than dimensions, so that the prover knows little of it."""
    slopes = (subscript.slope(index) for subscript in write.index for index in loop.indices)
    for slope in filter(None, slopes):
        if not all(isinstance(value, Dimension) for value in slope.values()):
            return slope
    return None


def _is_narrow_arithmetic(value: Value) -> bool:
    cast = value.definition
    op = cast.args[0].definition if cast and cast.opcode is Opcode.CAST else None
    return op is not None and op.result.elem.is_int and op.opcode in (Opcode.ADD, Opcode.MUL)


def _collision(loop: Forall, write: Touch, other: Touch) -> Diagnostic:
    name = write.op.buffer.name
    here, there = (
        loop.span if isinstance(t.op, Clear) else t.op.access.span for t in (write, other)
    )
    for update, clashing, spans in (write, other, (here, there)), (other, write, (there, here)):
        if isinstance(update.op, AccumulateAt):
            is_update = isinstance(clashing.op, AccumulateAt)
            verb = "writes it" if clashing.writes else "reads it"
            clash = "updates it with another operator" if is_update else verb
            return _broken_reduction(name, *spans, clash)
    if isinstance(write.op, Atomic) or isinstance(other.op, Atomic):
        hint = "make both accesses atomic, with `atomic_load` or `atomic_store`"
    elif _accumulates_in_place(loop, write):
        hint = (
            f"to reduce into `{name}`, only update it, with one of `+= -= *= &= |= ^=`, and "
            "read it after the loop; or else make its elements atomic"
        )
    elif stride := _unknown_stride(loop, write):
        hint = f"if the stride `{stride}` is long enough, say so with `requires` or `assert`"
    elif any(map(_is_narrow_arithmetic, (v for each in write.index for v in each.values()))):
        hint = "32-bit arithmetic may wrap: compute the subscript in `i64`, as indices are"
    elif (other.writes or other.index == write.index) and write.op.buffer in effects((loop,)).reads:
        # `unordered` would lose updates.
        hint = f"give each iteration its own elements, or make the elements of `{name}` atomic"
    elif other.writes:
        hint = (
            f"give each iteration its own elements, make the elements of `{name}` atomic, "
            f"or write through `unordered({name})` if any one writer may win"
        )
    else:
        hint = f"read from a copy made before the loop: `let before = {name}`"
    verb = "write" if other.writes else "read"
    return _race(
        f"two iterations of this `{loop.construct}` could reach the same element of `{name}`",
        hint,
        Label(here, "one iteration writes it here"),
        Label(there, f"while another could {verb} it here"),
    )
