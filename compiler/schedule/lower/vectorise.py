"""The vectoriser: lowers scalar tensor IR for `width` lanes at once.

A lane's index is a polynomial in the vector of lane numbers, so the index algebra sorts every
access: an address free of that vector is one scalar access, one linear in it is a wide or a
strided access, and the rest gather. With a width of 1 it lowers group scope and GPU threads.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from klc.compiler.lane.ops import Global, Location, Prefetch, Read, Table, Update, Write
from klc.compiler.passes.cost import cost
from klc.compiler.schedule.geometry import packed_strides
from klc.compiler.schedule.lower.context import Lowering
from klc.compiler.schedule.lower.edges import read_mostly_adjacent, read_past_mask
from klc.compiler.schedule.lower.masks import MaskedLowering
from klc.compiler.schedule.lower.planes import Planes
from klc.compiler.schedule.lower.repeats import read_repeats
from klc.compiler.schedule.lower.shared_divisor import divide_by_shared
from klc.compiler.schedule.lower.storage import Anchor, ByteRange, Storage, locate
from klc.compiler.schedule.lower.tiles import GroupNumbers, Tiles
from klc.compiler.schedule.lower.vectors import any_lane, lane_numbers, pack, take
from klc.compiler.schedule.lower.windows import in_range_by_bits, in_range_by_runs, read_tap
from klc.compiler.schedule.ops import MERGEABLE
from klc.compiler.schedule.runs import by_runs
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import (
    Accessor,
    Allocate,
    Atomic,
    Compute,
    If,
    Load,
    Op,
    Opcode,
    Plane,
    Set,
    Store,
)
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.values import TRUE, Buffer, Role, Value, constant

_GUARDED_COST = 10
"""The most that a branch around a load may cost, if it is to run whatever its condition."""


@dataclass
class GroupScope:
    """What all the code of one group shares."""

    builder: Builder
    context: Lowering
    storage: dict[Buffer, Storage]
    tiles: Tiles
    group: GroupNumbers
    replacements: dict[object, object]


@dataclass(frozen=True)
class StepFacts:
    """What a lane loop knows of one vector's worth of iterations."""

    values: dict[Value, Value] = field(default_factory=dict)
    """What some operations give in every lane, as a comparison does on which all agree."""
    quotients: dict[Poly, Poly] = field(default_factory=dict)
    """The same for quotients, as they are written for this vector."""
    registers: dict[Buffer, Storage] = field(default_factory=dict)
    """This step's part of each tile that is spread over registers."""
    anchor: Anchor | None = None
    streamed: tuple[Buffer, ...] = ()
    """Buffers whose stores should bypass the caches."""
    windowed: tuple[Buffer, ...] = ()
    planes: Planes | None = None
    is_typical: bool = True


