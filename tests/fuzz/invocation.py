"""One call of a random program: where its arrays lie, and what they must hold afterwards."""

import contextlib
import functools
import itertools
import random
from dataclasses import replace

import numpy as np

import klc
from fuzz.arrays import FILLER, contiguous, draw_layout
from fuzz.comparison import difference
from fuzz.elements import bits
from fuzz.outcome import Outcome


class Invocation:
    def __init__(self, program, number, is_packed=False):
        self.program, self.number, self._is_packed = program, number, is_packed
        self.name = f"call {number}" + " with contiguous arrays" * is_packed
        self.layouts = {each: self._layout(each) for each in program.parameters}

    def __str__(self):
        sizes = ", ".join(f"{extent} = {extent.size}" for extent in self.program.dimensions)
        lines = [f"{self.name}: {sizes}; *B is {self.program.batch}"]
        for each, layout in self.layouts.items():
            first = self.program.argument(each).reshape(-1)[:4].tolist()
            starts = "" if each.is_result else f", starts {first}"
            lines.append(f"  {each.variable}: {layout or 'no array is passed'}{starts}")
        return "".join(f"# {line}\n" for line in lines)

    @functools.cached_property
    def expected(self):
        return self.program.evaluate()

    def _layout(self, parameter):
        """None for a scalar argument, and for a result that the kernel is to allocate."""
        chance = random.Random(parameter.seed + (self.number % 3 == 2))
        spare = (len(self.program.batch) - 1) * parameter.is_batched
        rank = len(parameter.variable.shape) + spare
        is_allocated = parameter.is_result and chance.random() < 0.4 and not self.program.rounds
        if is_allocated or not (rank or parameter.is_result):
            return None
        if self._is_packed:
            return contiguous(rank)
        layout = draw_layout(chance, rank, _size(parameter))
        if self.program.is_plain and chance.random() < 0.9:
            layout = contiguous(rank, layout.at_start)
        steps = (
            0 if max(axis - spare, 0) == parameter.repeated_axis else step
            for axis, step in enumerate(layout.steps)
        )
        return replace(layout, steps=tuple(steps))

    def compare(self, kernel, twin):
        """Every array must hold what NumPy says, and every gap in one what it held before.

        Where NumPy gives only a bound, `twin` must give the same bits as `kernel`.
        """
        given, placed = self._arguments(self.layouts)
        arrays = {each: array for each, (array, _) in placed.items()}
        overwritten = self._invoke(kernel, given, arrays)
        for parameter, array in arrays.items():
            wanted = given[parameter] if parameter.role == "in" else self.expected[parameter]
            if parameter is not overwritten and (wrong := difference(array, wanted)):
                return Outcome("wrong", f"{parameter.variable}: {wrong}")
        unsteady = self._repeat(twin, arrays) if self.program.rounds else None
        return unsteady or _spill(placed) or Outcome("agreed")

    def _repeat(self, kernel, before):
        """A sum that rounds has the same bits at other addresses, and on more threads."""
        layouts = {
            each: layout and layout.moved(_size(each) * (1 if each.is_result else each.seed % 3))
            for each, layout in self.layouts.items()
        }
        given, placed = self._arguments(layouts)
        arrays = {each: array for each, (array, _) in placed.items()}
        with _more_threads(kernel):
            self._invoke(kernel, given, arrays)
        for parameter in (each for each in arrays if each.is_result):
            if wrong := difference(arrays[parameter], before[parameter]):
                return Outcome("irreproducible", f"moved, {parameter.variable}: {wrong}")
        return None

    def contain(self, kernel):
        """Any result will do, and so will a failed check, if no gap was written."""
        given, placed = self._arguments(self.layouts)
        try:
            self._invoke(kernel, given, {each: placed[each][0] for each in placed})
        except klc.KernelError:
            return _spill(placed) or Outcome("stopped")
        return _spill(placed) or Outcome("passed")

    def _arguments(self, layouts):
        """Each parameter's values, and for most an array of them with the bytes that it lies in."""
        given = {each: _disguised(each, self.program.argument(each)) for each in layouts}
        return given, {each: at.place(given[each]) for each, at in layouts.items() if at}

    def _invoke(self, kernel, given, arrays):
        """Puts the results in `arrays`. Gives the input, if any, that took one in place."""
        results = [each for each in given if each.is_result]
        arguments = [arrays.get(each, given[each][()]) for each in given if not each.is_result]

        def call(outputs):
            out = [outputs.get(each) for each in results]
            if not kernel.allocates:
                out = [outputs.get(each, given[each]) for each in results]
            arrays.update(zip(results, kernel(arguments, out), strict=True))

        sources = list(arrays) if kernel.works_in_place and not self.program.rounds else ()
        for result, source in itertools.product(results, sources):
            if _may_share(result, source):
                try:
                    call(arrays | {result: arrays[source]})
                    return source
                except klc.ArgumentError as error:
                    if "after writing over it" not in str(error):
                        raise
                    break
        return call(arrays)


def _size(parameter):
    return bits(parameter.variable.elem) // 8


@contextlib.contextmanager
def _more_threads(kernel):
    usual = klc.get_num_threads()
    kernel.set_num_threads(usual + 2)
    try:
        yield
    finally:
        kernel.set_num_threads(usual)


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
