"""Where the elements of each buffer lie, as polynomials in bytes."""

from __future__ import annotations

from collections.abc import Sequence

from klc.compiler.abi.slots import Address, Slot, Stride
from klc.compiler.abi.targets import Target
from klc.compiler.lane.records import MOST_PACKED_FIELDS
from klc.compiler.schedule.assumptions import Assumptions
from klc.lang.elements import Elem
from klc.lang.ir.ops import Accessor, Atomic, Index, KernelIR
from klc.lang.ir.poly import ZERO, Poly, Quotient, product
from klc.lang.ir.values import Buffer, Value

SCRATCH_ALIGNMENT = 64


def packed_strides(shape: Index, element_size: int) -> Index:
    strides = [Poly.of(element_size)]
    for extent in reversed(shape[1:]):
        strides.append(strides[-1] * extent)
    return tuple(reversed(strides)) if shape else ()


def dot(index: Index, strides: Index) -> Poly:
    return sum((a * b for a, b in zip(index, strides, strict=True)), ZERO)


class Geometry:
    """A stride that the example shows to be packed, one element or zero is known as such."""

    def __init__(self, kernel: KernelIR, target: Target, assumptions: Assumptions) -> None:
        self.addresses: dict[Buffer, Value] = {}
        """Of the caller's tensors."""
        self._strides: dict[Buffer, Index] = {}
        for buffer in (*kernel.parameters, *kernel.results):
            if isinstance(buffer, Buffer):
                self.addresses[buffer] = _slot(buffer, Address(buffer.name), target, assumptions)
                packed = packed_strides(buffer.shape, buffer.elem.size)
                self._strides[buffer] = tuple(
                    _stride(buffer, axis, stride, target, assumptions)
                    for axis, stride in enumerate(packed)
                )

    def strides(self, buffer: Buffer) -> Index:
        return self._strides.get(buffer) or packed_strides(buffer.shape, buffer.elem.size)

    def packed_bytes(self, buffer: Buffer) -> Poly | None:
        """The size of `buffer`, if its elements are known to fill that many bytes."""
        is_packed = self.strides(buffer) == packed_strides(buffer.shape, buffer.elem.size)
        return product(buffer.shape) * buffer.elem.size if is_packed else None

    def offset(self, access: Accessor) -> Poly:
        return dot(access.index, self.strides(access.buffer))

    def step(self, access: Accessor, index: Value) -> Poly | None:
        """The bytes between the accesses of neighbouring iterations, if that never changes."""
        return self.offset(access).slope(index)

    def is_adjacent(self, access: Accessor, index: Value) -> bool:
        size = access.buffer.elem.size
        return self.step(access, index) in (Poly.of(size), Poly.of(-size))

    def is_near(self, access: Accessor, index: Value, elements: int) -> bool:
        """Whether it moves along `index`, by no more than so many elements."""
        step = self.step(access, index)
        return (
            step is not None and 0 < abs(step.constant or 0) <= elements * access.buffer.elem.size
        )

    def walks_down(self, access: Accessor, lane: Value, trip: Value) -> bool:
        """Whether neighbours along `lane` share a row, and each `trip` goes to another."""
        return self.is_adjacent(access, lane) and self.step(access, trip) != 0

    def is_streamed(self, access: Accessor, indices: Sequence[Value]) -> bool:
        """Whether it moves along each of `indices`, so that none of them reuses its element."""
        return all(self.step(access, index) != 0 for index in indices)

    def packed_records(self, accesses: Sequence[Accessor], index: Value) -> dict[Accessor, int]:
        """The strided accesses whose gaps others fill, each with its stride. See `lane.records`."""
        strides: dict[Accessor, int] = {
            op: stride
            for op in accesses
            if (step := self.step(op, index)) is not None and not isinstance(op, Atomic)
            if 1 < (stride := abs(step.constant or 0)) / op.buffer.elem.size <= MOST_PACKED_FIELDS
        }
        places = {(type(op), op.buffer, self.offset(op)) for op in strides}

        def is_packed(op: Accessor) -> bool:
            size, offset, stride = op.buffer.elem.size, self.offset(op), strides[op]
            fields = range(0, stride, size)
            return any(
                all((type(op), op.buffer, offset - own + field) in places for field in fields)
                for own in fields
            )

        return {op: stride for op, stride in strides.items() if is_packed(op)}

    def repeats_neighbours(self, access: Accessor, index: Value) -> bool:
        """Whether it takes each element some times over, and then the next, as `x[i // 2]` does."""
        offset = self.offset(access)
        match [atom for atom in dict.fromkeys(offset.atoms()) if Poly.of(atom).mentions(index)]:
            case [Quotient() as atom] if atom.denominator.constant:
                is_next = offset.split(atom)[0] == access.buffer.elem.size
                return is_next and atom.numerator.slope(index) == 1
        return False

    def learn_alignment(self, access: Accessor, greatest: int, assumptions: Assumptions) -> None:
        """Specialises on how well the address, strides and extents behind `access` are aligned."""
        if access.buffer in self.addresses:
            assumptions.learn_divisor(self.addresses[access.buffer], greatest)
        # Inner extents come first. If they align a term, the outer ones may be anything.
        for monomial, scale in sorted(self.offset(access).terms.items(), key=lambda t: len(t[0])):
            if assumptions.facts.divisor(Poly({monomial: scale})) % greatest:
                for atom in (each for each in monomial if isinstance(each, Value)):
                    assumptions.learn_divisor(atom, greatest // min(scale & -scale, greatest))


def _slot(buffer: Buffer, slot: Slot, target: Target, assumptions: Assumptions) -> Value:
    value = assumptions.slot(Value(Elem.I64, str(slot)), slot)
    if target.is_gpu:
        assumptions.promise_divisor(value, buffer.elem.size * (2 if buffer.holds_parts else 1))
    return value


def _stride(
    buffer: Buffer, axis: int, packed: Poly, target: Target, assumptions: Assumptions
) -> Poly:
    if buffer.holds_parts and axis == len(buffer.shape) - 1:
        return packed
    stride = Poly.of(_slot(buffer, Stride(buffer.name, axis), target, assumptions))
    # Only slots keep their identity through every rewrite.
    is_plain = all(value in assumptions.guards.inputs for value in packed.values())
    constants = Poly.of(buffer.elem.size), ZERO
    patterns = dict.fromkeys((packed, *constants) if is_plain else constants)
    return next((known for known in patterns if assumptions.equal(stride, known)), stride)