class Vectoriser(MaskedLowering):
    def __init__(
        self, scope: GroupScope, width: int = 1, mask: Value = TRUE, step: StepFacts | None = None
    ) -> None:
        super().__init__(scope.builder, scope.context, width)
        self.replacements = scope.replacements
        self.mask = self._step_mask = mask
        self._scope, self._storage = scope, scope.storage
        self._step = step or StepFacts()
        self._lane = lane_numbers(self.builder, Elem.I64, width)

    def visit(self, op: Op) -> None:
        match op:
            case Compute() if op.result in self._step.values:
                self.replacements[op.result] = self.mapped(self._step.values[op.result])
            case Compute(opcode=Opcode.SELECT) if shifted := self._choose_a_shift(op):
                self.replacements[op.result] = shifted
            case Compute(opcode=Opcode.IN_RANGE) if test := self._in_range(op):
                self.replacements[op.result] = test
            case Compute(opcode=Opcode.EQ) if test := self._picks_a_lane(op):
                self.replacements[op.result] = test
            case Compute(opcode=Opcode.DIV) if self._shares_divisor(op):
                self.replacements[op.result] = divide_by_shared(self.builder, *self.mapped(op.args))
            case Compute(opcode=Opcode.FLOORDIV | Opcode.MOD) if divided := self._divide_once(op):
                self.replacements[op.result] = divided
            case Allocate():
                tiles, group = self._scope.tiles, self._scope.group
                self._storage[op.buffer] = tiles.of_lanes(
                    self.builder, op.buffer, self._lane, group
                )
            case Load():
                self.replacements[op.result] = self._load(op)
            case If() if self._only_guards_a_load(op):
                self._predicate(op)
            case Store():
                self._store(op)
            case Atomic():
                self.replacements[op.result] = self._atomic(op)
            case Plane() if self._step.planes is not None:
                self.replacements[op.result] = self._step.planes.lower(
                    op.kind, self.mapped(op.args)
                )
            case _:
                super().visit(op)

    def of_width(self, width: int) -> Vectoriser:
        return Vectoriser(self._scope, width)

    def prefetch(self, load: Load, count: int) -> None:
        """Asks for the lines that hold `count` elements, from the one that `load` reads."""
        storage, size = self._storage[load.buffer], load.buffer.elem.size
        start = storage.offset(self.builder, self.mapped(load.index))
        for line in range(0, count * size, self.context.target.line_bytes):
            self.builder.emit(Prefetch(locate(self.builder, storage.memory, start + line, size)))

    def _shares_divisor(self, op: Compute) -> bool:
        """LLVM itself multiplies by the reciprocal under `@fast`, or of a power of two."""
        dividend, divisor = self.mapped(op.args)
        is_power_of_two = abs(math.frexp(divisor.constant or 0)[0]) == 0.5
        is_typical = self._step.is_typical and not op.fast and not is_power_of_two
        return is_typical and dividend.lanes > 1 and divisor.lanes == 1

    def _choose_a_shift(self, op: Compute) -> Value | None:
        """If all lanes make one choice between subscripts that lie a scalar apart."""
        condition, then, otherwise = self.mapped(op.args)
        if op.result.elem is not Elem.I64 or condition.lanes > 1 or otherwise.lanes == 1:
            return None
        if (gap := Poly.of(then) - Poly.of(otherwise)).lanes > 1 or condition.constant is not None:
            return None
        shift = self.builder.select(condition, self.builder.index(gap), constant(Elem.I64, 0))
        return self.builder.index(Poly.of(otherwise) + Poly.of(shift))

    def _by_runs(self, poly: Poly) -> Poly:
        return by_runs(poly, self.builder.facts, self._step.quotients)

    def _divide_once(self, op: Compute) -> Value | None:
        """If all lanes have the same quotient, or each the same remainder in every step."""
        if op.result.elem is not Elem.I64 or self.width == 1:
            return None
        facts, (dividend, divisor) = self.builder.facts, map(Poly.of, self.mapped(op.args))
        if dividend.lanes == 1:
            return None
        if (quotient := self._by_runs(dividend // divisor)).lanes > 1:
            return self._fixed_remainders(dividend, divisor) if op.opcode is Opcode.MOD else None
        if op.opcode is Opcode.FLOORDIV:
            return self.builder.index(quotient)
        is_defined = facts.nonnegative(divisor - 1)
        return self.builder.index(dividend - quotient * divisor) if is_defined else None

    def _fixed_remainders(self, dividend: Poly, divisor: Poly) -> Value | None:
        """Only a power of two still divides a sum that has wrapped."""
        first, modulus = dividend - Poly.of(self._lane), divisor.constant or 0
        if modulus <= 0 or modulus.bit_count() > 1 or self.builder.facts.divisor(first) % modulus:
            return None
        return self.builder.compute(Opcode.AND, self._lane, self.builder.index(modulus - 1))

    def _in_range(self, op: Compute) -> Value | None:
        """A test of neighbouring subscripts for which no lane needs its own."""
        if self.width == 1 or op.args[0].elem is not Elem.I64:
            return None
        subscript, extent = map(Poly.of, self.mapped(op.args))
        if subscript.lanes == 1:
            return None
        args = self.builder, subscript, extent, self._lane
        test = in_range_by_runs(*args) if self._step.windowed else None
        return test or in_range_by_bits(*args)

    def _picks_a_lane(self, op: Compute) -> Value | None:
        """`i == label` as a test of 32-bit lane numbers, so that no lane needs its own index."""
        if self.width == 1 or op.args[0].elem is not Elem.I64:
            return None
        builder, (left, right) = self.builder, map(Poly.of, self.mapped(op.args))
        rests = (Poly.of(self._lane) - gap for gap in (left - right, right - left))
        if (wanted := next((rest for rest in rests if rest.lanes == 1), None)) is None:
            return None
        is_here = builder.relate(Opcode.IN_RANGE, wanted, self.width)
        narrow = builder.cast(builder.index(wanted), Elem.I32)
        lane = builder.select(is_here, narrow, constant(Elem.I32, -1))
        return builder.compute(Opcode.EQ, lane, lane_numbers(builder, Elem.I32, self.width))

    def _only_guards_a_load(self, op: If) -> bool:
        """As `padded` does. A CPU's scalar load has no mask, so there it keeps its branch."""
        match [each for each in op.then if not isinstance(each, Compute)]:
            case [Load() as load, Set()] if not op.otherwise and cost(op.then) <= _GUARDED_COST:
                condition = self.builder.decided(self.mapped(op.condition))
                is_vector = condition.lanes > 1 and load.result in self.varying
                is_cheap = is_vector or (self.context.target.is_gpu and condition.constant is None)
                return is_cheap and isinstance(self.storage_of(load.buffer).memory, Global)
        return False

    def _predicate(self, op: If) -> None:
        """With no branch between them, loads can overlap, and equal ones become one."""
        builder, condition = self.builder, self.mapped(op.condition)
        for each in op.then:
            if isinstance(each, Load):
                self.replacements[each.result] = self._load(each, condition)
            elif isinstance(each, Set):
                cell = self.mapped(each.cell)
                self.assign(
                    cell, builder.select(condition, self.mapped(each.value), builder.get(cell))
                )
            else:
                self.visit(each)

    def storage_of(self, buffer: Buffer) -> Storage:
        if buffer.role is Role.TABLE and buffer not in self._storage:
            table = Table(buffer.name, buffer.elem, buffer.contents)
            self._storage[buffer] = Storage(table, packed_strides(buffer.shape, buffer.elem.size))
        return self._step.registers.get(buffer) or self._storage[buffer]

    def _locate(self, op: Accessor) -> tuple[Location, int]:
        """Its place, and how many different elements that is."""
        storage, size = self.storage_of(op.buffer), op.buffer.elem.size
        index = tuple(self._by_runs(at) if at.lanes > 1 else at for at in self.mapped(op.index))
        offset = storage.offset(self.builder, index)
        place = locate(self.builder, storage.memory, offset, size, self._lane, self._step.anchor)
        if self.width > 1 and self._step.is_typical and isinstance(place.memory, Global):
            self.context.note(op.access.span, _describe(op, place, offset.lanes))
        return replace(place, unordered=op.access.unordered), offset.lanes

    def _load(self, op: Load, guard: Value = TRUE) -> Value:
        place, lanes = self._locate(op)
        is_masked = lanes > 1 and self.mask is not TRUE and op.buffer not in self._step.registers
        mask = self.mask if is_masked else None
        if guard is not TRUE:
            mask = self.builder.all_of(self.mask, guard)
            mask = mask if lanes > 1 else any_lane(self.builder, mask)

        plain = Read(Value(op.buffer.elem, op.buffer.name, lanes), place, mask, op.access.cache)

        def read() -> Value:
            if lanes > 1 and not place.unordered and (value := self._read_better(op, plain)):
                return value
            self.builder.emit(plain)
            return plain.result

        if place.is_read_only_global:
            return self.builder.remember((place, mask, lanes), read)
        return read()

    def _read_better(self, op: Load, plain: Read) -> Value | None:
        """Another way to read a tap or an edge, if there is one. Idle lanes may hold anything."""
        builder, target = self.builder, self.context.target
        if plain.place.offset.lanes > 1:
            if repeated := read_repeats(builder, plain, self._lane):
                return repeated
            return None if target.is_gpu else read_mostly_adjacent(builder, plain, self._lane)
        if op.buffer in self._step.windowed:
            is_safe = plain.mask is None and self._step.is_typical
            return read_tap(builder, plain, self._bytes_of(op.buffer), target, is_safe)
        is_packed = self.context.geometry.packed_bytes(op.buffer) is not None
        if not target.is_gpu and is_packed and plain.place.is_read_only_global:
            return read_past_mask(builder, plain, self._bytes_of(op.buffer), target)
        return None

    def _bytes_of(self, packed: Buffer) -> ByteRange:
        size = self.mapped(product(packed.shape) * packed.elem.size)
        return ByteRange(self.storage_of(packed).origin, size)

    def _store(self, op: Store) -> None:
        place, lanes = self._locate(op)
        value, mask = self.mapped(op.value), self.mask
        lanes = max(lanes, value.lanes)
        if op.buffer in self._step.registers:
            # Absent lanes have slots of their own, and registers cannot be written in part.
            if mask is not self._step_mask:
                old = Value(value.elem, lanes=lanes)
                self.builder.emit(Read(old, place))
                value = self.builder.select(mask, value, old)
            mask = TRUE
        cache = op.access.cache or ("streaming" if op.buffer in self._step.streamed else None)
        self.builder.emit(
            Write(place, value, lanes, None if mask is TRUE or lanes == 1 else mask, cache)
        )

    def _atomic(self, op: Atomic) -> Value:
        builder, storage, elem = self.builder, self.storage_of(op.buffer), op.buffer.elem
        offsets = builder.index(storage.offset(self.builder, self.mapped(op.index)))
        olds = [builder.declare(constant(elem, 0)) for _ in range(self.width)]

        def update(lane: int) -> None:
            offset = take(builder, offsets, [lane])
            place = Location(storage.memory, offset, builder.index(0), elem.size)
            args = tuple(take(builder, arg, [lane]) for arg in self.mapped(op.args))
            old = Value(elem)
            if storage.is_private and op.kind in MERGEABLE:
                builder.emit(Read(old, place))
                builder.emit(Write(place, builder.compute(Opcode(op.kind), old, *args), 1))
            else:
                builder.emit(Update(old, op.kind, place, args))
            if op.kind != "store":
                builder.set(olds[lane], old)

        self.each_lane(update)
        return pack(builder, [builder.get(old) for old in olds])


def _describe(op: Accessor, place: Location, lanes: int) -> str:
    is_load, size = isinstance(op, Load), op.buffer.elem.size
    verb = "load" if is_load else "store"
    if lanes == 1:
        return f"one {verb} of `{op.buffer.name}` for all lanes"
    if place.offset.lanes > 1:
        return f"{'gather from' if is_load else 'scatter to'} `{op.buffer.name}`"
    if place.stride.constant not in (size, -size):
        return f"strided {verb} of `{op.buffer.name}`"
    alignment = f", aligned to {place.align}" if place.align > size else ""
    return f"vector {verb} of `{op.buffer.name}`, {lanes * size} bytes{alignment}"
