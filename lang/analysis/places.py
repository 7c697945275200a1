"""What the position of an operation tells the prover, for walks that do not rebuild the IR."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from klc.lang.ir.facts import Facts
from klc.lang.ir.ops import (
    Assume,
    Block,
    Check,
    For,
    Forall,
    Generate,
    If,
    Index,
    Load,
    Op,
    Store,
    While,
)
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import blocks
from klc.lang.ir.values import Value

Loop = For | While | Forall | Generate


def axes(op: Op) -> dict[Value, Poly]:
    """The extent of each index that `op` runs over."""
    match op:
        case For():
            return {op.index: Poly.of(op.count)}
        case Forall():
            return dict(zip(op.indices, op.extents, strict=True))
        case Generate():
            return dict(zip(op.indices, op.tensor.shape, strict=True))
    return {}


def enter(facts: Facts, op: Op) -> Iterator[Block]:
    """Gives each block of `op` while `facts` hold for it. Afterwards they hold for what follows."""
    if isinstance(op, Check | Assume):
        facts.assume(op.condition)
    for number, block in enumerate(blocks(op)):
        with facts.scope():
            if isinstance(op, If):
                facts.assume(op.condition, truth=number == 0)
            elif isinstance(op, While) and number == 1:
                facts.assume(op.condition)
            for index, extent in axes(op).items():
                facts.assume_index(Poly.of(index), extent)
            yield block


def is_bijection(index: Index, domain: Mapping[Value, Poly], shape: Index) -> bool:
    """Whether `index` meets each element once: its axes are those of `domain`, perhaps reversed."""
    unused = {value: extent for value, extent in domain.items() if extent != 1}
    for subscript, extent in zip(index, shape, strict=True):
        axis = subscript.atom or (extent - 1 - subscript).atom
        if extent != 1 and not (isinstance(axis, Value) and unused.pop(axis, None) == extent):
            return False
    return not unused


def is_plain_access(op: Op) -> bool:
    """Whether it is a load or a store that a variable could stand in for."""
    return isinstance(op, Load | Store) and not (op.access.unordered or op.access.cache)


def surely_differ(first: Index, second: Index) -> bool:
    return any((a - b).constant for a, b in zip(first, second, strict=True))
