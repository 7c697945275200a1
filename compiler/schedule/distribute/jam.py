"""Unroll-and-jam: neighbouring iterations of a loop run side by side, through one set of loops.

What they have in common is computed once, so a value that is loaded serves several totals.
"""

from __future__ import annotations

from collections import ChainMap
from typing import Any

from klc.compiler.schedule.loops import is_ordered, is_pinned
from klc.lang.analysis.effects import effects
from klc.lang.analysis.uniformity import varying
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import (
    Accumulate,
    Block,
    Check,
    Compute,
    Declare,
    For,
    Forall,
    Get,
    If,
    Load,
    Op,
    Opcode,
    Set,
    While,
)
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import assigned_cells, definitions, operands, state
from klc.lang.ir.values import Cell, Value

_SHAREABLE = Compute | Load | Check | Declare | Get | Set | Accumulate | If | For | While | Forall


def differences(loop: Forall, axis: int) -> set[Value | Cell]:
    """What may differ between iterations along `axis`. Each adds its own terms to an outer cell."""
    outer = [each for each in effects(loop.body).writes if isinstance(each, Cell)]
    return varying(loop.body, [loop.indices[axis]], outer)


def is_common(op: Op, differing: set[Value | Cell]) -> bool:
    """Whether one run of `op` serves several iterations. What is nested in it may not."""
    if isinstance(op, Forall) and (is_ordered(op) or is_pinned(op)):
        return False
    named = *operands(op), *definitions(op), *state(op)
    return isinstance(op, _SHAREABLE) and differing.isdisjoint(named)


def jam(loop: Forall, axis: int, copies: int, is_even: bool) -> Block:
    """Does the work of `loop`, with `copies` steps along `axis` in each iteration.

    Unless `is_even` says that none are left over, the last iteration takes those one by one.
    """
    builder, extent, own = Builder(), loop.extents[axis], loop.indices[axis]
    jammer, is_whole = _Jammer(builder, differences(loop, axis), copies), extent == copies
    blocks = extent // copies if is_even else extent.ceil_div(copies)
    remaining = () if is_whole else (blocks,)
    extents = *loop.extents[:axis], *remaining, *loop.extents[axis + 1 :]

    with jammer.like(loop, extents) as indices:
        others = list(indices)
        first = Poly.of(0 if is_whole else others.pop(axis)) * copies
        jammer.bind([index for index in loop.indices if index is not own], others)

        def side_by_side() -> None:
            for offset, copier in enumerate(jammer.copiers):
                copier.bind([own], [first + offset])
            jammer.inline(loop.body)

        def one_by_one() -> None:
            with builder.loop(extent - first) as offset:
                jammer.copiers[0].bind([own], [first + Poly.of(offset)])
                jammer.copiers[0].inline(loop.body)

        if is_even:
            side_by_side()
        else:
            is_full = builder.relate(Opcode.LE, first + copies, extent)
            builder.branch(is_full, side_by_side, one_by_one, expected=True)
    return tuple(builder.ops)


class _Jammer(Rewriter):
    """Copies what is common itself, and leaves the rest to a copier for each iteration."""

    def __init__(self, builder: Builder, differing: set[Value | Cell], copies: int) -> None:
        super().__init__(builder)
        self._differing = differing
        self.copiers = [Rewriter(builder) for _ in range(copies)]
        for copier in self.copiers:
            layered: Any = ChainMap({}, self.replacements)
            copier.replacements = layered

    def visit(self, op: Op) -> None:
        for copier in [self] if is_common(op, self._differing) else self.copiers:
            copier.copy(op)

    def clobbers(self, body: Block) -> set[Cell]:
        return {copier.mapped(cell) for cell in assigned_cells(body) for copier in self.copiers}
