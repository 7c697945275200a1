"""Layouts for a GPU's grid with products: totals in registers, and operands in swizzled stages."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from klc.compiler.abi.targets import WARP, WARPGROUP
from klc.compiler.lane.engine import MAX_EXTENT
from klc.compiler.lane.matrices import PANEL_BYTES
from klc.compiler.passes.cost import cost
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.layout.barriers import insert_barriers
from klc.compiler.schedule.layout.engine import operand_views, with_staged_output
from klc.compiler.schedule.layout.families import Family
from klc.compiler.schedule.layout.fills import divides_rows, fill_layout, held_operands
from klc.compiler.schedule.layout.fragments import HeldRows, totals_layout
from klc.compiler.schedule.layout.layouts import (
    Blocks,
    EngineView,
    GridLayout,
    LoopLayout,
    Panels,
    TileLayout,
)
from klc.compiler.schedule.layout.loop_bodies import fitted
from klc.compiler.schedule.layout.pipelines import filled_by, loops_with_products, pipelines_of
from klc.compiler.schedule.layout.releases import with_releases
from klc.compiler.schedule.layout.tiles import place_tiles
from klc.compiler.schedule.loops import accesses_in, outermost_loops, tiles_in
from klc.compiler.schedule.ops import (
    LEAST_STAGES,
    Grid,
    GroupBarrier,
    LaneLoop,
    RowLoop,
    TileGather,
    TileMove,
    TileProduct,
)
from klc.compiler.schedule.widths import adjacent_accesses
from klc.lang.ir.ops import Check, Compute, For
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.traverse import contains, defined_in, find
from klc.lang.ir.values import Buffer


def lay_out_products(grid: Grid, context: Scheduling) -> tuple[Grid, GridLayout]:
    """The grid with its barriers, and its layout."""
    return _ProductGrid(grid, context).lay_out()


class _ProductGrid:
    def __init__(self, grid: Grid, context: Scheduling) -> None:
        self._grid, self._context = grid, context
        self._totals = {op: totals_layout(op) for op in find(grid.body, TileProduct)}
        self._first = next(iter(self._totals))
        self._threads = 1 << len(self._totals[self._first].patch.threads)
        self._rows = HeldRows(grid, self._threads, context)
        self._has_rows = contains(grid.body, RowLoop)
        """If not, it is one block of a larger product, and its lane loops lie as its totals do."""
        operands = [tile for op in self._totals for tile in op.sides]
        self._held = {} if self._has_rows else held_operands(grid, context)
        """Operands that each thread computes for itself."""
        shared = [tile for tile in operands if tile not in self._held]
        self._stages = {tile: 1 for tile in shared if tile not in self._rows.tiles}
        self._pipelines = pipelines_of(grid, shared)
        self._outputs: dict[Buffer, EngineView] = {}
        self._has_producer = False

    def lay_out(self) -> tuple[Grid, GridLayout]:
        target, policy = self._context.target, self._context.policy
        room = target.dynamic_shared_bytes - policy.product_spare_bytes - _bytes(self._stages)
        loops = self._loop_layouts()
        placed = self._rows.tiles | {tile: TileLayout("staged") for tile in self._stages}
        static = min(target.shared_bytes - policy.exchange_bytes, room)
        tiles = place_tiles(self._grid, loops, static, self._context, placed)
        shared = sum(each.size or 0 for each in tiles.values() if each.space == "shared")
        self._fit_pipelines(room - shared)

        private = {tile for tile, each in tiles.items() if each.space in ("registers", "private")}
        if not self._has_rows:
            # The blocks of one product share nothing else.
            private |= {op.buffer for op in accesses_in(self._grid.body)} - tiles.keys()
        views = self._engine_views(private)
        self._has_producer = bool(views)
        blocks = self._blocks(shared)
        if any(each.space == "scratch" for each in tiles.values()):
            blocks = replace(blocks, scratch_bytes=policy.scratch_bytes)
        room = target.dynamic_shared_bytes // blocks.resident - policy.product_spare_bytes - shared
        if views and not self._has_rows and self._stage_output(room):
            loops = self._loop_layouts(loops)
        self._choose_stages(blocks, room)
        # With a second block to keep the tensor cores busy, a stage is better spent on loads.
        if self._first.unit == "wgmma" and not self._first.promotes and blocks.resident == 1:
            pipelines = self._pipelines.items()
            self._pipelines = {k: replace(v, lag=int(v.only_multiplies)) for k, v in pipelines}
        for tile, stages in self._stages.items():
            size = stages * _bytes([tile])
            tiles[tile] = TileLayout("staged", size, panels=_panels(tile), stages=stages)

        body = self._grid.body
        if views:
            body = with_releases(body, self._pipelines)
        else:
            body = insert_barriers(body, private, blocks.takes_turns, self._pipelines)
        rows = {loop: self._rows.row_layout(loop) for loop in find(body, RowLoop)}
        layout = GridLayout(blocks, loops, tiles, rows, self._totals, self._pipelines, views)
        return replace(self._grid, body=body), layout

    # Stages

    @property
    def _pipelined(self) -> set[Buffer]:
        return {tile for each in self._pipelines.values() for tile in each.tiles}

    @property
    def _only_multiplies(self) -> bool:
        return all(each.only_multiplies for each in self._pipelines.values())

    @property
    def _only_copies(self) -> bool:
        ahead = (op for each in self._pipelines.values() for op in find(each.ahead, LaneLoop))
        return all(isinstance(op, TileMove) for op in ahead)

    @property
    def _least_stages(self) -> int:
        overlaps = any(each.only_multiplies for each in self._pipelines.values())
        return LEAST_STAGES[self._first.unit] if overlaps and not self._is_single_step else 2

    @property
    def _is_single_step(self) -> bool:
        """If so, a producer has just the next block's operands to fetch."""
        counts = (Poly.of(loop.count) for loop in loops_with_products(self._grid.body))
        return self._has_producer and all(self._context.assumptions.at_most(n, 1) for n in counts)

    def _fit_pipelines(self, room: int) -> None:
        """`room` is what one stage of each operand leaves."""
        if (self._least_stages - 1) * _bytes(self._pipelined) > room:
            self._pipelines = {}

    def _choose_stages(self, blocks: Blocks, room: int) -> None:
        if not self._pipelines:
            return
        policy, least, stage = self._context.policy, self._least_stages, _bytes(self._pipelined)
        others = self._stages.keys() - self._pipelined - self._outputs.keys()
        room -= _bytes(self._stages) - stage
        # With a second stage of these, the producer can begin on the next group.
        if blocks.turn and least * stage + _bytes(others) <= room:
            self._stages |= dict.fromkeys(others, 2)
            room -= _bytes(others)
        legal = range(least, min(room // stage, 2 * policy.most_stages) + 1)
        default = policy.most_stages if self._only_multiplies else least + 1
        # What threads compute is ready at once, and a producer keeps ahead of longer trips.
        if not self._only_copies or (self._has_producer and not self._only_multiplies):
            default = least
        default = min(default, legal[-1])
        stages = self._context.choose("stages", self._grid.span, legal, default, regroups=False)
        self._stages |= dict.fromkeys(self._pipelined, stages)

    def _stage_output(self, room: int) -> bool:
        if not (found := with_staged_output(self._grid, self._first, self._context)):
            return False
        grid, tile, view = found
        fits = self._least_stages * _bytes(self._stages) + _bytes([tile]) <= room
        fits &= tile.elem.size * self._first.shape[1] >= PANEL_BYTES
        if not (fits and self._context.choose("stage_output", grid.span, SWITCH, True, False)):
            return False
        self._grid, self._outputs[tile], self._stages[tile] = grid, view, 1
        return True

    # Blocks

    def _engine_views(self, private: set[Buffer]) -> dict[TileMove, EngineView]:
        """With a producer, the other threads can never wait for the whole block."""
        grid, context = self._grid, self._context
        unordered = private | self._stages.keys()
        is_possible = (
            self._first.unit == "wgmma"
            and unordered.issuperset(tiles_in(grid.body))
            and not contains(insert_barriers(grid.body, unordered, False), GroupBarrier)
        )
        views = operand_views(grid, self._stages, context) if is_possible else {}
        return views if views and context.choose("engine", grid.span, SWITCH, True, False) else {}

    def _blocks(self, shared: int) -> Blocks:
        blocks = Blocks(self._threads)
        if self._has_producer:
            # A third warpgroup's worth of registers is set aside for even one more warp.
            trades = not self._is_lean and self._threads == 2 * WARPGROUP
            blocks = Blocks(self._threads, producers=WARPGROUP if trades else WARP)
            blocks = replace(blocks, turn=self._turn(), alternates=self._alternates())
        return replace(blocks, resident=self._resident(blocks, shared))

    @property
    def _is_lean(self) -> bool:
        """Whether a thread has little to hold but one set of totals."""
        return (
            not self._first.promotes and len(find(self._grid.body, For)) == 1 and not self._has_rows
        )

    def _alternates(self) -> bool:
        """It pays if threads have much work of their own between products."""
        pays = not self._only_multiplies
        return self._threads == 2 * WARPGROUP and self._context.choose(
            "alternate", self._grid.span, SWITCH, pays, regroups=False
        )

    def _turn(self) -> int:
        """Groups of uneven length are better dealt out by the hardware, unless they come in pairs,
        which are taken to even them out."""
        grid = self._grid
        local, loops = {*grid.indices, *defined_in(grid.body)}, loops_with_products(grid.body)
        is_even = all(local.isdisjoint(Poly.of(loop.count).values()) for loop in loops)
        is_paired = grid.extents[-1] == 2
        if self._context.assumptions.bound(product(grid.extents), [MAX_EXTENT]) is None:
            return 0
        # A thread that fails leaves at once, when a turn's results may be on their way out.
        if contains(grid.body, Check):
            return 0
        if not self._has_rows:
            return 1
        persists = self._context.choose("persist", grid.span, SWITCH, is_even or is_paired, False)
        if not persists:
            return 0
        return 2 if is_paired else 1

    def _resident(self, blocks: Blocks, shared: int) -> int:
        """Several if there is room, since they hide each other's first loads and epilogues."""
        target, policy = self._context.target, self._context.policy
        bodies = [loop.body for loop in loops_with_products(self._grid.body)]
        held = max(
            sum(op.totals.elem.size // 4 << len(self._totals[op].patch.registers) for op in ops)
            for ops in [find(each, TileProduct) for each in bodies or [self._grid.body]]
        )
        # With no operands in them, a thread needs few registers beside its totals.
        is_lean = self._first.unit == "wgmma" and self._is_lean and self._only_copies
        each = held + (policy.roomy_registers if is_lean else held)
        if contains(self._grid.body, TileGather) and not self._has_producer:
            each += policy.roomy_registers
        further = 2 if self._only_multiplies and self._only_copies else self._least_stages - 1
        shared += _bytes(self._stages) + further * _bytes(self._pipelined)
        is_slow = self._threads == WARP or self._held or not self._only_copies
        useful = policy.computing_blocks if is_slow else 2
        fitting = min(
            target.dynamic_shared_bytes // (shared + policy.product_spare_bytes),
            target.registers // (blocks.block_threads * each),
            1 if blocks.producers == WARPGROUP else useful,
        )
        legal = range(1, max(fitting, 1) + 1)
        default = 1 if self._is_better_alone() else legal[-1]
        return self._context.choose("resident", self._grid.span, legal, default, regroups=False)

    def _is_better_alone(self) -> bool:
        """A lone block has more stages, and room for its results to leave by the copy engine."""
        assumptions, policy = self._context.assumptions, self._context.policy
        if assumptions.at_most(product(self._grid.extents), policy.busy_blocks):
            return True
        if not (self._has_producer and self._is_lean and self._threads == 2 * WARPGROUP):
            return False
        [steps] = find(self._grid.body, For)
        *_, epilogue = find(self._grid.body, LaneLoop)
        work = tuple(op for op in epilogue.body if not (isinstance(op, Compute) and op.result.poly))
        return assumptions.exceeds(Poly.of(steps.count), cost(work) // policy.epilogue_per_step)

    # Loops

    def _loop_layouts(
        self, known: dict[LaneLoop, LoopLayout] | None = None
    ) -> dict[LaneLoop, LoopLayout]:
        outermost, known = set(outermost_loops(self._grid.body)), known or {}
        return {
            loop: known.get(loop) or self._loop_layout(loop, loop in outermost)
            for loop in find(self._grid.body, LaneLoop)
        }

    def _loop_layout(self, loop: LaneLoop, is_outermost: bool) -> LoopLayout:
        context, filled = self._context, filled_by(loop, self._stages.keys() - self._outputs.keys())
        if not is_outermost:
            layout = self._rows.lane_layout(loop)
        elif held := filled_by(loop, self._held):
            layout = self._held[held]
        elif filled:
            layout = fill_layout(loop, filled, self._threads, context)
        elif self._has_rows:
            layout = Family([loop], [], self._grid, self._threads, context).layout(self._threads)
        else:
            touched = {op.buffer for op in accesses_in(loop.body)}
            layout = replace(
                self._totals[self._first],
                held=tuple(op.totals for op in self._totals),
                outputs=tuple(each for each in self._outputs.items() if each[0] in touched),
            )
        for access in adjacent_accesses(loop, context):
            vector = min(layout.width * access.buffer.elem.size, context.target.vector_bytes)
            context.geometry.learn_alignment(access, vector, context.assumptions)
        layout = fitted(layout, loop, context)
        # Only a block on the edge is ragged, and its code is long enough as it is. A warp that
        # takes whole rows of patches would run both versions.
        always_masks = layout.held or (filled and divides_rows(loop))
        return replace(layout, always_masks=True) if always_masks else layout


def _bytes(tiles: Iterable[Buffer]) -> int:
    """Of one stage of each."""
    return sum((product(tile.shape).constant or 0) * tile.elem.size for tile in tiles)


def _panels(tile: Buffer) -> Panels:
    return Panels(min(tile.shape[1].constant or 0, PANEL_BYTES // tile.elem.size), is_swizzled=True)
