"""A GPU's launch: a block for each group or few, unless groups take turns in fewer blocks."""

from __future__ import annotations

from klc.compiler.schedule.extents import greater, high_part, lesser, low_part
from klc.compiler.schedule.layout.layouts import Blocks
from klc.compiler.schedule.lower.division import Reciprocal
from klc.compiler.schedule.lower.launches import GridLowering, HostScope
from klc.compiler.schedule.lower.tiles import GroupNumbers
from klc.compiler.schedule.ops import Grid
from klc.lang.elements import Elem
from klc.lang.ir.ops import Opcode
from klc.lang.ir.poly import ONE, ZERO, Poly
from klc.lang.ir.values import TRUE, Value


class GpuLaunch(GridLowering):
    def __init__(self, host: HostScope, grid: Grid, blocks: Blocks) -> None:
        super().__init__(host, grid, blocks)
        self._in_flight = Value(Elem.I64, "in_flight")
        """How many groups run at once, if they take turns."""
        # Groups that are blocks, or that resident ones take, are few enough for reciprocals.
        is_block = blocks.groups == 1 and (blocks.turn or not blocks.takes_turns)
        self._reciprocals = {
            extent: Reciprocal(self.builder, self.builder.index(extent))
            for extent in self.extents[1:]
            if is_block and extent.constant is None
        }

    def divide(self, group: Value, extent: Poly) -> tuple[Value, Value]:
        if extent in self._reciprocals:
            return self._reciprocals[extent].divide(self.builder, group)
        return super().divide(group, extent)

    def write_body(self, number: Poly, worker: Poly) -> None:
        builder, blocks = self.builder, self.blocks
        builder.facts.assume_index(worker, Poly.of(blocks.block_threads))

        def split(poly: Poly, size: int) -> tuple[Poly, Poly]:
            return high_part(builder, poly, size), low_part(builder, poly, size)

        in_block, rank = split(worker, blocks.threads) if blocks.groups > 1 else (ZERO, worker)
        cluster, in_cluster = split(number, blocks.cluster)
        first = cluster * blocks.groups + in_block

        def write(group: Poly) -> None:
            numbers = GroupNumbers(in_block, first)
            self.write_group(group, numbers, in_cluster * blocks.block_threads + rank, worker)

        def take_turns() -> None:
            in_flight, each = Poly.of(self._in_flight), max(blocks.turn, 1)
            group = builder.declare(builder.index(first * each), "group")

            def take() -> None:
                current = Poly.of(builder.get(group))
                builder.facts.assume_index(current, self.total)
                write(current)
                is_last = builder.relate(Opcode.EQ, low_part(builder, current, each), each - 1)
                skipped = builder.select(
                    is_last, builder.index((in_flight - 1) * each), builder.index(0)
                )
                builder.set(group, builder.index(current + Poly.of(skipped) + 1))

            builder.repeat(
                lambda: builder.relate(Opcode.LT, Poly.of(builder.get(group)), self.total), take
            )

        def take_one() -> None:
            exists = builder.relate(Opcode.LT, first, self.total) if blocks.groups > 1 else TRUE
            builder.branch(exists, lambda: write(first))

        take = take_turns if blocks.takes_turns else take_one
        if self.producer:
            self.producer.fork(worker, take)
        else:
            take()

    def finish(self, pitches: list[Value]) -> tuple[Poly, Poly]:
        builder, blocks = self.builder, self.blocks
        clusters = self.total.ceil_div(blocks.groups)
        if blocks.scratch_bytes is not None:
            each = sum(map(Poly.of, pitches), ONE) * blocks.groups
            affordable = greater(builder, Poly.of(blocks.scratch_bytes) // each, 1)
            useful = self.workers * (self.context.target.resident_threads // blocks.block_threads)
            clusters = lesser(builder, clusters, lesser(builder, affordable, useful))
        elif blocks.turn:
            clusters = lesser(builder, clusters // blocks.turn, self.workers * blocks.resident)
        if blocks.takes_turns:
            self.late[self._in_flight] = builder.index(clusters * blocks.groups)
        return clusters * blocks.cluster, clusters * blocks.groups
