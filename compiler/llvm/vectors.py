"""Moves lanes about within one worker. A scalar is a vector of one lane."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce

from klc.compiler.llvm.writer import I32, Code, Reg, Type, literal, literals, poison


def extract(code: Code, vector: Reg, lane: Reg | int) -> Reg:
    if vector.type.lanes == 1:
        return vector
    index = lane if isinstance(lane, Reg) else literal(I32, lane)
    return code.let(vector.type.by(1), f"extractelement {vector}, {index}")


def unpack(code: Code, vector: Reg) -> list[Reg]:
    return [extract(code, vector, lane) for lane in range(vector.type.lanes)]


def pack(code: Code, scalars: Sequence[Reg]) -> Reg:
    if len(scalars) == 1:
        return scalars[0]
    numbers = [scalar.number for scalar in scalars if scalar.number is not None]
    if len(numbers) == len(scalars):
        return literals(scalars[0].type.scalar, numbers)
    vector = poison(scalars[0].type.by(len(scalars)))
    for lane, scalar in enumerate(scalars):
        vector = code.let(vector.type, f"insertelement {vector}, {scalar}, i32 {lane}")
    return vector


def splat(code: Code, value: Reg, lanes: int) -> Reg:
    """`value` in every lane, unless it has `lanes` already."""
    type = value.type.by(lanes)
    if type == value.type:
        return value
    if value.number is not None:
        return literal(type, value.number)
    first = code.let(type, f"insertelement {poison(type)}, {value}, i32 0")
    return code.let(type, f"shufflevector {first}, {poison(type)}, {literal(I32.by(lanes), 0)}")


def shuffle(code: Code, vector: Reg, pattern: Iterable[int], second: Reg | None = None) -> Reg:
    """Lane `k` is lane `pattern[k]` of `vector` and `second` laid end to end."""
    lanes = list(pattern)
    if second is None and lanes == list(range(vector.type.lanes)):
        return vector
    if vector.type.lanes == 1:
        return pack(code, [second if lane and second else vector for lane in lanes])
    if second is None and len(lanes) == 1:
        return extract(code, vector, lanes[0])
    operands = f"{vector}, {second or poison(vector.type)}, {literals('i32', lanes)}"
    return code.let(vector.type.by(len(lanes)), f"shufflevector {operands}")


def reverse(code: Code, vector: Reg) -> Reg:
    return shuffle(code, vector, reversed(range(vector.type.lanes)))


def split(code: Code, vector: Reg, lanes: int) -> list[Reg]:
    starts = range(0, vector.type.lanes, lanes)
    return [shuffle(code, vector, range(start, start + lanes)) for start in starts]


def join(code: Code, parts: Sequence[Reg]) -> Reg:
    """Parts of one type laid end to end, and padded to a power of two of them."""
    type = parts[0].type
    if type.lanes == 1 or len(parts) == 1:
        return pack(code, parts)
    padded = [*parts, poison(type)]
    both = range(2 * type.lanes)
    return join(
        code, [shuffle(code, padded[k], both, padded[k + 1]) for k in range(0, len(parts), 2)]
    )


def piecewise(code: Code, lanes: int, instruction: Callable[..., Reg], *args: Reg) -> Reg:
    """Applies an instruction that takes exactly `lanes` lanes to vectors of any width."""
    count = args[0].type.lanes
    if count < lanes:
        padded = [shuffle(code, arg, [k % count for k in range(lanes)]) for arg in args]
        return shuffle(code, instruction(*padded), range(count))
    pieces = zip(*(split(code, arg, lanes) for arg in args), strict=True)
    return join(code, [instruction(*piece) for piece in pieces])


def permute(code: Code, sources: Sequence[Reg], pattern: Sequence[int]) -> Reg:
    first = sources[0]
    if len(pattern) > 1 and first.type.lanes > 1 and all(s.type == first.type for s in sources):
        if len(sources) == 2:
            return shuffle(code, first, pattern, sources[1])
        return shuffle(code, join(code, sources), pattern)
    origins = [(source, lane) for source in sources for lane in range(source.type.lanes)]
    return pack(code, [extract(code, *origins[lane]) for lane in pattern])


def pick(code: Code, vector: Reg, lane: Reg) -> Reg:
    """Lane `k` is lane `lane[k]` of `vector`."""
    if code.target.is_gpu:
        # A GPU cannot index its registers, and would go through local memory.
        choices = unpack(code, vector)
        return pack(code, [_choose(code, choices, index) for index in unpack(code, lane)])
    if code.target.family == "x86_64" and lane.type.lanes > 1 and vector.type.lanes > 1:
        return _pick_words(code, vector, lane)
    return pack(code, [extract(code, vector, index) for index in unpack(code, lane)])


def _choose(code: Code, choices: Sequence[Reg], index: Reg) -> Reg:
    chosen = choices[0]
    for number, choice in enumerate(choices[1:], 1):
        chosen = code.select(code.compare("eq", index, number), choice, chosen)
    return chosen


def _pick_words(code: Code, vector: Reg, lane: Reg) -> Reg:
    """x86 permutes the 32-bit words of one register, so all else is put in those terms."""
    type = vector.type
    if type.bits == 64:
        count = 2 * lane.type.lanes
        first = shuffle(code, code.op("shl", lane, 1), [k // 2 for k in range(count)])
        halves = code.op("or", first, literals("i32", [k % 2 for k in range(count)]))
        words = _pick_words(code, code.bitcast(vector, I32.by(2 * type.lanes)), halves)
        return code.bitcast(words, type.by(lane.type.lanes))

    width = code.target.vector_bytes // 4
    name = "x86.avx512.permvar.si.512" if width == 16 else "x86.avx2.permd"
    words = code.resize(code.as_integer(vector), 32)
    padded = shuffle(code, words, [k % type.lanes for k in range(max(width, type.lanes))])
    registers = split(code, padded, width)

    def from_registers(index: Reg) -> Reg:
        choices = [code.intrinsic(name, index.type, register, index) for register in registers]
        return _choose(code, choices, code.op("udiv", index, width))

    picked = code.resize(piecewise(code, width, from_registers, lane), type.bits)
    return code.convert("bitcast", picked, type.scalar)


def mask_bits(code: Code, mask: Reg) -> Reg:
    """An integer with bit `k` from lane `k`."""
    return code.bitcast(mask, Type(f"i{mask.type.lanes}"))


def any_lane(code: Code, mask: Reg) -> Reg:
    if code.target.is_gpu:
        return reduce(partial(code.op, "or"), unpack(code, mask))
    return code.compare("ne", mask_bits(code, mask), 0)


def all_lanes(code: Code, mask: Reg) -> Reg:
    if code.target.is_gpu:
        return reduce(partial(code.op, "and"), unpack(code, mask))
    return code.compare("eq", mask_bits(code, mask), -1)
