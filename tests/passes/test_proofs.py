"""Ownership, zero fill and in-place proofs against brute force, on random loop nests."""

import itertools
from collections import defaultdict

from ir.chance import randomized
from ir.recording import Recorder

from klc.compiler.abi.variant import AliasRefusedError
from klc.compiler.passes.in_place import merge_aliases
from klc.compiler.passes.zero_fill import fill_with_zeros
from klc.lang.analysis.rules import enforce
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.interpreter import FailedCheckError
from klc.lang.ir.ops import Access, Bounds, Clear, KernelIR, Opcode, Store
from klc.lang.ir.poly import ONE, Poly
from klc.lang.ir.values import TRUE, Buffer, Dimension, Role, constant
from klc.lang.source import Source, Span

SPAN = Span(Source("nest.kl", " "), 0, 1)
M, N = Dimension("M"), Dimension("N")
m, n = Poly.of(M), Poly.of(N)
SIZES = [{"M": a, "N": b} for a, b in itertools.product([0, 1, 2, 3], [0, 1, 2, 3, 5])]


class Nest:
    """Writes random loops that read `source` and write `target` at mostly regular subscripts."""

    def __init__(self, rng, source, target):
        self.rng, self.source, self.target = rng, source, target
        self.builder = Builder()
        self.patterns = {}

    def subscript(self, axes):
        rng, total, span = self.rng, Poly.of(0), ONE
        for index, extent in rng.sample(axes, rng.choice([len(axes), rng.randint(0, len(axes))])):
            stride = rng.choice([span] * 6 + [span * 2, span + 1, span - 1, n, ONE])
            total += stride * rng.choice([index] * 6 + [extent - 1 - index, index // 2, index % 2])
            span = stride * extent
        return total

    def access(self, buffer, axes):
        pattern = self.patterns.get(tuple(axes))
        if pattern is None or self.rng.random() < 0.2:
            pattern = self.patterns[tuple(axes)] = [self.subscript(axes) for _ in buffer.shape]
        index = tuple(subscript + self.rng.choice([0] * 5 + [1, 1, 2, n]) for subscript in pattern)
        return index, Access(SPAN, (Bounds(buffer.name, index, buffer.shape),))

    def loop(self, axes, construct=None):
        choices = [m, n, n, n, n - 1, n // 2, Poly.of(2), *(index + 1 for index, _ in axes)]
        extents = tuple(self.rng.choices(choices, k=self.rng.choice([1, 1, 2])))
        if construct or self.rng.random() < 0.6:
            with self.builder.forall(extents, SPAN, construct=construct) as indices:
                self.statements([*axes, *zip(map(Poly.of, indices), extents, strict=True)])
        else:
            with self.builder.loop(extents[0]) as index:
                self.statements([*axes, (Poly.of(index), extents[0])])

    def statements(self, axes):
        rng, builder = self.rng, self.builder
        for _ in range(rng.choice([1, 1, 2])):
            kind = rng.random()
            if kind < 0.2 and len(axes) < 3:
                self.loop(axes)
            elif kind < 0.35:
                sides = rng.choice(axes)[0], rng.choice([1, n - 1, rng.choice(axes)[0]])
                condition = builder.relate(rng.choice([Opcode.LT, Opcode.EQ, Opcode.LE]), *sides)
                other = rng.choice([lambda: None, lambda: self.assign(axes)])
                builder.branch(condition, lambda: self.assign(axes), other)
            else:
                self.assign(axes)

    def assign(self, axes):
        value = constant(Elem.I64, 1000)
        if self.rng.random() < (0.4 if self.source is self.target else 1):
            loaded = self.builder.load(self.source, *self.access(self.source, axes))
            value = self.builder.compute(Opcode.ADD, value, loaded)
        index, access = self.access(self.target, axes)
        inside = TRUE
        if self.rng.random() < 0.3:
            inside = self.builder.relate(Opcode.IN_RANGE, index[0], self.target.shape[0])
        store = Store(self.target, index, value, access)
        self.builder.branch(inside, lambda: self.builder.emit(store))

    def kernel(self):
        parameters = (self.source,) if self.source is not self.target else ()
        return KernelIR("nest", (M, N), parameters, (self.target,), tuple(self.builder.ops), SPAN)


def tensor(name, shape, role=Role.RESULT):
    return Buffer(name, Elem.I64, tuple(map(Poly.of, shape)), role, SPAN)


def accesses(kernel, sizes, backwards=False):
    """What the kernel touches, in order, given tensors with room for anything."""
    interpreter = Recorder(backwards)
    interpreter.define([M, N], [sizes["M"], sizes["N"]])
    for each in kernel.parameters + kernel.results:
        interpreter.provide(each, ())
        interpreter.run([Clear(each)])
    try:
        interpreter.run(kernel.body)
    except FailedCheckError:
        return []
    return interpreter.log


@randomized(10)
def test_a_loop_that_is_accepted_has_no_race(rng):
    for _ in range(10):
        y = tensor("y", [1000] * rng.choice([1, 1, 2]))
        nest = Nest(rng, y, y)
        nest.loop([], "elementwise")
        kernel = nest.kernel()
        if enforce(kernel)[1]:
            continue
        for sizes in SIZES:
            visitors, written = defaultdict(set), set()
            for op, at, iterations in accesses(kernel, sizes):
                visitors[at].add(iterations[kernel.body[-1]])
                written |= {at} if isinstance(op, Store) else set()
            assert all(len(visitors[at]) == 1 for at in written)


@randomized(20)
def test_a_dropped_fill_leaves_no_element_unset(rng):
    for _ in range(25):
        y = tensor("y", rng.choices([n, n, m, 2 * n, m * n, n + 1, 2], k=rng.choice([1, 1, 1, 2])))
        nest = Nest(rng, y, y)
        for _ in range(rng.choice([1, 2])):
            nest.loop([])
        kernel = nest.kernel()
        cleared = KernelIR("nest", (M, N), (), (y,), (Clear(y), *kernel.body), SPAN)
        if len(fill_with_zeros(cleared).body) > len(kernel.body):
            continue
        for sizes in SIZES:
            try:
                expected = Recorder().call(cleared, sizes, None)
            except FailedCheckError:
                continue
            assert Recorder().call(kernel, sizes, None) == expected


@randomized(10)
def test_a_merged_result_is_never_read_as_the_parameter(rng):
    for _ in range(10):
        x, y = tensor("x", [1000], Role.INPUT), tensor("y", [1000])
        nest = Nest(rng, x, y)
        nest.loop([])
        kernel = nest.kernel()
        try:
            merge_aliases(kernel, {"y": ("x",)})
        except AliasRefusedError:
            continue
        for sizes in SIZES:
            for backwards in False, True:
                written = set()
                for op, at, _ in accesses(kernel, sizes, backwards):
                    assert isinstance(op, Store) or at not in written
                    written |= {at} if isinstance(op, Store) else set()
