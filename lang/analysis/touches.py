"""Every access to memory in a block, with what is known where it happens.

A lazy tensor reads nothing where it is defined. Its reads count wherever an element is taken.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from klc.lang.analysis.effects import effects
from klc.lang.analysis.places import Loop, axes, enter
from klc.lang.elements import Elem
from klc.lang.ir.facts import Facts
from klc.lang.ir.ops import Accessor, Allocate, Block, Bounds, Clear, Element, Generate, Index, Op
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import Buffer, Lazy, Value

_MAX_READS = 64
"""Past this many, a lazy tensor is taken to read the whole of each buffer."""


@dataclass(frozen=True, eq=False)
class Touch:
    """One access to a buffer, at the place where it happens."""

    op: Accessor | Clear
    index: Index
    known: tuple[Poly, ...]
    """Each is at least 0 when the access happens."""
    position: int
    loops: tuple[Loop, ...]
    """Those around it, outermost first."""
    through: tuple[Generate, ...] = ()
    """The lazy tensors that carry a read here, starting with the one that holds it."""
    zeros: tuple[Poly, ...] = ()
    """Each is 0 modulo 2^64 when the access happens."""

    @property
    def writes(self) -> bool:
        return self.op.effect.writes


@dataclass
class AccessSurvey:
    """The accesses of a block, by buffer."""

    touches: dict[Buffer, list[Touch]] = field(default_factory=lambda: defaultdict(list))
    """In order of position."""
    superseded: dict[Buffer, list[Touch]] = field(default_factory=lambda: defaultdict(list))
    """Where a lazy tensor reads an element twice, only the newer read is carried on, so that long
    chains stay cheap. The older ends here, and must not be clobbered before its position."""
    positions: dict[Op, range] = field(default_factory=dict)
    """Each operation's place in the text, and the places of those nested in it."""


def survey(
    block: Block,
    is_watched: Callable[[Buffer], bool] = lambda buffer: not buffer.is_read_only,
    is_eager: Callable[[Generate], bool] = lambda op: not effects(op.body).is_pure,
) -> AccessSurvey:
    """The accesses to watched buffers. An eager tensor is computed where it is defined."""
    surveyor = _Surveyor(is_watched, is_eager)
    surveyor.block(block, ())
    return surveyor.survey


class _Surveyor:
    def __init__(
        self, is_watched: Callable[[Buffer], bool], is_eager: Callable[[Generate], bool]
    ) -> None:
        self.survey = AccessSurvey()
        self._is_watched, self._is_eager = is_watched, is_eager
        self._facts = Facts()
        self._position = 0
        self._starts: dict[Op, int] = {}
        self._lazy: Generate | None = None
        """The lazy tensor whose body is being surveyed."""
        self._homes: dict[Buffer, Generate | None] = {}
        """The lazy tensor whose body allocates each buffer."""
        self._reads: dict[Lazy, dict[object, Touch]] = {}
        """What taking an element reads, in terms of the tensor's own indices."""
        self._definitions: dict[Lazy, Generate] = {}
        self._loops: dict[Generate, tuple[Loop, ...]] = {}

    def block(self, block: Block, loops: tuple[Loop, ...]) -> None:
        for op in block:
            start = self._starts[op] = self._position = self._position + 1
            match op:
                case Allocate():
                    self._homes[op.buffer] = self._lazy
                case _ if isinstance(op, Accessor) and self._is_watched(op.buffer):
                    known = self._known(op.index, op.access.bounds, loops)
                    self._record(Touch(op, op.index, known, start, loops))
                case Clear() if self._is_watched(op.buffer):
                    self._record(Touch(op, _anywhere(op.buffer), (), start, loops))
                case Element() if self._reads.get(op.tensor):
                    self._take(op, loops)
                case Generate() if not self._is_eager(op):
                    self._define(op, loops)
                case _:
                    for inner in enter(self._facts, op):
                        self.block(inner, (*loops, op) if isinstance(op, Loop) else loops)
            self.survey.positions[op] = range(start, self._position + 1)

    def _known(
        self, index: Index, bounds: Iterable[Bounds], loops: tuple[Loop, ...]
    ) -> tuple[Poly, ...]:
        with self._facts.scope():
            for each in bounds:
                for subscript, extent in zip(each.index, each.shape, strict=True):
                    self._facts.assume_index(subscript, extent)
            indices = [Poly.of(index) for loop in loops for index in axes(loop)]
            return self._facts.about([*index, *indices])

    def _define(self, op: Generate, loops: tuple[Loop, ...]) -> None:
        outer, self._lazy = self._lazy, op
        self._definitions[op.tensor], self._reads[op.tensor] = op, {}
        self._loops[op] = loops
        for body in enter(self._facts, op):
            self.block(body, loops)
        self._lazy = outer

    def _take(self, op: Element, loops: tuple[Loop, ...]) -> None:
        here = self._known(op.index, op.access.bounds, loops)
        bindings = dict(zip(self._definitions[op.tensor].indices, op.index, strict=True))
        for read in self._reads[op.tensor].values():
            index = tuple(subscript.at(bindings) for subscript in read.index)
            known = tuple(dict.fromkeys([*(poly.at(bindings) for poly in read.known), *here]))
            self._record(Touch(read.op, index, known, self._position, loops, read.through))

    def _record(self, touch: Touch) -> None:
        buffer, lazy = touch.op.buffer, self._lazy
        if lazy is None or self._homes.get(buffer) is lazy:
            touch = replace(touch, zeros=tuple(self._facts.zeros)) if self._facts.zeros else touch
            self.survey.touches[buffer].append(touch)
            return
        reads = self._reads[lazy.tensor]
        touch = replace(touch, through=(*touch.through, lazy))
        # Reads made in different loops differ: to a loop, one from before it is a snapshot.
        source = buffer, self._loops[touch.through[0]]
        key: object = source, touch.index
        if key not in reads and len(reads) >= _MAX_READS:
            key, touch = source, replace(touch, index=_anywhere(buffer), known=())
        if (other := reads.get(key)) is not None:
            older, newer = sorted((other, touch), key=lambda read: self._starts[read.op])
            if older.through[0] is not newer.through[0]:
                self.survey.superseded[buffer].append(replace(older, through=older.through[:-1]))
            touch = replace(newer, known=tuple(poly for poly in newer.known if poly in older.known))
        reads[key] = touch


def _anywhere(buffer: Buffer) -> Index:
    return tuple(Poly.of(Value(Elem.I64)) for _ in buffer.shape)
