"""Runs one program on one device, and says how that differs from what NumPy makes of it."""

import contextlib
import functools
import itertools
import random
import re
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import numpy as np

import klc
from fuzz.arrays import FILLER, contiguous, draw_layout
from fuzz.draw import draw_case
from fuzz.elements import bits
from klc.compiler import pipeline


class Outcome(NamedTuple):
    kind: str
    detail: str = ""

    @property
    def is_failure(self):
        return self.kind not in ("agreed", "passed", "stopped", "compiled", "refused", "timed out")


class _NeedsOtherCode(BaseException):
    pass


class Trial:
    """Compiles for the first of a case's programs, and calls that code at the others' sizes too.

    A compiled module does the same: it runs code wherever that is right, even if it is not tuned.
    """

    refusals = ("lane-tile-size",)
    """Only the compiler can say whether a lane must hold a tensor."""

    def __init__(self, case):
        self.case = case
        self.calls = [Call(program, number) for number, program in enumerate(case)]
        self._source = str(case[0])
        self._kernel = None

    @classmethod
    def draw(cls, chance, longest):
        return cls(draw_case(chance, longest))

    def run(self, device):
        plan, plans = pipeline.plan, []

        def plan_once(*arguments):
            if plans:
                raise _NeedsOtherCode
            plans.append(replace(plan(*arguments), prefers=()))
            return plans[0]

        try:
            self._kernel = self._kernel or klc.compile(self._source).main
            with mock.patch.object(pipeline, "plan", plan_once):
                for call in self.calls:
                    with contextlib.suppress(_NeedsOtherCode):
                        if (outcome := self._check(call, device)).is_failure:
                            return outcome._replace(detail=f"call {call.number}, {outcome.detail}")
        except klc.CompileError as error:
            code = next(each.code for each in error.diagnostics if each.severity == "error")
            return Outcome("refused" if code in self.refusals else code, str(error))
        except klc.Error as error:
            return Outcome(type(error).__name__, str(error))
        return outcome

    def _check(self, call, device):
        return call.compare(self._kernel, device)

    def __str__(self):
        """The source, after comments that say how it is called."""
        return "".join(map(str, self.calls)) + self._source


class RecklessTrial(Trial):
    """Strips what keeps subscripts in range. A check may then fail, but no access may stray."""

    refusals = (*Trial.refusals, "index-out-of-range", "negative-index")

    def __init__(self, case):
        super().__init__(case)
        unwrapped = re.sub(r" % ([MNKB])\)", r" % (\1 + 2) - 1)", self._source)
        modes = r"(?:clamped|unchecked|padded)\((\w+)(?:, \w+\(1\))?\)"
        self._source = re.sub(modes, r"\1", unwrapped)

    def _check(self, call, device):
        return call.contain(self._kernel, device)


class Call:
    def __init__(self, program, number):
        self.program, self.number = program, number
        self.layouts = {each: self._layout(each) for each in program.parameters}

    def __str__(self):
        sizes = ", ".join(f"{extent} = {extent.size}" for extent in self.program.dimensions)
        lines = [f"call {self.number}: {sizes}; *B is {self.program.batch}"]
        lines += [f"  {each.variable}: {layout}" for each, layout in self.layouts.items() if layout]
        return "".join(f"# {line}\n" for line in lines)

    @functools.cached_property
    def expected(self):
        return self.program.evaluate()

    def _layout(self, parameter):
        """None for a scalar argument, and for a result that klc is to allocate."""
        chance = random.Random(parameter.seed + (self.number % 3 == 2))
        spare = (len(self.program.batch) - 1) * parameter.is_batched
        rank = len(parameter.variable.shape) + spare
        if chance.random() < 0.4 if parameter.is_result else rank == 0:
            return None
        layout = draw_layout(chance, rank, bits(parameter.variable.elem) // 8)
        if self.program.is_plain and chance.random() < 0.9:
            layout = contiguous(rank, layout.at_start)
        steps = (
            0 if max(axis - spare, 0) == parameter.repeated_axis else step
            for axis, step in enumerate(layout.steps)
        )
        return replace(layout, steps=tuple(steps))

    def compare(self, kernel, device):
        given, placed = self._arguments()
        arrays = {each: array for each, (array, _) in placed.items()}
        overwritten = self._invoke(kernel, device, given, arrays)
        for parameter, array in arrays.items():
            wanted = given[parameter] if parameter.role == "in" else self.expected[parameter]
            if parameter is not overwritten and (wrong := _difference(array, wanted)):
                return Outcome("wrong", f"{parameter.variable}: {wrong}")
        return _spill(placed) or Outcome("agreed")

    def contain(self, kernel, device):
        given, placed = self._arguments()
        try:
            self._invoke(kernel, device, given, {each: placed[each][0] for each in placed})
        except klc.KernelError:
            return _spill(placed) or Outcome("stopped")
        return _spill(placed) or Outcome("passed")

    def _arguments(self):
        """Each parameter's values, and for most an array of them with the bytes that it lies in."""
        given = {each: _disguised(each, self.program.argument(each)) for each in self.layouts}
        layouts = self.layouts.items()
        return given, {each: layout.place(given[each]) for each, layout in layouts if layout}

    def _invoke(self, kernel, device, given, arrays):
        """Puts the results in `arrays`. Gives the input, if any, that took one in place."""
        results = [each for each in given if each.is_result]
        arguments = [arrays.get(each, given[each][()]) for each in given if not each.is_result]

        def call(outputs):
            out = tuple(map(outputs.get, results))
            returned = kernel(
                *arguments, out=out[0] if len(out) == 1 else out or None, device=device
            )
            arrays.update(
                zip(results, [returned] if len(out) == 1 else returned or (), strict=True)
            )

        for result, source in itertools.product(results, list(arrays)):
            if _may_share(result, source):
                try:
                    call(arrays | {result: arrays[source]})
                    return source
                except klc.ArgumentError as error:
                    if "after writing over it" not in str(error):
                        raise
                    break
        return call(arrays)


def _spill(placed):
    for parameter, (array, memory) in placed.items():
        array.view(f"u{array.itemsize}")[...] = int.from_bytes([FILLER] * array.itemsize)
        if (memory != FILLER).any():
            return Outcome("spill", f"a gap in {parameter.variable} was written")
    return None


def _may_share(result, source):
    alike = replace(source.variable, name=result.variable.name) == result.variable
    return alike and source.role == "in" and source.repeated_axis is None and source.seed % 3 == 0


def _disguised(parameter, values):
    """Results start as zeros whatever `out=` held, and any byte but zero is true."""
    if parameter.role == "in" and values.dtype == bool and values.ndim:
        return (values.view(np.uint8) * np.uint8(parameter.seed % 255 + 1)).view(bool)
    return np.full_like(values, 77) if parameter.is_result else values


def _difference(got, wanted):
    """Bit for bit, except that every NaN is the same."""
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"{got.dtype}{got.shape} is not {wanted.dtype}{wanted.shape}"
    word = f"u{got.itemsize}"
    with np.errstate(invalid="ignore"):
        differs = (got.view(word) != wanted.view(word)) & ((got == got) | (wanted == wanted))
    if not differs.any():
        return None
    at = tuple(np.argwhere(differs)[0].tolist())
    return f"{differs.sum()} of {got.size} differ; at {at}, {got[at]} is not {wanted[at]}"
