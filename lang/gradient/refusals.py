"""What has no gradient, and what to do about it."""

from __future__ import annotations

from dataclasses import replace

from klc.lang.analysis.ownership import Ownership
from klc.lang.diagnostics import Diagnostic, Label
from klc.lang.errors import CompileError
from klc.lang.gradient.activity import Activity
from klc.lang.ir import ops
from klc.lang.ir.ops import Block, Forall, Op
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import find, operands, walk
from klc.lang.source import Span

BY_HAND = "write the gradient by hand, in a kernel under `@gradient(of = ...)`"


def not_differentiable(message: str, span: Span, cure: str) -> CompileError:
    return CompileError([Diagnostic("not-differentiable", message, (Label(span),), cure)])


def require_differentiable(block: Block, activity: Activity, span: Span) -> None:
    """Refuses the active operations that have no rule. `span` is for those with no place."""
    for op in walk(block):
        match op:
            case ops.Compute(opcode=ops.Opcode.BITCAST) if op.result in activity:
                message = "a value that is being differentiated passes through `bitcast`"
                cure = "put this in a function with a `@derivative`, or `detach` the value"
                raise not_differentiable(message, op.result.site or span, cure)
            case ops.Atomic() if activity.has_adjoint(op.buffer) and (
                op.kind != "add" or op.result in activity
            ):
                message = "the only atomic operation that has a gradient is `+=`"
                cure = f"use a reduction, `detach` the value, or {BY_HAND}"
                raise not_differentiable(message, op.access.span, cure)


class _Orderer(Rewriter):
    """Subjects the unordered accesses to active buffers to the ownership rule."""

    def __init__(self, activity: Activity) -> None:
        super().__init__()
        self._activity = activity

    def visit(self, op: Op) -> None:
        if isinstance(op, ops.Load | ops.Store) and _is_unordered(op, self._activity):
            op = replace(op, access=replace(op.access, unordered=False))
        elif isinstance(op, Forall) and any(_is_unordered(e, self._activity) for e in walk((op,))):
            op = replace(op, construct=op.construct or "elementwise")
        self.copy(op)


def _is_unordered(op: Op, activity: Activity) -> bool:
    return (
        isinstance(op, ops.Load | ops.Store)
        and op.access.unordered
        and activity.has_adjoint(op.buffer)
    )


def require_ordered(block: Block, activity: Activity) -> None:
    if any(_is_unordered(op, activity) for op in walk(block)):
        orderer = _Orderer(activity)
        orderer.inline(block)
        for race in Ownership(tuple(orderer.builder.ops)).races:
            message = "these `unordered` accesses may collide, so no one can tell which value won"
            cure = f"add to an atomic tensor with `+=`, `detach` the value, or {BY_HAND}"
            raise not_differentiable(message, race.span, cure)


def require_repeatable(body: Block) -> None:
    used = {value for op in walk(body) for value in operands(op)}
    for op in find(body, ops.Atomic):
        if op.result in used:
            message = "the gradient depends on what this atomic gave, which may differ next time"
            cure = f"compute it in another kernel and pass it in, or {BY_HAND}"
            raise not_differentiable(message, op.access.span, cure)
