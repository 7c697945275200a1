"""Lowers a grid whose operands a *producer* thread has the copy engine fetch.

The producer follows group scope by itself, and does nothing but the copies. Each operand has a ring
of stages, and each stage two barriers: *full*, which ends a phase when its bytes have landed, and
*empty*, when every other warp has done with it. The rings run on from one group into the next, so
the next block's operands arrive during the epilogue.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from klc.compiler.abi.targets import WARP, WARPGROUP
from klc.compiler.lane.engine import (
    BARRIER_BYTES,
    MAX_EXTENT,
    Arrive,
    AwaitPhase,
    AwaitStores,
    Baton,
    Fork,
    InitBarrier,
    LoadBox,
    MapTensor,
    StoreBox,
    TradeRegisters,
)
from klc.compiler.lane.matrices import FRAGMENT_ROWS, UNIT_BYTES, FenceShared
from klc.compiler.lane.ops import Barrier, Global, Location, Shared
from klc.compiler.schedule.extents import greater, high_part, lesser, low_part
from klc.compiler.schedule.layout.layouts import (
    FIRST_ROW,
    Blocks,
    EngineView,
    GridLayout,
    LoopLayout,
)
from klc.compiler.schedule.lower.products.baton import with_baton
from klc.compiler.schedule.lower.products.stages import RingPosition, select_stage
from klc.compiler.schedule.lower.products.units import multiplier_for
from klc.compiler.schedule.lower.products.wgmma import warpgroup_of
from klc.compiler.schedule.lower.storage import Storage
from klc.compiler.schedule.lower.vectorise import GroupScope, Vectoriser
from klc.compiler.schedule.ops import TileMove, TileProduct
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Declare, For, If, Opcode, Store
from klc.lang.ir.poly import ZERO, Poly, product
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import find
from klc.lang.ir.values import Buffer, Cell, Value, constant

_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232
"""One warpgroup of the first and two of the second fill a multiprocessor."""


class _Ring:
    def __init__(self, builder: Builder, stages: int, barriers: Shared) -> None:
        self._builder, self._stages, self._barriers = builder, stages, barriers
        self.position = RingPosition(builder, stages)
        self.last = builder.declare(builder.index(0), "last")
        """The stage that was received last."""

    def full(self, stage: Poly) -> Location:
        return _barrier(self._builder, self._barriers, stage)

    def empty(self, stage: Poly) -> Location:
        return self.full(stage + self._stages)


class Producer:
    """The two roles of one launch. It is made where the host will run that."""

    def __init__(
        self, host: Rewriter, storage: Mapping[Buffer, Storage], layout: GridLayout, blocks: Blocks
    ) -> None:
        self._builder: Builder = host.builder
        self._layout, self._blocks = layout, blocks
        self._stages = {_tile_of(op): layout.tiles[_tile_of(op)].stages for op in layout.views}
        self._barriers = {
            tile: Shared("barriers", 2 * n * BARRIER_BYTES) for tile, n in self._stages.items()
        }
        outputs = [view for each in layout.loops.values() for _, view in each.outputs]
        views = dict.fromkeys((*layout.views.values(), *outputs))
        self._maps = {view: _map(host, storage[view.buffer], view) for view in views}
        self.maps = tuple(self._maps.values())
        self.is_producing = False
        """Which role is being written."""
        self.cells: set[Cell] = set()
        """That role's own, which any loop of the grid may change."""

    def fork(self, thread: Poly, write: Callable[[], None]) -> None:
        """Writes a whole thread, with `write` once for each role."""
        builder, consumers = self._builder, self._blocks.threads

        def prepare() -> None:
            for tile, stages in self._stages.items():
                for number in range(2 * stages):
                    place = _barrier(builder, self._barriers[tile], Poly.of(number))
                    builder.emit(InitBarrier(place, 1 if number < stages else consumers // WARP))
            builder.emit(FenceShared())

        def role(is_producing: bool) -> None:
            self.is_producing = is_producing
            start = builder.bookmark()
            self._rings = {t: _Ring(builder, n, self._barriers[t]) for t, n in self._stages.items()}
            self.cells = {op.cell for op in find(builder.written_since(start), Declare)}
            write()

        def trade(count: int) -> None:
            if self._blocks.producers == WARPGROUP:
                builder.emit(TradeRegisters(count, gains=count == _CONSUMER_REGISTERS))

        def consume() -> None:
            trade(_CONSUMER_REGISTERS)
            start = builder.bookmark()
            role(False)
            if self._blocks.alternates:
                turns = with_baton(builder.written_since(start), warpgroup)
                builder.rewrite_since(start, (Baton("open", warpgroup), *turns))
            self._in_first_lane(thread, lambda: builder.emit(AwaitStores()))

        def produce() -> None:
            trade(_PRODUCER_REGISTERS)
            builder.branch(is_producer, lambda: role(True))

        is_producer = builder.relate(Opcode.EQ, thread, consumers)
        builder.branch(is_producer, prepare)
        builder.emit(Barrier("block"))
        number = warpgroup_of(builder, thread)
        warpgroup = builder.cast(builder.index(number), Elem.I32)
        builder.branch(builder.relate(Opcode.LT, number, consumers // WARPGROUP), consume, produce)
        roles = builder.ops.pop()
        assert isinstance(roles, If)
        builder.emit(Fork(roles.condition, roles.then, roles.otherwise))

    def fetch(self, scope: GroupScope, copy: TileMove) -> None:
        builder, tile, view = self._builder, _tile_of(copy), self._layout.views[copy]
        ring = self._rings[tile]
        # The phase before the first counts as ended, so the first round does not wait.
        earlier = builder.compute(Opcode.XOR, ring.position.parity, constant(Elem.I32, 1))
        select_stage(scope, [tile], stage := ring.position.advance())
        builder.emit(AwaitPhase(ring.empty(stage), earlier))
        builder.emit(Arrive(ring.full(stage), (product(tile.shape).constant or 0) * tile.elem.size))
        for box, corner in _boxes(scope, tile, view, ZERO):
            builder.emit(LoadBox(box, self._maps[view], corner, ring.full(stage)))

    def receive(self, scope: GroupScope, copy: TileMove) -> None:
        builder, ring = self._builder, self._rings[_tile_of(copy)]
        parity = ring.position.parity
        select_stage(scope, [_tile_of(copy)], stage := ring.position.advance())
        builder.emit(AwaitPhase(ring.full(stage), parity))
        builder.set(ring.last, builder.index(stage))

    def release(self, tile: Buffer, thread: Poly) -> None:
        self._arrive(self._last_stages([tile]), thread)

    def multiply_in_loop(self, scope: GroupScope, loop: For, thread: Poly) -> None:
        """For a loop that only multiplies. A trip's products end during the next."""
        builder, products = self._builder, find(loop.body, TileProduct)
        tiles, totals = self._layout.pipelines[loop.index].tiles, self._layout.products[products[0]]
        multiplier = multiplier_for(scope, products, totals, thread)
        count = Poly.of(Vectoriser(scope).mapped(loop.count))

        def release(trips: Poly, stages: list[Location]) -> None:
            builder.branch(
                builder.relate(Opcode.LT, 0, trips), lambda: self._arrive(stages, thread)
            )

        with builder.loop(count, "step") as trip:
            earlier = self._last_stages(tiles)
            for copy in find(loop.body, TileMove):
                self.receive(scope, copy)
            multiplier.multiply()
            multiplier.end_trip(lag=1)
            release(Poly.of(trip), earlier)
        multiplier.finish()
        release(count, self._last_stages(tiles))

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
            row = high_part(builder, thread, WARP) * FRAGMENT_ROWS
            for tile, view in layout.outputs:
                for box, corner in _boxes(scope, tile, view, row):
                    builder.emit(StoreBox(box, self._maps[view], corner))

        self._in_first_lane(thread, store)

    def _in_first_lane(self, thread: Poly, write: Callable[[], None]) -> None:
        builder = self._builder
        builder.branch(builder.relate(Opcode.EQ, low_part(builder, thread, WARP), 0), write)

    def _last_stages(self, tiles: Iterable[Buffer]) -> list[Location]:
        """The barriers that free them."""
        rings = (self._rings[tile] for tile in tiles)
        return [ring.empty(Poly.of(self._builder.get(ring.last))) for ring in rings]

    def _arrive(self, barriers: list[Location], thread: Poly) -> None:
        self._in_first_lane(thread, lambda: self._builder.splice(map(Arrive, barriers)))


def _tile_of(copy: TileMove) -> Buffer:
    [store] = find(copy.body, Store)
    return store.buffer


def _barrier(builder: Builder, barriers: Shared, number: Poly) -> Location:
    offset = builder.index(number * BARRIER_BYTES)
    return Location(barriers, offset, builder.index(0), BARRIER_BYTES)


def _map(host: Rewriter, storage: Storage, view: EngineView) -> Value:
    assert isinstance(storage.memory, Global)
    builder, result = host.builder, Value(Elem.I64, f"{view.buffer.name}.map")
    address = Poly.of(storage.memory.address) + storage.origin + host.mapped(view.offset)
    extents = tuple(map(builder.index, host.mapped(view.extents)))
    strides = tuple(map(builder.index, host.mapped(view.strides)))
    size = view.buffer.elem.size
    builder.emit(MapTensor(result, builder.index(address), size, extents, strides, view.box))
    return result


def _boxes(
    scope: GroupScope, tile: Buffer, view: EngineView, row: Poly
) -> Iterable[tuple[Location, tuple[Value, ...]]]:
    """For each panel of `tile`, where its `row` lies, and where that is in the tensor."""
    builder, storage = scope.builder, scope.storage[tile]
    corner = (each.at({FIRST_ROW: row}) for each in Vectoriser(scope).mapped(view.corner))
    # A padded tile may lie so far out that its place would wrap.
    first_column, *others = (
        lesser(builder, greater(builder, each, -MAX_EXTENT), MAX_EXTENT) for each in corner
    )
    assert storage.panels is not None
    for column in range(0, tile.shape[1].constant or 0, storage.panels.width):
        offset = builder.index(storage.offset(builder, (row, Poly.of(column))))
        place = first_column + column, *others
        coordinates = tuple(builder.cast(builder.index(each), Elem.I32) for each in place)
        yield Location(storage.memory, offset, builder.index(0), UNIT_BYTES), coordinates
