"""Inlines one kernel's IR into another's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from klc.lang.elements import real
from klc.lang.gradient.writing import fill, tabulate
from klc.lang.ir.builder import Builder
from klc.lang.ir.complex_arithmetic import joined, parts
from klc.lang.ir.ops import Access, Allocate, Clear, Index, KernelIR, Load, Op, Opcode, Store
from klc.lang.ir.poly import ONE, ZERO, Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import split_preamble
from klc.lang.ir.values import Buffer, Cell, Lazy, Role, Value
from klc.lang.source import Span


def splice(
    builder: Builder,
    kernel: KernelIR,
    dimensions: Mapping[str, Poly],
    args: Sequence[Value | Buffer | Lazy],
    results: Sequence[Buffer | Cell | None],
) -> None:
    """Writes the body of `kernel`. Each of `results` holds zeros, or is None if it is not wanted.

    A scalar and a tensor with no axes may stand for each other. Where an argument or a result is
    complex, `kernel` has a last axis for its parts.
    """
    copier = _Splicer(builder)
    copier.bind(kernel.dimensions, [dimensions[each.name] for each in kernel.dimensions])
    for parameter, arg in zip(kernel.parameters, args, strict=True):
        if arg.elem.is_complex:
            arg = _parts_of(builder, arg, kernel.span)
        elif isinstance(parameter, Value) and not isinstance(arg, Value):
            arg = builder.load(arg, (), Access(kernel.span))
        copier.replacements[parameter] = arg
    preamble, rest = split_preamble(kernel)
    copier.inline(preamble)
    for own, target in zip(kernel.results, results, strict=True):
        if target is None or target.elem.is_complex:
            copier.copy(Allocate(local := replace(own, role=Role.LOCAL, batch=None)))
            builder.emit(Clear(target := copier.mapped(local)))
        copier.replacements[own] = target
    copier.inline(op for op in rest if not (isinstance(op, Clear) and op.buffer in kernel.results))
    for own, target in zip(kernel.results, results, strict=True):
        if target is not None and target.elem.is_complex:
            _join_into(builder, target, copier.mapped(own), kernel.span)


def _parts_of(builder: Builder, whole: Value | Buffer | Lazy, span: Span) -> Lazy:
    def part(index: Index) -> Value:
        number = (
            whole if isinstance(whole, Value) else builder.load(whole, index[:-1], Access(span))
        )
        is_real = builder.relate(Opcode.EQ, index[-1], 0)
        return builder.select(is_real, *parts(builder.compute, number))

    shape = () if isinstance(whole, Value) else whole.shape
    return tabulate(builder, whole.name, real(whole.elem), (*shape, Poly.of(2)), part, span)


def _join_into(builder: Builder, target: Buffer | Cell, source: Buffer, span: Span) -> None:
    def whole(index: Index) -> Value:
        both = (builder.load(source, (*index, side), Access(span)) for side in (ZERO, ONE))
        return joined(builder.compute, *both)

    if isinstance(target, Cell):
        builder.set(target, whole(()))
    else:
        fill(builder, target, whole, span)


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
