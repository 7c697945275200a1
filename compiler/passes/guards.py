"""Keeps a scalar that can fail from failing unless it is needed. It prepares for `fuse`.

A scalar here is a read, or a loop or branch that only computes. Nothing moves, so a later write to
its source does not matter. Each is treated in one of three ways:

- It is needed whenever it could fail, and stays as it is.
- It is needed just when some loops are not empty, as in `w + x[0]`, and gets that condition.
- Otherwise it becomes the body of a `Generate` with no axes, a *region*. `speculate` computes a
  region where it stands, and reports its failure where the value is used.

Afterwards any other read that runs is needed, if the lazy element that holds it is.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

from klc.compiler.passes.needs import Need, NonEmpty, all_positive, find_needs
from klc.lang.analysis.places import axes, enter
from klc.lang.ir.builder import Builder
from klc.lang.ir.facts import Facts
from klc.lang.ir.ops import (
    Access,
    Block,
    Call,
    Check,
    Compute,
    Declare,
    Element,
    Generate,
    Get,
    If,
    Load,
    Op,
    Set,
)
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import (
    assigned_cells,
    defined_in,
    definitions,
    operands,
    state,
    walk,
    with_blocks,
)
from klc.lang.ir.values import TRUE, Lazy, Value, constant
from klc.lang.source import Span


@dataclass
class Risks:
    fallible: dict[Lazy, NonEmpty] = field(default_factory=dict)
    """The tensors that have an element which may fail, each with what then holds."""
    regions: set[Lazy] = field(default_factory=set)


def guard_scalars(block: Block, span: Span) -> tuple[Block, Risks]:
    """The guarded block, and what in it can fail. `span` is the kernel's."""
    guarder = _Guarder(block, span)
    if any(isinstance(op, Check) or _has_doubtful_access(op) for op in walk(block)):
        block, _ = guarder.block(block)
    return block, guarder.risks


def _has_doubtful_access(op: Op) -> bool:
    access = getattr(op, "access", None)
    return isinstance(access, Access) and bool(access.bounds or access.unchecked)


def _common(*failures: NonEmpty | None) -> NonEmpty | None:
    """What holds when any of them happens. None stands for one that cannot."""
    possible = [each for each in failures if each is not None]
    return frozenset.intersection(*possible) if possible else None


class _Guarder:
    def __init__(self, root: Block, span: Span) -> None:
        self.risks = Risks()
        self._root, self._span = root, span
        self._facts = Facts()
        self._later = defined_in(root)
        """The values that are not defined yet."""
        self._tainted: set[object] = set()
        """The values and cells that may come from a region which failed."""

    @cached_property
    def _needs(self) -> dict[Op, Need]:
        return find_needs(self._root)

    def block(self, block: Block) -> tuple[Block, NonEmpty | None]:
        """The guarded block, and what holds if it fails: None if it cannot."""
        ops: list[Op] = []
        failure = None
        for original in block:
            op, its_failure = self._visit(original)
            if isinstance(op, Generate):
                ops.append(op)
                if its_failure is not None:
                    self.risks.fallible[op.tensor] = its_failure
                continue
            is_scalar = op.nested or isinstance(op, Load | Element)
            if its_failure is not None and is_scalar:
                ops += self._guarded(op, self._needs[original], its_failure)
            else:
                ops.append(op)
                if isinstance(op, Compute | Call | Get | Declare | Set) and its_failure is not None:
                    self._tainted.add(op.cell if isinstance(op, Declare | Set) else op.result)
            self._later.difference_update(definitions(op))
            failure = _common(failure, its_failure)
        return tuple(ops), failure

    def _visit(self, op: Op) -> tuple[Op, NonEmpty | None]:
        """`op` with its blocks guarded, and what holds if it fails or passes a failure on."""
        if op.nested:
            self._later.difference_update(definitions(op))
        inner = [self.block(each) for each in enter(self._facts, op)]
        failure = _common(*(its_failure for _, its_failure in inner))
        if isinstance(op, Element):
            failure = self.risks.fallible.get(op.tensor)
        if self._may_fail_itself(op):
            failure = frozenset()
        if failure is not None and (isinstance(op, Generate) or not self._is_tainted(op)):
            failure |= frozenset(axes(op).values())
        return with_blocks(op, [each for each, _ in inner]), failure

    def _may_fail_itself(self, op: Op) -> bool:
        if isinstance(op, Check) or self._is_tainted(op):
            return True
        access = getattr(op, "access", None)
        return isinstance(access, Access) and (
            access.unchecked or not all(map(self._facts.in_bounds, access.bounds))
        )

    def _is_tainted(self, op: Op) -> bool:
        return bool(self._tainted) and not self._tainted.isdisjoint((*operands(op), *state(op)))

    def _guarded(self, op: Op, need: Need, failure: NonEmpty) -> Block:
        guard = need.guard(lambda extent: extent in failure or self._facts.at_most(1, extent))
        if guard is None or not all(map(self._is_known, guard)):
            return self._in_region(op)
        return _under(guard, op) if guard else (op,)

    def _is_known(self, extent: Poly) -> bool:
        return not any(each in self._later or each in self._tainted for each in extent.values())

    def _in_region(self, op: Op) -> Block:
        if isinstance(op, Load | Element):
            value, span = Value(op.result.elem), op.access.span
            region = Lazy("", value.elem, ())
            self._tainted.add(op.result)
            ops: Block = (
                Generate(region, (), (replace(op, result=value),), value, span),
                Element(op.result, region, (), Access(span)),
            )
        else:
            region = Lazy("", TRUE.elem, ())
            self._tainted.update(assigned_cells((op,)))
            ops = (Generate(region, (), (op,), TRUE, self._span),)
        self.risks.regions.add(region)
        return ops


def _under(guard: NonEmpty, op: Op) -> Block:
    """`op`, run only if `guard` holds. Otherwise a read gives 0."""
    builder = Builder()
    condition = all_positive(builder, guard)
    if not isinstance(op, Load | Element):
        return *builder.ops, If(condition, (op,))
    value = Value(op.result.elem)
    cell = builder.declare(constant(value.elem, 0))
    read = replace(op, result=value), Set(cell, value)
    return *builder.ops, If(condition, read), Get(op.result, cell)
