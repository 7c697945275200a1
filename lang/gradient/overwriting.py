"""Tells which statements can be reversed without clearing the adjoint of what they write."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from klc.lang.analysis.places import axes
from klc.lang.gradient.activity import Activity
from klc.lang.ir.facts import Facts
from klc.lang.ir.ops import Accessor, Block, For, If, Load, Op, Store, While
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import blocks, defined_in
from klc.lang.ir.values import Buffer

_MAX_WRITES = 32
"""Each is compared with every other."""


class _Overwrite(NamedTuple):
    op: Accessor
    path: tuple[tuple[Op, int], ...]
    """The operations around it, each with the number of the block that it is in."""


def fresh_writers(block: Block, buffer: Buffer, activity: Activity, facts: Facts) -> set[Op]:
    """The operations of `block` that neither read `buffer` nor hide an active value in it."""
    fresh: set[Op] = set()
    earlier: list[_Overwrite] = []
    for op in block:
        sites = list(_sites(op, buffer, ()))
        is_fresh = not any(isinstance(site.op, Load) for site in sites)
        for site in sites:
            if isinstance(site.op, Load):
                continue
            is_fresh = (
                is_fresh
                and len(earlier) < _MAX_WRITES
                and not _repeats(site)
                and not any(_hides(site, other, facts) for other in earlier)
            )
            # In a loop, even a write that stands first can hide a later one.
            is_looped = any(isinstance(each, For | While) for each, _ in site.path)
            if is_looped or not isinstance(site.op, Store) or site.op.value in activity:
                earlier.append(site)
        if is_fresh:
            fresh.add(op)
    return fresh


def _sites(op: Op, buffer: Buffer, path: tuple[tuple[Op, int], ...]) -> Iterator[_Overwrite]:
    if isinstance(op, Accessor) and op.buffer is buffer:
        yield _Overwrite(op, path)
    for side, block in enumerate(blocks(op)):
        for each in block:
            yield from _sites(each, buffer, (*path, (op, side)))


def _repeats(site: _Overwrite) -> bool:
    """Whether a sequential loop may make a store hit one element twice."""

    def advances(loop: For, subscript: Poly) -> bool:
        slope, rest = subscript.split(loop.index)
        return bool(slope.constant) and defined_in((loop,)).isdisjoint(rest.values())

    return isinstance(site.op, Store) and any(
        isinstance(loop, While) or not any(advances(loop, each) for each in site.op.index)
        for loop, _ in site.path
        if isinstance(loop, For | While)
    )


def _hides(later: _Overwrite, earlier: _Overwrite, facts: Facts) -> bool:
    """Two iterations of a parallel loop never meet, so its indices are the same for both."""
    shared = [
        (a, i != j) for (a, i), (b, j) in zip(later.path, earlier.path, strict=False) if a is b
    ]
    if any(isinstance(op, For | While) for op, _ in shared):
        return isinstance(later.op, Store) or isinstance(earlier.op, Store)
    if not isinstance(later.op, Store) or any(isinstance(op, If) and apart for op, apart in shared):
        return False
    with facts.scope():
        for op, _ in later.path + earlier.path:
            for index, extent in axes(op).items():
                facts.assume_index(Poly.of(index), extent)
        pairs = zip(later.op.index, earlier.op.index, strict=True)
        return not any(facts.at_most(a + 1, b) or facts.at_most(b + 1, a) for a, b in pairs)
