"""Runs tensor IR at compile time, one operation after another, to find the value of a constant."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from klc.lang.check.model import limits
from klc.lang.elements import Number
from klc.lang.ir import ops
from klc.lang.ir.arithmetic import fold_constants
from klc.lang.ir.ops import Index, Op, Operator
from klc.lang.ir.poly import Poly, flatten
from klc.lang.ir.values import Buffer, Cell, Lazy, Role, Value

Position = tuple[int, ...]


class NotConstantError(Exception):
    """The value depends on something that only the run can know, or has an effect."""


class FailedCheckError(Exception):
    """A bounds check or an `assert` failed."""


class Evaluator:
    """Raises `OverflowError` past `limits.EVALUATION_STEPS`."""

    def __init__(self) -> None:
        self._scalars: dict[Value | Cell, Number] = {}
        self._tensors: dict[Buffer | Lazy, dict[Position, Number | FailedCheckError]] = {}
        self._prefixes: dict[Op, Sequence[Number]] = {}
        self._steps = 0

    def number(self, value: Value | Cell) -> Number:
        if isinstance(value, Value) and value.constant is not None:
            return value.constant
        if value not in self._scalars:
            raise NotConstantError
        return self._scalars[value]

    def integer(self, poly: Poly) -> int:
        return poly.substitute(lambda value: Poly.of(int(self.number(value)))).constant or 0

    def each_index(self, indices: Sequence[Value], shape: Index) -> Iterator[Position]:
        extents = [max(self.integer(extent), 0) for extent in shape]
        self._spend(math.prod(extents))
        for position in itertools.product(*map(range, extents)) if all(extents) else ():
            self._scalars.update(zip(indices, position, strict=True))
            yield position

    def run(self, block: Iterable[Op]) -> None:
        self._spend(1)
        for op in block:
            self._spend(1)
            self._execute(op)

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > limits.EVALUATION_STEPS:
            raise OverflowError

    def _execute(self, op: Op) -> None:
        scalars, number = self._scalars, self.number
        match op:
            case ops.Compute(result, opcode, args):
                scalars[result] = fold_constants(
                    opcode, list(map(number, args)), args[0].elem, result.elem
                )
            case ops.Declare(cell, value) | ops.Set(cell, value):
                scalars[cell] = number(value)
            case ops.Get(result, cell):
                scalars[result] = number(cell)
            case ops.If():
                self.run(op.then if number(op.condition) else op.otherwise)
            case ops.For():
                for step in range(int(number(op.count))):
                    scalars[op.index] = step
                    if op.running and not number(op.running):
                        break
                    self.run(op.body)
            case ops.While():
                self.run(op.head)
                while number(op.condition):
                    self.run(op.body + op.head)
            case ops.Forall():
                self._prefixes = {
                    key: held for key, held in self._prefixes.items() if key not in op.body
                }
                for _ in self.each_index(op.indices, op.extents):
                    self.run(op.body)
            case ops.Check() if not number(op.condition):
                raise FailedCheckError(op.message.format(*map(number, op.values)))
            case ops.Check() | ops.Assume():
                pass
            case ops.Accumulate(operator, cells, values):
                combined = self._apply(operator, map(number, cells), map(number, values))
                scalars.update(zip(cells, combined, strict=True))
            case ops.Prefix(results, operator, values, exclusive):
                before = self._prefixes.get(op) or list(map(number, operator.identity))
                self._prefixes[op] = self._apply(operator, before, map(number, values))
                scalars.update(
                    zip(results, before if exclusive else self._prefixes[op], strict=True)
                )
            case _:
                self._execute_on_tensor(op)

    def _execute_on_tensor(self, op: Op) -> None:
        match op:
            case ops.Allocate(buffer) | ops.Clear(buffer):
                self._tensors[buffer] = {}
            case ops.Generate():
                elements = self._tensors[op.tensor] = {}
                for position in self.each_index(op.indices, op.tensor.shape):
                    try:
                        self.run(op.body)
                        elements[position] = self.number(op.value)
                    except FailedCheckError as failure:
                        elements[position] = failure
            case ops.Load(result, source, index, access) | ops.Element(
                result, source, index, access
            ):
                self._scalars[result] = self._load(source, self._position(index, access))
            case ops.Store(buffer, index, value, access) if buffer in self._tensors:
                self._tensors[buffer][self._position(index, access)] = self.number(value)
            case _:
                raise NotConstantError

    def _position(self, index: Index, access: ops.Access) -> Position:
        for bounds in access.bounds:
            at, shape = list(map(self.integer, bounds.index)), list(map(self.integer, bounds.shape))
            if not all(0 <= i < extent for i, extent in zip(at, shape, strict=True)):
                raise FailedCheckError(
                    f"{at} is out of range for `{bounds.name}`, of shape {shape}"
                )
        return tuple(map(self.integer, index))

    def _load(self, source: Buffer | Lazy, position: Position) -> Number:
        if isinstance(source, Buffer) and source.role is Role.TABLE:
            place = self.integer(flatten(map(Poly.of, position), source.shape))
            return source.contents[place] if 0 <= place < len(source.contents) else 0
        if source not in self._tensors:
            raise NotConstantError
        found = self._tensors[source].get(position, source.elem.constant(0))
        if isinstance(found, FailedCheckError):
            raise found
        return found

    def _apply(
        self, operator: Operator, left: Iterable[Number], right: Iterable[Number]
    ) -> list[Number]:
        self._scalars.update(zip(operator.left + operator.right, [*left, *right], strict=True))
        self.run(operator.body)
        return list(map(self.number, operator.results))
