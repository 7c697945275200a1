"""Opcodes on complex values, as opcodes on their parts.

The builder sends each here, so that only `COMPLEX`, `REAL` and `IMAG` ever compute with one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from klc.lang.elements import Elem, complex_of, real
from klc.lang.ir.ops import Opcode
from klc.lang.ir.values import Value, constant

STRUCTURAL = frozenset({Opcode.COMPLEX, Opcode.REAL, Opcode.IMAG})


class RealsOnlyError(Exception):
    """An operation that has no meaning for complex numbers was given one."""


def parts(compute: Callable[..., Value], value: Value) -> tuple[Value, Value]:
    """The real and the imaginary part of any number."""
    if not value.elem.is_complex:
        return value, constant(value.elem, 0)
    elem = real(value.elem)
    return compute(Opcode.REAL, value, elem=elem), compute(Opcode.IMAG, value, elem=elem)


def joined(compute: Callable[..., Value], re: Value, im: Value) -> Value:
    return compute(Opcode.COMPLEX, re, im, elem=complex_of(re.elem))


def by_parts(
    compute: Callable[..., Value], opcode: Opcode, args: Sequence[Value], elem: Elem
) -> Value:
    """What `Builder.compute` gives where an operand or the result is complex."""
    if opcode is Opcode.SELECT:
        columns = zip(*(parts(compute, arg) for arg in args[1:]), strict=True)
        return joined(compute, *(compute(opcode, args[0], *column) for column in columns))
    if opcode is Opcode.CAST and args[0].elem is elem:
        return args[0]
    match opcode, [parts(compute, arg) for arg in args]:
        case Opcode.CAST, [pair] if elem.is_complex:
            return joined(compute, *(compute(opcode, part, elem=real(elem)) for part in pair))
        case Opcode.CAST, [pair] if elem is Elem.BOOL:
            return compute(Opcode.OR, *(compute(opcode, part, elem=elem) for part in pair))
        case ((Opcode.ADD | Opcode.SUB | Opcode.NEG), pairs):
            columns = zip(*pairs, strict=True)
            return joined(compute, *(compute(opcode, *column) for column in columns))
        case Opcode.MUL, [(a, b), (c, d)]:
            re = compute(Opcode.SUB, compute(opcode, a, c), compute(opcode, b, d))
            im = compute(Opcode.ADD, compute(opcode, a, d), compute(opcode, b, c))
            return joined(compute, re, im)
        case ((Opcode.EQ | Opcode.NE), [(a, b), (c, d)]):
            both = Opcode.AND if opcode is Opcode.EQ else Opcode.OR
            return compute(both, compute(opcode, a, c), compute(opcode, b, d))
    raise RealsOnlyError
