"""Which keys a block of rows has: those that any row has, and those that every row has."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.products.nests import Factor
from klc.compiler.schedule.distribute.rows.programs import RowProgram
from klc.compiler.schedule.extents import lesser
from klc.compiler.schedule.loops import index_facts
from klc.compiler.schedule.slices import slice_for
from klc.lang.elements import Elem, int_range
from klc.lang.ir.builder import Builder
from klc.lang.ir.facts import Facts
from klc.lang.ir.ops import Assume, Compute, Load, Opcode
from klc.lang.ir.poly import ZERO, Atom, Poly, Quotient
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import free_values
from klc.lang.ir.values import Value, constant


class KeyRange(NamedTuple):
    start: Poly
    end: Poly


class Hull(NamedTuple):
    outer: KeyRange
    inner: KeyRange


def hull_of(
    program: RowProgram,
    builder: Builder,
    rows: Poly,
    at: Callable[[Poly], Rewriter],
    context: Scheduling,
) -> Hull:
    """Writes the early checks too. `at` gives a copier for one of the block's `rows`."""
    bounds = [*program.first.values(), *program.keys.values()]
    code = slice_for(program.body, bounds, program.checks)

    def own(row: Poly) -> KeyRange:
        copier = at(row)
        copier.inline(code)
        return KeyRange(*copier.mapped((program.first, program.first + program.keys)))

    if program.row not in (*free_values(code), *bounds):
        return Hull(same := own(ZERO), same)
    checked = slice_for(program.body, [], program.checks)
    if program.row not in free_values(checked) and _ends_tell(program, context):
        top, bottom = own(ZERO), own(rows - 1)
        return Hull(KeyRange(top.start, bottom.end), KeyRange(bottom.start, top.end))

    least, greatest = (constant(Elem.I64, each) for each in int_range(Elem.I64))
    cells = [builder.declare(each) for each in (greatest, least, least, greatest)]

    def extend(first: int, keys: KeyRange, opcodes: tuple[Opcode, Opcode]) -> None:
        for cell, bound, opcode in zip(cells[first:], keys, opcodes, strict=False):
            builder.set(cell, builder.compute(opcode, builder.get(cell), builder.index(bound)))

    with builder.loop(rows, "row") as row:
        keys = own(Poly.of(row))
        has_keys = builder.relate(Opcode.LT, *keys)
        builder.branch(has_keys, lambda: extend(0, keys, (Opcode.MIN, Opcode.MAX)))
        extend(2, keys, (Opcode.MAX, Opcode.MIN))
    if not program.has_own_keys:
        return Hull(same := own(ZERO), same)
    start, end, *inner = (Poly.of(builder.get(cell)) for cell in cells)
    return Hull(KeyRange(lesser(builder, start, end), end), KeyRange(*inner))


def key_subscript(key: Value, side: Factor) -> tuple[Poly, Poly] | None:
    """If `side` is one load, which steps along one axis with `key`: that subscript and extent."""
    match [op for op in side.body if not isinstance(op, Compute)]:
        case [Load() as load] if load.result is side.value:
            axes = zip(load.index, load.buffer.shape, strict=True)
            found = [(subscript, extent) for subscript, extent in axes if subscript.mentions(key)]
            return found[0] if [each.slope(key) for each, _ in found] == [1] else None
    return None


def _ends_tell(program: RowProgram, context: Scheduling) -> bool:
    """Whether the first and last rows give the hull, and all of its keys can be read."""
    facts = index_facts((program.loop,))
    for op in context.kernel.body:
        if isinstance(op, Assume):
            facts.assume(op.condition)
    if not all(
        _rises(each, program, facts) for each in (program.first, program.first + program.keys)
    ):
        return False
    # The bounds of a row with no keys may lie anywhere.
    subscripts = [(key, key_subscript(key, side)) for key, side in program.shared_sides]
    return facts.nonnegative(program.keys - 1) or all(
        found is not None and facts.nonnegative(found[0].at({key: ZERO}))
        for key, found in subscripts
    )


def _rises(poly: Poly, program: RowProgram, facts: Facts) -> bool:
    """Whether it never falls from one row to the next."""

    def rises(atom: Atom) -> bool:
        if isinstance(atom, Quotient):
            return (atom.denominator.constant or 0) > 0 and _rises(atom.numerator, program, facts)
        if atom.definition and atom.definition.opcode in (Opcode.MIN, Opcode.MAX):
            return all(_rises(Poly.of(arg), program, facts) for arg in atom.definition.args)
        return atom is program.row

    return facts.cannot_wrap(poly) and all(
        program.is_uniform(Poly({monomial: 1}).values())
        or (len(monomial) == 1 and scale > 0 and rises(monomial[0]))
        for monomial, scale in poly.terms.items()
    )
