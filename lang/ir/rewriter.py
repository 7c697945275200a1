"""The base of every pass: copies IR through a builder, under a substitution.

A pass overrides `visit`, handles the operations it cares for, and leaves the rest to `copy`.
Whatever has no replacement stands for itself, so a block can be copied within its own function.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import filterfalse
from typing import Any, TypeVar

from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import (
    Access,
    Allocate,
    Block,
    Bounds,
    Call,
    Compute,
    Declare,
    Element,
    For,
    Forall,
    Generate,
    Get,
    If,
    Index,
    KernelIR,
    Load,
    Op,
    Operator,
    While,
)
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import Compound, assigned_cells, definitions, split_preamble
from klc.lang.ir.values import Buffer, Cell, Lazy, Value

T = TypeVar("T")
_NAMED = Value | Cell | Buffer | Lazy


class Rewriter:
    """Copies operations to a builder, replacing what they name by its copies."""

    def __init__(self, builder: Builder | None = None) -> None:
        self.builder = builder or Builder()
        self.replacements: dict[Any, Any] = {}
        """For each value, cell, buffer and lazy tensor of the original, its copy."""

    def kernel(self, kernel: KernelIR) -> KernelIR:
        preamble, rest = split_preamble(kernel)
        with self.builder.block() as body:
            for op in preamble:
                self.builder.adopt(op)
            self.inline(rest)
        return replace(kernel, body=tuple(body))

    def inline(self, block: Iterable[Op]) -> None:
        """Visits each operation, writing at the builder's current place."""
        for op in block:
            self.visit(op)

    def visit(self, op: Op) -> None:
        self.copy(op)

    def bind(self, olds: Iterable[Value], news: Iterable[Value | Poly]) -> None:
        for old, new in zip(olds, news, strict=True):
            self.replacements[old] = new if isinstance(new, Value) else self.builder.index(new)

    def mapped(self, item: T) -> T:
        """Any field of an operation, in terms of the copy."""
        result: Any = item
        if isinstance(item, _NAMED):
            result = self.replacements.get(item, item)
        elif isinstance(item, tuple):
            result = tuple(map(self.mapped, item))
        elif isinstance(item, Poly):
            poly = item.substitute(lambda value: Poly.of(self.replacements.get(value, value)))
            result = self.builder.facts.simplify(poly)
        elif isinstance(item, Access):
            unproved = filterfalse(self.builder.facts.in_bounds, self.mapped(item.bounds))
            result = replace(item, bounds=tuple(unproved)) if item.bounds else item
        elif isinstance(item, Bounds | Compound):
            result = type(item)(**{name: self.mapped(each) for name, each in vars(item).items()})
        mapped: T = result
        return mapped

    def copy(self, op: Op) -> None:
        builder, mapped = self.builder, self.mapped
        match op:
            case Compute():
                self.replacements[op.result] = builder.compute(
                    op.opcode, *mapped(op.args), elem=op.result.elem, fast=op.fast
                )
            case Call():
                self.replacements[op.result] = builder.call(op.function, mapped(op.args), op.span)
            case Declare():
                cell = builder.declare(mapped(op.initial), op.cell.name, op.cell.lanes)
                self.replacements[op.cell] = cell
            case Get():
                self.replacements[op.result] = builder.get(mapped(op.cell), op.span)
            case Allocate():
                self.replacements[op.buffer] = replace(op.buffer, shape=mapped(op.buffer.shape))
                builder.emit(Allocate(mapped(op.buffer)))
            case Load() | Element():
                source: Buffer | Lazy = op.buffer if isinstance(op, Load) else op.tensor
                result = builder.load(mapped(source), mapped(op.index), mapped(op.access))
                self.replacements[op.result] = result
            case Generate():
                self._copy_generate(op)
            case If():
                builder.branch(
                    mapped(op.condition),
                    lambda: self.inline(op.then),
                    lambda: self.inline(op.otherwise),
                    op.span,
                    op.expected,
                )
            case For():
                count, running = Poly.of(mapped(op.count)), mapped(op.running)
                clobbers = self.clobbers(op.body)
                with builder.loop(count, op.index.name, running, op.span, clobbers) as index:
                    self.replacements[op.index] = index
                    self.inline(op.body)
            case While():
                builder.repeat(
                    lambda: self.evaluate(op.head, op.condition),
                    lambda: self.inline(op.body),
                    op.span,
                    self.clobbers((op,)),
                )
            case Forall():
                with self.like(op, mapped(op.extents), [i.name for i in op.indices]) as indices:
                    self.bind(op.indices, indices)
                    self.inline(op.body)
            case _:
                for old in definitions(op):
                    self.replacements[old] = Value(old.elem, old.name, old.lanes)
                builder.emit(type(op)(**{name: mapped(each) for name, each in vars(op).items()}))

    def evaluate(self, block: Block, result: T) -> T:
        """Inlines `block`, and gives the copy of what it computed."""
        self.inline(block)
        return self.mapped(result)

    def clobbers(self, body: Block) -> set[Cell]:
        return {self.mapped(cell) for cell in assigned_cells(body)}

    @contextmanager
    def like(
        self, op: Forall, extents: Index, names: Sequence[str] = ()
    ) -> Iterator[tuple[Value, ...]]:
        """Opens a `Forall` over `extents` that is otherwise as `op`."""
        if not extents:
            yield ()
            return
        with self.builder.block(self.clobbers(op.body)) as body:
            indices = self.builder.indices(extents, names)
            yield indices
        self.builder.emit(replace(op, indices=indices, extents=extents, body=tuple(body)))

    def _copy_generate(self, op: Generate) -> None:
        tensor = replace(op.tensor, shape=self.mapped(op.tensor.shape))
        with self.builder.block() as body:
            indices = self.builder.indices(tensor.shape, [index.name for index in op.indices])
            self.bind(op.indices, indices)
            value = self.evaluate(op.body, op.value)
        self.replacements[op.tensor] = tensor
        self.builder.emit(Generate(tensor, indices, tuple(body), value, op.span, op.label))


def apply(
    builder: Builder, operator: Operator, left: Sequence[Value], right: Sequence[Value]
) -> tuple[Value, ...]:
    """Writes `operator(left, right)` at the builder's current place."""
    copier = Rewriter(builder)
    copier.bind(operator.parameters, [*left, *right])
    return copier.evaluate(operator.body, operator.results)
