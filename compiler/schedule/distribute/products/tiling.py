"""Writes the grid of a blocked product: each group makes one block of totals, then its epilogue.

If there are too few blocks to fill the device, the depth is cut into pieces. Each leaves its totals
in scratch, and a second loop adds those in order and runs the epilogue.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import partial
from operator import sub

from klc.compiler.lane.matrices import FRAGMENT_ROWS
from klc.compiler.passes.corner_checks import check_at_corners
from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.partials import Partials, allocate, run_grid
from klc.compiler.schedule.distribute.products.blocks import Blocking, choose_blocking, describe
from klc.compiler.schedule.distribute.products.nests import (
    Contraction,
    Factor,
    ProductNest,
    only_reads,
    product_nest,
)
from klc.compiler.schedule.distribute.products.operand_checks import (
    check_operands_first,
    has_nested_checks,
)
from klc.compiler.schedule.distribute.products.operands import OperandTile
from klc.compiler.schedule.distribute.products.packing import pack_operands
from klc.compiler.schedule.distribute.products.regions import BlockRegion, WholeBlocks, regions_of
from klc.compiler.schedule.distribute.products.totals import add_total
from klc.compiler.schedule.distribute.products.views import OperandView, plain_read
from klc.compiler.schedule.extents import clipped, count_of, greater, lesser
from klc.compiler.schedule.loops import combines, is_pinned
from klc.compiler.schedule.ops import Grid, TileProduct, new_lane_loop
from klc.lang.analysis.effects import effects
from klc.lang.ir.builder import EVERY_CELL, Builder
from klc.lang.ir.ops import Access, Allocate, Block, Forall, Index, Op, Opcode, Store
from klc.lang.ir.poly import ONE, ZERO, Poly, product, unflatten
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains, walk
from klc.lang.ir.values import FALSE, Buffer, Value


def block_product(
    nest: ProductNest, blocking: Blocking, context: Scheduling
) -> tuple[Block, Block, Block]:
    """The grid that makes the products of `nest`, between the loops that go before and after it."""
    span, builder = nest.loop.span, Builder()
    checks, nest = check_operands_first(nest, blocking.unit, nest.loop)
    packing, nest = pack_operands(nest, blocking, context)
    before = *checks, *packing
    pieces = _pieces(builder, nest, blocking, context)
    describe(nest, blocking, span, context)
    tiler = _Tiler(builder, nest, blocking, context)
    if pieces is None:
        folds = run_grid(builder, tiler.grid(ONE, tiler.run_epilogue))
        return before, tuple(builder.ops), tuple(folds)

    partials = {
        each: Partials(builder, each.update.operator, (pieces, *nest.loop.extents), span)
        for each in nest.contractions
    }

    def store(piece: Poly, index: Index, totals: dict[Contraction, Value]) -> None:
        for each, total in totals.items():
            partials[each].store((piece, *index), [total])

    builder.emit(tiler.grid(pieces, store))
    return before, tuple(builder.ops), _fold(builder, nest, partials, pieces)


def block_ragged_product(outer: Forall, context: Scheduling) -> tuple[Block, Block] | None:
    """For a loop that ends in a product whose size it works out, as from offsets in a tensor.

    Gives the loops that go before the grid, and then that.
    """
    if not outer.body or not isinstance(outer.body[-1], Forall) or is_pinned(outer):
        return None
    checks, inner = check_at_corners(outer.body[-1])
    prelude = (*outer.body[:-1], *checks)
    written = effects(outer.body).writes
    is_plain = only_reads(prelude) and not contains(prelude, Forall, Allocate)
    if not is_plain or combines(outer) or not written.isdisjoint(effects(prelude).reads):
        return None
    nest = product_nest(inner, context.geometry)
    if nest is None or combines(inner) or not _suits_blocks(nest, context):
        return None
    nest = replace(nest, repeats=product(outer.extents))
    waits_safely = not any(map(has_nested_checks, nest.factors))
    if (blocking := choose_blocking(nest, context, waits_safely)) is None:
        return None
    builder, copier = Builder(), Rewriter()
    checks, nest = check_operands_first(nest, blocking.unit, outer)
    if checks:
        copier.copy(replace(outer, body=(*prelude, *checks)))
    describe(nest, blocking, inner.span, context)
    builder.emit(_Tiler(builder, nest, blocking, context).ragged_grid(outer, prelude))
    return tuple(copier.builder.ops), tuple(builder.ops)


def _suits_blocks(nest: ProductNest, context: Scheduling) -> bool:
    """Whether the epilogue can run with the product. A GPU repeats it for each of its registers."""
    is_long = sum(1 for _ in walk(nest.epilogue)) > context.policy.bulky_epilogue
    return not (contains(nest.epilogue, Forall, Allocate) or (context.target.is_gpu and is_long))


def _pieces(
    builder: Builder, nest: ProductNest, blocking: Blocking, context: Scheduling
) -> Poly | None:
    """How many pieces the depth is cut into, or None if the epilogue runs with the product."""
    assumptions, policy, span = context.assumptions, context.policy, nest.loop.span
    blocks, depth = blocking.count(nest), nest.shape[2]
    busy = policy.busy_blocks
    computes = not all(map(plain_read, nest.factors))
    if context.target.is_gpu and computes and blocking.rows <= FRAGMENT_ROWS:
        busy *= policy.computing_blocks
    is_idle = assumptions.at_most(blocks, busy // 2) and assumptions.exceeds(
        depth, 2 * policy.shallowest_piece - 1
    )
    if context.choose("split_depth", span, SWITCH, is_idle):
        shallowest = policy.shallowest_piece if is_idle else blocking.depth
        # Warpgroups keep a multiprocessor busy with one block.
        groups = busy if blocking.unit == "wgmma" else 2 * busy
        wanted = Poly.of(groups) // greater(builder, blocks, 1)
        return greater(builder, lesser(builder, wanted, depth // shallowest), 1)
    return None if _suits_blocks(nest, context) else ONE


def _fold(
    builder: Builder, nest: ProductNest, partials: dict[Contraction, Partials], pieces: Poly
) -> Block:
    """The original loop, with each product replaced by the sum of its pieces."""
    index = tuple(map(Poly.of, nest.loop.indices))
    sums: dict[Op, Op] = {}
    for each, held in partials.items():
        with builder.block() as ops, builder.forall((pieces,), each.loop.span) as (piece,):
            held.fold_into(each.update.cells, (Poly.of(piece), *index))
        [sums[each.loop]] = ops
    body = remove_dead_code(tuple(sums.get(op, op) for op in nest.loop.body))
    return (replace(nest.loop, body=body),)


_Finish = Callable[[Poly, Index, dict[Contraction, Value]], None]
"""Writes what becomes of one element's totals, given the piece and the original loop's indices."""


class _Tiler:
    def __init__(
        self, builder: Builder, nest: ProductNest, blocking: Blocking, context: Scheduling
    ) -> None:
        self._builder, self._nest, self._blocking, self._context = builder, nest, blocking, context
        self._access = Access(nest.loop.span)

    def grid(self, pieces: Poly, finish: _Finish) -> Grid:
        builder, loop = self._builder, self._nest.loop
        regions = regions_of(builder, self._nest, self._blocking, pieces, self._context)
        with builder.block(EVERY_CELL) as body:
            indices = builder.indices(regions.extents, regions.names)
            self._block(regions.region(tuple(map(Poly.of, indices))), pieces, finish)
        return Grid(indices, regions.extents, tuple(body), loop.span, label=loop.label)

    def ragged_grid(self, outer: Forall, prelude: Block) -> Grid:
        """Some groups share the blocks of each iteration of `outer`, however many those are."""
        builder, policy = self._builder, self._context.policy
        spread = Poly.of(policy.ragged_groups) // greater(
            builder, count_of(builder, outer.extents), 1
        )
        shares = lesser(builder, greater(builder, spread, 1), policy.busy_blocks)
        with builder.block(EVERY_CELL) as body:
            [share] = builder.indices((shares,), ["share"])
            builder.splice(prelude)
            blocks = WholeBlocks(builder, self._nest, self._blocking, ONE, self._context)
            turns = (count_of(builder, blocks.extents) - Poly.of(share)).ceil_div(shares)
            with builder.loop(turns, "turn") as turn:
                region = blocks.numbered(Poly.of(turn) * shares + Poly.of(share))
                self._block(region, ONE, self.run_epilogue)
        indices, extents = (*outer.indices, share), (*outer.extents, shares)
        return Grid(indices, extents, tuple(body), outer.span, label=outer.label)

    def _block(self, region: BlockRegion, pieces: Poly, finish: _Finish) -> None:
        builder, blocking, (batch, piece, corner, live) = self._builder, self._blocking, region
        steps = self._nest.shape[2].ceil_div(blocking.depth)
        each = steps.ceil_div(pieces)
        trips = steps if pieces == 1 else clipped(builder, each, piece, steps)
        totals = self._multiply(region, trips, piece * each)

        def use_totals(shape: Index) -> None:
            with new_lane_loop(builder, shape, self._access.span) as element:
                i, j = map(Poly.of, element)
                values = {k: builder.load(tile, (i, j), self._access) for k, tile in totals.items()}
                finish(piece, self._index(batch, corner[0] + i, corner[1] + j), values)

        # With no test between its registers, a GPU thread can overlap the epilogue's loads.
        whole = Poly.of(blocking.rows), Poly.of(blocking.columns)
        is_whole = builder.all_of(*map(partial(builder.relate, Opcode.EQ), live, whole))
        is_whole = is_whole if self._context.target.is_gpu else FALSE
        builder.branch(is_whole, partial(use_totals, whole), partial(use_totals, live))

    def run_epilogue(self, piece: Poly, index: Index, totals: dict[Contraction, Value]) -> None:
        products: dict[Op, Contraction] = {each.loop: each for each in totals}
        copier = Rewriter(self._builder)
        copier.bind(self._nest.loop.indices, index)
        for op in self._nest.loop.body:
            if product := products.get(op):
                add_total(copier, product.update, totals[product])
            else:
                copier.visit(op)

    def _multiply(
        self, region: BlockRegion, steps: Poly, first_step: Poly
    ) -> dict[Contraction, Buffer]:
        """Writes the loop over the depth. Gives the tiles that then hold the totals."""
        builder, nest, blocking = self._builder, self._nest, self._blocking
        batch, _, corner, live = region
        totals = {each: self._zeros(each, live) for each in nest.contractions}
        tiles: dict[Hashable, OperandTile] = {}

        def tile_of(factor: Factor, is_left: bool) -> OperandTile:
            view = OperandView(factor, nest, is_left, blocking, self._context)
            if view.identity not in tiles:
                tiles[view.identity] = OperandTile(view, blocking, nest.loop.span, self._context)
                builder.emit(Allocate(tiles[view.identity].tile))
            return tiles[view.identity]

        pairs = {each: (tile_of(each.left, True), tile_of(each.right, False)) for each in totals}

        def fill(operands: Iterable[OperandTile], first: Index, most: Index, depth: Poly) -> None:
            for operand in operands:
                side = not operand.view.is_left
                operand.fill(builder, batch, (first[side], depth), most[side])

        def multiply(rest: Index, top: Poly = ZERO) -> None:
            for each, (left, right) in pairs.items():
                axes = int(left.view.is_depth_last), int(right.view.is_depth_last)
                operands = left.tile, right.tile, axes
                product = TileProduct(totals[each], *operands, rest, blocking.unit, blocking.patch)
                builder.emit(replace(product, is_fast=nest.is_fast, top=top))

        with builder.loop(steps, "step") as step:
            depth = (first_step + Poly.of(step)) * blocking.depth
            rest = tuple(map(sub, nest.shape, (*corner, depth)))
            in_strips = [each for each in tiles.values() if blocking.strip and each.view.is_left]
            fill((each for each in tiles.values() if each not in in_strips), corner, live, depth)
            if blocking.strip is None:
                multiply(rest)
            else:
                with builder.loop(live[0].ceil_div(blocking.strip), "strip") as strip:
                    top = Poly.of(strip) * blocking.strip
                    rows = clipped(builder, blocking.strip, Poly.of(strip), live[0])
                    fill(in_strips, (corner[0] + top,), (rows,), depth)
                    multiply((rows, live[1], rest[2]), top)
        return totals

    def _zeros(self, contraction: Contraction, live: Index) -> Buffer:
        """A CPU multiplies only the patches that hold live totals."""
        builder, blocking = self._builder, self._blocking
        [zero] = contraction.update.operator.identity
        extents = shape = Poly.of(blocking.rows), Poly.of(blocking.columns)
        if not self._context.target.is_gpu:
            height, width = blocking.patch
            extents = live[0].ceil_div(height) * height, live[1].ceil_div(width) * width
        tile = allocate(builder, "totals", zero.elem, shape, self._access.span)
        with new_lane_loop(builder, extents, self._access.span) as indices:
            builder.emit(Store(tile, tuple(map(Poly.of, indices)), zero, self._access))
        return tile

    def _index(self, batch: Index, row: Poly, column: Poly) -> Index:
        """The original loop's indices."""
        nest = self._nest
        rows = unflatten(row, nest.extents(nest.rows))
        columns = unflatten(column, nest.extents(nest.columns))
        axes = nest.batch + nest.rows + nest.columns
        known = dict(zip(axes, batch + rows + columns, strict=True))
        return tuple(known[axis] for axis in sorted(known))
