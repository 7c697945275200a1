"""Makes whole vector accesses of strided ones that lie side by side.

A *record* is a run of neighbouring elements that one lane reads or writes one at a time: the parts
of a complex number, the channels of a pixel, a short row. The records of all lanes move as they lie
in memory, and shuffles sort them into *fields*, each with one element of every record.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from math import gcd

from klc.compiler.abi.targets import Target
from klc.compiler.lane.ops import Global, Location, Permute, Pick, Private, Read, Vote, Write
from klc.lang.elements import Elem
from klc.lang.ir.facts import Facts
from klc.lang.ir.ops import Block, Compute, Declare, For, Get, If, Op, Opcode, Set, While
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import blocks, walk, with_blocks
from klc.lang.ir.values import Value, constant

_PASSABLE = Compute | Permute | Pick | Vote | Read | Write | Declare | Get | Set | If | For | While
"""Not what may stop the worker, since a check may guard a read, nor what makes it wait."""
MOST_PACKED_FIELDS = 8
"""Longer records move one by one, even if there are no gaps between them."""
_LEAST_CPU_RECORD = 16
"""In bytes. With gaps between shorter records, a CPU does as well to gather each field."""
_LOCAL_ALIGNMENT = 16


def merge_records(block: Block, target: Target, facts: Facts) -> Block:
    """A record is read where its first field was, and written where its last was."""
    block = tuple(
        with_blocks(op, [merge_records(each, target, facts) for each in inner])
        if (inner := blocks(op))
        else op
        for op in block
    )
    replacements: dict[Op, list[Op]] = {}
    for accesses in _neighbours(block, target):
        for record in _records(accesses, target):
            mover = _RecordMover(record, target, facts)
            if mover.pays():
                replacements |= {op: [] for op in record.accesses}
                replacements[record.anchor] = mover.write() if record.is_written else mover.read()
    return tuple(new for op in block for new in replacements.get(op, [op]))


@dataclass(frozen=True)
class _RecordAccess:
    accesses: list[Read | Write]
    """In the order of the program. Several reads may take one field."""
    start: int
    """The constant term of the first field's offset."""
    fields: int
    is_packed: bool
    """The records of neighbouring lanes touch, in either direction."""

    @property
    def is_written(self) -> bool:
        return isinstance(self.accesses[0], Write)

    @property
    def anchor(self) -> Read | Write:
        return self.accesses[-1 if self.is_written else 0]


def _elem(op: Read | Write) -> Elem:
    return op.result.elem if isinstance(op, Read) else op.value.elem


def _lanes(op: Read | Write) -> int:
    return op.result.lanes if isinstance(op, Read) else op.lanes


def _displacement(op: Read | Write) -> int:
    return Poly.of(op.place.offset).offset


def _neighbours(block: Block, target: Target) -> Iterator[list[Read | Write]]:
    """Accesses that differ only by a constant offset, with nothing between them to stop a move."""
    gathering: dict[object, list[Read | Write]] = {}
    for op in block:
        inside = list(walk((op,)))
        key = _likeness(op) if isinstance(op, Read | Write) and _is_field(op, target) else None
        is_passable = all(isinstance(each, _PASSABLE) for each in inside)
        touches = [each for each in inside if isinstance(each, Read | Write)]
        for other, group in list(gathering.items()):
            if other == key:
                is_ended = isinstance(op, Write) and _displacement(op) in map(_displacement, group)
            else:
                is_ended = not is_passable or any(_conflict(group[0], each) for each in touches)
            if is_ended:
                yield gathering.pop(other)
        if key is not None:
            gathering.setdefault(key, []).append(touches[0])
    yield from gathering.values()


def _is_field(op: Read | Write, target: Target) -> bool:
    if target.is_gpu and isinstance(op.place.memory, Private):
        return False  # It should end in registers.
    if _lanes(op) == 1:
        return target.is_gpu
    return abs(op.place.stride.constant or 0) != _elem(op).size


