"""Tells two accesses apart by whether their subscripts are odd or even, as a red-black sweep does.

Wrapping keeps parity, so unlike the other proofs this one asks nothing of overflow. A parity is a
set of unknown bits, and stands for their sum modulo 2.
"""

from __future__ import annotations

from collections.abc import Iterable, Set

from klc.lang.analysis.touches import Touch
from klc.lang.elements import Elem
from klc.lang.ir.ops import Opcode
from klc.lang.ir.poly import Atom, Poly
from klc.lang.ir.values import Value

Parity = frozenset[object]
_EVEN: Parity = frozenset()
_ODD: Parity = frozenset(["one"])
_DEPTH = 4
"""How many operations that are not polynomials a parity is traced through."""


def differ_in_parity(write: Touch, other: Touch, changing: Set[Value]) -> bool:
    """Whether the two cannot meet. Each sees its own copy of the values that are `changing`."""
    first, second = _ParityReader(changing), _ParityReader(changing)
    evens = [first.of(a) ^ second.of(b) for a, b in zip(write.index, other.index, strict=True)]
    return _is_contradictory([*evens, *map(first.of, write.zeros), *map(second.of, other.zeros)])


class _ParityReader:
    """Finds parities as one of the two accesses sees them."""

    def __init__(self, changing: Set[Value]) -> None:
        self._changing = changing

    def of(self, poly: Poly, depth: int = _DEPTH) -> Parity:
        total = _EVEN
        for monomial, factor in poly.terms.items():
            if factor % 2 and len(monomial) == 1:
                total ^= self._of_atom(monomial[0], depth)
            elif factor % 2:
                total ^= self._unknown(Poly({monomial: 1})) if monomial else _ODD
        return total

    def _of_atom(self, atom: Atom, depth: int) -> Parity:
        op = atom.definition if isinstance(atom, Value) and depth else None
        if op and all(arg.elem is Elem.I64 for arg in op.args):
            operands = [Poly.of(arg) for arg in op.args]
            match op.opcode, operands[-1].constant:
                case Opcode.MOD, int(modulus) if modulus and modulus % 2 == 0:
                    return self.of(operands[0], depth - 1)
                case Opcode.AND, int(mask) if mask % 2:
                    return self.of(operands[0], depth - 1)
                case Opcode.XOR, _:
                    return self.of(operands[0] + operands[1], depth - 1)
        return self._unknown(Poly.of(atom))

    def _unknown(self, term: Poly) -> Parity:
        return frozenset([term if self._changing.isdisjoint(term.values()) else (self, term)])


def _is_contradictory(evens: Iterable[Parity]) -> bool:
    """Whether some sum of them is odd whatever the unknowns are: Gaussian elimination."""
    pivots: dict[object, Parity] = {}
    for parity in evens:
        for unknown, row in pivots.items():
            if unknown in parity:
                parity ^= row
        if parity == _ODD:
            return True
        if parity:
            pivots[next(iter(parity - _ODD))] = parity
    return False
