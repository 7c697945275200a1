"""Runs lane IR for many workers in step, under a mask of those that are active.

A value is an array of shape (lanes, workers). Either extent is 1 where the value does not vary.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from klc.compiler.lane import ops as lane
from klc.compiler.llvm.printing import FLOAT_CONVERSIONS
from klc.lang.elements import Elem
from klc.lang.ir import ops
from klc.lang.ir.arithmetic import Array, encode, evaluate
from klc.lang.ir.values import Cell, Value

_STANDARD_OUTPUT = 1


class FaultError(Exception):
    """The plan did something that a GPU leaves undefined."""


class CheckFailedError(Exception):
    """A worker reached a `Fail`. Outputs are now unspecified, so no more of its launch need run."""

    def __init__(self, record: tuple[int, ...]) -> None:
        super().__init__(record)
        self.record = record


def uniform(number: float, elem: Elem = Elem.I64) -> Array:
    return encode([number], elem).reshape(1, 1)


class Interpreter:
    def __init__(self, workers: int) -> None:
        self.workers = workers
        self.active: Array = np.ones(workers, bool)
        self.values: dict[Value, Array] = {}
        self._cells: dict[Cell, Array] = {}

    def operand(self, value: Value) -> Array:
        if value not in self.values:
            if value.constant is None:
                raise FaultError(f"{value!r} is used where it is not defined")
            self.values[value] = uniform(value.constant, value.elem)
        return self.values[value]

    def spread(self, value: Value, lanes: int = 1) -> Array:
        """The operand, with a column for each worker and at least `lanes` rows."""
        array, shape = self.operand(value), (max(lanes, value.lanes), self.workers)
        return array if array.shape == shape else np.full(shape, array)

    def scalars(self, value: Value) -> Array:
        """One for each active worker."""
        found: Array = self.spread(value)[0, self.active]
        return found

    def block(self, block: ops.Block) -> None:
        for op in block:
            self.statement(op)

    def statement(self, op: ops.Op) -> None:
        match op:
            case ops.Compute():
                args = [self.operand(arg) for arg in op.args]
                self.values[op.result] = evaluate(op.opcode, args, op.args[0].elem, op.result.elem)
            case ops.Declare():
                self._cells[op.cell] = self.operand(op.initial)
            case ops.Set():
                new, old = self.operand(op.value), self._cells[op.cell]
                self._cells[op.cell] = new if self.active.all() else np.where(self.active, new, old)
            case ops.Get():
                self.values[op.result] = self._cells[op.cell]
            case ops.If():
                condition = self.operand(op.condition)
                for side, block in (condition, op.then), (~condition, op.otherwise):
                    with self._diverging():
                        if block and self._keep(side):
                            self.block(block)
            case ops.For():
                self._for(op)
            case ops.While():
                with self._diverging():
                    self.block(op.head)
                    while self._keep(self.operand(op.condition)):
                        self.block(op.body)
                        self.block(op.head)
            case ops.Print():
                self._print(op)
            case lane.Permute():
                self.values[op.result] = self._permute(op)
            case lane.Pick():
                self.values[op.result] = self._pick(op)
            case lane.Vote():
                self.values[op.result] = self._vote(op)
            case lane.Fail():
                raise CheckFailedError((op.site.key, *(int(self.scalars(v)[0]) for v in op.values)))
            case lane.Poll():
                pass  # A failure has already ended the launch.
            case _:
                raise FaultError(f"{type(op).__name__} cannot run here")

    @contextmanager
    def _diverging(self) -> Iterator[None]:
        """Workers that drop out of the block join again after it."""
        before = self.active
        yield
        self.active = before

    def _keep(self, condition: Array) -> bool:
        """Drops the workers for which `condition` is false. Says whether any are left."""
        self.active = self.active & condition[0]
        return bool(self.active.any())

    def _for(self, op: ops.For) -> None:
        index, count = uniform(0), self.operand(op.count)
        with self._diverging():
            while self._keep((index < count) & (op.running is None or self._cells[op.running])):
                self.values[op.index] = index
                self.block(op.body)
                index = index + 1

    def _permute(self, op: lane.Permute) -> Array:
        sources = [self.operand(source) for source in op.sources]
        rows = [
            array[k % len(array)]
            for source, array in zip(op.sources, sources, strict=True)
            for k in range(source.lanes)
        ]
        return np.stack(np.broadcast_arrays(*(rows[k] for k in op.pattern)))

    def _pick(self, op: lane.Pick) -> Array:
        vector, lanes = self.spread(op.vector), self.spread(op.lane)
        if op.vector.lanes > 1 and ((lanes < 0) | (lanes >= len(vector)))[:, self.active].any():
            raise FaultError("a Pick's lane is out of range")
        return np.take_along_axis(vector, lanes % len(vector), axis=0)

    def _vote(self, op: lane.Vote) -> Array:
        mask = self.spread(op.mask)
        if op.kind == "bits":
            places = np.arange(len(mask), dtype=np.uint64)[:, None]
            return np.asarray((mask << places).sum(axis=0, keepdims=True))
        return np.asarray((np.any if op.kind == "any" else np.all)(mask, axis=0, keepdims=True))

    def _print(self, op: ops.Print) -> None:
        count = int(self.active.sum())
        columns = [
            [part] * count
            if isinstance(part, str)
            else [_spelled(number, part.elem) for number in self.scalars(part).tolist()]
            for part in op.parts
        ]
        text = "".join(piece for line in zip(*columns, strict=True) for piece in line)
        with os.fdopen(_STANDARD_OUTPUT, "wb", closefd=False) as output:
            output.write(text.encode())


def _spelled(number: float, elem: Elem) -> str:
    return FLOAT_CONVERSIONS[elem] % number if elem.is_float else str(number).lower()
