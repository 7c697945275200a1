"""Products of tiles in group scope: each becomes fills, a `TileProduct`, and then its epilogue.

On a GPU the group's other loops over the same rows become row loops, so that tiles can pass from
one product to the next in registers.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby, takewhile
from typing import NamedTuple

from klc.compiler.lane.matrices import FRAGMENT_ROWS
from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.interior import with_interior
from klc.compiler.schedule.distribute.mapping import group_body
from klc.compiler.schedule.distribute.products.blocks import Blocking, describe, tensor_core_operand
from klc.compiler.schedule.distribute.products.in_place import tile_of_left, tile_of_totals
from klc.compiler.schedule.distribute.products.nests import ProductNest, product_nests
from klc.compiler.schedule.distribute.products.operands import OperandTile
from klc.compiler.schedule.distribute.products.overlap import overlap_products
from klc.compiler.schedule.distribute.products.rounding import round_late
from klc.compiler.schedule.distribute.products.row_loops import (
    row_loop,
    suits_registers,
    suits_rows,
)
from klc.compiler.schedule.distribute.products.sharing import OperandPlace, OperandSharing
from klc.compiler.schedule.distribute.products.tile_shapes import first_blocking, fitted_to_gpu
from klc.compiler.schedule.distribute.products.totals import (
    Seed,
    epilogue,
    first_totals,
    moved_totals,
    seed_of,
)
from klc.compiler.schedule.loops import (
    is_ordered,
    is_pinned,
    outermost_loops,
    replace_loops,
    tiles_in,
    uses_planes,
)
from klc.compiler.schedule.ops import Grid, TileProduct, tile_side
from klc.lang.analysis.effects import effects
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Accumulate, Allocate, Block, Check, For, Forall, Op, Opcode
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.traverse import blocks, contains, defined_in, find, free_values, with_blocks
from klc.lang.ir.values import Buffer, Role


def tile_program(loop: Forall, context: Scheduling) -> Grid | None:
    """`loop` as a grid whose groups multiply tiles. None if it has none that are worth it."""
    if context.target.has_warpgroups and any(op.factors for op in find(loop.body, Accumulate)):
        loop = round_late(loop)
    statements = list(outermost_loops(loop.body))
    is_fixed = is_pinned(loop) or is_ordered(loop) or loop.simd is not None
    if is_fixed or any(map(uses_planes, find(loop.body, Forall))):
        return None
    nests = [
        nest
        for each in statements
        if len(each.indices) == 2
        for nest in product_nests(each, context.geometry)
    ]
    if not nests or not context.choose(
        "tiles", loop.span, SWITCH, any(_is_worthwhile(nest, context) for nest in nests)
    ):
        return None
    found = (first_blocking(nest, context) for nest in nests)
    blockings: list[Blocking] | None = [each for each in found if each]
    if not blockings or len(blockings) < len(nests):
        return None
    operands = OperandSharing(loop, dict(zip(nests, blockings, strict=True)), context)
    if context.target.is_gpu:
        last = statements.index(nests[-1].loop)
        waits_safely = not contains(tuple(statements[: last + 1]), Check)
        blockings = fitted_to_gpu(
            blockings, operands.shared_bytes, waits_safely, loop.span, context
        )
    if blockings is None:
        return None
    body = _TileProgram(loop, dict(zip(nests, blockings, strict=True)), operands, context).body()
    return Grid(loop.indices, loop.extents, body, loop.span, label=loop.label)


def _is_worthwhile(nest: ProductNest, context: Scheduling) -> bool:
    at_most, policy = context.assumptions.at_most, context.policy
    rows, columns, depth = nest.shape
    is_tiny = at_most(rows * columns * depth, policy.smallest_tile_product)
    # A GPU's tile has at least a fragment's rows, which only tensor cores can afford to waste.
    [contraction], target = nest.contractions, context.target
    is_thin = (
        target.is_gpu
        and tensor_core_operand(*contraction.elems, target) is None
        and at_most(rows, FRAGMENT_ROWS // 4)
    )
    return not (is_tiny or is_thin or at_most(depth, policy.shallowest_product))


class _Part(NamedTuple):
    """Some operations of group scope."""

    ops: Block
    is_fill: bool = False


class _TileProgram:
    def __init__(
        self,
        loop: Forall,
        blockings: dict[ProductNest, Blocking],
        operands: OperandSharing,
        context: Scheduling,
    ) -> None:
        self._loop, self._blockings, self._context = loop, blockings, context
        self._operands, self._places = operands, operands.places(blockings.values())
        self._heights = {each.rows for each in blockings.values() if context.target.is_gpu}
        self._totals: list[Buffer] = []
        self._tiles: dict[OperandPlace, Buffer] = {}

    def body(self) -> Block:
        ops = _joined(self._parts(self._loop.body))
        ops = overlap_products(ops, self._loop.span, self._context)
        return (*map(Allocate, (*self._tiles.values(), *self._totals)), *ops)

    def _parts(self, block: Block) -> list[_Part]:
        parts, products = [], {nest.loop for nest in self._blockings}

        def is_plain(op: Op) -> bool:
            return isinstance(op, Forall | Allocate) and op not in products

        for are_plain, ops in groupby(block, is_plain):
            if are_plain:
                parts.append(_Part(self._statements(*ops)))
            else:
                parts += (part for op in ops for part in self._other(op))
        return parts

    def _other(self, op: Op) -> list[_Part]:
        if isinstance(op, Forall):
            return self._products([nest for nest in self._blockings if nest.loop is op])
        inner = [*map(self._parts, blocks(op))]
        if isinstance(op, For):
            return [_Part(_with_fills_hoisted(op, inner[0]))]
        return [_Part((with_blocks(op, [*map(_joined, inner)]),))]

    def _statements(self, *ops: Op) -> Block:
        """Loops, and tiles. They get one interior version between them, and so can share values."""

        def distributed(version: Forall) -> Block:
            if self._takes_rows(version):
                return (row_loop(version, self._context),)
            return group_body(replace(self._loop, body=(version,)), self._context)

        loops = with_interior(tuple(op for op in ops if isinstance(op, Forall)))
        return (*(op for op in ops if isinstance(op, Allocate)), *replace_loops(loops, distributed))

    def _takes_rows(self, loop: Forall) -> bool:
        height = self._context.assumptions.facts.interval(loop.extents[0])[1]
        return tile_side(height) in self._heights and suits_rows(loop, self._context)

    def _products(self, nests: list[ProductNest]) -> list[_Part]:
        """Those of one loop, and then the rest of that loop."""
        parts, totals = [], {}
        seed = seed_of(nests[0]) if len(nests) == 1 else None
        seed = seed if seed and suits_registers(seed.body, self._context) else None
        for nest in nests:
            blocking, [contraction] = self._blockings[nest], nest.contractions
            describe(nest, blocking, contraction.loop.span, self._context)
            [elem], shape = contraction.update.operator.elems, (blocking.rows, blocking.columns)
            tile = Buffer("totals", elem, tuple(map(Poly.of, shape)), Role.LOCAL, nest.loop.span)
            may_share = len(nests) == 1 and not self._context.target.is_gpu
            if may_share and (own := tile_of_totals(nest, tile, seed, self._loop)):
                return self._product(nest, own, seed)
            self._totals.append(tile)
            parts += self._product(nest, tile, seed)
            totals[nest] = tile
        if self._heights and not suits_rows(epilogue(totals, seed), self._context):
            for nest, tile in totals.items():
                totals[nest] = replace(tile, name="product")
                copy = self._statements(moved_totals(nest, tile, totals[nest]))
                parts.append(_Part((Allocate(totals[nest]), *copy)))
        return [*parts, _Part(self._statements(epilogue(totals, seed)))]

    def _product(self, nest: ProductNest, totals: Buffer, seed: Seed | None) -> list[_Part]:
        blocking = self._blockings[nest]
        is_shallow = self._context.assumptions.facts.at_most(nest.shape[2], blocking.depth)
        left, right = (
            OperandTile(view, blocking, nest.loop.span, self._context)
            for view in self._operands.views[nest]
        )
        may_share = is_shallow and not self._context.target.is_gpu
        own = tile_of_left(left.view, left.tile, self._loop) if may_share else None
        filled = [right] if own else [left, right]
        for operand in filled:
            operand.tile = self._tiles.setdefault(self._places[operand.view], operand.tile)
        tiles = own or left.tile, right.tile

        def step(depth: Poly, adds: bool) -> list[_Part]:
            axes = int(left.view.is_depth_last), int(right.view.is_depth_last)
            rest = *nest.shape[:2], nest.shape[2] - depth
            product = TileProduct(totals, *tiles, axes, rest, blocking.unit, blocking.patch, adds)
            return [*(self._fill(operand, depth) for operand in filled), _Part((product,))]

        if is_shallow and seed is None:
            return step(ZERO, adds=False)
        start = _Part(self._statements(first_totals(nest, totals, seed)))
        if is_shallow:
            return [start, *step(ZERO, adds=True)]
        builder = Builder()
        with builder.loop(nest.shape[2].ceil_div(blocking.depth), "step") as index:
            builder.splice(_joined(step(Poly.of(index) * blocking.depth, adds=True)))
        return [start, _Part(tuple(builder.ops))]

    def _fill(self, operand: OperandTile, depth: Poly) -> _Part:
        builder = Builder()
        reads_tile = not effects(operand.view.factor.body).reads.isdisjoint(
            tiles_in(self._loop.body)
        )
        if self._operands.may_be_held(operand.view) or reads_tile:
            # By rows, it can come from registers, and may stay in them.
            loop = operand.computation(builder, (), (ZERO, depth))
            builder.emit(
                row_loop(loop, self._context) if self._takes_rows(loop) else operand.by_lanes(loop)
            )
        else:
            operand.fill(builder, (), (ZERO, depth))
        return _Part(remove_dead_code(tuple(builder.ops)), is_fill=True)


def _joined(parts: Iterable[_Part]) -> Block:
    return tuple(op for part in parts for op in part.ops)


def _with_fills_hoisted(loop: For, parts: list[_Part]) -> Block:
    """`loop` around `parts`, but for the fills that are the same on each trip."""
    body = _joined(parts)
    local, changed = {loop.index, *defined_in(body)}, {*effects(body).writes, *tiles_in(body)}
    unchecked = takewhile(lambda part: not contains(part.ops, Check), parts)
    hoisted = [
        part
        for part in unchecked
        if part.is_fill
        and local.isdisjoint(free_values(part.ops))
        and changed.isdisjoint(effects(part.ops).reads)
        and all(isinstance(each, Buffer) for each in effects(part.ops).reads)
    ]
    if not hoisted or loop.running:
        return (replace(loop, body=body),)
    rest = replace(loop, body=_joined(part for part in parts if part not in hoisted))
    # That a fill stays in bounds may follow from there being a trip.
    builder = Builder()
    runs = builder.relate(Opcode.LT, 0, Poly.of(loop.count))
    builder.branch(runs, lambda: builder.splice((*_joined(hoisted), rest)))
    return tuple(builder.ops)
