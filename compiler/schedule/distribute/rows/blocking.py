"""Decides whether and how to block a loop's rows, and writes the loop over the blocks.

If the blocks are too few to fill the device, their keys are split into pieces. Each leaves its
results in scratch, and the original loop then folds those in order.
"""

from __future__ import annotations

from functools import partial

from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.partials import allocate
from klc.compiler.schedule.distribute.rows.blocks import RowBlock
from klc.compiler.schedule.distribute.rows.hulls import Hull, KeyRange, hull_of
from klc.compiler.schedule.distribute.rows.nesting import with_own_rows
from klc.compiler.schedule.distribute.rows.passes import KeyPass
from klc.compiler.schedule.distribute.rows.positions import short_positions
from klc.compiler.schedule.distribute.rows.programs import RowProgram
from klc.compiler.schedule.distribute.rows.results import Kept, Results, RowCopier
from klc.compiler.schedule.distribute.rows.sizes import (
    Sizes,
    choose_program,
    choose_sizes,
    pairs_blocks,
    pieces_of,
)
from klc.compiler.schedule.extents import clipped, greater, lesser
from klc.compiler.schedule.ops import side_bound
from klc.compiler.schedule.slices import slice_for
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Block, Forall, Index, Op, Opcode, Store
from klc.lang.ir.poly import ONE, ZERO, Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.values import TRUE, Value


def block_rows(block: Block, context: Scheduling) -> Block:
    """A block of device scope, with loops over tiles in place of those whose rows can share."""
    changes: dict[Op, Block] = {}
    for loop in (op for op in block if isinstance(op, Forall)):
        nested, needless = with_own_rows(loop, block) or (None, set())
        if (
            nested
            and needless.isdisjoint(changes)
            and (blocks := _in_blocks(nested, context, is_merged=True))
        ):
            changes |= dict.fromkeys(needless, ()) | {loop: blocks}
        elif blocks := _in_blocks(loop, context, is_merged=False):
            changes[loop] = blocks
    return tuple(new for op in block for new in changes.get(op, (op,)))


def _in_blocks(loop: Forall, context: Scheduling, is_merged: bool) -> Block | None:
    program = choose_program(loop, is_merged, context)
    if program is None:
        return None
    program.short_positions = short_positions(program.loop, context.assumptions)
    return remove_dead_code(_Blocker(program, choose_sizes(program, context), context).write())


