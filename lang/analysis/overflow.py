"""Subscripts that may wrap, and the checks that let a proof of ownership take them as exact.

A polynomial equals its subscript only modulo 2^64, so `y[i * stride]` can meet one element twice.
Where only the run knows the stride, a check rules that out.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from klc.lang.analysis.places import axes
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.facts import Facts
from klc.lang.ir.intervals import interval_of
from klc.lang.ir.ops import Block, Check, Forall, KernelIR, Op, Opcode
from klc.lang.ir.poly import ZERO, Atom, Poly, Quotient, product
from klc.lang.ir.traverse import blocks, defined_in, definitions, walk, with_blocks
from klc.lang.ir.values import Buffer, Value, constant
from klc.lang.signature import EXTENT_LIMIT
from klc.lang.source import Span

_REACH = 3 << 62
"""A subscript of less magnitude that is in range once it has wrapped was in range before."""
_NARROW = 1 << 32
"""The largest constant that may stand for a factor. Past it, a product's bound is too loose."""

OverflowGuards = Mapping[Op, Mapping[Poly, Buffer]]
"""For each loop, the magnitudes that must be within reach, and whose subscripts they bound."""


def is_exact(subscript: Poly, extent: Poly, facts: Facts) -> bool:
    """Whether an access that happens has just this subscript."""
    return max(map(abs, facts.interval(subscript))) < _REACH or facts.in_range(subscript, extent)


class Magnitudes:
    """Bounds the subscripts in a loop by polynomials over absolute values.

    Those are of atoms that are defined outside the loop, or directly in its body.
    """

    def __init__(self, loop: Forall) -> None:
        nested = tuple(op for op in loop.body if blocks(op))
        self._inside = defined_in(nested).union(loop.indices)
        self._extents = {i: n for op in walk((loop,)) for i, n in axes(op).items()}

    def of(self, poly: Poly) -> Poly | None:
        """A bound on the magnitude of `poly`; None if so loose that a sound call could fail it."""
        total = ZERO
        for monomial, factor in poly.terms.items():
            parts = [part for atom in monomial if (part := self._of_atom(atom)) is not None]
            if len(parts) == len(monomial):
                total += product(parts) * abs(factor)
            elif len(monomial) == 1:
                total += self._ceiling(monomial[0]) * abs(factor)
            else:
                return None
        return total if total.offset < _REACH else None

    def _of_atom(self, atom: Atom) -> Poly | None:
        if self._inside.isdisjoint(Poly.of(atom).values()):
            return Poly.of(atom)
        if isinstance(atom, Quotient):
            found = self.of(atom.numerator)
        else:
            found = self.of(self._extents[atom]) if atom in self._extents else None
        if found is not None and found.offset <= _NARROW:
            return found
        return Poly.of(ceiling) if (ceiling := self._ceiling(atom)) <= _NARROW else None

    def _ceiling(self, atom: Atom) -> int:
        if isinstance(atom, Quotient):
            return 1 << 63
        # No run lasts for more iterations than a tensor can have elements.
        return EXTENT_LIMIT if atom in self._extents else max(map(abs, interval_of(atom)))


def guarded(kernel: KernelIR, guards: OverflowGuards) -> KernelIR:
    """`kernel` with a check for each guard, as early in its loop as the values allow."""

    def rewrite(block: Block) -> Block:
        ops: list[Op] = []
        for op in block:
            inner = list(map(rewrite, blocks(op)))
            for magnitude, buffer in guards.get(op, {}).items():
                assert isinstance(op, Forall)
                [body], check = inner, _check(magnitude, buffer, op.span)
                needed = set(magnitude.values())
                after = [at for at, each in enumerate(body, 1) if needed & set(definitions(each))]
                if after:
                    inner = [(*body[: after[-1]], *check, *body[after[-1] :])]
                else:
                    ops += check
            ops.append(with_blocks(op, inner))
        return tuple(ops)

    return replace(kernel, body=rewrite(kernel.body)) if guards else kernel


def _check(magnitude: Poly, buffer: Buffer, span: Span) -> list[Op]:
    builder = Builder()
    message = f"the subscripts of `{buffer.name}` in this loop could overflow, and so collide"
    builder.emit(Check(is_below(builder, magnitude, _REACH), message, (), span))
    return builder.ops


def is_below(builder: Builder, poly: Poly, limit: int) -> Value:
    """Whether the absolute values of its terms sum to less, in `f64`, which cannot wrap."""
    total = constant(Elem.F64, 0)
    for monomial, factor in poly.terms.items():
        term = constant(Elem.F64, factor)
        for atom in monomial:
            number = builder.cast(builder.index(Poly.of(atom)), Elem.F64)
            term = builder.compute(Opcode.MUL, term, number)
        total = builder.compute(Opcode.ADD, total, builder.compute(Opcode.ABS, term))
    return builder.compute(Opcode.LT, total, constant(Elem.F64, limit))
