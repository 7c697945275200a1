"""Rewrites a row's body so that it stores nothing for each key.

Whatever it kept for its keys is computed again wherever it is used. Only a score stays a load,
from a tensor that stands for it, so that a block of keys need multiply just once.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.distribute.products.nests import (
    Contraction,
    Factor,
    contractions_in,
    only_reads,
)
from klc.compiler.schedule.distribute.products.totals import add_total
from klc.compiler.schedule.slices import checks_in, depends_on, slice_for
from klc.lang.analysis.effects import effects
from klc.lang.ir.ops import Access, Accumulate, Allocate, Block, Compute, Forall, Load, Op, Store
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import find, operands, walk
from klc.lang.ir.values import Buffer, Dimension, Role, Value


class NotRowsError(Exception):
    """The loop cannot be blocked in this way."""


def require(condition: object) -> None:
    if not condition:
        raise NotRowsError


@dataclass(frozen=True, eq=False)
class Score:
    key: Value
    depth: Poly
    update: Accumulate
    own: Factor
    """The row's vector."""
    shared: Factor
    """The vector of `key`."""


@dataclass(frozen=True)
class KeyedRow:
    loop: Forall
    keys: Poly
    """How many the row has."""
    scores: dict[Buffer, Score]
    """By the tensor that stands for each."""


def without_key_tiles(loop: Forall, keys: Poly) -> KeyedRow:
    rewriter = _Recomputer(loop.body, keys)
    rewriter.inline(loop.body)
    body = tuple(
        replace(op, body=remove_dead_code(op.body)) if isinstance(op, Forall) else op
        for op in rewriter.builder.ops
    )
    body = tuple(op for op in body if not isinstance(op, Forall) or op.body)
    return KeyedRow(replace(loop, body=body), rewriter.mapped(keys), rewriter.scores)


def is_key_loop(op: Op, keys: Poly) -> bool:
    return isinstance(op, Forall) and op.extents == (keys,)


def sides_of(outer: Forall, contraction: Contraction) -> tuple[Factor, Factor] | None:
    """The factor that ignores the index of `outer`, and then the other, each with its checks."""
    [index], inner = outer.indices, contraction.loop
    block = outer.body[: outer.body.index(inner)] + inner.body[:-1]
    values = sorted(
        (contraction.left.value, contraction.right.value),
        key=lambda value: depends_on(block, [value], index),
    )
    if [depends_on(block, [value], index) for value in values] != [False, True]:
        return None

    def used(code: Block) -> set[Value]:
        return {
            each for op in walk(code) for each in operands(op) if not isinstance(each, Dimension)
        }

    # A side is read apart from the other, so it needs each check that its loads may rely on.
    uses = [used(slice_for(block, [value])) for value in values]
    checks: list[list[Op]] = [[], []]
    for check in checks_in(block):
        code = slice_for(block, [], [check])
        subjects = used(code) - {op.result for op in find(code, Compute)}
        is_shared = index in subjects or not subjects.isdisjoint(uses[1])
        if not is_shared or subjects <= uses[0]:
            checks[0].append(check)
        if is_shared:
            checks[1].append(check)
    fixed, moving = (
        Factor(slice_for(block, [value], own), value, inner.indices[0])
        for value, own in zip(values, checks, strict=True)
    )
    return fixed, moving


class _Recomputer(Rewriter):
    def __init__(self, body: Block, keys: Poly) -> None:
        super().__init__()
        tiles = {
            op.buffer for op in body if isinstance(op, Allocate) and op.buffer.shape == (keys,)
        }
        self._producers = {tile: _producer(tile, body, keys, tiles) for tile in tiles}
        self._found: dict[Op, tuple[Forall, Contraction, Factor, Factor]] = {}
        for loop in (op for op in body if isinstance(op, Forall) and is_key_loop(op, keys)):
            for each in contractions_in(loop):
                sides = sides_of(loop, each)
                if sides and tiles.isdisjoint(effects(sides[0].body + sides[1].body).reads):
                    self._found[each.loop] = loop, each, *sides
        self._tensors: dict[Op, Buffer] = {}
        self.scores: dict[Buffer, Score] = {}
        self._keys = keys
        self._loops: list[Forall] = []
        """Those of the original that are being copied."""

    def visit(self, op: Op) -> None:
        match op:
            case Allocate() | Store() if op.buffer in self._producers:
                pass
            case Load() if op.buffer in self._producers:
                key, body, value = self._producers[op.buffer]
                outer, self.replacements = self.replacements, dict(self.replacements)
                self.bind([key], self.mapped(op.index))
                outer[op.result], self.replacements = self.evaluate(body, value), outer
            case Forall() if op in self._found and self._loops:
                self._load_score(op)
            case Forall():
                self._loops.append(op)
                self.copy(op)
                self._loops.pop()
            case _:
                self.copy(op)

    def _load_score(self, inner: Forall) -> None:
        loop, contraction, own, shared = self._found[inner]
        builder, update, key = self.builder, contraction.update, self.mapped(loop.indices[0])
        around = [each for each in self._loops if self.mapped(each.indices[0]) is key]
        require(around and is_key_loop(around[0], self._keys))
        if inner not in self._tensors:
            [elem] = update.operator.elems
            self._tensors[inner] = Buffer("scores", elem, (), Role.INPUT, inner.span)
            key_of_score = Value(key.elem, "key")
            factors = (self._factor(each, loop, key_of_score) for each in (own, shared))
            score = Score(key_of_score, self.mapped(inner.extents[0]), update, *factors)
            self.scores[self._tensors[inner]] = score
        score_value = builder.load(self._tensors[inner], (Poly.of(key),), Access(inner.span))
        add_total(self, update, score_value)

    def _factor(self, factor: Factor, loop: Forall, key: Value) -> Factor:
        copier, depth = Rewriter(), Value(key.elem, "depth")
        copier.replacements.update(self.replacements)
        copier.bind([*loop.indices, factor.depth_index], [key, depth])
        value = copier.evaluate(factor.body, factor.value)
        return Factor(tuple(copier.builder.ops), value, depth)


def _producer(
    tile: Buffer, body: Block, keys: Poly, tiles: set[Buffer]
) -> tuple[Value, Block, Value]:
    """A key, and the code and the value of its element of `tile`."""
    stores = [op for op in find(body, Store) if op.buffer is tile]
    loops = [op for op in body if isinstance(op, Forall) and stores and stores[0] in op.body]
    require(len(stores) == 1 and loops and is_key_loop(loops[0], keys))
    [store], [loop] = stores, loops
    code = slice_for(loop.body[: loop.body.index(store)], [store.value], checks_in(loop.body))
    later = effects(body[body.index(loop) :]).writes - tiles
    require(store.index == (Poly.of(loop.indices[0]),) and only_reads(code))
    require(later.isdisjoint(effects(code).reads))
    return loop.indices[0], code, store.value
