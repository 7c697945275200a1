"""Turns the bounds of each access into a check before it, unless the prover settles them."""

from __future__ import annotations

from dataclasses import replace

from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Access, AccumulateAt, Atomic, Check, Kernel, Load, Op, Opcode, Store
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import walk

_Accessor = Load | Store | Atomic | AccumulateAt


def check_bounds(kernel: Kernel) -> Kernel:
    if not any(isinstance(op, _Accessor) and op.access.bounds for op in walk(kernel.body)):
        return kernel
    return _Checker().kernel(kernel)


def write_checks(builder: Builder, access: Access) -> None:
    """Checks the bounds of `access` at the builder's current place."""
    for bounds in access.bounds:
        pairs = zip(bounds.index, bounds.shape, strict=True)
        inside = builder.all_of(*(builder.relate(Opcode.IN_RANGE, *pair) for pair in pairs))
        holes = ", ".join(["{}"] * len(bounds.index))
        name = bounds.name.replace("{", "{{").replace("}", "}}")
        message = f"index [{holes}] is outside `{name}`, whose shape is [{holes}]"
        values = tuple(map(builder.index, bounds.index + bounds.shape))
        builder.emit(Check(inside, message, values, access.span))


class _Checker(Rewriter):
    def visit(self, op: Op) -> None:
        if isinstance(op, _Accessor) and op.access.bounds:
            write_checks(self.builder, self.mapped(op.access))
            op = replace(op, access=replace(op.access, bounds=()))
        self.copy(op)
