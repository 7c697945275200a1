"""Lane IR: what one worker does, with explicit vectors, masks and addresses.

A worker is a CPU thread running a task, a GPU thread, or the host running a plan's entry. Lane IR
shares `Compute`, `Declare`, `Get`, `Set`, `If`, `For`, `While` and `Print` with tensor IR. Their
conditions, counts and printed values are scalars, and `For.running` may be set. A vector has a
power of two of lanes. Wherever a vector is wanted, a scalar stands for every lane.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from klc.compiler.abi.slots import Slot
from klc.compiler.abi.targets import Target
from klc.compiler.abi.variant import Site
from klc.lang.elements import Elem, Number
from klc.lang.formula import Formula
from klc.lang.ir.ops import PURE, AtomicKind, Block, CacheHint, Effect, Op, atomic_effect
from klc.lang.ir.traverse import Compound
from klc.lang.ir.values import Value
from klc.lang.source import Span

# Memory


@dataclass(frozen=True)
class Global(Compound):
    """The caller's tensors, and scratch."""

    name: str
    address: Value
    """An `i64`."""
    read_only: bool
    """Nothing writes it while the launch runs."""


@dataclass(frozen=True, eq=False)
class Shared:
    """One for each GPU block, aligned to 16 bytes. It starts unset."""

    name: str
    size: int
    is_dynamic: bool = False
    """The launch asks for it, so it may be larger. A launch has one at most, aligned to 1,024."""


@dataclass(frozen=True, eq=False)
class Private:
    """One for each worker, aligned to 64 bytes on a CPU and 16 on a GPU. It starts unset."""

    name: str
    size: int


@dataclass(frozen=True, eq=False)
class Table:
    """Constant data, aligned to 64 bytes."""

    name: str
    elem: Elem
    contents: tuple[Number, ...]


Memory = Global | Shared | Private | Table


@dataclass(frozen=True)
class Location(Compound):
    """Lane `k` lies `offset[k] + k * stride` bytes into `memory`. Both are `i64`.

    `stride` is a scalar, and is 0 if `offset` is a vector. The lanes are *adjacent* if it is a
    constant equal to the element's size, or to minus that.
    """

    memory: Memory
    offset: Value
    stride: Value
    align: int
    """Divides the address of the lowest of adjacent lanes; otherwise, that of each lane."""
    unordered: bool = False
    """Other workers may touch it at the same time."""

    @property
    def is_read_only_global(self) -> bool:
        return isinstance(self.memory, Global) and self.memory.read_only


@dataclass(frozen=True, eq=False)
class Read(Op):
    """Lanes that `mask` leaves out touch no memory, and give 0."""

    result: Value
    place: Location
    mask: Value | None = None
    cache: CacheHint | None = None

    effect = Effect(reads=True)


@dataclass(frozen=True, eq=False)
class Write(Op):
    """Lanes that `mask` leaves out touch no memory."""

    place: Location
    value: Value
    lanes: int
    mask: Value | None = None
    cache: CacheHint | None = None

    effect = Effect(writes=True)


@dataclass(frozen=True, eq=False)
class Update(Op):
    """A scalar `Atomic` on global or shared memory, relaxed, and seen by the whole device."""

    result: Value
    kind: AtomicKind
    place: Location
    args: tuple[Value, ...]

    @property
    def effect(self) -> Effect:  # type: ignore[override]
        return atomic_effect(self.kind)


@dataclass(frozen=True, eq=False)
class Prefetch(Op):
    """A CPU's hint to bring a line into its second-level cache. Any address will do."""

    place: Location

    effect = Effect(communicates=True)


# Across the lanes of one worker


@dataclass(frozen=True, eq=False)
class Permute(Op):
    """Lane `k` is lane `pattern[k]` of all the `sources` laid end to end."""

    result: Value
    sources: tuple[Value, ...]
    pattern: tuple[int, ...]

    effect = PURE


@dataclass(frozen=True, eq=False)
class Pick(Op):
    """Lane `k` is lane `lane[k]` of `vector`. `lane` is an `i32` in range, and may be a scalar."""

    result: Value
    vector: Value
    lane: Value

    effect = PURE


@dataclass(frozen=True, eq=False)
class Vote(Op):
    """`any` and `all` give a `bool`; `bits` gives a `u64` with bit `k` from lane `k`."""

    result: Value
    kind: Literal["any", "all", "bits"]
    mask: Value

    effect = PURE


# Across GPU threads. `members` is a `u32` with a bit for each thread of the warp that takes part.


@dataclass(frozen=True, eq=False)
class Opaque(Op):
    """The `i32` `value`. What is computed from it stays here, and holds no register elsewhere."""

    result: Value
    value: Value

    effect = PURE