class _Blocker:
    def __init__(self, program: RowProgram, sizes: Sizes, context: Scheduling) -> None:
        self._program, self._sizes, self._context = program, sizes, context
        self._loop, self._builder = program.loop, Builder()
        self._rows = program.loop.extents[program.axis]
        self._axes = [axis for axis in range(len(self._loop.indices)) if axis != program.axis]

    def write(self) -> Block:
        builder, program, loop, sizes = self._builder, self._program, self._loop, self._sizes
        passes = f"{len(program.passes)} pass{'es' * (len(program.passes) > 1)}"
        self._context.note(
            loop.span,
            f"blocks of {sizes.rows} rows take {passes} over their keys, {sizes.keys} at a time",
        )
        pieces = pieces_of(builder, program, sizes, self._context)
        partials = None
        if pieces is not None:
            partials = Results(program, builder, (pieces, *loop.extents), lambda width: width)
        blocks = self._rows.ceil_div(sizes.rows)
        is_paired = pairs_blocks(program, sizes, self._context)
        batch = (loop.extents[axis] for axis in self._axes)
        together = 2 if is_paired else 1
        extents = pieces or ONE, *batch, blocks.ceil_div(together), Poly.of(together)
        with builder.forall(extents, loop.span, construct="parallel", label=loop.label) as indices:
            piece, *member, early, side = map(Poly.of, indices)
            # Later rows tend to have more keys, and so go first.
            late = blocks - 1 - early if program.has_own_keys else early
            is_early = builder.relate(Opcode.LT, 0, side)
            number = Poly.of(builder.select(is_early, builder.index(early), builder.index(late)))
            builder.facts.assume_index(number, blocks)
            is_new = builder.relate(Opcode.LE, early + side, late) if is_paired else TRUE
            builder.branch(
                is_new, partial(self._write_block, (*member, number), piece, pieces, partials)
            )
        if partials is not None:
            self._fold(Kept(partials, pieces=pieces))
        return tuple(builder.ops)

    def _write_block(
        self, index: Index, piece: Poly, pieces: Poly | None, partials: Results | None
    ) -> None:
        block, hull = self._block(index)
        keys = hull.outer if pieces is None else self._piece_of(hull.outer, piece, pieces)
        for sinks in self._program.passes:
            KeyPass(block, sinks, hull, self._sizes.keys, self._context.target.is_gpu).write(keys)
        with block.each_row(only_live=True) as row:
            if partials is None:
                row.inline(self._program.body)
            else:
                self._leave(row, block.kept.results, partials, piece)

    def _block(self, index: Index) -> tuple[RowBlock, Hull]:
        builder, program, size = self._builder, self._program, self._sizes.rows
        uniform, top = Rewriter(builder), index[-1] * size
        uniform.bind((self._loop.indices[axis] for axis in self._axes), index[:-1])
        live = clipped(builder, size, index[-1], self._rows)

        def at(place: Poly) -> Rewriter:
            copier = Rewriter(builder)
            copier.replacements.update(uniform.replacements)
            copier.bind([program.row], [top + place])
            return copier

        hull = hull_of(program, builder, live, at, self._context)
        needs = program.needs(program.sinks)
        shapes = [*(n for tile in program.tiles for n in tile.shape), *program.product_sides]
        wanted = [*needs, *(value for extent in shapes for value in extent.values())]
        settled = slice_for(program.body, (each for each in wanted if program.is_uniform([each])))
        copier = at(ZERO)
        copier.inline(settled)
        uniform.replacements.update(
            (v, copier.mapped(v)) for v in program.outer(wanted) if program.is_uniform([v])
        )

        shape, span = (Poly.of(size),), self._loop.span
        kept = Kept(Results(program, builder, shape, partial(self._room_for, uniform)))
        for each in needs:
            if isinstance(each, Value) and not program.is_cheap([each]):
                kept.values[each] = allocate(builder, each.name or "kept", each.elem, shape, span)
        for tile in program.tiles:
            whole = *shape, *uniform.mapped(tile.shape)
            kept.tiles[tile] = allocate(builder, tile.name, tile.elem, whole, tile.span)
        height = Poly.of(size) if self._context.target.is_gpu else live
        return RowBlock(program, uniform, kept, top, live, size, height), hull

    def _room_for(self, uniform: Rewriter, width: Poly) -> Poly:
        """A CPU's product adds to the tile itself, if that is as wide as its totals."""
        bound = side_bound(width, self._context.assumptions)
        return uniform.mapped(width) if self._context.target.is_gpu else Poly.of(bound or width)

    def _piece_of(self, keys: KeyRange, piece: Poly, pieces: Poly) -> KeyRange:
        builder, (start, end), size = self._builder, keys, self._sizes.keys
        each = greater(builder, (end - start).ceil_div(size).ceil_div(pieces), 0) * size
        start += piece * each
        return KeyRange(start, lesser(builder, start + each, end))

    def _leave(self, row: RowCopier, results: Results, partials: Results, piece: Poly) -> None:
        index = piece, *row.mapped(tuple(map(Poly.of, self._loop.indices)))
        for tile, tensor in zip(results.tensors, partials.tensors, strict=True):
            with self._builder.forall(tensor.shape[len(index) :], self._loop.span) as indices:
                column = tuple(map(Poly.of, indices))
                self._builder.emit(
                    Store(tensor, index + column, row.read(tile, *column), row.access)
                )

    def _fold(self, kept: Kept) -> None:
        outer = Rewriter(self._builder)
        with outer.like(self._loop, self._loop.extents) as indices:
            outer.bind(self._loop.indices, indices)
            RowCopier(self._program, outer, kept, tuple(map(Poly.of, indices))).inline(
                self._loop.body
            )
