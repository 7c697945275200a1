"""Computes 16-bit floats two to a GPU's register, where that gives the bits that `f32` would.

The language widens them, and rounds the result back. An `f32` has over twice their digits, so one
operation that is rounded twice gives what it would if rounded once. Small integers, such as
quantised weights, become operands with no conversion: each is planted in a float's fraction.
"""

from __future__ import annotations

from collections.abc import Callable

from klc.compiler.llvm import representation, vectors
from klc.compiler.llvm.writer import I32, Code, Reg, Type
from klc.lang.elements import FLOAT_FORMATS, Elem
from klc.lang.ir.arithmetic import encode
from klc.lang.ir.intervals import interval_of
from klc.lang.ir.ops import Compute, Opcode
from klc.lang.ir.values import Value, constant

_INSTRUCTIONS = {Opcode.ADD: "fadd", Opcode.SUB: "fsub", Opcode.MUL: "fmul"}
_BOTH = 0x10001
"""Times this, a number stands in both halves of a word."""
_DEPTH = 12
"""How far back to look for an integer's bounds."""


def compute_packed(code: Code, op: Compute, operand: Callable[[Value, int], Reg]) -> Reg | None:
    """The result of a cast to a 16-bit float, if packed arithmetic can give it."""
    elem, lanes = op.result.elem, op.result.lanes
    if op.opcode is not Opcode.CAST or elem not in representation.HALVES or lanes == 1:
        return None
    pairs, source = _Pairs(code, elem, lanes, operand), op.args[0]
    if pairs.holds(source):
        return code.as_integer(pairs.exactly(source))
    match source.definition:
        case Compute(_, opcode, (left, right)) if (
            source.elem is Elem.F32
            and opcode in _INSTRUCTIONS
            and pairs.holds(left)
            and pairs.holds(right)
        ):
            sides = pairs.exactly(left), pairs.exactly(right)
            return code.as_integer(code.op(_INSTRUCTIONS[opcode], *sides))
    return None


class _Pairs:
    """Gives values as vectors of one 16-bit float type, where that loses nothing."""

    def __init__(
        self, code: Code, elem: Elem, lanes: int, operand: Callable[[Value, int], Reg]
    ) -> None:
        self._code, self._elem, self._lanes, self._operand = code, elem, lanes, operand
        self._unit = 1 << FLOAT_FORMATS[str(elem)].precision - 1
        """From this number to its double, the fraction counts in ones."""
        self._unit_bits: int = encode([self._unit], elem).item()

    def holds(self, value: Value) -> bool:
        """Whether the narrow type is known to hold it exactly."""
        if value.constant is not None:
            return constant(self._elem, value.constant).constant == value.constant
        if value.elem.is_int:
            least, greatest = interval_of(value, _DEPTH)
            return -self._unit <= least <= self._unit and greatest - least < self._unit
        match value.definition:
            case Compute(_, Opcode.CAST, (source,)) if value.elem is Elem.F32:
                return source.elem is self._elem or (source.elem.is_int and self.holds(source))
            case Compute(_, Opcode.SUB, (left, right)) if value.elem is Elem.F32:
                return self._is_small_natural(left) and self._is_small_natural(right)
        return False

    def _is_small_natural(self, value: Value) -> bool:
        if value.constant is not None:
            return value.constant in range(self._unit)
        match value.definition:
            case Compute(_, Opcode.CAST, (source,)) if source.elem.is_int:
                least, greatest = interval_of(source, _DEPTH)
                return least >= 0 and greatest < self._unit
        return False

    def exactly(self, value: Value) -> Reg:
        """For one that it `holds`."""
        code = self._code
        if value.constant is not None:
            return self._floats(representation.constant(self._elem, value.constant, self._lanes))
        if value.elem is self._elem:
            return self._floats(self._operand(value, self._lanes))
        if value.elem.is_int:
            return self._planted(value)
        assert value.definition is not None
        args = [*map(self.exactly, value.definition.args)]
        return args[0] if value.definition.opcode is Opcode.CAST else code.op("fsub", *args)

    def _floats(self, bits: Reg) -> Reg:
        return self._code.bitcast(bits, Type(representation.HALVES[self._elem], self._lanes))

    def _planted(self, integer: Value) -> Reg:
        """With `integer - least` in its fraction, the unit is `integer` plus a known bias."""
        code, (least, _) = self._code, interval_of(integer, _DEPTH)
        match integer.definition:
            case Compute(_, Opcode.SUB, (field, Value(constant=zero))) if zero == -least:
                planted = self._bit_fields(field)
            case _:
                planted = self._bit_fields(integer) if least == 0 else None
        if planted is None:
            halves = code.resize(self._operand(integer, self._lanes), 16, integer.elem.is_signed)
            words = code.bitcast(code.op("sub", halves, least), I32.by(self._lanes // 2))
            planted = code.op("or", words, self._unit_bits * _BOTH)
        bias = self.exactly(constant(self._elem, self._unit - least))
        return code.op("fsub", self._floats(planted), bias)

    def _bit_fields(self, integer: Value) -> Reg | None:
        """Pairs of `word >> shift & mask | unit`, each by one permutation of bytes.

        LLVM folds the positions if they are constants, and lanes then share their shifted words.
        """
        if (found := _as_bit_field(integer)) is None:
            return None
        source, distance, mask = found
        size, (nearest, furthest) = source.elem.size, interval_of(distance, _DEPTH)
        is_inside = nearest >= 0 and furthest + mask.bit_length() <= 8 * size
        if not is_inside or size > 4 or size * self._lanes < 4:
            return None
        code, lanes = self._code, self._lanes
        packed = code.bitcast(self._operand(source, lanes), I32.by(size * lanes // 4))
        words = vectors.unpack(code, packed)
        distances = vectors.unpack(code, code.resize(self._operand(distance, lanes), 32))

        def field(lane: int) -> tuple[Reg, Reg]:
            """A word with the field at the foot of a byte, and which byte that is."""
            bit = code.op("add", distances[lane], 8 * (lane * size % 4))
            word = code.op("lshr", words[lane * size // 4], code.op("and", bit, 7))
            return word, code.op("lshr", bit, 3)

        def pair(first: int) -> Reg:
            (low, low_byte), (high, high_byte) = field(first), field(first + 1)
            selector = code.op("or", low_byte, code.op("shl", code.op("add", high_byte, 4), 8))
            both = code.intrinsic("nvvm.prmt", I32, low, high, selector)
            # `ptxas` would take two instructions for two constants.
            text = f"lop3.b32 $0, $1, {mask * _BOTH}, {self._unit_bits * _BOTH}, 0xEA;"
            return code.asm(I32, text, "=r,r", both)

        return vectors.pack(code, [*map(pair, range(0, lanes, 2))])


def _as_bit_field(integer: Value) -> tuple[Value, Value, int] | None:
    """The parts of `source >> distance & mask`, for a mask of one byte. `source` is unwidened."""
    match integer.definition:
        case Compute(_, Opcode.AND, (source, Value(constant=int(mask)))) if 0 <= mask < 256:
            distance = constant(Elem.I32, 0)
            if (shift := source.definition) and shift.opcode is Opcode.SHR:
                source, distance = shift.args
            while (cast := source.definition) and cast.opcode is Opcode.CAST and _widens(cast):
                source = cast.args[0]
            return source, distance, mask
    return None


def _widens(cast: Compute) -> bool:
    return cast.args[0].elem.is_int and cast.args[0].elem.size <= cast.result.elem.size
