"""Runs statements in order. Each function here says whether control can reach what follows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import assert_never

from klc.lang.check.model import attributes, jumps
from klc.lang.check.model.context import Context, escaped
from klc.lang.check.model.items import Scalar
from klc.lang.check.model.wording import source_text
from klc.lang.check.walk import (
    assignments,
    bodies,
    calls,
    conditions,
    expressions,
    functions,
    loops,
    schedules,
    unrolling,
    variables,
)
from klc.lang.diagnostics import Diagnostic, Label
from klc.lang.syntax import ast

_Statement = ast.Stmt | ast.Block


def block(cx: Context, node: ast.Block | None) -> bool:
    """Checks a block, in a scope of its own."""
    with cx.scope():
        return _sequence(cx, node.statements if node else ())


def _sequence(cx: Context, steps: Sequence[_Statement]) -> bool:
    region = cx.frame.regions[-1]
    at_tail = region.at_tail
    try:
        for place, step in enumerate(steps, 1):
            has_rest = place < len(steps)
            region.at_tail = at_tail and not has_rest
            flagged_before = region.flagged_jumps
            if isinstance(step, ast.If):
                condition = conditions.condition_or_unknown(cx, step.condition)
                sides: list[list[_Statement]] = [
                    [step.then],
                    [step.otherwise] if step.otherwise else [],
                ]
                leaving = [jumps.always_jumps(side) for side in (step.then, step.otherwise)]
                if has_rest and not condition.is_static and leaving.count(True) == 1:
                    # In the side that stays, the rest needs no flag and keeps the facts.
                    sides[leaving.index(False)] += steps[place:]
                    region.at_tail = at_tail
                    return _branch(cx, condition, sides, step.condition)
                continues = _branch(cx, condition, sides, step.condition)
            else:
                continues = _statement(cx, step)
            if not continues:
                return False
            if has_rest and region.going and region.flagged_jumps > flagged_before:
                region.at_tail = at_tail
                return _unless_jumped(cx, region, steps[place:], step)
        return True
    finally:
        region.at_tail = at_tail


def _branch(
    cx: Context, condition: Scalar, sides: Sequence[Sequence[_Statement]], at: ast.Node
) -> bool:
    outcomes = []

    def run(steps: Sequence[_Statement]) -> None:
        with cx.scope():
            outcomes.append(_sequence(cx, steps))

    cx.branch(condition, lambda: run(sides[0]), lambda: run(sides[1]), at)
    return any(outcomes)


def _unless_jumped(
    cx: Context, region: jumps.JumpRegion, rest: Sequence[_Statement], cause: _Statement
) -> bool:
    assert region.going is not None
    at = cause.condition if isinstance(cause, ast.If | ast.While) else cause
    going = Scalar(cx.builder.get(region.going, cx.site(at)))
    outcomes = []
    cx.branch(going, lambda: outcomes.append(_sequence(cx, rest)), lambda: None, at)
    return any(outcomes)


def _statement(cx: Context, node: _Statement) -> bool:
    with cx.recovering(*_declared_by(node)):
        match node:
            case ast.Function():
                functions.declare(cx, node)
            case ast.Let():
                variables.declare(cx, node)
            case ast.Assign():
                assignments.assign(cx, node)
            case ast.Return():
                bodies.give_result(cx, node)
                return False
            case ast.Break() | ast.Continue():
                jumps.take(cx, node)
                return False
            case ast.Block():
                return block(cx, node)
            case ast.If():
                return _sequence(cx, [node])
            case ast.CallStatement():
                _call(cx, node.call)
            case ast.While():
                return loops.while_loop(cx, node)
            case ast.For():
                loops.for_loop(cx, node)
            case ast.ParallelLoop():
                loops.parallel_loop(cx, node)
            case ast.Assert():
                _assert(cx, node)
            case ast.Attributed(ast.Attribute(ast.Name("unroll"))):
                unrolling.unrolled(cx, node)
            case ast.Attributed(ast.Attribute(ast.Name("schedule"))):
                schedules.record(cx, node)
                return _statement(cx, node.statement)
            case ast.Attributed():
                with cx.moved(label=attributes.trace_label(cx, node.attribute)):
                    return _statement(cx, node.statement)
            case ast.Invalid():
                cx.frame.has_faults = True
                for name in node.binds:
                    cx.bind(name, None, "refused")
            case _:
                assert_never(node)
    return True


def _declared_by(node: _Statement) -> list[ast.Node]:
    if isinstance(node, ast.Function):
        return [node.name]
    return [node.pattern] if isinstance(node, ast.Let) else []


def _call(cx: Context, node: ast.Call) -> None:
    if expressions.value(cx, node) is not None and not calls.may_write(cx, node):
        hint = "nothing changes in place: assign the result, or write `let _ = ...` to drop it"
        message, labels = "the result of this call is not used", (Label(node.span),)
        cx.warnings.append(Diagnostic("unused-value", message, labels, hint, "warning"))


def _assert(cx: Context, node: ast.Assert) -> None:
    holds = conditions.condition(cx, node.condition, "to assert every element, write `all(...)`")
    reason = node.message.value if node.message else f"`{source_text(node.condition)}` is false"
    cx.check(holds.value, f"assertion failed: {escaped(reason)}", node)
