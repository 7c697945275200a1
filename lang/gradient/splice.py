"""Inlines one kernel's IR into another's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Access, Allocate, Clear, KernelIR, Load, Op, Store
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import split_preamble
from klc.lang.ir.values import Buffer, Cell, Lazy, Role, Value


def splice(
    builder: Builder,
    kernel: KernelIR,
    dimensions: Mapping[str, Poly],
    args: Sequence[Value | Buffer | Lazy],
    results: Sequence[Buffer | Cell | None],
) -> None:
    """Writes the body of `kernel`. Each of `results` holds zeros, or is None if it is not wanted.

    A scalar and a tensor with no axes may stand for each other.
    """
    copier = _Splicer(builder)
    copier.bind(kernel.dimensions, [dimensions[each.name] for each in kernel.dimensions])
    for parameter, arg in zip(kernel.parameters, args, strict=True):
        if isinstance(parameter, Value) and not isinstance(arg, Value):
            arg = builder.load(arg, (), Access(kernel.span))
        copier.replacements[parameter] = arg
    preamble, rest = split_preamble(kernel)
    copier.inline(preamble)
    for own, target in zip(kernel.results, results, strict=True):
        if target is None:
            copier.copy(Allocate(local := replace(own, role=Role.LOCAL, batch=None)))
            builder.emit(Clear(target := copier.mapped(local)))
        copier.replacements[own] = target
    copier.inline(op for op in rest if not (isinstance(op, Clear) and op.buffer in kernel.results))


class _Splicer(Rewriter):
    def visit(self, op: Op) -> None:
        found: object = self.mapped(op.buffer) if isinstance(op, Load | Store) else None
        if isinstance(op, Load) and isinstance(found, Value):
            self.replacements[op.result] = found
        elif isinstance(op, Load) and isinstance(found, Cell):
            self.replacements[op.result] = self.builder.get(found)
        elif isinstance(op, Store) and isinstance(found, Cell):
            self.builder.set(found, self.mapped(op.value))
        else:
            self.copy(op)
