"""The adjoints that the reverse sweep has added up so far, keyed by what the forward code names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from klc.lang.analysis.effects import effects
from klc.lang.elements import wide
from klc.lang.gradient.activity import Activity
from klc.lang.gradient.pins import Pins, pinned, unpinned
from klc.lang.gradient.places import Surroundings
from klc.lang.gradient.terms import AdjointTerm, gather, scatter
from klc.lang.gradient.writing import (
    ElementReader,
    add_in_place,
    allocate,
    fill,
    loops,
    plus,
    tabulate,
)
from klc.lang.ir.builder import Bookmark, Builder
from klc.lang.ir.ops import Access, Allocate, Block, Clear, Index
from klc.lang.ir.values import Buffer, Lazy, Role, Value
from klc.lang.source import Span

Readable = Buffer | Lazy


class Adjoints:
    """That of a tensor is its terms, plus its spill, plus the buffer that holds it in place."""

    def __init__(
        self,
        builder: Builder,
        activity: Activity,
        shape_of: Callable[[Readable], Index],
        placement: Surroundings,
        span: Span,
    ) -> None:
        self.builder, self.shape_of, self.placement = builder, shape_of, placement
        self._activity, self._span = activity, span
        self.values: dict[Value, Value] = {}
        self.terms: dict[Readable, list[AdjointTerm]] = defaultdict(list)
        """These two hold only what arose in the block that is being reversed."""
        self.in_place: dict[Readable, Buffer] = {}
        """For tensors that get overwritten, whose adjoints are overwritten in their turn."""
        self.homes: dict[Readable, Bookmark] = {}
        """Where the reverse sweep starts, of the block that defines each tensor."""
        self._spills: dict[Readable, Buffer] = {}
        self._frozen: set[Buffer] = set()

    @contextmanager
    def nested(self, placement: Surroundings) -> Iterator[None]:
        outer = self.values, self.terms, self.placement
        self.values, self.terms, self.placement = {}, defaultdict(list), placement
        yield
        self.values, self.terms, self.placement = outer

    def add(self, value: Value, share: Value) -> None:
        if value in self._activity and share.constant != 0:
            known = self.values.get(value)
            self.values[value] = share if known is None else plus(self.builder, known, share)

    def add_term(self, tensor: Readable, term: AdjointTerm) -> None:
        if term.value.constant != 0:
            self.terms[tensor].append(term)

    def freeze(self, buffer: Buffer) -> None:
        """Promises that `buffer` will not change once terms can read it."""
        self._frozen.add(buffer)

    def is_repeatable(self, block: Block) -> bool:
        """Whether `block` would compute the same at any later time."""
        touched = effects(block)
        return touched.is_pure and all(
            isinstance(each, Buffer) and (each.is_read_only or each in self._frozen)
            for each in touched.reads
        )

    def spill(self, tensor: Readable) -> Buffer:
        """Where any iteration of any loop may add to the adjoint, atomically."""
        if tensor in self.in_place:
            return self.in_place[tensor]
        if tensor not in self._spills:
            name, shape, home = f"d_{tensor.name}", self.shape_of(tensor), self.homes[tensor]
            buffer = Buffer(name, wide(tensor.elem), shape, Role.LOCAL, self._span)
            home.block[home.position : home.position] = Allocate(buffer), Clear(buffer)
            self._spills[tensor] = buffer
        return self._spills[tensor]

    def gathered_terms(self, tensor: Readable) -> list[AdjointTerm]:
        """The whole adjoint, as terms that are fit to gather. It stays with them."""
        terms, shape, scope = self.terms[tensor], self.shape_of(tensor), self.placement.scope
        # A lane has no room for a buffer, so it searches.
        for term in [] if scope == "lane" else list(terms):
            if not term.inverse(shape, self.builder.facts).is_direct:
                terms.remove(term)
                self._scatter_colliding(term, self.spill(tensor))
        for buffers in self._spills, self.in_place:
            if buffer := buffers.pop(tensor, None):
                self.freeze(buffer)
                terms.append(AdjointTerm.whole(buffer, self._span))
        return terms

    def total(self, tensor: Readable, span: Span) -> ElementReader | None:
        """The adjoint as it is now, or None if it is known to be 0."""
        builder, terms = self.builder, self.gathered_terms(tensor)
        shape, elem = self.shape_of(tensor), wide(tensor.elem)
        if not terms:
            return None
        if not shape:
            value = gather(builder, terms, (), (), elem)
            self.terms[tensor] = [AdjointTerm((), value, span)]
            return lambda _: value

        def element(index: Index) -> Value:
            return gather(builder, terms, index, shape, elem)

        lazy = tabulate(builder, f"d_{tensor.name}", elem, shape, element, span)
        self.terms[tensor] = [AdjointTerm.whole(lazy, span)]
        return lambda index: builder.load(lazy, index, Access(span))

    def hold_in_place(self, tensor: Readable, span: Span) -> None:
        """Moves the whole adjoint into its buffer in `in_place`."""
        builder, shape, elem = self.builder, self.shape_of(tensor), wide(tensor.elem)
        if tensor not in self.in_place:
            reader = self.total(tensor, span)
            buffer = allocate(builder, f"d_{tensor.name}", elem, shape, span, cleared=not reader)
            if reader:
                fill(builder, buffer, reader, span)
            self.in_place[tensor] = buffer
            del self.terms[tensor]
            return
        slabs: dict[Pins, list[AdjointTerm]] = defaultdict(list)
        for term in self.terms.pop(tensor, ()):
            inverse = term.inverse(shape, builder.facts)
            pins = tuple(None if term.varies(each) else each for each in term.index)
            spans = (term.spans(axis) for axis, each in enumerate(pins) if each is None)
            if inverse.is_direct and all(spans):
                slabs[pins].append(term)
            elif len(inverse.solved) == len(term.axes):
                scatter(builder, term, self.in_place[tensor])
            else:
                self._scatter_colliding(term, self.in_place[tensor])
        for pins, terms in slabs.items():
            self._add_slab(self.in_place[tensor], pins, terms)

    def _add_slab(self, buffer: Buffer, pins: Pins, terms: list[AdjointTerm]) -> None:
        builder, shape, span = self.builder, buffer.shape, terms[0].span

        def add() -> None:
            with loops(builder, unpinned(shape, pins), span) as rest:
                index = pinned(rest, pins)
                value = gather(builder, terms, index, shape, buffer.elem)
                add_in_place(builder, buffer, index, value, span)

        builder.branch(builder.is_inside(pins, shape), add)

    def _scatter_colliding(self, term: AdjointTerm, buffer: Buffer) -> None:
        is_shared = self.placement.scope == "device"
        scatter(self.builder, term, buffer, atomically=is_shared, in_order=not is_shared)
