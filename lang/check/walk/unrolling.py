"""`@unroll`: the body of a `for` is checked once for each index, which is then a constant."""

from __future__ import annotations

import itertools
import math

from klc.lang.check.model import attributes, jumps, limits, patterns
from klc.lang.check.model.context import Context
from klc.lang.check.model.items import Scalar, leaves
from klc.lang.check.walk import constants, domains, statements
from klc.lang.elements import Elem
from klc.lang.ir.values import FALSE, TRUE, Cell, constant
from klc.lang.syntax import ast

_BOUND = "a bound of an unrolled loop"


def unrolled(cx: Context, node: ast.Attributed) -> None:
    attributes.require_no_arguments(cx, node.attribute)
    if not isinstance(loop := node.statement, ast.For):
        raise cx.error("bad-attribute", "`@unroll` belongs directly above a `for`", node.attribute)
    _iterate(cx, loop, jumps.running_flag(cx, loop.body))


def _iterate(cx: Context, loop: ast.For, running: Cell | None) -> None:
    head, rest = domains.independent_axes(cx, loop)
    ranges = _ranges(cx, head.domain)
    names = patterns.per_axis(cx, head.pattern, len(ranges), head.domain)
    count = math.prod(max(-((each.start - each.stop) // each.step), 0) for each in ranges)
    cx.unrolled_size += count * sum(1 for _ in ast.walk(loop.body))
    if cx.unrolled_size > limits.INLINED_EXPRESSIONS:
        message = f"unrolling here takes more than {limits.INLINED_EXPRESSIONS:,} expressions"
        raise cx.limit(message, "take `@unroll` off the longest loop")

    def iteration() -> None:
        if rest:
            _iterate(cx, rest, running)
        else:
            with jumps.region(cx, loop, running):
                statements.block(cx, loop.body)

    faults = len(cx.diagnostics)
    for point in itertools.product(*ranges) if count else ():
        goes_on = cx.builder.get(running, cx.site(loop.domain)) if running else TRUE
        if goes_on is FALSE or len(cx.diagnostics) > faults:
            break
        with cx.scope():
            for name, number in zip(names, point, strict=True):
                assert isinstance(name, ast.Name)
                cx.bind(name, Scalar(constant(Elem.I64, number), is_static=True), "index")
            cx.branch(Scalar(goes_on), iteration, lambda: None, loop.domain)


def _ranges(cx: Context, domain: ast.Expr) -> list[range]:
    found = []
    for part in domain.items if isinstance(domain, ast.Tuple) else (domain,):
        if isinstance(part, ast.Range):
            start, stop = (constants.integer(cx, end, _BOUND) for end in (part.start, part.stop))
            step = constants.integer(cx, part.step, _BOUND) if part.step else 1
            if step == 0:
                raise cx.error("bad-domain", "the step of this range is 0", part.step or part)
            found.append(range(start, stop, step))
        else:
            extents = leaves(constants.value(cx, part, _BOUND))
            found += (range(constants.as_integer(cx, each, _BOUND, part)) for each in extents)
    return found
