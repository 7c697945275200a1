"""Where values from different branches meet: `a if c else b`, `where`, and a function's returns.

Their common type is known only once the last has been seen. So each branch leaves a marker, and
closing the join turns the markers into writes to a cell or a buffer.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from klc.lang.check.model.context import Context
from klc.lang.check.model.items import (
    Exact,
    Item,
    Operand,
    Palette,
    PaletteEntry,
    Scalar,
    ScalarOperand,
    Untyped,
    UntypedKind,
    leaves,
    nesting,
    shape_of,
    shaped_like,
)
from klc.lang.check.model.wording import described
from klc.lang.check.operands import conversions, tensors
from klc.lang.elements import Elem
from klc.lang.ir import ops
from klc.lang.ir.ops import Block, Effect, Index, Op
from klc.lang.ir.traverse import defined_in, walk_inlined
from klc.lang.ir.values import Buffer, Cell, Value, constant
from klc.lang.syntax import ast

_MOVABLE = (
    *(ops.Compute, ops.Load, ops.Element, ops.Generate),
    *(ops.If, ops.Declare, ops.Get, ops.Set, ops.KernelCall),
)


@dataclass(frozen=True, eq=False)
class _Arrival(Op):
    """Stands for the writes of `item` until its join is closed."""

    item: Item
    node: ast.Node

    effect = Effect(writes=True)


class _Phi:
    """One scalar or tensor of a join's result, given the candidates for it."""

    def __init__(self, cx: Context, candidates: Sequence[Operand], at: ast.Node) -> None:
        self.cx, self.at, self.candidates = cx, at, candidates
        self.shape = tensors.joint_shape(cx, [shape_of(each) for each in candidates], at)
        self.palette: Palette | None = None
        self.storage: Cell | Buffer
        if not self.shape and all(isinstance(each.kind, UntypedKind) for each in candidates):
            self.palette = Palette(n for each in candidates for n in _numbers(each))
            self.elem = Elem.I32
        else:
            self.elem = conversions.common(cx, [each.kind for each in candidates], at)

    def encode(self, which: int, node: ast.Node) -> Value:
        candidate, builder = self.candidates[which], self.cx.builder
        assert isinstance(candidate, ScalarOperand)
        if self.palette is None:
            return conversions.convert(self.cx, candidate, self.elem, node).value
        offset = constant(Elem.I32, sum(len(_numbers(each)) for each in self.candidates[:which]))
        if not isinstance(candidate, PaletteEntry):
            return offset
        return builder.compute(ops.Opcode.ADD, builder.cast(candidate.position, Elem.I32), offset)

    def decode(self, value: Value) -> ScalarOperand:
        return PaletteEntry(value, self.palette) if self.palette else Scalar(value)

    def declare(self) -> None:
        if self.shape:
            self.storage = tensors.allocate(self.cx, "result", self.elem, self.shape, self.at)
        else:
            self.storage = self.cx.builder.declare(constant(self.elem, 0))

    def write(self, which: int, node: ast.Node) -> None:
        if isinstance(self.storage, Cell):
            self.cx.builder.set(self.storage, self.encode(which, node), self.cx.site(node))
        else:
            target = tensors.over(self.cx, self.storage, is_writable=True)
            tensors.store(self.cx, target, self.candidates[which], node, node)

    def read(self) -> Operand:
        if isinstance(self.storage, Cell):
            return self.decode(self.cx.builder.get(self.storage, self.cx.site(self.at)))
        return tensors.over(self.cx, self.storage, is_writable=False)


def _numbers(candidate: Operand) -> Sequence[Exact]:
    assert isinstance(candidate, Untyped | PaletteEntry)
    return [candidate.number] if isinstance(candidate, Untyped) else candidate.palette.numbers


