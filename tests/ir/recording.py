"""Calls a whole kernel with the interpreter of tensor IR, and records what it touches."""

from klc.lang.ir import ops
from klc.lang.ir.interpreter import Evaluator
from klc.lang.ir.traverse import contains, split_preamble
from klc.lang.ir.values import Buffer


class Recorder(Evaluator):
    def __init__(self, backwards=False):
        super().__init__()
        self.backwards = backwards
        self.log = []
        """For each access to a buffer: the operation, its index, and the state of the loops."""
        self._at = {}

    def call(self, kernel, dimensions, contents):
        """`contents(name, index)` gives the inputs. Returns each writable tensor by name."""
        self.define(kernel.dimensions, [dimensions[each.name] for each in kernel.dimensions])
        buffers = [each for each in kernel.parameters if isinstance(each, Buffer)]
        for scalar in set(kernel.parameters) - set(buffers):
            self.define([scalar], [scalar.elem.constant(contents(scalar.name, ()))])
        self.run(split_preamble(kernel)[0])
        for each in buffers:
            points = self.points(each.shape)
            self.provide(each, ((at, each.elem.constant(contents(each.name, at))) for at in points))
        for each in kernel.results:
            self.provide(each, ())
        self.run(kernel.body)
        return {
            each.name: {at: self.read(each, at) for at in self.points(each.shape)}
            for each in [*buffers, *kernel.results]
            if not each.is_read_only
        }

    def iterations(self, loop):
        points = list(super().iterations(loop))
        is_ordered = contains(loop.body, ops.Accumulate) or any(
            isinstance(op, ops.Prefix) for op in loop.body
        )
        for at in reversed(points) if self.backwards and not is_ordered else points:
            self._at[loop] = at
            yield at
        self._at.pop(loop, None)

    def locate(self, op):
        at = super().locate(op)
        if isinstance(op, ops.Accessor):
            self.log.append((op, at, dict(self._at)))
        return at