@dataclass(frozen=True, eq=False)
class Shuffle(Op):
    """The scalar `value`, of any type, of the member at `lane`, an `i32` from 0 to 31."""

    result: Value
    value: Value
    lane: Value
    members: Value

    effect = Effect(communicates=True)


@dataclass(frozen=True, eq=False)
class Ballot(Op):
    """A `u32` with the bit of each member whose `condition` holds."""

    result: Value
    condition: Value
    members: Value

    effect = Effect(communicates=True)


@dataclass(frozen=True, eq=False)
class Barrier(Op):
    """Waits for the threads of `scope` that have not stopped, and orders their accesses."""

    scope: Literal["warp", "block", "cluster"]
    members: Value | None = None
    """For a warp."""

    effect = Effect(communicates=True)


@dataclass(frozen=True, eq=False)
class AwaitPeers(Op):
    """Waits until every block of the cluster has begun, and is ready to be sent to.

    In a launch that receives, each thread does so once, before it sends or waits for the cluster.
    """

    effect = Effect(communicates=True)


@dataclass(frozen=True, eq=False)
class Send(Op):
    """Writes a scalar of 4 or 8 bytes to the shared memory of block `peer`, an `i32`.

    Each byte of that memory is sent exactly once in a launch, and is read only after `Receive`.
    """

    place: Location
    value: Value
    peer: Value

    effect = Effect(writes=True, communicates=True)


@dataclass(frozen=True, eq=False)
class Receive(Op):
    """Waits until the blocks of this cluster have sent all of this block's `memory`."""

    memory: Shared

    effect = Effect(communicates=True)


# Stopping


@dataclass(frozen=True, eq=False)
class Fail(Op):
    """Fills in the failure record, if no one has, and stops this worker. Values are `i64`."""

    site: Site
    values: tuple[Value, ...]

    effect = Effect(stops=True)


@dataclass(frozen=True, eq=False)
class Poll(Op):
    """Stops this worker if the failure record is claimed."""

    effect = Effect(stops=True)


# The host


@dataclass(frozen=True, eq=False)
class Launch:
    """A function that many workers run. `body` sees only the values that are listed here."""

    symbol: str
    label: str
    captures: tuple[Value, ...]
    """Scalars of the host. Each is passed in 8 bytes, as a slot is."""
    number: Value
    """An `i64`: which task or block this is."""
    worker: Value
    """An `i64`: which CPU thread runs the task, or which thread of the GPU block this is."""
    body: Block
    threads: int = 1
    """In a GPU block."""
    cluster: int = 1
    """How many consecutive blocks form a cluster."""
    resident: int = 1
    """How many blocks should fit on a multiprocessor at once. It limits their registers."""
    ordered: bool = False
    """A task or block may wait for one with a lower number."""
    ascending: bool = False
    """A CPU starts its tasks in the order of their numbers."""
    dynamic_bytes: int = 0
    """The size of its dynamic shared memory."""
    tensor_maps: tuple[Value, ...] = ()
    """Further parameters, after the captures. Each is the result of an `engine.MapTensor`."""


@dataclass(frozen=True, eq=False)
class Run(Op):
    """Runs `count` tasks or blocks, with `args` as the launch's parameters. `count >= 0`."""

    launch: Launch
    count: Value
    args: tuple[Value, ...]

    effect = Effect(reads=True, writes=True, communicates=True)


@dataclass(frozen=True, eq=False)
class Reserve(Op):
    """The `i64` address of `size` bytes of scratch. The entry ends if there are none."""

    result: Value
    size: Value

    effect = Effect(stops=True, communicates=True)


@dataclass(frozen=True, eq=False)
class Release(Op):
    """Frees the newest scratch that is still live."""

    effect = Effect(communicates=True)


@dataclass(frozen=True, eq=False)
class Fetch(Op):
    """The scalar at an address on the device, once all launches so far have ended."""

    result: Value
    address: Value

    effect = Effect(reads=True, communicates=True)


@dataclass(frozen=True)
class Note:
    """What a piece of source became."""

    span: Span
    text: str


@dataclass(frozen=True, eq=False)
class Plan:
    """A whole kernel: what the host does, and the launches that it runs."""

    name: str
    target: Target
    inputs: Mapping[Value, Slot]
    """One for each slot, with the slot's name."""
    workers: Value
    """An `i64`: the context's `WORKERS`."""
    failure: Value
    """An `i64`: the context's `FAILURE`. A GPU launch that can fail or poll captures it first."""
    body: Block
    launches: tuple[Launch, ...]
    needs: tuple[Formula, ...]
    prefers: tuple[Formula, ...]
    sites: tuple[Site, ...]
    notes: tuple[Note, ...]

    @property
    def slots(self) -> tuple[tuple[Slot, Elem], ...]:
        return tuple((slot, value.elem) for value, slot in self.inputs.items())
