"""Moves between the lanes of one worker's vectors. A scalar passes for any of its lanes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from klc.compiler.lane.ops import Permute, Pick, Vote
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import Value, constant


def permute(builder: Builder, sources: Sequence[Value], pattern: Iterable[int]) -> Value:
    key = tuple(sources), tuple(pattern)

    def make() -> Value:
        result = Value(sources[0].elem, lanes=len(key[1]))
        builder.emit(Permute(result, *key))
        return result

    return builder.remember(key, make)


def take(builder: Builder, vector: Value, lanes: Iterable[int]) -> Value:
    return vector if vector.lanes == 1 else permute(builder, [vector], lanes)


def pack(builder: Builder, scalars: Sequence[Value]) -> Value:
    return scalars[0] if len(scalars) == 1 else permute(builder, scalars, range(len(scalars)))


def lane_numbers(builder: Builder, elem: Elem, width: int, step: int = 1) -> Value:
    """The vector 0, `step`, 2 * `step`, ..."""
    numbers = pack(builder, [constant(elem, lane * step) for lane in range(width)])
    if elem is Elem.I64:
        builder.facts.assume_index(Poly.of(numbers), Poly.of((width - 1) * step + 1))
    return numbers


def shift_up(builder: Builder, vector: Value, by: int, fill: Value, width: int) -> Value:
    """Each lane gets the one `by` below it, and the first `by` get the scalar `fill`."""
    pattern = (0 if lane < by else 1 + (lane - by) % vector.lanes for lane in range(width))
    return fill if width <= by else permute(builder, [fill, vector], pattern)


def pick(builder: Builder, vector: Value, lane: Value) -> Value:
    if vector.lanes == 1:
        return vector
    result = Value(vector.elem, lanes=lane.lanes)
    builder.emit(Pick(result, vector, lane))
    return result


def any_lane(builder: Builder, mask: Value) -> Value:
    if mask.lanes == 1:
        return mask
    result = Value(Elem.BOOL)
    builder.emit(Vote(result, "any", mask))
    return result


def lane_bits(builder: Builder, mask: Value, width: int) -> Value:
    """A `u64` with a bit for each lane that `mask` holds."""
    result = Value(Elem.U64)
    builder.emit(
        Vote(result, "bits", permute(builder, [mask], [0] * width) if mask.lanes == 1 else mask)
    )
    return result
