"""The rule for a scan with any operator.

Let `y[i] = op(y[i - 1], v[i])`. The whole adjoint of `y[i]` is what its readers give it, plus that
of `y[i + 1]` times the operator's Jacobian. That is a linear recurrence, and so another scan, which
runs backwards and composes affine maps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

from klc.lang.elements import Elem
from klc.lang.gradient.partials import scaled
from klc.lang.gradient.writing import ElementReader, allocate, if_else, loops, plus, tabulate, zero
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Access, Index, Opcode, Operator, Prefix, QualifiedName, Store
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import Buffer, Lazy, Value, constant
from klc.lang.source import Span

Pullback = Callable[[Operator, Sequence[Value], Sequence[Value]], list[Value]]
"""Given an operator, its arguments and the adjoints of its results, those of the arguments."""


def scan(
    builder: Builder,
    operator: Operator,
    count: Poly,
    values: Callable[[Poly], Sequence[Value]],
    span: Span,
    exclusive: bool = False,
    reverse: bool = False,
) -> list[Buffer]:
    """Writes a scan into new buffers, one for each part of the operator's tuple."""
    buffers = [allocate(builder, operator.name, elem, (count,), span) for elem in operator.elems]
    with loops(builder, (count,), span) as (step,):
        at, results = count - 1 - step if reverse else step, tuple(map(Value, operator.elems))
        builder.emit(Prefix(results, operator, tuple(values(at)), exclusive, span))
        for buffer, result in zip(buffers, results, strict=True):
            builder.emit(Store(buffer, (at,), result, Access(span)))
    return buffers


def through_scan(
    builder: Builder,
    op: Prefix,
    sources: Sequence[Lazy],
    adjoints: Sequence[ElementReader | None],
    pullback: Pullback,
) -> list[Buffer | Lazy | None]:
    """The adjoints of the `sources` that `op` scans, given those of its results."""
    operator, span, [count] = op.operator, op.span, sources[0].shape
    if operator.kind is Opcode.ADD:
        [given] = adjoints
        assert given is not None
        totals = scan(
            builder, operator, count, lambda at: [given((at,))], span, op.exclusive, reverse=True
        )
        return [*totals]

    def read(tensors: Sequence[Buffer | Lazy], at: Poly) -> list[Value]:
        return [builder.load(each, (at,), Access(span)) for each in tensors]

    floats = [part for part, elem in enumerate(operator.elems) if elem.is_float]
    elem = max((operator.elems[part] for part in floats), key=lambda each: each.size)
    before = scan(builder, operator, count, partial(read, sources), span, exclusive=True)

    def pulled(at: Poly, seeds: Sequence[Value]) -> list[Value]:
        given = dict(zip(floats, seeds, strict=True))
        parts = (builder.cast(given.get(k, zero(e)), e) for k, e in enumerate(operator.elems))
        return pullback(operator, read(before, at) + read(sources, at), list(parts))

    def affine_map(at: Poly) -> list[Value]:
        """From the adjoint of `y[at + 1]` to that of `y[at]`: its matrix, and then its offset."""
        has_next = builder.relate(Opcode.IN_RANGE, at + 1, count)
        matrix = [builder.declare(zero(elem)) for _ in floats for _ in floats]

        def find_matrix() -> None:
            for column, result in enumerate(floats):
                shares = pulled(at + 1, [constant(elem, k == result) for k in floats])
                for row, part in enumerate(floats):
                    builder.set(
                        matrix[row * len(floats) + column], builder.cast(shares[part], elem)
                    )

        def offset(reader: ElementReader | None) -> Value:
            if reader is None:
                return zero(elem)
            place = at + 1 if op.exclusive else at
            exists = builder.relate(Opcode.IN_RANGE, place, count)
            return if_else(
                builder, exists, lambda: builder.cast(reader((place,)), elem), zero(elem)
            )

        builder.branch(has_next, find_matrix)
        return [*map(builder.get, matrix), *(offset(adjoints[part]) for part in floats)]

    composing = _composition(len(floats), elem, span)
    totals = scan(builder, composing, count, affine_map, span, reverse=True)[-len(floats) :]

    def share(part: int, index: Index) -> Value:
        return pulled(index[0], read(totals, index[0]))[len(sources) + part]

    return [
        tabulate(builder, f"d_{each.name}", each.elem, (count,), partial(share, part), span)
        if part in floats
        else None
        for part, each in enumerate(sources)
    ]


def _composition(size: int, elem: Elem, span: Span) -> Operator:
    """On affine maps of `size` numbers: the left one, and then the right one."""
    builder, count, places = Builder(), size * (size + 1), range(size)
    left, right = (tuple(Value(elem) for _ in range(count)) for _ in range(2))

    def times(row: int, vector: Sequence[Value]) -> Value:
        terms = (scaled(builder, vector[k], right[row * size + k], span) for k in places)
        return reduce(partial(plus, builder), terms)

    matrix = [times(row, left[column : size * size : size]) for row in places for column in places]
    offset = [plus(builder, times(row, left[-size:]), right[size * size + row]) for row in places]
    unit = [constant(elem, row == column) for row in places for column in places]
    identity, name = (*unit, *[zero(elem)] * size), QualifiedName("gradient", f"affine{size}")
    return Operator(name, left, right, tuple(builder.ops), (*matrix, *offset), identity, False)
