"""Estimates how often each operation runs in one call, from the sizes of that call.

Each loop's index stands for a sample of its values, so one walk counts a triangular loop or a
branch on an index too. Counts are exact where no extent or condition depends on an index.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from klc.compiler.abi.slots import Slots
from klc.compiler.passes.cost import UNKNOWN_TRIPS
from klc.lang.analysis.places import axes
from klc.lang.ir.arithmetic import Array, encode, evaluate
from klc.lang.ir.ops import Accumulate, Block, Compute, For, If, KernelIR, Op, While
from klc.lang.ir.poly import Atom, Poly, Quotient
from klc.lang.ir.traverse import blocks, walk
from klc.lang.ir.values import Value

_SAMPLES = 1 << 14


class RunCount(NamedTuple):
    times: float
    is_guess: bool
    """Data decides it. Such a branch counts as taken, and such a loop as `UNKNOWN_TRIPS` long."""


class RunCounts(dict[Op, RunCount]):
    def __init__(self, body: Block, inputs: Mapping[Value, float]) -> None:
        self._random = np.random.default_rng(0)
        self._samples = {value: encode([number], value.elem) for value, number in inputs.items()}
        self._count(body, np.ones(1), is_guess=False)

    def average(self, poly: Poly) -> float | None:
        """None if data decides it."""
        samples = self._of_poly(poly)
        return None if samples is None else float(samples.mean())

    def _count(self, block: Block, weights: Array, is_guess: bool) -> None:
        count = RunCount(float(weights.mean()), is_guess)
        for op in block:
            self[op] = count
            if isinstance(op, Compute) and not op.args[0].elem.is_float:
                self._compute(op)
            for side, inner in enumerate(blocks(op)):
                trips, is_known = self._enter(op, side)
                self._count(inner, weights * trips, is_guess or not is_known)

    def _compute(self, op: Compute) -> None:
        args = [samples for arg in op.args if (samples := self._of_atom(arg)) is not None]
        if len(args) == len(op.args):
            self._samples[op.result] = evaluate(op.opcode, args, op.args[0].elem, op.result.elem)

    def _enter(self, op: Op, side: int) -> tuple[Array, bool]:
        """How often a block of `op` runs for each run of `op`, and whether that is known."""
        trips = np.ones(1)
        if isinstance(op, While):
            return trips * UNKNOWN_TRIPS, False
        if isinstance(op, If):
            condition = self._of_atom(op.condition)
            return (trips, False) if condition is None else (condition != bool(side), True)
        is_known = not (isinstance(op, For) and op.running)
        for index, extent in axes(op).items():
            if (lengths := self._of_poly(extent)) is None:
                trips, is_known = trips * UNKNOWN_TRIPS, False
            else:
                shares = (
                    self._random.permutation(_SAMPLES) + self._random.random(_SAMPLES)
                ) / _SAMPLES
                self._samples[index] = (shares * lengths).astype(np.int64)
                trips = trips * lengths.clip(0)
        return trips, is_known

    def _of_poly(self, poly: Poly) -> Array | None:
        total = np.zeros(1, np.int64)
        for monomial, scale in poly.terms.items():
            factors = [each for atom in monomial if (each := self._of_atom(atom)) is not None]
            if len(factors) < len(monomial):
                return None
            total = total + math.prod(factors, start=np.array([scale]).astype(np.int64))
        return total

    def _of_atom(self, atom: Atom) -> Array | None:
        if isinstance(atom, Quotient):
            above, below = self._of_poly(atom.numerator), self._of_poly(atom.denominator)
            return None if above is None or below is None else above // np.where(below, below, 1)
        if atom.constant is not None:
            return encode([atom.constant], atom.elem)
        return self._samples.get(atom)


def counts_for(kernel: KernelIR, example: Slots) -> RunCounts:
    scalars = (each for each in (*kernel.dimensions, *kernel.parameters) if isinstance(each, Value))
    return RunCounts(kernel.body, {v: example[v.name] for v in scalars if v.name in example})


def product_operations(kernel: KernelIR, example: Slots) -> int | None:
    """The multiplications and additions that the source's `@` ask for. None if data decides."""
    counts = counts_for(kernel, example)
    terms = [counts[op] for op in walk(kernel.body) if isinstance(op, Accumulate) and op.factors]
    return None if any(each.is_guess for each in terms) else round(2 * sum(t.times for t in terms))
