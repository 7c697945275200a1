"""Compares the gradient of a random program with differences of the program's own results.

Every float becomes `f64`, so that a small step is not lost in rounding.
"""

import re

import numpy as np

import klc
from fuzz.outcome import Outcome
from fuzz.trial import Trial

_STEP = 2.0**-22
_TOLERANCE = 1e-5
_LARGEST = 1e5
"""A larger result gets no seed: its rounding would swamp the differences."""
_MOST_ELEMENTS = 20_000


class GradientTrial(Trial):
    refusals = (*Trial.refusals, "not-differentiable")

    @classmethod
    def draw(cls, chance, longest, themes, steered=0):
        """Draws until a program has floats to take and to give."""
        while True:
            trial = super().draw(chance, longest, themes, steered=0)
            program = trial.case[0]
            roles = {each.role for each in program.parameters if "f" in each.variable.elem}
            is_small = np.prod([each.size for each in program.dimensions]) <= _MOST_ELEMENTS
            if is_small and roles & {"in", "mut"} and roles - {"in"}:
                return trial

    def __init__(self, case, steering):
        super().__init__(case, steering)
        self.calls, self._program = self.calls[:1], case[0]
        self._source = re.sub(r"\b(?:b?f16|f32|f8e\dm\d)\b", "f64", self._source + self._wrapper())

    def _wrapper(self):
        """A kernel that changes no argument, but gives the changed values as results."""
        parameters = self._program.parameters
        taken = [each for each in parameters if not each.is_result]
        given = [each for each in parameters if each.is_result]
        changed = [each for each in taken if each.role == "mut"]
        header = [str(each).removeprefix("mut ") for each in taken]
        results = [re.sub(r"atomic\[(\w+)\]", r"\1", str(each)) for each in given]
        results += [str(each).replace("mut ", "new_") for each in changed]
        lines = [f"new_{each.variable} = {each.variable}" for each in changed]
        arguments = ", ".join(f"{'new_' * (each in changed)}{each.variable}" for each in taken)
        targets = ", ".join(str(each.variable) for each in given)
        lines.append(f"({targets}) = " * bool(given) + f"main({arguments})")
        body = "".join(f"    {line}\n" for line in lines)
        return f"\nkernel pure({', '.join(header)}) -> ({', '.join(results)}) {{\n{body}}}\n"

    def turns(self, route):
        return int(route == "kl")

    def _run(self, device, _route):
        try:
            forward = klc.compile(self._source).pure
        except klc.CompileError:
            return Outcome("uncovered")  # It needed its types, as a `bitcast` does.
        random, arguments = np.random.default_rng(0), {}
        for each in (each for each in self._program.parameters if not each.is_result):
            values = np.asarray(self._program.argument(each))
            is_float = "f" in each.variable.elem
            arguments[each.variable.name] = (
                random.uniform(-2, 2, values.shape) if is_float else values
            )[()]
        wrt = [name for name, each in arguments.items() if each.dtype.kind == "f"]
        backward = forward.gradient(wrt)

        def results(**moved):
            found = _as_list(forward(**arguments | moved))
            return [each for each in found if each.dtype.kind == "f"]

        with np.errstate(all="ignore"):
            here = results()
            if not all((abs(each) < _LARGEST).all() for each in here):
                return Outcome("rough")
            seeds = [random.uniform(-1, 1, each.shape) for each in here]
            gradients = _as_list(backward(*seeds, **arguments, device=device))
            for name, gradient in zip(wrt, gradients, strict=True):
                direction = random.uniform(-1, 1, gradient.shape)
                slopes = [
                    _slope(seeds, here, results(**{name: arguments[name] + step * direction}), step)
                    for step in (_STEP, -_STEP)
                ]
                terms = gradient * direction
                noise = sum(abs(each).sum() for each in here) * 2.0**-48 / _STEP
                allowed = _TOLERANCE * (1 + np.nansum(abs(terms))) + noise
                if not abs(slopes[0] - slopes[1]) <= allowed:
                    return Outcome("rough")
                if not abs(terms.sum() - np.mean(slopes)) <= allowed:
                    return Outcome("wrong", f"d_{name}: {terms.sum()} is not {np.mean(slopes)}")
        return Outcome("agreed")


def _as_list(results):
    return list(map(np.asarray, results if isinstance(results, tuple) else [results]))


def _slope(seeds, before, after, step):
    return (
        sum((seed * (b - a)).sum() for seed, a, b in zip(seeds, before, after, strict=True)) / step
    )
