"""Finds the windows that slide along a lane loop, while a loop inside it walks their taps.

If a window lies in its row at the first tap and at the last, it does at all of them. No tap then
needs a test, and a window that `min` and `max` clip has one length in all lanes.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from klc.compiler.schedule.loops import gentle_slope
from klc.lang.elements import Elem
from klc.lang.ir.ops import Compute, For, Forall, Opcode
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.traverse import defined_in, find
from klc.lang.ir.values import TRUE, Value

# Within these bounds nothing wraps between two corners of a window.
_MOST_TAPS = 1 << 24
_FURTHEST = 1 << 62

Condition = tuple[Opcode, Poly, Poly]


@dataclass(frozen=True)
class Sliding:
    conditions: tuple[Condition, ...]
    """Each is to hold in a vector's first lane and in its last."""
    values: tuple[tuple[Value, Value], ...]
    """Values of the loop's body, and what each then equals."""
    prelude: tuple[Value, ...]
    """Those of the body that the conditions need. All lanes share them."""


class _Shortcut(NamedTuple):
    value: Value
    equal: Value
    conditions: list[Condition]


def sliding_windows(loop: Forall, width: int) -> Sliding | None:
    if not (inner := find(loop.body, For)):
        return None
    index, shared = loop.indices[-1], _shared_values(loop)
    unknown = defined_in(loop.body) - shared.keys()
    # A lone lane has no others to agree with on a length.
    found = [*_clips(inner, index, unknown)] if width > 1 else []
    found += _tap_tests(inner, index, unknown)
    if not found:
        return None
    conditions = _outermost([condition for each in found for condition in each.conditions])
    needed = {value for _, *sides in conditions for side in sides for value in side.values()}
    for value in reversed(shared):
        needed.update(shared[value].args if value in needed else ())
    values = tuple((each.value, each.equal) for each in found)
    return Sliding(conditions, values, tuple(value for value in shared if value in needed))


def slides(extent: Poly, loop: Forall) -> bool:
    """Whether it is the length of a clipped window, which is the same for most of `loop`."""
    index, local = loop.indices[-1], defined_in(loop.body)
    clips = _clips_in(extent, index, local)
    unclipped = extent.at({value: Poly.of(moving) for value, (moving, _) in clips.items()})
    return bool(clips) and _is_fixed(unclipped, index, local)


def _clips(inner: list[For], index: Value, unknown: set[Value]) -> Iterator[_Shortcut]:
    """Of the arms that would give all lanes the same count."""
    for count in dict.fromkeys(Poly.of(each.count) for each in inner):
        clips = _clips_in(count, index, unknown)
        for taken in 0, 1:
            arms = {value: Poly.of(each[taken]) for value, each in clips.items()}
            if _is_fixed(count.at(arms), index, unknown):
                yield from (_taking(value, each[taken], each[0]) for value, each in clips.items())
                break


def _taking(clip: Value, arm: Value, moving: Value) -> _Shortcut:
    assert clip.definition is not None
    [other] = (each for each in clip.definition.args if each is not arm)
    less, more = (other, arm) if clip.definition.opcode is Opcode.MAX else (arm, other)
    is_small = Opcode.IN_RANGE, Poly.of(moving) + _FURTHEST // 2, Poly.of(_FURTHEST)
    return _Shortcut(clip, arm, [(Opcode.LE, Poly.of(less), Poly.of(more)), is_small])


def _tap_tests(inner: list[For], index: Value, unknown: set[Value]) -> Iterator[_Shortcut]:
    counts = {each.index: Poly.of(each.count) for each in inner}
    counts = {tap: n for tap, n in counts.items() if _is_fixed(n, index, unknown)}
    for op in find(tuple(inner), Compute):
        if op.opcode is not Opcode.IN_RANGE or op.args[0].elem is not Elem.I64:
            continue
        at, extent = map(Poly.of, op.args)
        corners = [*_corners(at, counts)] if gentle_slope(at, index) else []
        is_known = all(unknown.isdisjoint(each.values()) for each in corners)
        if corners and is_known and _is_fixed(extent, index, unknown):
            ranges = [(corner, extent) for corner in corners]
            ranges += [(n, Poly.of(_MOST_TAPS)) for tap, n in counts.items() if at.mentions(tap)]
            yield _Shortcut(op.result, TRUE, [(Opcode.IN_RANGE, *each) for each in ranges])


def _shared_values(loop: Forall) -> dict[Value, Compute]:
    """What the body computes from neither the lanes' index nor its own state, in order."""
    moving, shared = {loop.indices[-1], *defined_in(loop.body)}, {}
    for op in find(loop.body, Compute):
        if moving.isdisjoint(op.args):
            moving.remove(op.result)
            shared[op.result] = op
    return shared


def _is_fixed(poly: Poly, index: Value, unknown: set[Value]) -> bool:
    return not poly.mentions(index) and unknown.isdisjoint(poly.values())


def _clips_in(count: Poly, index: Value, unknown: set[Value]) -> dict[Value, tuple[Value, Value]]:
    values = (value for value in count.values() if value in unknown)
    return {value: arms for value in values if (arms := _clip_arms(value, index, unknown))}


def _clip_arms(value: Value, index: Value, unknown: set[Value]) -> tuple[Value, Value] | None:
    """If it is the lesser or the greater of an arm that moves and one that does not, those two."""
    op = value.definition
    if op is None or op.opcode not in (Opcode.MIN, Opcode.MAX) or value.elem is not Elem.I64:
        return None
    for moving, bound in op.args, op.args[::-1]:
        at = Poly.of(moving)
        moves = gentle_slope(at, index) and unknown.isdisjoint(at.values())
        if moves and _is_fixed(Poly.of(bound), index, unknown):
            return moving, bound
    return None


def _corners(at: Poly, counts: dict[Value, Poly]) -> Iterator[Poly]:
    """A subscript at its least and at its greatest over the taps, if it is linear in some."""
    slopes = {tap: gentle_slope(at, tap) for tap in counts if at.mentions(tap)}
    for is_greatest in (False, True) if slopes and all(slopes.values()) else ():
        ends = (tap for tap, slope in slopes.items() if ((slope or 0) > 0) == is_greatest)
        yield at.at(dict.fromkeys(slopes, ZERO) | {tap: counts[tap] - 1 for tap in ends})


def _outermost(conditions: list[Condition]) -> tuple[Condition, ...]:
    """Without the range tests that lie a little way from two others, and between them."""
    offsets: dict[tuple[Poly, Poly], list[int]] = {}
    for opcode, at, extent in conditions:
        if opcode is Opcode.IN_RANGE and abs(at.offset) < _MOST_TAPS:
            offsets.setdefault((at - at.offset, extent), []).append(at.offset)

    def is_implied(opcode: Opcode, at: Poly, extent: Poly) -> bool:
        others = offsets.get((at - at.offset, extent)) if opcode is Opcode.IN_RANGE else None
        return others is not None and min(others) < at.offset < max(others)

    return tuple(each for each in dict.fromkeys(conditions) if not is_implied(*each))
