"""Runs one program on one device, and says how that differs from what NumPy makes of it."""

import random
from typing import NamedTuple

import numpy as np

import klc
from fuzz.arrays import FILLER, draw_layout
from fuzz.elements import bits

_DOCUMENTED_REFUSALS = {"lane-tile-size"}
"""Whether a lane must hold a tensor is for the compiler to say, so the generator cannot tell."""


class Outcome(NamedTuple):
    kind: str
    """`agreed`, `compiled`, `refused`, or the kind of failure."""
    detail: str = ""

    @property
    def is_failure(self):
        return self.kind not in ("agreed", "compiled", "refused")


class Trial:
    def __init__(self, program):
        self.program = program
        self.values = program.evaluate()
        self._kernel = None

    def run(self, device):
        try:
            self._kernel = self._kernel or klc.compile(str(self.program)).main
            return self._compare(device)
        except klc.CompileError as error:
            code = next(each.code for each in error.diagnostics if each.severity == "error")
            return Outcome("refused" if code in _DOCUMENTED_REFUSALS else code, str(error))
        except klc.Error as error:
            return Outcome(type(error).__name__, str(error))

    def _compare(self, device):
        placed = {
            parameter: layout.place(_disguised(parameter, self.values[parameter][0]))
            for parameter in self.values
            if (layout := _layout(self.program, parameter))
        }
        arrays = {parameter: array for parameter, (array, _) in placed.items()}
        results = [parameter for parameter in self.values if parameter.is_result]
        arguments = [
            arrays.get(parameter, before[()])
            for parameter, (before, _) in self.values.items()
            if not parameter.is_result
        ]
        out = tuple(map(arrays.get, results))
        returned = self._kernel(
            *arguments, out=out[0] if len(out) == 1 else out or None, device=device
        )
        arrays.update(
            zip(results, [returned] if len(results) == 1 else returned or (), strict=True)
        )
        for parameter, array in arrays.items():
            if parameter.role != "in" and (wrong := _difference(array, self.values[parameter][1])):
                return Outcome("wrong", f"{parameter.variable}: {wrong}")
        for parameter, (array, memory) in placed.items():
            if parameter.role == "in" and _difference(array, self.values[parameter][0]):
                return Outcome("spill", f"the input {parameter.variable} changed")
            array.view(f"u{array.itemsize}")[...] = int.from_bytes([FILLER] * array.itemsize)
            if (memory != FILLER).any():
                return Outcome(
                    "spill", f"bytes between the elements of {parameter.variable} changed"
                )
        return Outcome("agreed")


def described(program):
    """The source of `program`, after comments that say how it is called."""
    sizes = ", ".join(f"{extent} = {extent.size}" for extent in program.dimensions)
    layouts = [f"# {each.variable}: {_layout(program, each)}" for each in program.parameters]
    return "\n".join([f"# {sizes}; *B is {program.batch}", *layouts, str(program)])


def _layout(program, parameter):
    """None for a scalar argument, and for a result that klc is to allocate."""
    chance, variable = random.Random(parameter.seed), parameter.variable
    rank = len(variable.shape) + (len(program.batch) - 1) * parameter.is_batched
    if chance.random() < 0.4 if parameter.is_result else rank == 0:
        return None
    return draw_layout(chance, rank, bits(variable.elem) // 8)


def _disguised(parameter, values):
    """Results must start as zeros whatever `out=` held."""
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
