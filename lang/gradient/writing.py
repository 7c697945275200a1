"""Short ways to write the IR that gradients are made of."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Access, Allocate, Clear, Generate, Index, Opcode, Store
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import Buffer, Lazy, Role, Value, constant
from klc.lang.source import Span

ElementReader = Callable[[Index], Value]
"""Writes what gives one element of a tensor."""


def as_index(values: Iterable[Value]) -> Index:
    return tuple(map(Poly.of, values))


def zero(elem: Elem) -> Value:
    return constant(elem, 0)


def plus(builder: Builder, left: Value, right: Value) -> Value:
    """A sum that leaves out a constant 0, which the builder must keep for the sake of -0."""
    if 0 in (left.constant, right.constant):
        return right if left.constant == 0 else left
    return builder.compute(Opcode.ADD, left, right)


def if_else(
    builder: Builder, condition: Value, compute: Callable[[], Value], other: Value
) -> Value:
    """What `compute` gives, which is written only under `condition`; or else `other`."""
    if builder.decided(condition).constant:
        return compute()
    cell = builder.declare(other)
    builder.branch(condition, lambda: builder.set(cell, compute()))
    return builder.get(cell)


def tabulate(
    builder: Builder, name: str, elem: Elem, shape: Index, element: ElementReader, span: Span
) -> Lazy:
    tensor = Lazy(name, elem, shape)
    with builder.block() as body:
        indices = builder.indices(shape)
        value = element(as_index(indices))
    builder.emit(Generate(tensor, indices, tuple(body), value, span))
    return tensor


def allocate(
    builder: Builder, name: str, elem: Elem, shape: Index, span: Span, cleared: bool = False
) -> Buffer:
    buffer = Buffer(name, elem, shape, Role.LOCAL, span)
    builder.emit(Allocate(buffer))
    if cleared:
        builder.emit(Clear(buffer))
    return buffer


def fill(builder: Builder, buffer: Buffer, element: ElementReader, span: Span) -> None:
    with loops(builder, buffer.shape, span) as index:
        builder.emit(Store(buffer, index, element(index), Access(span)))


def copy_into(builder: Builder, buffer: Buffer, source: Buffer | Lazy, span: Span) -> None:
    fill(builder, buffer, lambda index: builder.load(source, index, Access(span)), span)


def add_in_place(builder: Builder, buffer: Buffer, index: Index, term: Value, span: Span) -> None:
    total = builder.compute(Opcode.ADD, builder.load(buffer, index, Access(span)), term)
    builder.emit(Store(buffer, index, total, Access(span)))


@contextmanager
def loops(builder: Builder, extents: Index, span: Span, in_order: bool = False) -> Iterator[Index]:
    """A `Forall`, or a nest of `For`s. Gives the indices."""
    with ExitStack() as stack:
        if in_order:
            yield as_index([stack.enter_context(builder.loop(n, span=span)) for n in extents])
        else:
            yield as_index(stack.enter_context(builder.forall(extents, span)))
