"""Lowers group scope. Every thread of a group computes its scalars; only the first has effects."""

from __future__ import annotations

from contextlib import nullcontext

from klc.compiler.schedule.layout.layouts import GridLayout, LoopLayout
from klc.compiler.schedule.layout.linear import ROW
from klc.compiler.schedule.lower.lane_loops import LaneLoopLowering
from klc.compiler.schedule.lower.products.cpu import multiply_on_cpu
from klc.compiler.schedule.lower.products.pipeline import PipelineLowering
from klc.compiler.schedule.lower.products.producer import Producer
from klc.compiler.schedule.lower.team import Team
from klc.compiler.schedule.lower.vectorise import GroupScope, Vectoriser
from klc.compiler.schedule.ops import GroupBarrier, LaneLoop, TileProduct
from klc.lang.ir.ops import Allocate, Atomic, Block, Compute, For, Load, Op, Print, Store, While
from klc.lang.ir.traverse import operands, walk
from klc.lang.ir.values import constant


class GroupLowering(Vectoriser):
    def __init__(
        self, scope: GroupScope, team: Team, layout: GridLayout, producer: Producer | None
    ) -> None:
        super().__init__(scope)
        self._team, self._layout, self._producer = team, layout, producer

    def lower(self, body: Block) -> None:
        self._used = {value for op in walk(body) for value in operands(op)}
        self.inline(body)

    def visit(self, op: Op) -> None:
        scope, producer, thread = self._scope, self._producer, self._team.rank
        match op:
            case For() if producer and op in self._layout.pipelines:
                if producer.is_producing:
                    producer.produce(scope, op)
                else:
                    producer.consume(scope, op, thread)
            case _ if producer and producer.is_producing and not isinstance(op, Compute | Allocate):
                pass
            case LaneLoop():
                layout = self._layout.loops[op]
                self.context.note(op.span, _describe(layout))
                with (
                    producer.storing(scope, layout, thread)
                    if producer and layout.outputs
                    else nullcontext()
                ):
                    LaneLoopLowering(scope, self._team, op, layout).lower()
            case Allocate():
                shape = self.mapped(op.buffer.shape)
                storage, checks = scope.tiles.of_group(self.builder, op.buffer, shape, scope.group)
                scope.storage[op.buffer] = storage
                self.inline(checks)
            case For() if op in self._layout.pipelines:
                pipeline = self._layout.pipelines[op]
                PipelineLowering(
                    self._scope, self._team, op, pipeline, self._layout, self.visit
                ).lower()
            case TileProduct():
                multiply_on_cpu(self._scope, op)
            case GroupBarrier():
                self._team.barrier()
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