class Join:
    """Merges the values of several branches.

    It is made where the branching starts, and closed in the same block once that is over.
    """

    def __init__(self, cx: Context, at: ast.Node) -> None:
        self._cx, self._at = cx, at
        self._start = cx.builder.bookmark()
        self.arrivals: list[_Arrival] = []

    def arrive(self, item: Item, node: ast.Node) -> None:
        self.arrivals.append(_Arrival(item, node))
        self._cx.builder.emit(self.arrivals[-1])

    def close(self) -> Item:
        """The value that has arrived, by whichever branch ran."""
        cx, written = self._cx, self._cx.builder.written_since(self._start)
        certain = next((each for each in self.arrivals if written and written[-1] is each), None)
        if certain:
            cx.builder.rewrite_since(self._start, written[:-1])
        if certain and len(self.arrivals) == 1:
            return self.arrivals[0].item
        phis = [_Phi(cx, column, self._at) for column in self._columns()]
        if certain:
            which = self.arrivals.index(certain)
            for phi in phis:
                phi.declare()
                phi.write(which, self.arrivals[which].node)
        else:
            self._require_outer_shapes(phis, written)
            if len(phis) == 1 and (direct := self._without_storage(phis[0], written)):
                return shaped_like(self.arrivals[0].item, [direct])
            self._write_markers(phis, written)
        return shaped_like(self.arrivals[0].item, [phi.read() for phi in phis])

    def _columns(self) -> list[tuple[Operand, ...]]:
        first = self.arrivals[0]
        rows = []
        for arrival in self.arrivals:
            row = [leaf for leaf in leaves(arrival.item) if isinstance(leaf, Operand)]
            if nesting(arrival.item) != nesting(first.item):
                one, other = described(first.item), described(arrival.item)
                message = f"one branch gives {one}, and another {other}"
                raise self._cx.error(
                    "type-mismatch", message, arrival.node, also=[(first.node, "")]
                )
            if len(row) != len(list(leaves(arrival.item))):
                message = f"{described(arrival.item)} cannot be chosen at run time"
                raise self._cx.error("type-mismatch", message, arrival.node)
            rows.append(row)
        return list(zip(*rows, strict=True))

    def _require_outer_shapes(self, phis: Sequence[_Phi], written: Block) -> None:
        values = [v for phi in phis for extent in phi.shape for v in extent.values()]
        if values and not defined_in(written).isdisjoint(values):
            raise self._cx.error(
                "shape-mismatch",
                "the shape of this value depends on integers that are computed on the way to it",
                self._at,
                hint="compute the bounds first, and pass them in or name them with `let`",
            )

    def _without_storage(self, phi: _Phi, written: Block) -> Operand | None:
        """A select, or a lazy tensor, if all that was written is one simple `If`."""
        cx = self._cx
        match written:
            case [ops.If(condition, (*a, _Arrival()), (*b, _Arrival()))] if len(self.arrivals) == 2:
                sides = tuple(a), tuple(b)
            case _:
                return None
        if not phi.shape and not any(sides):
            cx.builder.rewrite_since(self._start, ())
            values = [phi.encode(k, arrival.node) for k, arrival in enumerate(self.arrivals)]
            return phi.decode(cx.builder.select(condition, *values))
        if phi.shape and all(map(is_movable, sides)):
            cx.builder.rewrite_since(self._start, ())
            return picked(cx, Scalar(condition), phi.candidates, sides, phi.shape, self._at)
        return None

    def _write_markers(self, phis: Sequence[_Phi], written: Block) -> None:
        cx = self._cx
        with cx.apart() as declarations:
            for phi in phis:
                phi.declare()
        writes: dict[Op, list[Op]] = {}
        for which, arrival in enumerate(self.arrivals):
            with cx.apart() as writes[arrival]:
                for phi in phis:
                    phi.write(which, arrival.node)
        cx.builder.rewrite_since(self._start, [*declarations, *_filled(written, writes)])


def _filled(block: Sequence[Op], writes: Mapping[Op, list[Op]]) -> Block:
    result: list[Op] = []
    for op in block:
        match op:
            case ops.If(then=then, otherwise=otherwise):
                result.append(
                    replace(op, then=_filled(then, writes), otherwise=_filled(otherwise, writes))
                )
            case ops.For() | ops.While():
                result.append(replace(op, body=_filled(op.body, writes)))
            case _:
                result += writes.get(op, [op])
    return tuple(result)


def either(
    cx: Context,
    condition: Scalar,
    sides: Sequence[Callable[[], Item]],
    nodes: Sequence[ast.Node],
    at: ast.Node,
) -> Item:
    """The value of the first side if `condition` holds, or else of the second."""
    join = Join(cx, at)
    cx.branch(
        condition,
        lambda: join.arrive(sides[0](), nodes[0]),
        lambda: join.arrive(sides[1](), nodes[1]),
        at.condition if isinstance(at, ast.Conditional) else at,
    )
    return join.close()


def is_movable(block: Block) -> bool:
    """Whether it is cheap and harmless to run `block` again for each element of a tensor."""
    return all(isinstance(op, _MOVABLE) for op in walk_inlined(block))


def picked(
    cx: Context,
    condition: Operand,
    candidates: Sequence[Operand],
    preludes: Sequence[Block],
    shape: Index,
    at: ast.Node,
) -> Operand:
    """Each element from one of two candidates. Only that one is read, after its prelude runs."""

    def pick(index: Index) -> ScalarOperand:
        def side(which: int) -> ScalarOperand:
            cx.builder.splice(preludes[which])
            return tensors.element(cx, candidates[which], index, at)

        test = conversions.settled(cx, tensors.element(cx, condition, index, at), at)
        result = either(cx, Scalar(test.value), (lambda: side(0), lambda: side(1)), (at, at), at)
        assert isinstance(result, ScalarOperand)
        return result

    return tensors.tabulate(cx, shape, pick, at)
