"""Runs tensor IR one operation after another, by the letter of `ops`.

The checker finds the values of constants with it, and tests compare a kernel before and after
the passes. Iterations run in order, and a reduction keeps that order but groups its terms.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

from klc.lang.elements import Elem, Number, exact_key
from klc.lang.ir import ops
from klc.lang.ir.arithmetic import fold_constants
from klc.lang.ir.ops import PLANE, Accessor, Block, Index, Op, Opcode, Operator
from klc.lang.ir.planes import across_plane
from klc.lang.ir.poly import Atom, Poly
from klc.lang.ir.traverse import contains
from klc.lang.ir.values import Buffer, Cell, Lazy, Role, Value

Point = tuple[int, ...]

_RUN = 64
"""How many terms a reduction combines one after another. More would let a float sum drift."""


class UnknownValueError(Exception):
    """The code needs something that was neither given to the interpreter nor computed by it."""


class FailedCheckError(Exception):
    """A check, an assumption or the bounds of an access did not hold."""


class UndefinedAccessError(Exception):
    """An unchecked access was out of range, or an element was read before it was written."""


class StepLimitError(Exception):
    """The code ran for longer than it was allowed."""


@dataclass
class _Contents:
    """What a cell or a tensor holds. A cell has the one point `()`."""

    elements: dict[Point, Number | FailedCheckError | UndefinedAccessError]
    """A lazy tensor keeps the failure of an element, which counts only if that is taken."""
    depth: int
    """How many `Forall`s were open where it was made."""
    fill: Number | None = None


class _Reduction(NamedTuple):
    """The terms so far for one element of a buffer, or for a tuple of cells."""

    operator: Operator
    terms: list[Sequence[Number]]


_Destination = tuple[tuple[Cell | Buffer, ...], Point]


class Evaluator:
    """The state of one run: every value, cell and tensor so far."""

    def __init__(self, max_steps: float = math.inf) -> None:
        self.printed: list[str | Number] = []
        """The parts of each `Print`, in order."""
        self._steps_left = max_steps
        self._known: dict[Value | Cell | Buffer | Lazy | ops.Prefix, Any] = {}
        """A number for each value, `_Contents` for what holds state, and each scan's totals."""
        self._loops: list[dict[_Destination, _Reduction]] = []
        """For each open `Forall`, the reductions that end when it does."""

    # What goes in and what comes out

    def define(self, values: Iterable[Value], numbers: Iterable[Number]) -> None:
        self._known.update(zip(values, numbers, strict=True))

    def provide(self, buffer: Buffer, elements: Iterable[tuple[Point, Number]]) -> None:
        self._known[buffer] = _Contents(dict(elements), len(self._loops))

    def number(self, value: Value) -> Number:
        number: Number = self._find(value) if value.constant is None else value.constant
        return number

    def integer(self, poly: Poly) -> int:
        """The `i64` that a polynomial comes to."""
        terms = (factor * math.prod(map(self._atom, atoms)) for atoms, factor in poly.terms.items())
        return (sum(terms) + (1 << 63)) % (1 << 64) - (1 << 63)

    def point(self, index: Index) -> Point:
        return tuple(map(self.integer, index))

    def points(self, shape: Index) -> Iterator[Point]:
        """Each index inside `shape`, in row-major order."""
        extents = [max(extent, 0) for extent in self.point(shape)]
        self._spend(math.prod(extents))
        return itertools.product(*map(range, extents)) if all(extents) else iter(())

    def read(self, source: Cell | Buffer | Lazy, at: Point = ()) -> Number:
        if isinstance(source, Buffer) and source.role is Role.TABLE:
            place = 0
            for subscript, extent in zip(at, self.point(source.shape), strict=True):
                place = place * extent + subscript
            return source.contents[place]
        contents: _Contents = self._find(source)
        found = contents.elements.get(at, contents.fill)
        if found is None:
            raise UndefinedAccessError(
                f"{list(at)} of `{source.name}` is read before it is written"
            )
        if isinstance(found, Exception):
            raise found
        return found

    # Running

    def run(self, block: Iterable[Op]) -> None:
        self._spend(1)
        for op in block:
            self._spend(1)
            self._execute(op)

    def iterations(self, loop: ops.Forall) -> Iterator[Point]:
        """The indices of `loop`, in the order in which they run."""
        return self.points(loop.extents)

    def locate(self, op: Accessor | ops.Element) -> Point:
        """The element that an access reaches, once its bounds are checked."""
        for bounds in op.access.bounds:
            self._require_inside(bounds.name, bounds.index, bounds.shape, FailedCheckError)
        tensor = op.tensor if isinstance(op, ops.Element) else op.buffer
        return self._require_inside(tensor.name, op.index, tensor.shape, UndefinedAccessError)

    def _execute(self, op: Op) -> None:
        known, number = self._known, self.number
        match op:
            case ops.Compute(result, opcode, args):
                numbers = list(map(number, args))
                known[result] = fold_constants(opcode, numbers, args[0].elem, result.elem)
            case ops.Call(result, function, args):
                self.define(function.parameters, list(map(number, args)))
                self.run(function.body)
                known[result] = number(function.result)
            case ops.KernelCall():
                pass
            case ops.Declare():
                known[op.cell] = _Contents({(): number(op.initial)}, len(self._loops))
            case ops.Get():
                known[op.result] = self.read(op.cell)
            case ops.Set():
                self._write(op.cell, (), number(op.value))
            case ops.Load(buffer=source) | ops.Element(tensor=source):
                known[op.result] = self.read(source, self.locate(op))
            case ops.Store():
                self._write(op.buffer, self.locate(op), number(op.value))
            case ops.Allocate():
                self.provide(op.buffer, ())
            case ops.Clear():
                contents = self._find(op.buffer)
                contents.elements, contents.fill = {}, op.buffer.elem.constant(0)
            case ops.Atomic():
                self._update(op)
            case ops.Generate():
                self._generate(op)
            case ops.Forall(construct="elementwise") if contains(op.body, ops.Plane):
                self._run_planes(op)
            case ops.If() | ops.For() | ops.While() | ops.Forall():
                for block in self._blocks_run_by(op):
                    self.run(block)
            case ops.Accumulate():
                self._accumulate((op.cells, ()), op.operator, op.values)
            case ops.AccumulateAt():
                self._accumulate(((op.buffer,), self.locate(op)), op.operator, (op.value,))
            case ops.Prefix():
                before = known[op]
                known[op] = self._apply(op.operator, before, map(number, op.values))
                self.define(op.results, before if op.exclusive else known[op])
            case ops.Check():
                if not number(op.condition):
                    raise FailedCheckError(op.message.format(*map(number, op.values)))
            case ops.Assume():
                if not number(op.condition):
                    raise FailedCheckError("an assumption is false")
            case ops.Print():
                self.printed += (
                    each if isinstance(each, str) else number(each) for each in op.parts
                )
            case ops.Plane():
                # It is outside any loop that is run here, so the other lanes are unknown.
                raise UnknownValueError
            case _:
                raise NotImplementedError(f"{type(op).__name__} is no operation of tensor IR")

    def _blocks_run_by(self, op: Op) -> Iterator[Block]:
        """The blocks that a branch or a loop runs. Each must have run before the next is taken."""
        match op:
            case ops.If():
                yield op.then if self.number(op.condition) else op.otherwise
            case ops.For():
                for step in range(int(self.number(op.count))):
                    if op.running and not self.read(op.running):
                        break
                    self._known[op.index] = step
                    yield op.body
            case ops.While():
                yield op.head
                while self.number(op.condition):
                    yield op.body + op.head
            case ops.Forall():
                with self._inside(op):
                    for at in self.iterations(op):
                        self.define(op.indices, at)
                        yield op.body

    @contextmanager
    def _inside(self, loop: ops.Forall) -> Iterator[None]:
        """Starts the scan of `loop`, and afterwards finishes its reductions."""
        for op in loop.body:
            if isinstance(op, ops.Prefix):
                self._known[op] = list(map(self.number, op.seed or op.operator.identity))
        self._loops.append({})
        try:
            yield
        finally:
            finished = self._loops.pop()
        for target, reduction in finished.items():
            self._finish(target, reduction)

    def _generate(self, op: ops.Generate) -> None:
        contents = self._known[op.tensor] = _Contents({}, len(self._loops))
        for at in self.points(op.tensor.shape):
            self.define(op.indices, at)
            try:
                self.run(op.body)
                contents.elements[at] = self.number(op.value)
            except (FailedCheckError, UndefinedAccessError) as failure:
                contents.elements[at] = failure

    def _apply(
        self, operator: Operator, left: Iterable[Number], right: Iterable[Number]
    ) -> list[Number]:
        self.define(operator.parameters, [*left, *right])
        self.run(operator.body)
        return list(map(self.number, operator.results))

    def _accumulate(
        self, target: _Destination, operator: Operator, values: Sequence[Value]
    ) -> None:
        term, depth = list(map(self.number, values)), self._find(target[0][0]).depth
        if depth < len(self._loops):
            self._loops[depth].setdefault(target, _Reduction(operator, [])).terms.append(term)
        else:
            self._finish(target, _Reduction(operator, [term]))

    def _finish(self, target: _Destination, reduction: _Reduction) -> None:
        """Combines the terms into what the target holds, and rounds to its type once."""
        holders, at = target
        terms = [[self.read(holder, at) for holder in holders], *reduction.terms]
        while len(terms) > 1:
            runs = (terms[start : start + _RUN] for start in range(0, len(terms), _RUN))
            terms = [reduce(partial(self._apply, reduction.operator), run) for run in runs]
        for holder, total in zip(holders, terms[0], strict=True):
            self._write(holder, at, holder.elem.constant(total))

    def _update(self, op: ops.Atomic) -> None:
        at, args = self.locate(op), list(map(self.number, op.args))
        if op.kind == "store":
            self._write(op.buffer, at, args[0])
            return
        old = self._known[op.result] = self.read(op.buffer, at)
        self._write(op.buffer, at, _updated(op.kind, old, args, op.buffer.elem))

    # Planes

    def _run_planes(self, loop: ops.Forall) -> None:
        outer = self._known
        with self._inside(loop):
            rows = itertools.groupby(
                self.points(loop.extents), lambda at: (at[:-1], at[-1] // PLANE)
            )
            try:
                for _, plane in rows:
                    lanes = [outer | dict(zip(loop.indices, at, strict=True)) for at in plane]
                    self._run_in_step(loop.body, lanes)
            finally:
                self._known = outer

    def _run_in_step(self, block: Block, lanes: Sequence[dict[Any, Any]]) -> None:
        """Takes each lane, with its own values, as far as the next plane operation, and so on."""
        runs = [self._plane_operations(block) for _ in lanes]
        while True:
            reached, args = [], []
            for lane, run in zip(lanes, runs, strict=True):
                self._known = lane
                reached.append(op := next(run, None))
                args.append(list(map(self.number, op.args)) if op else [])
            assert len(set(reached)) == 1, "the lanes of a plane have diverged"
            if op is None:
                return
            results = across_plane(op.kind, op.result.elem, args)
            for lane, result in zip(lanes, results, strict=True):
                lane[op.result] = result

    def _plane_operations(self, block: Block) -> Iterator[ops.Plane]:
        """Runs `block` for one lane, pausing at each plane operation."""
        for op in block:
            self._spend(1)
            if isinstance(op, ops.Plane):
                yield op
            elif contains((op,), ops.Plane):
                for inner in self._blocks_run_by(op):
                    yield from self._plane_operations(inner)
            else:
                self._execute(op)

    # State

    def _find(self, thing: Value | Cell | Buffer | Lazy) -> Any:
        try:
            return self._known[thing]
        except KeyError:
            raise UnknownValueError(thing.name) from None

    def _write(self, target: Cell | Buffer, at: Point, number: Number) -> None:
        self._find(target).elements[at] = number

    def _atom(self, atom: Atom) -> int:
        if isinstance(atom, Value):
            return int(self.number(atom))
        numerator, denominator = self.point((atom.numerator, atom.denominator))
        return numerator // denominator if denominator else 0

    def _require_inside(
        self, name: str, index: Index, shape: Index, error: type[Exception]
    ) -> Point:
        at, extents = self.point(index), self.point(shape)
        if not all(0 <= subscript < n for subscript, n in zip(at, extents, strict=True)):
            raise error(f"{list(at)} is out of range for `{name}`, of shape {list(extents)}")
        return at

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise StepLimitError


def _updated(kind: ops.AtomicKind, old: Number, args: Sequence[Number], elem: Elem) -> Number:
    """What an atomic operation leaves in its element."""
    match kind:
        case "load":
            return old
        case "swap" | "store":
            return args[0]
        case "cas":
            return args[1] if exact_key(old) == exact_key(args[0]) else old
    return fold_constants(Opcode(kind), [old, *args], elem, elem)
