"""One block with a copy engine. A box moves only when it is awaited, so a missing wait shows.

The two sides of a `Fork` run in turn, each until it must wait. If both must, a GPU would hang.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from threading import Condition
from typing import NamedTuple

import numpy as np

from klc.compiler.abi.targets import WARPGROUP
from klc.compiler.lane import engine
from klc.compiler.lane import ops as lane
from klc.compiler.lane.matrices import PANEL_BYTES, UNIT_BYTES
from klc.compiler.sim import memory
from klc.compiler.sim.interpreter import FaultError
from klc.compiler.sim.matrices import MatrixThreads, swizzled
from klc.lang.elements import Elem
from klc.lang.environment import standard_environment
from klc.lang.ir import ops
from klc.lang.ir.arithmetic import Array
from klc.lang.ir.values import Value


class TensorMap(NamedTuple):
    address: int
    extents: list[int]
    strides: list[int]
    """For every axis, the first included."""
    box: tuple[int, ...]


class _Box(NamedTuple):
    shared: Array
    """The address of each of its bytes in shared memory."""
    units: Array
    """The numbers of the units that it covers there."""
    tensor: Array
    """The address of each of its bytes in the tensor, where `is_inside`."""
    is_inside: Array


@dataclass
class _PhaseBarrier:
    arrivals: int
    arrived: int = 0
    announced: int = 0
    boxes: list[_Box] = field(default_factory=list)
    phase: int = 0


def tensor_map(
    op: engine.MapTensor, address: int, extents: list[int], strides: list[int]
) -> TensorMap:
    is_fit = all(0 < each <= engine.MAX_EXTENT for each in extents) and all(
        0 < each <= engine.MAX_STRIDE and each % UNIT_BYTES == 0 for each in strides
    )
    if address % UNIT_BYTES or not is_fit:
        raise FaultError(f"the driver would refuse to map extents {extents} and strides {strides}")
    return TensorMap(address, extents, [op.size, *strides], op.box)


class EngineThreads(MatrixThreads):
    def __init__(
        self,
        launch: lane.Launch,
        block: int,
        captures: Mapping[Value, Array],
        scratch_around: Callable[[int], range | None],
        maps: Mapping[Value, TensorMap],
    ) -> None:
        super().__init__(launch, range(block, block + 1), captures, scratch_around)
        self._maps = maps
        self._barriers: dict[tuple[lane.Memory, int], _PhaseBarrier] = {}
        self._stores: list[tuple[int, _Box]] = []
        """Each with the thread that started it."""
        self._turn = Condition()
        self._waits: list[Callable[[], bool]] = []
        self._running = 1
        self._next_baton = "open"

    def run(self) -> None:
        super().run()
        if self._stores or any(each.boxes for each in self._barriers.values()):
            raise FaultError("a block ends while the copy engine uses its memory")

    def statement(self, op: ops.Op) -> None:
        match op:
            case engine.Fork():
                self._fork(op)
            case engine.TradeRegisters():
                self.require_whole(WARPGROUP)
            case engine.Baton():
                self._baton(op)
            case engine.InitBarrier():
                for offset in self.scalars(op.barrier.offset):
                    self._barriers[op.barrier.memory, offset] = _PhaseBarrier(op.arrivals)
            case engine.Arrive():
                for offset in self.scalars(op.barrier.offset):
                    self._arrive(self._barriers[op.barrier.memory, offset], op.announced)
            case engine.AwaitPhase():
                waits = zip(self.scalars(op.barrier.offset), self.scalars(op.parity), strict=True)
                for offset, parity in set(waits):
                    self._await_phase(self._barriers[op.barrier.memory, offset], parity)
            case engine.LoadBox():
                for thread in np.flatnonzero(self.active).tolist():
                    offset = self.spread(op.barrier.offset)[0, thread]
                    barrier = self._barriers[op.barrier.memory, offset]
                    barrier.boxes.append(self._start(op, thread))
            case engine.StoreBox():
                threads = np.flatnonzero(self.active).tolist()
                self._stores += [(each, self._start(op, each)) for each in threads]
            case engine.AwaitStores():
                for box in (box for thread, box in self._stores if self.active[thread]):
                    data = memory.load(box.shared[box.is_inside], Elem.U8)
                    memory.store(box.tensor[box.is_inside], data, Elem.U8)
                    self.is_on_its_way[0, box.units] = False
                self._stores = [each for each in self._stores if not self.active[each[0]]]
            case _:
                super().statement(op)

    def _baton(self, op: engine.Baton) -> None:
        """The warpgroups run in step here. If they also take and pass in turn, neither hangs."""
        if self.scalars(op.warpgroup).tolist() != [0] * WARPGROUP + [1] * WARPGROUP:
            raise FaultError("the two warpgroups do not both reach the baton")
        if op.action != self._next_baton:
            raise FaultError(f"the baton's `{op.action}` comes out of turn")
        self._next_baton = "pass" if op.action == "take" else "take"

    def _start(self, op: engine.LoadBox | engine.StoreBox, thread: int) -> _Box:
        tensor, start = self._maps[op.tensor_map], self.spread(op.place.offset)[0, thread]
        if start % (8 * PANEL_BYTES):
            raise FaultError("a box does not start where the swizzle does")
        position = np.arange(math.prod(tensor.box) * PANEL_BYTES)
        row, byte = np.divmod(position, PANEL_BYTES)
        column, byte = np.divmod(byte, tensor.strides[0])
        index = [np.full_like(position, self.spread(each)[0, thread]) for each in op.corner]
        for axis, within in enumerate((column, *np.unravel_index(row, tensor.box, order="F"))):
            index[axis] += within
        is_inside = np.all(
            [(at >= 0) & (at < n) for at, n in zip(index, tensor.extents, strict=True)], axis=0
        )
        addresses = tensor.address + byte + np.dot(tensor.strides, index)
        offsets = swizzled(start + position)
        units = offsets[::UNIT_BYTES] // UNIT_BYTES
        if self.is_on_its_way[0, units].any():
            raise FaultError("the copy engine is sent to memory that it has not finished with")
        self.is_on_its_way[0, units] = True
        base = self.base(lane.Read(Value(Elem.U8), op.place))[0][0, 0]
        return _Box(base + offsets, units, addresses, is_inside)

    def _arrive(self, barrier: _PhaseBarrier, announced: int) -> None:
        barrier.arrived, barrier.announced = barrier.arrived + 1, barrier.announced + announced
        if barrier.arrived > barrier.arrivals:
            raise FaultError("a thread arrives at a barrier before its last phase has been awaited")

    def _await_phase(self, barrier: _PhaseBarrier, parity: int) -> None:
        def can_end() -> bool:
            has_bytes = barrier.announced == sum(len(box.shared) for box in barrier.boxes)
            return barrier.arrived == barrier.arrivals and has_bytes

        if barrier.phase % 2 != parity:
            return
        self._wait_until(can_end)
        for box in barrier.boxes:
            data = np.zeros(len(box.shared), np.uint8)
            data[box.is_inside] = memory.load(box.tensor[box.is_inside], Elem.U8)
            memory.store(box.shared, data, Elem.U8)
            self.is_on_its_way[0, box.units] = False
        barrier.arrived, barrier.announced, barrier.boxes = 0, 0, []
        barrier.phase += 1

    def _fork(self, op: engine.Fork) -> None:
        before, condition = self.active, self.spread(op.condition)[0]

        def run_side(threads: Array, block: ops.Block) -> None:
            with standard_environment(), self._turn:
                try:
                    self.active = threads
                    self.block(block)
                finally:
                    self._running -= 1
                    self._turn.notify_all()

        self._running = 2
        with ThreadPoolExecutor(2) as pool:
            sides = (before & condition, op.then), (before & ~condition, op.otherwise)
            runs = [pool.submit(run_side, *side) for side in sides]
        faults = [fault for run in runs if (fault := run.exception())]
        if faults:
            # A side that fails leaves the other waiting, which is not the cause.
            raise min(faults, key=lambda fault: isinstance(fault, _DeadlockError))
        self.active, self._running = before, 1

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        """Lets the other side of the fork run meanwhile."""
        threads = self.active
        self._waits.append(is_ready)
        try:
            while not is_ready():
                if len(self._waits) >= self._running and not any(each() for each in self._waits):
                    raise _DeadlockError("every thread waits for a phase that nothing will end")
                self._turn.notify_all()
                self._turn.wait()
        finally:
            self._waits.remove(is_ready)
        self.active = threads


class _DeadlockError(FaultError):
    pass
