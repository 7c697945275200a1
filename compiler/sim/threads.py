"""All the threads of some consecutive blocks of a launch: their memory, shuffles and barriers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache

import numpy as np

from klc.compiler.lane import ops as lane
from klc.compiler.lane.handshake import needs_peers
from klc.compiler.lane.matrices import CopyAsync
from klc.compiler.sim import memory
from klc.compiler.sim.interpreter import FaultError, Interpreter
from klc.compiler.sim.mail import Mailbox
from klc.compiler.sim.memory import Region
from klc.compiler.sim.races import Clock, Kind, Shadow
from klc.lang.elements import Elem
from klc.lang.ir import ops
from klc.lang.ir.arithmetic import Array, encode, storage
from klc.lang.ir.ops import PLANE
from klc.lang.ir.traverse import find, walk
from klc.lang.ir.values import Value, constant

MemoryOp = lane.Read | lane.Write | lane.Update | lane.Send

_WHOLE_WARP = constant(Elem.U32, -1)
_GPU_ALIGNMENT = 16
"""All that shared and private memory are promised."""


@lru_cache(maxsize=16)
def accesses(launch: lane.Launch) -> list[MemoryOp]:
    return [op for op in walk(launch.body) if isinstance(op, MemoryOp)]


@lru_cache(maxsize=16)
def _granules(launch: lane.Launch) -> dict[object, int]:
    """The smallest element of each memory that threads share and the launch changes."""
    largest_first = sorted(accesses(launch), key=lambda op: -_elem(op).size)
    sizes = {_identity(op.place): _elem(op).size for op in largest_first}
    changed = (op.place for op in largest_first if isinstance(op, lane.Write | lane.Update))
    shared = (place for place in changed if not isinstance(place.memory, lane.Private))
    granules = {key: sizes[key] for key in map(_identity, shared)}
    # Copies and tensor cores reach the dynamic memory by words.
    for op in find(launch.body, CopyAsync):
        granules[op.place.memory] = min(sizes.get(op.place.memory, 4), 4)
    return granules


def _elem(op: MemoryOp) -> Elem:
    if isinstance(op, lane.Update):
        return op.args[0].elem if op.args else op.result.elem
    return op.result.elem if isinstance(op, lane.Read) else op.value.elem


def _identity(place: lane.Location) -> object:
    """One tensor may appear as several `Global`s."""
    return place.memory.name if isinstance(place.memory, lane.Global) else place.memory


class Threads(Interpreter):
    def __init__(
        self,
        launch: lane.Launch,
        blocks: range,
        captures: Mapping[Value, Array],
        scratch_around: Callable[[int], range | None],
    ) -> None:
        super().__init__(len(blocks) * launch.threads)
        self._launch = launch
        self._scratch_around = scratch_around
        self._thread = np.arange(self.workers)
        self.block_of, worker = np.divmod(self._thread, launch.threads)
        self._lane = worker % PLANE
        self._bit = (1 << self._lane).astype(np.uint32)
        self._warp = (self._lane == 0).cumsum() - 1
        self._warp_starts = self._thread[self._lane == 0]
        self.values.update(captures)
        self.values[launch.number] = blocks.start + self.block_of[None]
        self.values[launch.worker] = worker[None]

        self._regions: dict[lane.Memory, Region] = {}
        self._clock = Clock(len(blocks), launch.threads, launch.cluster)
        self._shadows = {key: Shadow(self._clock, size) for key, size in _granules(launch).items()}
        self._mailboxes: dict[lane.Memory, Mailbox] = {
            op.place.memory: Mailbox(op.place.memory, self.block_of)
            for op in accesses(launch)
            if isinstance(op, lane.Send) and isinstance(op.place.memory, lane.Shared)
        }
        self._has_peers = np.zeros(self.workers, bool)
        self._has_ended = np.zeros(self.workers, bool)
        """By skipping the last statement. The rest of a warp does not wait for such a thread."""

    def run(self) -> None:
        for op in self._launch.body:
            if op is self._launch.body[-1] and isinstance(op, ops.If) and not op.otherwise:
                self._has_ended = ~self.spread(op.condition)[0]
            self.statement(op)
        for mailbox in self._mailboxes.values():
            mailbox.close()

    def statement(self, op: ops.Op) -> None:
        if self._mailboxes and needs_peers(op) and not self._has_peers[self.active].all():
            raise FaultError(
                f"a thread reaches {type(op).__name__} before it has awaited its peers"
            )
        match op:
            case lane.AwaitPeers():
                if self._has_peers[self.active].any():
                    raise FaultError("a thread awaits its peers twice")
                self._has_peers |= self.active
            case lane.Read():
                is_on, addresses = self.locate(op, "read", op.result.lanes, op.mask)
                self._define(op.result, is_on, memory.load(addresses, _elem(op)))
            case lane.Write():
                is_on, addresses = self.locate(op, "write", op.lanes, op.mask)
                memory.store(addresses, self.spread(op.value, op.lanes).T[is_on], _elem(op))
            case lane.Update():
                is_on, addresses = self.locate(op, "update")
                args = [self.scalars(arg) for arg in op.args]
                self._define(op.result, is_on, memory.update(op.kind, addresses, args, _elem(op)))
            case lane.Send():
                self._send(op)
            case lane.Receive():
                self._mailboxes[op.memory].receive(self.active)
            case lane.Fail() if self._mailboxes and not self._may_stop():
                raise FaultError("a thread fails while its cluster may be waiting for it")
            case lane.Opaque():
                self.values[op.result] = self.spread(op.value)
            case lane.Shuffle():
                self.values[op.result] = self._shuffle(op)
            case lane.Ballot():
                members = self._members(op.members, "a Ballot")
                votes = self._in_warp(self.spread(op.condition)[0])
                self.values[op.result] = (votes & members)[None]
            case lane.Barrier():
                self._barrier(op)
            case _:
                super().statement(op)

    # Memory

    def _define(self, result: Value, is_on: Array, found: Array) -> None:
        value = np.zeros(is_on.shape[::-1], found.dtype)
        value.T[is_on] = found
        self.values[result] = value

    def locate(
        self, op: MemoryOp, kind: Kind, lanes: int = 1, mask: Value | None = None
    ) -> tuple[Array, Array]:
        """Checks an access. Gives which (thread, lane) pairs take part, and their addresses."""
        place, size = op.place, _elem(op).size
        is_on = np.broadcast_to(self.active, (lanes, self.workers))
        is_on = (is_on if mask is None else is_on & self.operand(mask)).T
        steps = np.arange(lanes)[:, None] * self.operand(place.stride)
        offsets = self.spread(place.offset, lanes) + steps
        base, bounds = self.base(op)
        addresses, inside = (base + offsets).T[is_on], offsets.T[is_on]
        if not addresses.size:
            return is_on, addresses

        name = f"{type(op).__name__} of {place.memory.name!r}"
        if (
            bounds is not None
            and not bounds.start <= inside.min() <= inside.max() <= bounds.stop - size
        ):
            reach = f"{inside.min()} to {inside.max() + size}"
            raise FaultError(f"{name} spans bytes {reach}, outside {bounds.start} to {bounds.stop}")
        aligned, align = addresses, place.align
        if lanes > 1 and place.stride.constant in (size, -size):
            aligned = (base + offsets.min(axis=0))[0, is_on.any(axis=1)]
        elif isinstance(op, lane.Update | lane.Send):
            align = max(align, size)
        if (aligned & (align - 1)).any():
            raise FaultError(f"{name} is not aligned to {align} bytes")
        if not isinstance(op, lane.Read) and _is_read_only(place.memory):
            raise FaultError(f"{name} changes memory that is read-only")

        if place.memory in self._mailboxes and not isinstance(op, lane.Send):
            self._mailboxes[place.memory].check_read(is_on.nonzero()[0])
        shadow = self._shadows.get(_identity(place))
        is_watching = isinstance(op, lane.Update) and op.kind == "load"
        if shadow is None or is_watching or place.unordered:
            return is_on, addresses
        if race := shadow.access(kind, addresses, size, is_on.nonzero()[0]):
            raise FaultError(f"{name} races: {race}")
        return is_on, addresses

    def base(self, op: MemoryOp) -> tuple[Array, range | None]:
        """Where the memory starts for each thread, and the offsets that it has, if known."""
        space = op.place.memory
        match space:
            case lane.Global():
                address = int(self.scalars(space.address)[0])
                extent = self._scratch_around(address)
                if extent is not None:
                    extent = range(extent.start - address, extent.stop - address)
                return self.operand(space.address), extent
            case lane.Table():
                size, owner = len(space.contents) * space.elem.size, np.zeros(1, np.int64)
            case lane.Private():
                size, owner = space.size, self._thread
            case lane.Shared():
                size = space.size
                owner = self._peers(op) if isinstance(op, lane.Send) else self.block_of
        pitch = size + -size % _GPU_ALIGNMENT
        if space not in self._regions:
            if isinstance(space, lane.Table):
                region = Region(size)
                addresses = np.arange(region.address, region.address + size, space.elem.size)
                memory.store(addresses, encode(space.contents, space.elem), space.elem)
            else:
                copies = self.workers if isinstance(space, lane.Private) else self.block_of[-1] + 1
                region = Region(copies * pitch, skew=_GPU_ALIGNMENT)
            self._regions[space] = region
        return self._regions[space].address + pitch * owner[None], range(size)

    def _may_stop(self) -> bool:
        """Whether the active threads have had all their mail, or whole clusters stop before any."""
        is_whole = self._is_whole(self._launch.cluster * self._launch.threads)
        is_early = is_whole and not self._has_peers[self.active].any()
        return is_early or all(box.is_full(self.active) for box in self._mailboxes.values())

    def _send(self, op: lane.Send) -> None:
        memory.store(self.locate(op, "write")[1], self.scalars(op.value), op.value.elem)
        blocks, offsets = self._peers(op)[self.active], self.scalars(op.place.offset)
        self._mailboxes[op.place.memory].send(blocks, offsets, op.value.elem.size)

    def _peers(self, op: lane.Send) -> Array:
        """The block that each thread sends to."""
        cluster, peers = self._launch.cluster, self.scalars(op.peer)
        if peers.min() < 0 or peers.max() >= cluster:
            raise FaultError("a Send's peer is outside the cluster")
        blocks: Array = self.block_of - self.block_of % cluster + self.spread(op.peer)[0]
        return blocks

    # Across threads

    def _is_whole(self, threads: int) -> bool:
        """Whether each run of so many threads is active either wholly or not at all."""
        runs = np.pad(self.active, (0, -self.workers % threads)).reshape(-1, threads)
        return bool((runs.any(axis=1) == runs.all(axis=1)).all())

    def require_whole(self, threads: int) -> None:
        if not self._is_whole(threads):
            raise FaultError(f"some of {threads} threads do not reach an operation that they share")

    def _in_warp(self, flags: Array) -> Array:
        """For each thread, the bits of those in its warp whose flag is set."""
        found: Array = np.bitwise_or.reduceat(self._bit * flags, self._warp_starts)[self._warp]
        return found

    def _members(self, members: Value | None, what: str) -> Array:
        """Each thread's mask of members, once it is clear that they have all come."""
        masks: Array = self.spread(members or _WHOLE_WARP)[0]
        if ((masks & self._bit == 0) & self.active).any():
            raise FaultError(f"a thread reaches {what} without being a member")
        if (masks & self._in_warp(~self.active & ~self._has_ended))[self.active].any():
            raise FaultError(f"a member of the warp does not reach {what}")
        return masks

    def _shuffle(self, op: lane.Shuffle) -> Array:
        members, source = self._members(op.members, "a Shuffle"), self.spread(op.lane)[0]
        if ((source < 0) | (source >= PLANE))[self.active].any():
            raise FaultError("a Shuffle's lane is out of range")
        present = members & self._in_warp(self.active)
        is_defined = (present >> source.astype(np.uint32) & 1) == 1
        sender = np.where(is_defined, self._thread - self._lane + source, self._thread)
        if (members[sender] != members)[self.active].any():
            raise FaultError("the members of a Shuffle disagree on who they are")
        unset = np.full(op.value.elem.size, memory.POISON, np.uint8).view(storage(op.value.elem))
        return np.where(is_defined, self.spread(op.value)[0, sender], unset)[None]

    def _barrier(self, op: lane.Barrier) -> None:
        if op.scope == "warp":
            members = self._members(op.members, "a warp barrier")
            self._clock.meet_in_warp(self.active, members[self.active])
            return
        blocks = self._launch.cluster if op.scope == "cluster" else 1
        if not self._is_whole(blocks * self._launch.threads):
            raise FaultError(f"a thread does not reach a barrier of its {op.scope}")
        self._clock.meet(op.scope, self.active)


def _is_read_only(space: lane.Memory) -> bool:
    return isinstance(space, lane.Table) or (isinstance(space, lane.Global) and space.read_only)
