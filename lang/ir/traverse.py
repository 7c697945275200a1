"""What any operation holds, read off its fields, so that new operations need no case here."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import TypeVar

from klc.lang.ir.ops import (
    Access,
    Accumulate,
    Assume,
    Block,
    Bounds,
    Call,
    Compute,
    Declare,
    For,
    Forall,
    Generate,
    Get,
    If,
    KernelCall,
    KernelIR,
    Load,
    Op,
    Prefix,
    Set,
    While,
)
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import Buffer, Cell, Lazy, Role, Value

Users = dict[object, list[Op]]
OpT = TypeVar("OpT", bound=Op)

_STATE = Cell, Buffer, Lazy
_SCALAR_WORK = Compute, Call, Declare, Get, Set, If, For, While, Assume


class Compound:
    """Marks a dataclass, other than an operation, whose fields may hold operands."""


def blocks(op: Op) -> tuple[Block, ...]:
    """The blocks that are nested directly in `op`."""
    names = op.nested
    return tuple(getattr(op, name) for name in names) if names else ()


def with_blocks(op: Op, inner: Sequence[Block]) -> Op:
    """`op` around other blocks, which are in the order that `blocks` gives."""
    names = op.nested
    return type(op)(**(vars(op) | dict(zip(names, inner, strict=True)))) if names else op


def keeping(block: Block, kept: Container[Op]) -> Block:
    """`block` with only the operations of `kept`, at every depth."""
    return tuple(
        with_blocks(op, [keeping(each, kept) for each in blocks(op)]) for op in block if op in kept
    )


def walk(block: Block) -> Iterator[Op]:
    """Every operation, each before those nested in it."""
    pending = list(reversed(block))
    while pending:
        op = pending.pop()
        yield op
        for inner in reversed(blocks(op)):
            pending.extend(reversed(inner))


def walk_inlined(block: Block) -> Iterator[Op]:
    """As `walk` would once each `Call` were replaced by the body of its function."""
    for op in walk(block):
        yield from walk_inlined(op.function.body) if isinstance(op, Call) else (op,)


def computes_only(block: Block) -> bool:
    """Whether it works on scalars alone, but for reading constant tables, and cannot fail."""
    return all(
        isinstance(op, _SCALAR_WORK)
        or (isinstance(op, Load) and op.buffer.role is Role.TABLE and not op.access.bounds)
        for op in walk(block)
    )


def find(block: Block, kind: type[OpT]) -> list[OpT]:
    """The operations of one kind, at any depth."""
    return [op for op in walk(block) if isinstance(op, kind)]


def contains(block: Block, *kinds: type[Op]) -> bool:
    return any(isinstance(op, kinds) for op in walk(block))


def definitions(op: Op) -> tuple[Value, ...]:
    """The values that `op` itself defines: its results, or the indices of its body."""
    match op:
        case Compute():
            return (op.result,)
        case For():
            return (op.index,)
        case Forall() | Generate():
            return op.indices
        case Prefix():
            return op.results
    result = getattr(op, "result", None)
    return () if result is None else (result,)


def operands(op: Op) -> list[Value]:
    """The values that `op` itself reads, those in its subscripts and shapes included."""
    if isinstance(op, Compute):
        return [arg for arg in op.args if arg.constant is None]
    own = definitions(op)
    return [value for value in mentions(op) if value.constant is None and value not in own]


def mentions(op: Op) -> list[Value]:
    """Every value that `op` itself names: its operands, its constants and what it defines."""
    found: list[Value] = []
    nested = op.nested
    for name, item in vars(op).items():
        if name not in nested:
            _collect(item, found)
    return found


def _collect(item: object, found: list[Value]) -> None:
    if isinstance(item, Value):
        found.append(item)
    elif isinstance(item, tuple):
        for each in item:
            _collect(each, found)
    elif isinstance(item, Poly):
        found.extend(item.values())
    elif isinstance(item, Buffer | Lazy):
        _collect(item.shape, found)
    elif isinstance(item, Access | Bounds | Compound):
        _collect(tuple(vars(item).values()), found)


def state(op: Op) -> tuple[Cell | Buffer | Lazy, ...]:
    """The cells and tensors that `op` itself names, which are what its `effect` acts on."""
    if isinstance(op, Accumulate):
        return op.cells
    if isinstance(op, KernelCall):
        return *(arg for arg in op.args if isinstance(arg, Lazy)), *op.results
    return tuple(item for item in vars(op).values() if isinstance(item, _STATE))


def users_in(block: Block) -> Users:
    """For each value, cell and tensor, the operations that mention it, once for each mention."""
    users: Users = defaultdict(list)
    for op in walk(block):
        for each in (*operands(op), *state(op)):
            users[each].append(op)
    return users


def defined_in(block: Block) -> set[Value]:
    """The values that `block` defines, at any depth."""
    return {value for op in walk(block) for value in definitions(op)}


def free_values(block: Block) -> list[Value]:
    """The values that `block` reads but does not define, in order of first use."""
    inside = defined_in(block)
    used = dict.fromkeys(value for op in walk(block) for value in operands(op))
    return [value for value in used if value not in inside]


def split_preamble(kernel: KernelIR) -> tuple[tuple[Compute, ...], Block]:
    """The operations that the shapes of parameters and results need, and the rest of the body.

    Those buffers are never copied, so a pass must keep these very operations.
    """
    pending: list[Value] = []
    _collect(kernel.parameters + kernel.results, pending)
    needed: set[Compute] = set()
    while pending:
        if (op := pending.pop().definition) and op not in needed:
            needed.add(op)
            pending += op.args
    preamble = tuple(sorted(needed, key=lambda op: op.result.age))
    return preamble, tuple(op for op in kernel.body if op not in needed)


def assigned_cells(block: Block) -> set[Cell]:
    """The cells that `block` writes, at any depth, its own included."""
    written = (each for op in walk(block) if op.effect.writes for each in state(op))
    return {each for each in written if isinstance(each, Cell)}
