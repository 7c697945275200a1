"""Finds pairs of accesses by different threads that no barrier puts in order.

A *stamp* names an access: its time, which counts barriers, times the number of threads, plus its
thread. Each piece of memory keeps stamps of real accesses, so a race that is found is a real one.
"""

from __future__ import annotations

from typing import Literal

import numpy as np

from klc.lang.ir.arithmetic import Array
from klc.lang.ir.ops import PLANE

Kind = Literal["read", "write", "update"]

_NONE = -1
_PAGE_BITS = 5


class Clock:
    """When each thread last met which others at a barrier. Threads are numbered across blocks."""

    def __init__(self, blocks: int, block_size: int, cluster: int) -> None:
        self.threads = blocks * block_size
        self.block_size = block_size
        self._sizes = {"block": block_size, "cluster": block_size * cluster}
        self._now = 0
        self._met = {scope: np.zeros(self.threads, np.int64) for scope in self._sizes}
        self._met_lane: Array | None = None

    def meet(self, scope: Literal["block", "cluster"], active: Array) -> None:
        self._now += 1
        self._met[scope][active] = self._now

    def meet_in_warp(self, active: Array, members: Array) -> None:
        """`members` has one mask for each active thread."""
        self._now += 1
        if self._met_lane is None:
            self._met_lane = np.zeros((self.threads, PLANE), np.int32)
        is_member = members[:, None] >> np.arange(PLANE, dtype=np.uint32) & 1
        self._met_lane[active] = np.where(is_member, self._now, self._met_lane[active])

    def stamps(self, threads: Array) -> Array:
        return self._now * self.threads + threads

    def precedes(self, stamps: Array, threads: Array) -> Array:
        """Whether each access happens before what each thread does now."""
        is_ordered: Array = stamps == _NONE
        if is_ordered.all():
            return is_ordered
        time, other = np.divmod(stamps, self.threads)
        is_ordered |= other == threads
        for scope, size in self._sizes.items():
            is_ordered |= (other // size == threads // size) & (self._met[scope][threads] > time)
        if self._met_lane is not None:
            lane, own_lane = other % self.block_size % PLANE, threads % self.block_size % PLANE
            is_near = other - lane == threads - own_lane
            is_ordered |= is_near & (self._met_lane[threads, lane] > time)
        return is_ordered


class Shadow:
    """The recent accesses to one memory, in granules of its smallest element."""

    def __init__(self, clock: Clock, granule: int) -> None:
        self._clock = clock
        self._granule = granule
        self._pages: Array = np.empty(0, np.int64)
        self._frames: Array = np.empty(0, np.int64)
        # For each kind, a row for the lowest thread and one for the highest.
        self._stamps: dict[Kind, Array] = {}

    def access(self, kind: Kind, addresses: Array, size: int, threads: Array) -> str | None:
        """Records accesses, whose threads ascend. Describes a race, if there is one."""
        clock, span = self._clock, np.arange(size // self._granule)
        places = self._places((addresses[:, None] // self._granule + span).ravel())
        threads = threads.repeat(len(span))
        own = self._rows(kind)
        for earlier in self._stamps:
            if earlier != kind or kind == "write":
                for row in self._rows(earlier):
                    if race := self._race(earlier, row[places], kind, threads):
                        return race

        stamps = clock.stamps(threads)
        for row, outranks, order in zip(own, (np.greater, np.less), (1, -1), strict=False):
            held = row[places]
            wins = clock.precedes(held, threads) | outranks(threads, held % clock.threads)
            # Of several assignments to one place, the last stays.
            row[places[wins][::order]] = stamps[wins][::order]
        return self._race(kind, own[0][places], kind, threads) if kind == "write" else None

    def _race(self, earlier: Kind, stamps: Array, later: Kind, threads: Array) -> str | None:
        is_ordered = self._clock.precedes(stamps, threads)
        if is_ordered.all():
            return None
        at = is_ordered.argmin()
        first, second = (
            "thread {1} of block {0}".format(*divmod(thread, self._clock.block_size))
            for thread in (stamps[at] % self._clock.threads, threads[at])
        )
        return f"no barrier separates the {earlier} by {first} from the {later} by {second}"

    def _rows(self, kind: Kind) -> Array:
        """The stamps of a kind, grown to cover every page."""
        rows = self._stamps.get(kind, np.empty((1 if kind == "write" else 2, 0), np.int64))
        needed = len(self._pages) << _PAGE_BITS
        if rows.shape[1] < needed:
            extra = np.full((len(rows), 2 * needed - rows.shape[1]), _NONE)
            rows = self._stamps[kind] = np.hstack([rows, extra])
        return rows

    def _places(self, granules: Array) -> Array:
        """Dense numbers for granules that may lie far apart."""
        pages = granules >> _PAGE_BITS
        distinct = np.unique(pages[np.r_[True, pages[1:] != pages[:-1]]])
        fresh = distinct[~np.isin(distinct, self._pages, assume_unique=True)]
        at = self._pages.searchsorted(fresh)
        self._frames = np.insert(self._frames, at, len(self._pages) + np.arange(len(fresh)))
        self._pages = np.insert(self._pages, at, fresh)
        frames = self._frames[self._pages.searchsorted(pages)]
        places: Array = (frames << _PAGE_BITS) | (granules & ((1 << _PAGE_BITS) - 1))
        return places
