"""Takes a product out from under a comparison of indices, such as that of a triangle.

Blocks then compute some totals that nothing uses, and are still many times faster than loops.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.schedule.distribute.products.nests import contractions_in, only_reads
from klc.compiler.schedule.loops import index_facts
from klc.lang.ir.ops import Assume, Check, Forall, If, Load, Opcode
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import contains, defined_in, find


def with_unconditional_product(loop: Forall) -> Forall:
    """If the product's loads are in bounds whatever the condition."""
    for at, branch in enumerate(loop.body):
        if not (isinstance(branch, If) and _cuts_off_a_corner(branch, loop)):
            continue
        if (first := next(contractions_in(replace(loop, body=branch.then)), None)) is None:
            continue
        end = branch.then.index(first.loop) + 1
        code, rest = branch.then[:end], replace(branch, then=branch.then[end:])
        facts = index_facts((loop,))
        is_safe = only_reads(code) and not contains(code, Check, Assume)
        if is_safe and all(
            all(map(facts.in_range, op.index, op.buffer.shape)) for op in find(code, Load)
        ):
            return replace(loop, body=(*loop.body[:at], *code, rest, *loop.body[at + 1 :]))
    return loop


def _cuts_off_a_corner(branch: If, loop: Forall) -> bool:
    test, local = branch.condition.definition, defined_in(loop.body)
    return (
        test is not None
        and test.opcode in (Opcode.LT, Opcode.LE)
        and all(arg.elem.is_int and local.isdisjoint(Poly.of(arg).values()) for arg in test.args)
    )
