"""Takes a product out from under a comparison of indices, such as that of a triangle.

Blocks then compute some totals that nothing uses, and are still many times faster than loops.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.schedule.distribute.products.nests import contractions_in, only_reads
from klc.compiler.schedule.loops import accesses_in, index_facts, is_in_bounds
from klc.lang.ir.ops import Assume, Block, Check, For, Forall, If, Opcode, While
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import contains, defined_in


def with_unconditional_product(loop: Forall) -> Forall:
    """If the code up to the product's end is harmless whatever the condition."""
    for at, branch in enumerate(loop.body):
        if not (isinstance(branch, If) and _cuts_off_a_corner(branch, loop)):
            continue
        if (first := next(contractions_in(replace(loop, body=branch.then)), None)) is None:
            continue
        end = branch.then.index(first.loop) + 1
        code, rest = branch.then[:end], replace(branch, then=branch.then[end:])
        if _is_harmless(code, loop):
            return replace(loop, body=(*loop.body[:at], *code, rest, *loop.body[at + 1 :]))
    return loop


def _is_harmless(code: Block, loop: Forall) -> bool:
    """Whether it ends, and stays in bounds, in every iteration of `loop`."""
    if not only_reads(code) or contains(code, Check, Assume, For, While):
        return False
    facts = index_facts((loop,))
    return all(is_in_bounds(op, facts) for op in accesses_in(code))


def _cuts_off_a_corner(branch: If, loop: Forall) -> bool:
    test, local = branch.condition.definition, defined_in(loop.body)
    return (
        test is not None
        and test.opcode in (Opcode.LT, Opcode.LE)
        and all(arg.elem.is_int and local.isdisjoint(Poly.of(arg).values()) for arg in test.args)
    )
