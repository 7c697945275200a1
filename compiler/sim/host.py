"""Runs a plan's entry: its scratch, and its launches, a batch of blocks at a time."""

from __future__ import annotations

from klc.compiler.abi.slots import Slots
from klc.compiler.abi.targets import Target
from klc.compiler.lane import ops as lane
from klc.compiler.lane.engine import MapTensor
from klc.compiler.sim import memory
from klc.compiler.sim.engine import EngineThreads, TensorMap, tensor_map
from klc.compiler.sim.interpreter import CheckFailedError, FaultError, Interpreter, uniform
from klc.compiler.sim.matrices import MatrixThreads
from klc.compiler.sim.memory import Region
from klc.compiler.sim.threads import accesses
from klc.lang.environment import standard_environment
from klc.lang.errors import DeviceError, InternalError
from klc.lang.ir import ops
from klc.lang.ir.traverse import contains, defined_in
from klc.lang.ir.values import Value

WORKERS = 4
"""The multiprocessors that the simulated GPU reports."""

_BATCH_THREADS = 1 << 15
_BATCH_BYTES = 1 << 27


def simulate(plan: lane.Plan, slots: Slots) -> tuple[int, ...] | None:
    """Runs a CUDA plan on host addresses. Gives the failure record from `SITE` on, or None."""
    host = _Host(plan, slots)
    try:
        with standard_environment():
            host.block(plan.body)
    except CheckFailedError as failure:
        return (host.failure or failure).record
    except FaultError as fault:
        raise InternalError(f"the GPU schedule of {plan.name} is at fault: {fault}") from None
    except MemoryError:
        raise DeviceError(f"the simulator ran out of memory in {plan.name}") from None
    return host.failure.record if host.failure else None


class _Host(Interpreter):
    def __init__(self, plan: lane.Plan, slots: Slots) -> None:
        super().__init__(workers=1)
        self._target = plan.target
        for value, slot in plan.inputs.items():
            self.values[value] = uniform(value.elem.constant(slots[slot]), value.elem)
        self.values[plan.workers] = uniform(WORKERS)
        self.values[plan.failure] = uniform(0)
        self._scratch: list[Region] = []
        self._released: set[int] = set()
        self._maps: dict[Value, TensorMap] = {}
        self.failure: CheckFailedError | None = None
        """The first in a launch. As on a GPU, later launches still run, and must be safe."""

    def statement(self, op: ops.Op) -> None:
        match op:
            case lane.Fetch() | lane.Poll() if self.failure:
                raise self.failure
            case lane.Run() if self.failure and contains(op.launch.body, lane.Poll):
                pass  # It would stop at its first poll.
            case lane.Run():
                try:
                    self._run(op)
                except CheckFailedError as failure:
                    self.failure = self.failure or failure
            case MapTensor():
                extents, strides = (
                    [self.operand(v).item() for v in each] for each in (op.extents, op.strides)
                )
                self._maps[op.result] = tensor_map(
                    op, self.operand(op.address).item(), extents, strides
                )
            case lane.Reserve():
                self._scratch.append(Region(self.operand(op.size).item()))
                self.values[op.result] = uniform(self._scratch[-1].address)
            case lane.Release():
                self._released.add(self._scratch.pop().address)
            case lane.Fetch():
                self.values[op.result] = memory.load(self.operand(op.address), op.result.elem)
            case _:
                super().statement(op)

    def _scratch_around(self, address: int) -> range | None:
        """The addresses of the scratch that holds `address`: none, if it has been released."""
        for region in self._scratch:
            if region.address <= address <= region.address + region.size:
                return range(region.address, region.address + region.size)
        return range(address, address) if address in self._released else None

    def _run(self, op: lane.Run) -> None:
        launch, count = op.launch, self.operand(op.count).item()
        if count < 0 or count % launch.cluster:
            raise FaultError(f"{launch.symbol} has {count} blocks, in clusters of {launch.cluster}")
        scalars, maps = op.args[: len(launch.captures)], op.args[len(launch.captures) :]
        captures = dict(zip(launch.captures, map(self.operand, scalars), strict=True))
        _check_fit(launch, self._target)
        if maps:
            tensors = dict(zip(launch.tensor_maps, map(self._maps.__getitem__, maps), strict=True))
            for block in range(count):
                EngineThreads(launch, block, captures, self._scratch_around, tensors).run()
            return
        step = _blocks_in_batch(launch)
        for first in range(0, count, step):
            blocks = range(first, min(first + step, count))
            MatrixThreads(launch, blocks, captures, self._scratch_around).run()


def _shared_bytes(launch: lane.Launch) -> int:
    """Of one block, without its dynamic memory."""
    spaces = {op.place.memory for op in accesses(launch)}
    return sum(s.size for s in spaces if isinstance(s, lane.Shared) and not s.is_dynamic)


def _check_fit(launch: lane.Launch, target: Target) -> None:
    shared = _shared_bytes(launch)
    if (
        launch.threads > target.block_threads
        or shared > target.shared_bytes
        or shared + launch.dynamic_bytes > target.dynamic_shared_bytes
    ):
        demands = (
            f"{launch.threads} threads and {shared + launch.dynamic_bytes} bytes of shared memory"
        )
        raise FaultError(f"a block of {launch.symbol} needs {demands}")


def _blocks_in_batch(launch: lane.Launch) -> int:
    """As many whole clusters as fit in bounded memory."""
    if launch.ordered:
        # Blocks of one batch run in step, so none of them could wait for another.
        return launch.cluster
    spaces = {op.place.memory for op in accesses(launch)}
    private = sum(space.size for space in spaces if isinstance(space, lane.Private))
    registers = sum(value.elem.size * value.lanes for value in defined_in(launch.body))
    shared = _shared_bytes(launch)
    block_bytes = 1 + shared + 64 * launch.dynamic_bytes + launch.threads * (private + registers)
    blocks = min(_BATCH_THREADS // launch.threads, _BATCH_BYTES // block_bytes)
    return max(1, blocks // launch.cluster) * launch.cluster
