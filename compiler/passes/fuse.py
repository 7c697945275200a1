"""Computes each lazy tensor where its elements are taken, or else stores it first.

`storage` makes that choice. An element is computed once in each block, however often it is taken.
The only `Generate`s left are those whose checks must wait for a use, which are for `speculate`.
Some of them assign cells, so dead code cannot be removed in between.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from klc.compiler.passes.guards import guard_scalars
from klc.compiler.passes.margins import without_margins
from klc.compiler.passes.needs import NonEmpty, all_positive
from klc.compiler.passes.storage import StoragePlan, choose_storage
from klc.lang.ir.ops import Access, Allocate, Declare, Element, Generate, Get, KernelIR, Op, Store
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains, find
from klc.lang.ir.values import Buffer, Lazy, Role, Value


def fuse(kernel: KernelIR) -> KernelIR:
    body, risks = guard_scalars(kernel.body, kernel.span)
    if not contains(body, Generate):
        return replace(kernel, body=body)
    body, plan = choose_storage(body, risks)
    return _Fuser(plan).kernel(replace(kernel, body=body))


class _Fuser(Rewriter):
    def __init__(self, plan: StoragePlan) -> None:
        super().__init__()
        self._stored, self._margins = plan.stored, plan.margins
        self._definitions: dict[Lazy, Generate] = {}
        self._snapshots: dict[Get, Generate] = {}
        """Reads of outer cells, each with the tensor at whose definition it is made."""

    def inline(self, block: Iterable[Op]) -> None:
        # An explicit stack, since a chain of `let`s can be thousands long.
        stack = [iter(block)]
        while stack:
            match op := next(stack[-1], None):
                case None:
                    stack.pop()
                case Element():
                    stack.append(self._take(op))
                case Generate() if op.tensor not in self._stored:
                    self._define(op)
                case Generate() if (guard := self._stored[op.tensor]) is not None:
                    self._store(op, guard)
                case Generate():
                    self.copy(without_margins(op, self._margins))
                case _ if op not in self._snapshots:
                    self.copy(op)

    def _store(self, op: Generate, guard: NonEmpty) -> None:
        builder, shape = self.builder, self.mapped(op.tensor.shape)
        buffer = Buffer(op.tensor.name, op.tensor.elem, shape, Role.LOCAL, op.span)
        names, clobbers = [index.name for index in op.indices], self.clobbers(op.body)

        def fill() -> None:
            with builder.forall(shape, op.span, names, label=op.label, clobbers=clobbers) as at:
                self.bind(op.indices, at)
                value = self.evaluate(op.body, op.value)
                builder.emit(Store(buffer, tuple(map(Poly.of, at)), value, Access(op.span)))

        builder.emit(Allocate(buffer))
        builder.branch(all_positive(builder, guard), fill)
        self.replacements[op.tensor] = buffer

    def _define(self, op: Generate) -> None:
        self._definitions[op.tensor] = op
        self.replacements[op.tensor] = replace(op.tensor, shape=self.mapped(op.tensor.shape))
        own = {declare.cell for declare in find(op.body, Declare)}
        for get in find(op.body, Get):
            if get.cell not in own and self._snapshots.setdefault(get, op) is op:
                self.copy(get)

    def _take(self, op: Element) -> Iterator[Op]:
        """Gives the operations that compute the element, and then binds its value."""
        builder = self.builder
        source, index, access = self.mapped((op.tensor, op.index, op.access))
        builder.check_bounds(access)
        computed: list[Value] = builder.remember(("element", source, index), list)
        if not computed and op.tensor in self._stored:
            computed.append(builder.load(source, index, replace(access, bounds=())))
        elif not computed:
            definition = self._definitions[op.tensor]
            for subscript, extent in zip(index, source.shape, strict=True):
                if not builder.facts.in_range(subscript, extent):
                    builder.facts.assume_index(subscript, extent)
            self.bind(definition.indices, index)
            yield from definition.body
            computed.append(self.mapped(definition.value))
        self.replacements[op.result] = computed[0]
