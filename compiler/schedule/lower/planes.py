"""Plane operations, over two primitives that each target supplies: a shuffle and a ballot.

The order in which values combine is fixed here, so every target gives the same bits. Absent lanes
are always the last ones, and no present lane ever uses what they hold.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from klc.compiler.lane.ops import Ballot, Shuffle
from klc.compiler.schedule.lower.vectors import lane_bits, lane_numbers, pick, take
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.operators import builtin
from klc.lang.ir.ops import PLANE, Opcode, PlaneKind
from klc.lang.ir.values import Value, constant

_OPCODES = {"sum": Opcode.ADD, "prod": Opcode.MUL, "min": Opcode.MIN, "max": Opcode.MAX}
_DISTANCES = (1, 2, 4, 8, 16)


def _i32(number: int) -> Value:
    return constant(Elem.I32, number)


class Planes(ABC):
    def __init__(self, builder: Builder, lane: Value, present: Value) -> None:
        """`lane` is the position in the plane and `present` its number of lanes, both `i32`."""
        self.builder, self.lane, self.present = builder, lane, present

    @abstractmethod
    def shuffle(self, value: Value, lane: Value) -> Value:
        """What a present `lane` holds."""

    @abstractmethod
    def ballot(self, condition: Value) -> Value: ...

    def neighbour(self, value: Value, distance: int, exists: Value) -> Value:
        """What the lane `distance` above holds. It means nothing where `exists` is false."""
        source = self.builder.compute(Opcode.ADD, self.lane, _i32(distance))
        return self.shuffle(value, self.builder.select(exists, source, self.lane))

    def lower(self, kind: PlaneKind, args: Sequence[Value]) -> Value:
        builder, compute = self.builder, self.builder.compute
        lane, none = builder.cast(self.lane, Elem.I64), constant(Elem.U32, 0)
        match kind:
            case "lane":
                return lane
            case "ballot":
                return self.ballot(args[0])
            case "any":
                return compute(Opcode.NE, self.ballot(args[0]), none)
            case "all":
                return compute(Opcode.EQ, self.ballot(compute(Opcode.NOT, args[0])), none)
            case "broadcast":
                return self._read(args[0], args[1], _i32(0))
            case "shuffle":
                return self._read(args[0], args[1], self.lane)
            case "shuffle_xor":
                return self._read(args[0], compute(Opcode.XOR, lane, args[1]), self.lane)
            case "shuffle_up":
                return self._read(args[0], compute(Opcode.SUB, lane, args[1]), self.lane)
            case "shuffle_down":
                return self._read(args[0], compute(Opcode.ADD, lane, args[1]), self.lane)
            case "sum" | "prod" | "min" | "max":
                return self._reduce(_OPCODES[kind], args[0])
            case "inclusive_sum" | "exclusive_sum" | "inclusive_prod" | "exclusive_prod":
                ending, _, name = kind.partition("_")
                return self._scan(_OPCODES[name], args[0], exclusive=ending == "exclusive")

    def _read(self, value: Value, source: Value, fallback: Value) -> Value:
        builder = self.builder
        exists = builder.compute(Opcode.IN_RANGE, source, builder.cast(self.present, Elem.I64))
        return self.shuffle(value, builder.select(exists, builder.cast(source, Elem.I32), fallback))

    def _reduce(self, opcode: Opcode, value: Value) -> Value:
        compute = self.builder.compute
        for distance in reversed(_DISTANCES):
            exists = compute(
                Opcode.LT, self.lane, compute(Opcode.SUB, self.present, _i32(distance))
            )
            both = compute(opcode, value, self.neighbour(value, distance, exists))
            value = self.builder.select(exists, both, value)
        return self.shuffle(value, _i32(0))

    def _scan(self, opcode: Opcode, value: Value, exclusive: bool) -> Value:
        builder = self.builder
        for distance in _DISTANCES:
            exists = builder.compute(Opcode.LE, _i32(distance), self.lane)
            both = builder.compute(opcode, self.neighbour(value, -distance, exists), value)
            value = builder.select(exists, both, value)
        if not exclusive:
            return value
        exists = builder.compute(Opcode.LT, _i32(0), self.lane)
        [identity] = builtin(opcode, value.elem).identity
        return builder.select(exists, self.neighbour(value, -1, exists), identity)


class VectorPlanes(Planes):
    """On a CPU a plane is one vector."""

    def __init__(self, builder: Builder, present: Value) -> None:
        super().__init__(builder, lane_numbers(builder, Elem.I32, PLANE), present)

    def shuffle(self, value: Value, lane: Value) -> Value:
        return pick(self.builder, value, lane)

    def neighbour(self, value: Value, distance: int, exists: Value) -> Value:
        return take(self.builder, value, [(lane + distance) % PLANE for lane in range(PLANE)])

    def ballot(self, condition: Value) -> Value:
        builder = self.builder
        votes = builder.all_of(condition, builder.compute(Opcode.LT, self.lane, self.present))
        return builder.cast(lane_bits(builder, votes, PLANE), Elem.U32)


class WarpPlanes(Planes):
    """On a GPU a plane is a warp, whose absent threads stay away."""

    def __init__(self, builder: Builder, lane: Value, present: Value) -> None:
        super().__init__(builder, lane, present)
        absent = builder.cast(builder.compute(Opcode.SUB, _i32(PLANE), present), Elem.U32)
        self._members = builder.compute(Opcode.SHR, constant(Elem.U32, -1), absent)

    def shuffle(self, value: Value, lane: Value) -> Value:
        result = Value(value.elem)
        self.builder.emit(Shuffle(result, value, lane, self._members))
        return result

    def ballot(self, condition: Value) -> Value:
        result = Value(Elem.U32)
        self.builder.emit(Ballot(result, condition, self._members))
        return result
