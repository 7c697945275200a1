"""The operations of lane IR for Hopper's copy engine, and for the barriers that count its bytes.

A *phase barrier* is 8 bytes of shared memory. Its phase ends once all its arrivals have come, and
all the bytes that they announced. Threads wait for a phase by its parity.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from klc.compiler.lane.ops import Location
from klc.lang.ir.ops import Effect, If, Op
from klc.lang.ir.values import Value

BARRIER_BYTES = 8
MAX_RANK = 5
MAX_EXTENT = (1 << 31) - 1
MAX_STRIDE = (1 << 40) - 1


@dataclass(frozen=True, eq=False)
class MapTensor(Op):
    """On the host: describes a tensor to the engine. Axes are listed innermost first.

    `result` serves only as an argument for one of a launch's `tensor_maps`.
    """

    result: Value
    address: Value
    size: int
    """Of an element."""
    extents: tuple[Value, ...]
    strides: tuple[Value, ...]
    """In bytes, of all axes but the first: positive multiples of 16, as the address is."""
    box: tuple[int, ...]
    """A *box* is one swizzled panel, with so many rows along the second axis, the third, and so on.

    It has one along any axis that is left out.
    """

    effect = Effect(stops=True, communicates=True)


@dataclass(frozen=True, eq=False)
class LoadBox(Op):
    """Starts to copy a box to `place`, with zeros beyond the tensor. It counts at `barrier`."""

    place: Location
    tensor_map: Value
    corner: tuple[Value, ...]
    """Each an `i32`."""
    barrier: Location

    effect = Effect(reads=True, writes=True, communicates=True)


@dataclass(frozen=True, eq=False)
class StoreBox(Op):
    """Starts to copy the box at `place` to the tensor, less what lies beyond that."""

    place: Location
    tensor_map: Value
    corner: tuple[Value, ...]

    effect = Effect(reads=True, writes=True, communicates=True)


@dataclass(frozen=True, eq=False)
class AwaitStores(Op):
    """Waits until the boxes that this thread stored have left shared memory."""

    effect = Effect(communicates=True)


@dataclass(frozen=True, eq=False)
class InitBarrier(Op):
    barrier: Location
    arrivals: int

    effect = Effect(writes=True, communicates=True)


@dataclass(frozen=True, eq=False)
class Arrive(Op):
    barrier: Location
    announced: int = 0
    """Bytes that the phase must also wait for."""

    effect = Effect(communicates=True)


@dataclass(frozen=True, eq=False)
class AwaitPhase(Op):
    """Waits while the barrier is in a phase whose parity is `parity`, an `i32`. The first is 0."""

    barrier: Location
    parity: Value

    effect = Effect(communicates=True)


@dataclass(frozen=True, eq=False)
class TradeRegisters(Op):
    """Each thread of this warpgroup keeps `count` registers: fewer than it had, or then more."""

    count: int
    gains: bool

    effect = Effect(communicates=True)


@dataclass(frozen=True, eq=False)
class Baton(Op):
    """Paces two warpgroups, of which only one holds the baton at a time. It orders no memory.

    Both `open` it, which gives it to the first. Each then waits to `take` it, and must `pass` it.
    """

    action: Literal["open", "take", "pass"]
    warpgroup: Value
    """This thread's: an `i32`, 0 or 1."""

    effect = Effect(communicates=True)


@dataclass(frozen=True, eq=False)
class Fork(If):
    """An `If` whose sides are taken by different warps, and may wait for each other."""
