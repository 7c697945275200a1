"""The sections `corpus` and `tuning`: every row beside its peers, and beside its tuned self."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from statistics import geometric_mean

from benchmarks.corpus import EVERYDAY, HELD_OUT, SETS, SPELLING, CorpusRow
from benchmarks.results import KL, Measurement, ResultLine
from benchmarks.session import Session
from benchmarks.worker import ProbeError

MEAN_LEAD = 1.5
OF_BEST_PEER = 0.8
SHARE_THAT_MEETS = 0.95
LEAST_OF_BEST_PEER = 0.5
MOST_SPREAD = 1.3
MOST_GAIN = 1.15
SEARCH_TIMINGS = 150
EVERYDAY_OF_BEST_PEER = 0.9
IN_THE_RACE = 4
"""A peer that takes so many times the best one's time is timed just once."""
FAST = f"{SPELLING}fast"
FAST_OF_BEST_PEER = 0.6
"""For a convolution under `@fast`. It may round otherwise, so it counts as no mere spelling."""


def corpus(session: Session) -> Iterator[ResultLine]:
    rows, where = _chosen(session)

    def peers(row: CorpusRow) -> list[str]:
        return [peer for peer in session.peers if peer in row.peers]

    # `torch.compile` comes first, since its first use prepares what all its others share.
    compiling = ((row, side) for row in rows for side in (*peers(row), *row.spellings))
    jobs = [(row, side, *where) for row, side in compiling if side != "eager"]
    session.side_by_side("corpus:fill_cache", jobs, alone=1)
    for row in rows:
        try:
            moved = session.worker.call("corpus:bytes_moved", row, *where)
        except ProbeError as error:
            yield ResultLine(row.name, {KL: Measurement(failure=f"no reference: {error}")}, 1)
            continue
        sides = {
            side: session.measure("corpus:checked_time", row, side, *where, session.seconds)
            for side in (*row.spellings, *peers(row))
        }
        if session.device == "cpu":
            sides |= _timed_again(row, sides, where[1], session)
        rivals = {peer: sides[peer] for peer in peers(row)}
        for kernel in row.spellings:
            usual = EVERYDAY_OF_BEST_PEER if row.set == EVERYDAY else OF_BEST_PEER
            target = FAST_OF_BEST_PEER if kernel.endswith(FAST) else usual
            own = {KL: sides[kernel]} | rivals
            yield ResultLine(f"{row.set}/{kernel}", own, target, moved=moved, is_ranked=True)


def tuning(session: Session) -> Iterator[ResultLine]:
    """A search lasts as long as `SEARCH_TIMINGS` timings of another section."""
    rows, where = _chosen(session)
    jobs = [(row, *where, SEARCH_TIMINGS * session.seconds) for row in rows]
    count = max(session.threads - 2, 1) if session.device == "cuda" else 1
    for row, found in zip(rows, session.outcomes("tuning:search", jobs, count), strict=True):
        if isinstance(found, ProbeError):
            yield ResultLine(row.name, {KL: Measurement(failure=str(found))}, 1)
        else:
            before, after, lines = found
            sides = {KL: Measurement(before), "tuned": Measurement(after)}
            yield ResultLine(" ".join([row.name, *lines]), sides, 1 / MOST_GAIN, is_ranked=True)


def _chosen(session: Session) -> tuple[list[CorpusRow], tuple[str, str]]:
    """The wanted rows, then their device and scale."""
    sets = tuple(name for name in SETS if session.held_out or name != HELD_OUT)
    rows = [row for row in session.worker.call("corpus:rows", sets) if session.wants(row.name)]
    return rows, (session.device, session.device if session.shrink == 1 else "small")


def _timed_again(
    row: CorpusRow, sides: dict[str, Measurement], scale: str, session: Session
) -> dict[str, Measurement]:
    """The spellings, and the peers that are in the race."""
    costs = {side: each.cost for side, each in sides.items() if each.cost and not each.failure}
    best = min((cost for side, cost in costs.items() if side in row.peers), default=0)
    close = [
        side for side, cost in costs.items() if side in row.spellings or cost < IN_THE_RACE * best
    ]
    try:
        again = session.worker.call("corpus:time_in_turns", row, close, scale, session.seconds / 2)
    except ProbeError as error:
        return dict.fromkeys(close, Measurement(failure=str(error)))
    return {side: replace(sides[side], cost=min(costs[side], cost)) for side, cost in again.items()}


def summary(lines: list[ResultLine]) -> Iterator[str]:
    """For each part, its figures. Of a kernel's spellings only the first counts in the means."""
    parts: dict[str, list[ResultLine]] = defaultdict(list)
    for line in lines:
        name = line.name.partition("/")[0]
        parts[name if name in (EVERYDAY, HELD_OUT) else "corpus"].append(line)
    for part, own in sorted(parts.items()):
        first = (line for line in own if SPELLING not in line.name)
        if ratios := [line.ratio for line in first if line.ratio is not None]:
            met = sum(ratio >= OF_BEST_PEER for ratio in ratios)
            yield (
                f"{part}, over {len(ratios)} kernels: a geometric mean of "
                f"{geometric_mean(ratios):.2f} times the best peer (target {MEAN_LEAD}); "
                f"{met / len(ratios):.0%} at {OF_BEST_PEER} or more "
                f"(target {SHARE_THAT_MEETS:.0%}); "
                f"{sum(ratio < LEAST_OF_BEST_PEER for ratio in ratios)} under "
                f"{LEAST_OF_BEST_PEER} (target 0)."
            )
        if spreads := _spreads(own):
            apart = [f"{name} {spread:.1f}" for name, spread in spreads if spread > MOST_SPREAD]
            exceptions = f" Not {', '.join(apart)}." if apart else ""
            yield (
                f"{part}: the spellings of {len(spreads) - len(apart)} of {len(spreads)} kernels "
                f"are within {MOST_SPREAD} times of each other.{exceptions}"
            )


def _spreads(lines: list[ResultLine]) -> list[tuple[str, float]]:
    """For each kernel with several spellings, its slowest over its fastest. The widest first."""
    costs: dict[str, list[float]] = defaultdict(list)
    for line in lines:
        if KL in line.costs and not line.name.endswith(FAST):
            costs[line.name.partition(SPELLING)[0]].append(line.costs[KL])
    spreads = ((name, max(each) / min(each)) for name, each in costs.items() if len(each) > 1)
    return sorted(spreads, key=lambda each: -each[1])