def _likeness(op: Read | Write) -> object:
    place = op.place
    where = place.memory, Poly.of(place.offset) - _displacement(op), place.stride, place.unordered
    return type(op), where, _elem(op), _lanes(op), op.mask, op.cache


def _conflict(a: Read | Write, b: Read | Write) -> bool:
    return a.place.memory == b.place.memory and (a.effect.writes or b.effect.writes)


def _records(accesses: list[Read | Write], target: Target) -> Iterator[_RecordAccess]:
    """Cuts each run of neighbours into records that are packed, or have a vector's length."""
    size, stride = _elem(accesses[0]).size, abs(int(accesses[0].place.stride.constant or 0))
    offsets = sorted(set(map(_displacement, accesses)))
    for _, run in groupby(enumerate(offsets), lambda pair: pair[1] - pair[0] * size):
        rest = [offset for _, offset in run]
        while len(rest) > 1:
            is_packed = 0 < stride <= min(len(rest), MOST_PACKED_FIELDS) * size
            longest = min(1 << len(rest).bit_length() - 1, target.vector_bytes // size)
            count = stride // size if is_packed else longest
            if not is_packed and len(rest) == 3 and _reads_three_as_four(accesses[0], target):
                count = 4
            taken, rest = rest[:count], rest[count:]
            members = [op for op in accesses if _displacement(op) in taken]
            yield _RecordAccess(members, taken[0], count, is_packed)


def _reads_three_as_four(op: Read | Write, target: Target) -> bool:
    """With the last masked off, as for a pixel. That is one instruction only on x86."""
    is_plain = isinstance(op, Read) and op.mask is None
    return is_plain and target.family == "x86_64" and _elem(op).size >= 4


class _RecordMover:
    def __init__(self, record: _RecordAccess, target: Target, facts: Facts) -> None:
        self._record, self._target, self._facts = record, target, facts
        self._anchor = anchor = record.anchor
        self._elem, self._width = _elem(anchor), _lanes(anchor)
        self._is_ragged = anchor.mask is not None and anchor.mask.lanes > 1
        is_backward = record.is_packed and (anchor.place.stride.constant or 0) < 0
        self._lanes = range(self._width)[:: -1 if is_backward else 1]
        """In the order that their records lie in memory."""
        self._ops: list[Op] = []

    def pays(self) -> bool:
        size = self._elem.size
        if self._target.is_gpu:
            return self._piece_lanes() > 1 and self._alignment(0) > size
        is_long = self._record.fields * size >= _LEAST_CPU_RECORD
        return self._record.is_packed or (is_long and not self._is_ragged)

    def read(self) -> list[Op]:
        pieces = []
        taken = set(map(self._field, self._record.accesses))
        flags = [constant(Elem.BOOL, field in taken) for field in range(self._record.fields)]
        present = self._permute(flags, range(len(flags))) if len(taken) < len(flags) else None
        for place, mask in self._pieces():
            pieces.append(Value(self._elem, place.memory.name, self._piece_lanes()))
            self._ops.append(Read(pieces[-1], place, present or mask, self._anchor.cache))
        fields = self._unzipped(self._recut(pieces, self._width))
        for op in self._record.accesses:
            assert isinstance(op, Read)
            self._ops.append(Permute(op.result, (fields[self._field(op)],), (*self._lanes,)))
        return self._ops

    def write(self) -> list[Op]:
        fields = [
            self._permute([op.value], [lane % op.value.lanes for lane in self._lanes])
            for op in sorted(self._record.accesses, key=self._field)
            if isinstance(op, Write)
        ]
        pieces = self._recut(self._zipped(fields), self._piece_lanes())
        for piece, (place, mask) in zip(pieces, self._pieces(), strict=True):
            self._ops.append(Write(place, piece, piece.lanes, mask, self._anchor.cache))
        return self._ops

    def _field(self, op: Read | Write) -> int:
        return (_displacement(op) - self._record.start) // self._elem.size

    # Memory

    def _piece_lanes(self) -> int:
        """Of each new access. A GPU thread masks a whole access, so its ragged lanes share none."""
        fields = self._record.fields
        if not self._record.is_packed or (self._target.is_gpu and self._is_ragged):
            return fields & -fields
        return gcd(fields * self._width, self._target.vector_bytes // self._elem.size)

    def _pieces(self) -> Iterator[tuple[Location, Value | None]]:
        place, mask, fields = self._anchor.place, self._anchor.mask, self._record.fields
        size, count = self._elem.size, self._piece_lanes()
        for first in range(0, fields * self._width, count):
            lane, field = self._lanes[first // fields], first % fields
            offset = self._lanes_of(place.offset, [lane])
            if lane:
                offset = self._compute(Opcode.ADD, offset, self._times(place.stride, lane))
            shift = self._record.start + field * size - _displacement(self._anchor)
            offset = self._compute(Opcode.ADD, offset, constant(Elem.I64, shift))
            owners = [self._lanes[each // fields] for each in range(first, first + count)]
            yield (
                replace(
                    place,
                    offset=offset,
                    stride=constant(Elem.I64, size),
                    align=self._alignment(first),
                ),
                mask and self._lanes_of(mask, owners[:1] if owners[-1] == lane else owners),
            )

    def _alignment(self, element: int) -> int:
        place, size = self._anchor.place, self._elem.size
        lane, field = self._lanes[element // self._record.fields], element % self._record.fields
        offset = Poly.of(place.offset) + Poly.of(place.stride) * lane
        offset += self._record.start + field * size - _displacement(self._anchor)
        if isinstance(place.memory, Global):
            offset += Poly.of(place.memory.address)
        return max(gcd(self._facts.divisor(offset), _LOCAL_ALIGNMENT), gcd(place.align, size))

    def _times(self, value: Value, factor: int) -> Value:
        return self._compute(Opcode.MUL, value, constant(Elem.I64, factor))

    def _compute(self, opcode: Opcode, *args: Value) -> Value:
        self._ops.append(Compute(result := Value(Elem.I64), opcode, args))
        return result

    # Shuffles

    def _unzipped(self, vectors: list[Value]) -> list[Value]:
        """The fields of records that are laid end to end. Each round halves the records' length."""
        count, width = len(vectors), self._width
        if count.bit_count() > 1:
            return [self._permute(vectors, range(k, count * width, count)) for k in range(count)]
        for _ in range(count.bit_length() - 1):
            vectors = [
                self._permute(vectors[at : at + 2], range(side, 2 * width, 2))
                for side in (0, 1)
                for at in range(0, count, 2)
            ]
        return vectors

    def _zipped(self, fields: list[Value]) -> list[Value]:
        """The inverse of `_unzipped`."""

        def zipped(sources: list[Value]) -> list[Value]:
            count, width = len(sources), self._width
            order = [k % count * width + k // count for k in range(count * width)]
            return [self._permute(sources, order[k * width :][:width]) for k in range(count)]

        if len(fields).bit_count() > 1:
            return zipped(fields)
        half = len(fields) // 2
        for _ in range(half.bit_length()):
            fields = [vector for at in range(half) for vector in zipped(fields[at::half])]
        return fields

    def _recut(self, vectors: list[Value], lanes: int) -> list[Value]:
        """The same elements in the same order, in vectors of `lanes`."""
        old = vectors[0].lanes
        return [
            self._permute(
                vectors[first // old : (first + lanes - 1) // old + 1],
                range(first % old, first % old + lanes),
            )
            for first in range(0, old * len(vectors), lanes)
        ]

    def _lanes_of(self, value: Value, lanes: Sequence[int]) -> Value:
        return value if value.lanes == 1 else self._permute([value], lanes)

    def _permute(self, sources: Sequence[Value], pattern: Sequence[int]) -> Value:
        if len(sources) == 1 and list(pattern) == list(range(sources[0].lanes)):
            return sources[0]
        result = Value(sources[0].elem, lanes=len(pattern))
        self._ops.append(Permute(result, tuple(sources), tuple(pattern)))
        return result
