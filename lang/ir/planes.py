"""The meaning of each plane operation, on the numbers of all the lanes that are present."""

from __future__ import annotations

from collections.abc import Sequence

from klc.lang.elements import Elem, Number
from klc.lang.ir.arithmetic import fold_constants
from klc.lang.ir.ops import Opcode, PlaneKind

PLANE_OPCODES: dict[PlaneKind, Opcode] = {
    "sum": Opcode.ADD,
    "prod": Opcode.MUL,
    "min": Opcode.MIN,
    "max": Opcode.MAX,
    "inclusive_sum": Opcode.ADD,
    "exclusive_sum": Opcode.ADD,
    "inclusive_prod": Opcode.MUL,
    "exclusive_prod": Opcode.MUL,
}
DISTANCES = 1, 2, 4, 8, 16
"""Between the lanes that combine in each round of a scan. A reduction takes them in reverse."""


def across_plane(kind: PlaneKind, elem: Elem, args: Sequence[Sequence[Number]]) -> list[Number]:
    """Each lane's result, which is of type `elem`, given each lane's arguments."""
    count, values = len(args), [own[0] for own in args if own]
    match kind:
        case "lane":
            return list(range(count))
        case "ballot":
            return [sum(1 << lane for lane, vote in enumerate(values) if vote)] * count
        case "all" | "any":
            return [all(values) if kind == "all" else any(values)] * count
        case "sum" | "prod" | "min" | "max":
            return [_reduced(PLANE_OPCODES[kind], elem, values)] * count
        case "inclusive_sum" | "inclusive_prod":
            return _scanned(PLANE_OPCODES[kind], elem, values)
        case "exclusive_sum" | "exclusive_prod":
            identity = elem.constant(0 if kind == "exclusive_sum" else 1)
            return [identity, *_scanned(PLANE_OPCODES[kind], elem, values)[:-1]]
    sources = [_source(kind, lane, int(own[1])) for lane, own in enumerate(args)]
    fallbacks = [values[0]] * count if kind == "broadcast" else values
    return [
        values[source] if 0 <= source < count else fallback
        for source, fallback in zip(sources, fallbacks, strict=True)
    ]


def _source(kind: PlaneKind, lane: int, operand: int) -> int:
    """The lane that a shuffle or a broadcast asks for."""
    relative = {
        "shuffle_xor": lane ^ operand,
        "shuffle_up": lane - operand,
        "shuffle_down": lane + operand,
    }
    return relative.get(kind, operand)


def _reduced(opcode: Opcode, elem: Elem, values: list[Number]) -> Number:
    for distance in reversed(DISTANCES):
        pairs = zip(values, values[distance:], strict=False)
        combined = [fold_constants(opcode, pair, elem, elem) for pair in pairs]
        values = combined + values[len(combined) : distance]
    return values[0]


def _scanned(opcode: Opcode, elem: Elem, values: list[Number]) -> list[Number]:
    for distance in DISTANCES:
        pairs = zip(values, values[distance:], strict=False)
        values = values[:distance] + [fold_constants(opcode, pair, elem, elem) for pair in pairs]
    return values
