"""The threads of one group, and their exchanges: shuffles in a warp, shared memory beyond one.

On a CPU a team is one thread, and all of this writes nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from klc.compiler.abi.targets import WARP
from klc.compiler.lane.ops import (
    Ballot,
    Barrier,
    Location,
    Poll,
    Read,
    Receive,
    Send,
    Shared,
    Shuffle,
    Write,
)
from klc.compiler.schedule.extents import high_part, low_part
from klc.lang.elements import Elem, wide
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Opcode, Operator, QualifiedName
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import TRUE, Value, constant

Values = tuple[Value, ...]
Apply = Callable[[Operator, Values, Values], Values]
"""Writes an operator's body, as lane IR."""


class Team:
    def __init__(
        self,
        builder: Builder,
        apply: Apply,
        size: int,
        cluster: int,
        rank: Poly,
        thread: Poly,
        moves_with_warp: bool,
    ) -> None:
        """`rank` numbers the `size` threads of the group, and `thread` those of the block.

        Shuffles are cheaper if the whole warp is known to make them together.
        """
        self.size, self.rank = size, rank
        self._builder, self._apply, self._cluster = builder, apply, cluster
        self._repeats = False
        self._lane = builder.cast(builder.relate(Opcode.AND, thread, WARP - 1), Elem.I32)
        within_warp = min(size, WARP)
        self._first_lane = self._lane_op(Opcode.AND, WARP - within_warp)
        self._members = constant(Elem.U32, (1 << (WARP if moves_with_warp else within_warp)) - 1)
        if not moves_with_warp:
            first = builder.cast(self._first_lane, Elem.U32)
            self._members = builder.compute(Opcode.SHL, self._members, first)
        self._warp = high_part(builder, rank, WARP)

    def part(self, size: int, rank: Poly, moves_with_warp: bool) -> Team:
        """The `size` neighbours that thread `rank` is among."""
        own = low_part(self._builder, rank, size)
        return Team(self._builder, self._apply, size, 1, own, self.rank, moves_with_warp)

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """Marks a loop, in which an exchange must wait until its last round has been read."""
        outer, self._repeats = self._repeats, True
        yield
        self._repeats = outer

    def leave_together(self) -> None:
        """If a thread has failed, the rest of its warp stops too. Tensor cores need all of it."""
        builder, present = self._builder, Value(Elem.U32)
        builder.emit(Ballot(present, TRUE, self._members))
        is_short = builder.compute(Opcode.NE, present, self._members)
        builder.branch(is_short, lambda: builder.emit(Poll()), expected=False)

    def barrier(self) -> None:
        if self._cluster > 1:
            self._builder.emit(Barrier("cluster"))
        elif self.size > WARP:
            self._builder.emit(Barrier("block"))
        elif self.size > 1:
            self._builder.emit(Barrier("warp", self._members))

    def once(self, write: Callable[[], object]) -> None:
        """Code for the first thread alone."""
        self._builder.branch(self._builder.relate(Opcode.EQ, self.rank, 0), write)

    def broadcast(self, value: Value) -> Value:
        """What the first thread holds."""
        if self.size <= WARP:
            return self._shuffle((value,), self._first_lane)[0] if self.size > 1 else value
        read = self._exchange(self._shuffle((value,), self._first_lane))
        return read(Poly.of(0))[0]

    def combine(self, operator: Operator, values: Values) -> Values:
        """A commutative operator over all threads. Each gets the same bits."""
        values = self._butterfly(operator, values, min(self.size, WARP))
        if self.size <= WARP:
            return values
        read, warps = self._exchange(values), self.size // WARP
        own = self._lane_below(min(warps, WARP))
        values = read(own)
        for further in range(WARP, warps, WARP):
            values = self._apply(operator, values, read(own + further))
        return self._butterfly(operator, values, min(warps, WARP))

    def scan(self, operator: Operator, values: Values) -> tuple[Values, Values]:
        """The combined values of the threads before this one, and of all."""
        before, total = self._scan_lanes(operator, values, min(self.size, WARP))
        if self.size <= WARP:
            return before, total
        read, warps = self._exchange(total), self.size // WARP
        earlier, total = self._scan_lanes(operator, read(self._lane_below(warps)), warps)
        own_warp = self._builder.cast(self._builder.index(self._warp), Elem.I32)
        return self._apply(operator, self._shuffle(earlier, own_warp), before), total

    def _butterfly(self, operator: Operator, values: Values, lanes: int) -> Values:
        for bit in reversed(range(lanes.bit_length() - 1)):
            others = self._shuffle(values, self._lane_op(Opcode.XOR, 1 << bit))
            values = self._apply(operator, values, others)
        # A user's operator may commute only roughly, and threads that disagreed could deadlock.
        is_users = isinstance(operator.kind, QualifiedName)
        return self._shuffle(values, self._first_lane) if is_users and lanes > 1 else values

    def _scan_lanes(self, operator: Operator, values: Values, lanes: int) -> tuple[Values, Values]:
        """A scan within each run of `lanes` threads of a warp."""
        if lanes == 1:
            return operator.identity, values
        builder, position = self._builder, self._lane_op(Opcode.AND, lanes - 1)

        def from_below(distance: int) -> tuple[Value, Values]:
            exists = builder.compute(Opcode.LE, constant(Elem.I32, distance), position)
            source = builder.select(exists, self._lane_op(Opcode.SUB, distance), self._lane)
            return exists, self._shuffle(values, source)

        def choose(condition: Value, then: Values, otherwise: Values) -> Values:
            return tuple(
                builder.select(condition, *pair) for pair in zip(then, otherwise, strict=True)
            )

        for bit in range(lanes.bit_length() - 1):
            exists, earlier = from_below(1 << bit)
            values = choose(exists, self._apply(operator, earlier, values), values)
        total = self._shuffle(values, self._lane_op(Opcode.OR, lanes - 1))
        return choose(*from_below(1), operator.identity), total

    def _exchange(self, values: Sequence[Value]) -> Callable[[Poly], Values]:
        """Publishes what each warp holds. Gives the way to read a warp's values."""
        builder, elems = self._builder, [value.elem for value in values]
        values = [
            builder.cast(v, Elem.I32 if v.elem is Elem.BOOL else wide(v.elem)) for v in values
        ]
        buffers = [Shared("exchange", self.size // WARP * value.elem.size) for value in values]

        def places(warp: Poly) -> Iterator[tuple[Location, Value]]:
            for buffer, value in zip(buffers, values, strict=True):
                size = value.elem.size
                yield Location(buffer, builder.index(warp * size), builder.index(0), size), value

        def publish() -> None:
            for place, value in places(self._warp):
                is_remote = self._cluster > 1
                builder.emit(
                    Send(place, value, self._lane) if is_remote else Write(place, value, 1)
                )

        def read(warp: Poly) -> Values:
            reads = [Read(Value(value.elem), place) for place, value in places(warp)]
            builder.ops.extend(reads)
            return tuple(builder.cast(op.result, e) for op, e in zip(reads, elems, strict=True))

        if self._repeats:
            self.barrier()
        builder.branch(self._lane_op(Opcode.LT, self._cluster), publish)
        if self._cluster > 1:
            builder.ops.extend(map(Receive, buffers))
        else:
            self.barrier()
        return read

    def _shuffle(self, values: Sequence[Value], lane: Value) -> Values:
        shuffles = [Shuffle(Value(value.elem), value, lane, self._members) for value in values]
        self._builder.ops.extend(shuffles)
        return tuple(op.result for op in shuffles)

    def _lane_op(self, opcode: Opcode, number: int) -> Value:
        return self._builder.compute(opcode, self._lane, constant(Elem.I32, number))

    def _lane_below(self, count: int) -> Poly:
        return Poly.of(self._builder.cast(self._lane_op(Opcode.AND, count - 1), Elem.I64))
