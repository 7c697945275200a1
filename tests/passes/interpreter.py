"""Runs tensor IR by the letter of `klc.lang.ir.ops`, to compare a kernel before and after passes.

Memory starts unset, so a read that no write precedes raises `KeyError`, as does any access out of
range that no check guards.
"""

import itertools

from ir.integers import MEANINGS, exact

from klc.lang.elements import Elem
from klc.lang.ir import ops
from klc.lang.ir.arithmetic import fold_constants
from klc.lang.ir.traverse import split_preamble, walk
from klc.lang.ir.values import Buffer, Role


class CheckFailedError(Exception):
    pass


def points(extents):
    return list(itertools.product(*map(range, extents)))


class Numbers(dict):
    def __missing__(self, value):
        if value.constant is None:
            raise KeyError(value)
        return value.constant


class Interpreter:
    def __init__(self, backwards=False):
        self.backwards = backwards
        self.state = Numbers()
        self.log = []
        """For each access to a buffer: the operation, its index, and the state of the loops."""
        self.iterations = {}

    def call(self, kernel, dimensions, contents):
        """`contents(name, index)` gives the inputs. Returns each writable tensor by name."""
        self.state.update(
            {dimension: dimensions[dimension.name] for dimension in kernel.dimensions}
        )
        buffers = [each for each in kernel.parameters if isinstance(each, Buffer)]
        for scalar in set(kernel.parameters) - set(buffers):
            self.state[scalar] = scalar.elem.constant(contents(scalar.name, ()))
        self.run(split_preamble(kernel)[0])
        for each in buffers:
            indices = points(self.numbers(each.shape))
            self.state[each] = {at: each.elem.constant(contents(each.name, at)) for at in indices}
        self.state.update({result: {} for result in kernel.results})
        self.run(kernel.body)
        tensors = [*buffers, *kernel.results]
        return {each.name: self.state[each] for each in tensors if not each.is_read_only}

    def numbers(self, polys):
        return tuple(exact(poly, self.state) for poly in polys)

    def inside(self, index, shape):
        return all(0 <= at < n for at, n in zip(*map(self.numbers, (index, shape)), strict=True))

    def place(self, op, tensor):
        if not all(self.inside(bounds.index, bounds.shape) for bounds in op.access.bounds):
            raise CheckFailedError
        if not self.inside(op.index, tensor.shape):
            raise KeyError(f"an unchecked access to {tensor.name}")
        at = self.numbers(op.index)
        if isinstance(tensor, Buffer):
            self.log.append((op, at, dict(self.iterations)))
            if tensor.role is Role.TABLE:
                indices = points(self.numbers(tensor.shape))
                self.state[tensor] = dict(zip(indices, tensor.contents, strict=True))
        return self.state[tensor], at

    def combine(self, operator, left, right):
        self.state.update(zip(operator.left + operator.right, [*left, *right], strict=True))
        self.run(operator.body)
        return [self.state[result] for result in operator.results]

    def run(self, block):
        for op in block:
            self.step(op)

    def step(self, op):
        state = self.state
        match op:
            case ops.Compute():
                args, source = [state[arg] for arg in op.args], op.args[0].elem
                if op.opcode in MEANINGS and (source is Elem.I64 or op.opcode is ops.Opcode.SELECT):
                    state[op.result] = MEANINGS[op.opcode](*args)
                else:
                    state[op.result] = fold_constants(op.opcode, args, source, op.result.elem)
            case ops.Declare(initial=value) | ops.Set(value=value):
                state[op.cell] = state[value]
            case ops.Get():
                state[op.result] = state[op.cell]
            case ops.Allocate():
                state[op.buffer] = {}
            case ops.Clear():
                indices = points(self.numbers(op.buffer.shape))
                state[op.buffer] = dict.fromkeys(indices, op.buffer.elem.constant(0))
            case ops.Load(buffer=tensor) | ops.Element(tensor=tensor):
                memory, at = self.place(op, tensor)
                if isinstance(memory[at], CheckFailedError):
                    raise memory[at]
                state[op.result] = memory[at]
            case ops.Store():
                memory, at = self.place(op, op.buffer)
                memory[at] = state[op.value]
            case ops.AccumulateAt():
                memory, at = self.place(op, op.buffer)
                [memory[at]] = self.combine(op.operator, [memory[at]], [state[op.value]])
            case ops.Accumulate():
                left, right = ([state[each] for each in side] for side in (op.cells, op.values))
                state.update(zip(op.cells, self.combine(op.operator, left, right), strict=True))
            case ops.Prefix():
                before = state[op]
                state[op] = self.combine(op.operator, before, [state[v] for v in op.values])
                state.update(zip(op.results, before if op.exclusive else state[op], strict=True))
            case ops.Generate():
                shape = self.numbers(op.tensor.shape)
                state[op.tensor] = {at: self.element(op, at) for at in points(shape)}
            case ops.If():
                self.run(op.then if state[op.condition] else op.otherwise)
            case ops.For():
                for number in range(state[op.count]):
                    state[op.index] = number
                    if op.running is None or state[op.running]:
                        self.run(op.body)
            case ops.While():
                while self.run(op.head) or state[op.condition]:
                    self.run(op.body)
            case ops.Forall():
                self.forall(op)
            case ops.Check() | ops.Assume():
                if not state[op.condition]:
                    raise CheckFailedError
            case _:
                raise NotImplementedError(op)

    def element(self, op, at):
        """A failure is kept, and counts only if the element is taken."""
        self.state.update(zip(op.indices, at, strict=True))
        try:
            self.run(op.body)
        except CheckFailedError as failure:
            return failure
        return self.state[op.value]

    def forall(self, op):
        is_ordered = False
        for each in op.body:
            if isinstance(each, ops.Prefix):
                self.state[each] = [self.state[v] for v in each.seed or each.operator.identity]
            is_ordered |= isinstance(each, ops.Prefix)
        is_ordered |= any(isinstance(each, ops.Accumulate) for each in walk(op.body))
        indices = points(self.numbers(op.extents))
        for at in reversed(indices) if self.backwards and not is_ordered else indices:
            self.state.update(zip(op.indices, at, strict=True))
            self.iterations[op] = at
            self.run(op.body)
        self.iterations.pop(op, None)
