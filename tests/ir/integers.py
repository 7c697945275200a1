"""Integer arithmetic as the language defines it, in plain Python, to judge the provers by."""

import math
import operator

from klc.lang.ir.ops import Opcode
from klc.lang.ir.values import Value


def wrap(number, bits=64):
    return (number + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


MEANINGS = {
    Opcode.ADD: lambda a, b: wrap(a + b),
    Opcode.SUB: lambda a, b: wrap(a - b),
    Opcode.MUL: lambda a, b: wrap(a * b),
    Opcode.NEG: lambda a: wrap(-a),
    Opcode.FLOORDIV: lambda a, b: wrap(a // b) if b else 0,
    Opcode.MOD: lambda a, b: a % b if b else 0,
    Opcode.SHR: lambda a, b: a >> (b if 0 <= b < 64 else 64),
    Opcode.MIN: min,
    Opcode.MAX: max,
    Opcode.AND: operator.and_,
    Opcode.OR: operator.or_,
    Opcode.NOT: operator.not_,
    Opcode.EQ: operator.eq,
    Opcode.NE: operator.ne,
    Opcode.LT: operator.lt,
    Opcode.LE: operator.le,
    Opcode.IN_RANGE: lambda a, b: 0 <= a < b,
    Opcode.SELECT: lambda c, a, b: a if c else b,
}


def exact(poly, numbers):
    """The value of `poly` with no wrapping, but of a quotient's operands."""

    def atom_value(atom):
        if isinstance(atom, Value):
            return numbers[atom]
        operands = (wrap(exact(each, numbers)) for each in (atom.numerator, atom.denominator))
        return MEANINGS[Opcode.FLOORDIV](*operands)

    return sum(factor * math.prod(map(atom_value, atoms)) for atoms, factor in poly.terms.items())
