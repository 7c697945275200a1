"""Lowers a loop of products whose operands a *producer* warp has the copy engine fetch.

Each stage has two barriers: *full*, which ends a phase when its bytes have landed, and *empty*,
when every other warp has done with it. The ring runs on from one group into the next, so the
producer fetches the next block's operands while the others are in their epilogue.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from klc.compiler.abi.targets import WARP
from klc.compiler.lane.engine import (
    BARRIER_BYTES,
    Arrive,
    AwaitPhase,
    AwaitStores,
    Fork,
    InitBarrier,
    LoadBox,
    MapTensor,
    StoreBox,
)
from klc.compiler.lane.matrices import UNIT_BYTES, FenceShared
from klc.compiler.lane.ops import Barrier, Global, Location, Shared
from klc.compiler.schedule.extents import high_part, low_part
from klc.compiler.schedule.layout.layouts import EngineView, GridLayout, LoopLayout
from klc.compiler.schedule.lower.products.stages import RingPosition, Stages
from klc.compiler.schedule.lower.products.units import MULTIPLIERS
from klc.compiler.schedule.lower.storage import Storage
from klc.compiler.schedule.lower.vectorise import GroupScope, Vectoriser
from klc.compiler.schedule.ops import TileProduct
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Compute, For, If, Opcode
from klc.lang.ir.poly import ZERO, Poly, product
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import find
from klc.lang.ir.values import Buffer, Value, constant

_WARP_ROWS = 16
"""Of the totals of a warpgroup's product."""


