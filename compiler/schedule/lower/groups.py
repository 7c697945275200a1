"""Lowers group scope. Every thread of a group computes its scalars; only the first has effects."""

from __future__ import annotations

from collections.abc import Container
from contextlib import nullcontext

from klc.compiler.lane.matrices import AwaitCopies, FenceShared
from klc.compiler.schedule.layout.layouts import GridLayout, LoopLayout
from klc.compiler.schedule.layout.linear import ROW
from klc.compiler.schedule.lower.lane_loops import LaneLoopLowering
from klc.compiler.schedule.lower.products.copies import start_copy
from klc.compiler.schedule.lower.products.cpu import multiply_on_cpu
from klc.compiler.schedule.lower.products.multiplier import Multiplier
from klc.compiler.schedule.lower.products.pipeline import PipelineLowering
from klc.compiler.schedule.lower.products.producer import Producer
from klc.compiler.schedule.lower.products.transposes import fill_by_squares
from klc.compiler.schedule.lower.products.units import multiplier_for
from klc.compiler.schedule.lower.row_loops import lower_rows
from klc.compiler.schedule.lower.team import Team
from klc.compiler.schedule.lower.vectorise import GroupScope, Vectoriser
from klc.compiler.schedule.ops import (
    AwaitProduct,
    GroupBarrier,
    LaneLoop,
    ReleaseTile,
    RowLoop,
    TileMove,
    TileProduct,
    TileTranspose,
)
from klc.lang.ir.ops import Allocate, Atomic, Block, For, Forall, Load, Op, Print, Store, While
from klc.lang.ir.values import Cell, Value, constant


class GroupLowering(Vectoriser):
    def __init__(
        self,
        scope: GroupScope,
        team: Team,
        layout: GridLayout,
        used: Container[Value],
        producer: Producer | None = None,
    ) -> None:
        """`used` has the values that any operation of the grid takes."""
        super().__init__(scope)
        self._team, self._layout, self._used, self._producer = team, layout, used, producer
        self._running: list[Multiplier] = []

    def visit(self, op: Op) -> None:
        scope, layout, producer, thread = self._scope, self._layout, self._producer, self._team.rank
        is_producing = producer is not None and producer.is_producing
        pipeline = layout.pipelines.get(op.index) if isinstance(op, For) else None
        match op:
            case TileMove() if producer:
                (producer.fetch if is_producing else producer.receive)(scope, op)
            case Forall() | TileProduct() | AwaitProduct() | ReleaseTile() | Store() | Print() if (
                is_producing
            ):
                pass
            case ReleaseTile() if producer:
                producer.release(op.tile, thread)
            case For() if pipeline and not producer:
                PipelineLowering(scope, self._team, op, layout, self.visit).lower()
            case For() if pipeline and pipeline.only_multiplies and producer and not is_producing:
                producer.multiply_in_loop(scope, op, thread)
            case TileMove():
                start_copy(scope, op, layout.loops[op], thread)
                self.builder.emit(AwaitCopies(0))
            case TileTranspose():
                fill_by_squares(scope, op, layout.loops[op])
            case LaneLoop():
                self._lane_loop(op, layout.loops[op])
            case RowLoop():
                lower_rows(scope, self._team, op, layout, self._in_part)
            case Allocate():
                shape = self.mapped(op.buffer.shape)
                storage, checks = scope.tiles.of_group(self.builder, op.buffer, shape, scope.group)
                scope.storage[op.buffer] = storage
                self.inline(checks)
            case TileProduct() if op in layout.products:
                if layout.loses_threads:
                    self._team.leave_together()
                multiplier = multiplier_for(scope, [op], layout.products[op], thread)
                multiplier.multiply()
                self._running.append(multiplier)
                if not op.runs_on:
                    self._running.pop().finish()
            case AwaitProduct():
                self._running.pop(0).finish(pending=len(self._running))
            case TileProduct():
                multiply_on_cpu(scope, op, layout.lookaheads.get(op))
            case GroupBarrier():
                if any(each.unit == "wgmma" for each in layout.products):
                    self.builder.emit(FenceShared())
                self._team.barrier()
            case Store() if self.storage_of(op.buffer).is_private:
                super().visit(op)
            case Store() | Print():
                self._team.once(lambda: Vectoriser.visit(self, op))
            case Atomic():
                self._read_once(op)
            case Load() if op.access.unordered:
                self._read_once(op)
            case _:
                super().visit(op)

    def loop(self, op: For | While) -> None:
        with self._team.repeating():
            super().loop(op)

    def clobbers(self, body: Block) -> set[Cell]:
        return super().clobbers(body) | (self._producer.cells if self._producer else set())

    def _lane_loop(self, op: LaneLoop, layout: LoopLayout) -> None:
        scope, producer = self._scope, self._producer if layout.outputs else None
        self.context.note(op.span, _describe(layout))
        with producer.storing(scope, layout, self._team.rank) if producer else nullcontext():
            LaneLoopLowering(scope, self._team, op, layout).lower()

    def _in_part(self, team: Team, op: Op) -> None:
        GroupLowering(self._scope, team, self._layout, self._used).visit(op)

    def _read_once(self, op: Atomic | Load) -> None:
        """Threads that each read for themselves could see different values."""
        builder = self.builder
        seen = builder.declare(constant(op.result.elem, 0))

        def read() -> None:
            Vectoriser.visit(self, op)
            builder.set(seen, self.mapped(op.result))

        self._team.once(read)
        if op.result in self._used:
            self.replacements[op.result] = self._team.broadcast(builder.get(seen))


def _describe(layout: LoopLayout) -> str:
    threads, rows = 1 << len(layout.patch.threads), layout.patch.extent(ROW)
    parts = {
        f"width {layout.width}": True,
        f"{threads} threads": threads > 1,
        f"{rows} rows at once": rows > 1,
        f"{layout.steps} steps, unrolled": (layout.steps or 1) > 1,
        "interleaved": layout.lane_stride > 1,
        "peeled to alignment": layout.peel is not None,
        "taps picked from aligned vectors": bool(layout.windowed),
        "streaming stores": bool(layout.streamed),
    }
    return ", ".join(text for text, holds in parts.items() if holds)