class Producer:
    """The two roles of one launch. It is made where the host will run that."""

    def __init__(
        self, host: Rewriter, storage: Mapping[Buffer, Storage], layout: GridLayout
    ) -> None:
        self._builder: Builder = host.builder
        [self._pipeline] = layout.pipelines.values()
        self._barriers = Shared("barriers", 2 * self._pipeline.stages * BARRIER_BYTES)
        outputs = {tile: view for each in layout.loops.values() for tile, view in each.outputs}
        rows = {tile: tile.shape[0].constant or 0 for tile, _ in self._pipeline.views}
        self.maps = {
            tile: _map(host, storage[view.buffer], view, rows.get(tile, _WARP_ROWS))
            for tile, view in (*self._pipeline.views, *outputs.items())
        }
        self.is_producing = False
        """Which role is being written."""

    def fork(self, thread: Poly, consumers: int, write: Callable[[], None]) -> None:
        """Writes a whole thread, with `write` once for each role."""
        builder = self._builder

        def prepare() -> None:
            for stage in map(Poly.of, range(self._pipeline.stages)):
                builder.emit(InitBarrier(self._full(stage), 1))
                builder.emit(InitBarrier(self._empty(stage), consumers // WARP))
            builder.emit(FenceShared())

        def role(is_producing: bool) -> None:
            self.is_producing = is_producing
            self._ring = RingPosition(builder, self._pipeline.stages)
            write()

        def consume() -> None:
            role(False)
            self._in_first_lane(thread, lambda: builder.emit(AwaitStores()))

        is_producer = builder.relate(Opcode.EQ, thread, consumers)
        builder.branch(is_producer, prepare)
        builder.emit(Barrier("block"))
        builder.branch(
            builder.relate(Opcode.LT, thread, consumers),
            consume,
            lambda: builder.branch(is_producer, lambda: role(True)),
        )
        roles = builder.ops.pop()
        assert isinstance(roles, If)
        builder.emit(Fork(roles.condition, roles.then, roles.otherwise))

    def produce(self, scope: GroupScope, loop: For) -> None:
        builder, scalar, views = self._builder, Vectoriser(scope), self._pipeline.views
        stages = Stages(scope, find(loop.body, TileProduct))
        size = sum((product(tile.shape).constant or 0) * tile.elem.size for tile, _ in views)
        with builder.loop(Poly.of(scalar.mapped(loop.count)), "step") as trip:
            scalar.bind([loop.index], [trip])
            scalar.inline(op for op in loop.body if isinstance(op, Compute))
            # The phase before the first counts as ended, so the first round does not wait.
            earlier = builder.compute(Opcode.XOR, self._ring.parity, constant(Elem.I32, 1))
            stages.select(stage := self._ring.advance())
            builder.emit(AwaitPhase(self._empty(stage), earlier))
            builder.emit(Arrive(self._full(stage), size))
            for tile, view in views:
                for box, corner in _boxes(scope, tile, view, ZERO):
                    builder.emit(LoadBox(box, self.maps[tile], corner, self._full(stage)))

    def consume(self, scope: GroupScope, loop: For, thread: Poly) -> None:
        builder, products = self._builder, find(loop.body, TileProduct)
        stages = Stages(scope, products)
        multiplier = MULTIPLIERS[products[0].unit](scope, products, self._pipeline.totals, thread)
        last = builder.declare(builder.index(-1), "last")

        def release_last() -> None:
            stage = Poly.of(builder.get(last))
            arrive = Arrive(self._empty(stage))
            is_due = builder.relate(Opcode.LE, 0, stage)
            builder.branch(
                is_due, lambda: self._in_first_lane(thread, lambda: builder.emit(arrive))
            )

        with builder.loop(Poly.of(Vectoriser(scope).mapped(loop.count)), "step"):
            parity = self._ring.parity
            stages.select(stage := self._ring.advance())
            builder.emit(AwaitPhase(self._full(stage), parity))
            multiplier.multiply()
            multiplier.end_trip()
            release_last()
            builder.set(last, builder.index(stage))
        multiplier.finish()
        release_last()

    @contextmanager
    def storing(self, scope: GroupScope, layout: LoopLayout, thread: Poly) -> Iterator[None]:
        """Surrounds a loop that fills `layout.outputs`. Each warp stores its own rows."""
        builder = self._builder
        self._in_first_lane(thread, lambda: builder.emit(AwaitStores()))
        builder.emit(Barrier("warp"))
        yield
        builder.emit(FenceShared())
        builder.emit(Barrier("warp"))

        def store() -> None:
            row = high_part(builder, thread, WARP) * _WARP_ROWS
            for tile, view in layout.outputs:
                for box, corner in _boxes(scope, tile, view, row):
                    builder.emit(StoreBox(box, self.maps[tile], corner))

        self._in_first_lane(thread, store)

    def _in_first_lane(self, thread: Poly, write: Callable[[], None]) -> None:
        builder = self._builder
        builder.branch(builder.relate(Opcode.EQ, low_part(builder, thread, WARP), 0), write)

    def _full(self, stage: Poly) -> Location:
        index = self._builder.index
        return Location(self._barriers, index(stage * BARRIER_BYTES), index(0), BARRIER_BYTES)

    def _empty(self, stage: Poly) -> Location:
        return self._full(stage + self._pipeline.stages)


def _map(host: Rewriter, storage: Storage, view: EngineView, rows: int) -> Value:
    assert isinstance(storage.memory, Global)
    builder, result = host.builder, Value(Elem.I64, f"{view.buffer.name}.map")
    address = Poly.of(storage.memory.address) + storage.origin + host.mapped(view.offset)
    extents, strides = (
        tuple(map(builder.index, host.mapped(each))) for each in (view.extents, view.strides)
    )
    builder.emit(
        MapTensor(result, builder.index(address), view.buffer.elem.size, extents, strides, rows)
    )
    return result


def _boxes(
    scope: GroupScope, tile: Buffer, view: EngineView, row: Poly
) -> Iterable[tuple[Location, tuple[Value, ...]]]:
    """For each panel of `tile`, where its `row` lies, and where that is in the tensor."""
    builder, storage = scope.builder, scope.storage[tile]
    first_column, first_row, *batch = Vectoriser(scope).mapped(view.corner)
    assert storage.panels is not None
    for column in range(0, tile.shape[1].constant or 0, storage.panels.width):
        offset = builder.index(storage.offset(builder, (row, Poly.of(column))))
        corner = first_column + column, first_row + row, *batch
        coordinates = tuple(builder.cast(builder.index(each), Elem.I32) for each in corner)
        yield Location(storage.memory, offset, builder.index(0), UNIT_BYTES), coordinates
