"""What follows `in`: extents and ranges, as a count of steps on each axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from klc.lang.check.model import patterns
from klc.lang.check.model.context import Context, RefusedError
from klc.lang.check.model.items import Item, Scalar, Tensor
from klc.lang.check.model.patterns import AxisPattern
from klc.lang.check.model.wording import extent_text, source_text
from klc.lang.check.operands import integers
from klc.lang.check.walk import expressions, names
from klc.lang.elements import Elem
from klc.lang.ir.folding import is_exact
from klc.lang.ir.ops import Assume, Index, Opcode
from klc.lang.ir.poly import ONE, ZERO, Poly
from klc.lang.ir.values import TRUE, Value, constant
from klc.lang.syntax import ast

LoopT = TypeVar("LoopT", bound=ast.For | ast.ParallelLoop)


@dataclass(frozen=True)
class Axis:
    """The indices `start + k * step`, for each `k` below `count`."""

    count: Poly
    start: Poly = ZERO
    step: Poly = ONE
    guard: Value = TRUE
    """Unless this holds there are no indices, and `count` means nothing."""
    limits: tuple[Poly, Poly] | None = None
    """The least and the greatest index, where `count` hides them from the prover."""


def independent_axes(cx: Context, loop: LoopT) -> tuple[LoopT, LoopT | None]:
    """The loop over its first axes, and the one over the rest, if those use an earlier index.

    A name that means something outside the loop keeps that meaning throughout its domain.
    """
    pattern, domain = loop.pattern, loop.domain
    if not (isinstance(pattern, ast.TuplePattern) and isinstance(domain, ast.Tuple)):
        return loop, None

    def over(axes: slice) -> LoopT:
        own = replace(pattern, items=pattern.items[axes])
        return replace(loop, pattern=own, domain=replace(domain, items=domain.items[axes]))

    earlier: set[str] = set()
    for axis, (part, extent) in enumerate(zip(pattern.items, domain.items, strict=False)):
        if any(name.name in earlier for name in patterns.names_in(extent)):
            patterns.require_distinct(cx, patterns.names_in(pattern))
            return over(slice(axis)), over(slice(axis, None))
        earlier |= {n.name for n in patterns.names_in(part) if not names.is_known(cx, n.name)}
    return loop, None


def of_loop(cx: Context, node: ast.Expr, takes_tensor: bool = False) -> list[Axis]:
    """The axes of a loop. One that has no guard may have a negative count, and is then empty."""
    axes: list[Axis] = []
    is_refused = False
    for part in _parts(node):
        try:
            if isinstance(part, ast.Range):
                axes.append(_range(cx, part))
            else:
                axes += _extents(cx, expressions.value(cx, part), part, takes_tensor)
        except RefusedError:
            is_refused = True
    if is_refused:
        raise RefusedError
    integers.require_shape(cx, tuple(axis.count for axis in axes), node)
    return [_as_computed(cx, axis) for axis in axes]


def _as_computed(cx: Context, axis: Axis) -> Axis:
    """Hides the factors of a count that may wrap, since dividing them out would undo the wrap."""
    builder = cx.builder
    has_factors = any(atoms and abs(factor) > 1 for atoms, factor in axis.count.terms.items())
    if not has_factors or axis.guard is not TRUE or is_exact(axis.count, builder.facts):
        return axis
    count = Poly.of(builder.relate(Opcode.MAX, axis.count, 0))
    return replace(axis, count=count, limits=_limits(axis, are_hidden=True))


def of_comprehension(cx: Context, node: ast.Expr) -> list[Axis]:
    """The axes of a comprehension. Each count is a valid extent."""
    builder = cx.builder
    axes = []
    for part in _parts(node):
        if isinstance(part, ast.Range):
            axis = _range(cx, part)
            count = builder.select(
                has_indices(cx, [axis]), builder.index(axis.count), builder.index(0)
            )
            limits = axis.limits or _limits(axis, Poly.of(count) != axis.count)
            axes.append(replace(axis, count=Poly.of(count), guard=TRUE, limits=limits))
        else:
            item = expressions.value(cx, part)
            _refuse_tensor(cx, item, part)
            axes += map(Axis, integers.shape(cx, item, part))
    return axes


def has_indices(cx: Context, axes: Sequence[Axis]) -> Value:
    """A condition under which every count is right, and not negative."""
    builder = cx.builder
    doubtful = [a for a in axes if a.guard is TRUE and not builder.facts.nonnegative(a.count)]
    return builder.all_of(
        *(axis.guard for axis in axes), *(builder.relate(Opcode.LT, 0, a.count) for a in doubtful)
    )


def in_runs(cx: Context, axis: Axis, pattern: AxisPattern) -> Axis:
    """The axis of the visits that a sweep makes with `pattern`."""
    if isinstance(pattern, ast.Name):
        return axis
    length, facts = len(pattern.names), cx.builder.facts
    if facts.divisor(axis.count) % length and not facts.equal(axis.count % length, ZERO):
        text = extent_text(axis.count)
        raise cx.error(
            "shape-mismatch",
            f"the extent `{text}` is not known to divide into runs of {length}",
            pattern,
            hint="" if axis.count.constant else f"add `requires {text} % {length} == 0`",
        )
    return replace(axis, count=axis.count // length, step=axis.step * length)


def bind_indices(
    cx: Context, parts: Sequence[AxisPattern], axes: Sequence[Axis], steps: Index
) -> None:
    """Binds each name of the patterns to its index, after so many `steps` along its axis."""
    builder = cx.builder
    for part, axis, step in zip(parts, axes, steps, strict=True):
        run = [part] if isinstance(part, ast.Name) else part.names
        for offset, name in enumerate(run):
            index = axis.start + step * axis.step + axis.step // len(run) * offset
            if axis.limits:
                builder.emit(Assume(builder.relate(Opcode.LE, axis.limits[0], index)))
                builder.emit(Assume(builder.relate(Opcode.LE, index, axis.limits[1])))
            cx.bind(name, Scalar(builder.index(index)), "index")


def _parts(node: ast.Expr) -> tuple[ast.Expr, ...]:
    return node.items if isinstance(node, ast.Tuple) else (node,)


def _limits(axis: Axis, are_hidden: bool) -> tuple[Poly, Poly] | None:
    return (axis.start, axis.start + axis.count - 1) if are_hidden and axis.step == 1 else None


def _refuse_tensor(cx: Context, item: Item, node: ast.Node) -> None:
    if isinstance(item, Tensor):
        name = source_text(node)
        hint = f"loop over `{name}.shape` or one extent of it, and subscript `{name}` inside"
        raise cx.error("bad-domain", "a loop runs over indices, not over a tensor", node, hint=hint)


def _extents(cx: Context, item: Item, node: ast.Node, takes_tensor: bool) -> list[Axis]:
    if isinstance(item, Tensor) and takes_tensor:
        return list(map(Axis, item.shape))
    _refuse_tensor(cx, item, node)
    parts = item if isinstance(item, tuple) else (item,)
    return [Axis(integers.index(cx, part, "an extent", node)) for part in parts]


def _range(cx: Context, node: ast.Range) -> Axis:
    builder, facts = cx.builder, cx.builder.facts
    ends = node.start, node.stop
    start, stop = (
        integers.index(cx, item, "the end of a range", end)
        for item, end in zip(expressions.values(cx, ends), ends, strict=True)
    )
    step, is_backward, advances = _step(cx, node.step)
    low, high, stride = (stop, start, -step) if is_backward else (start, stop, step)
    length = high - low
    fits = low == 0 or all(map(facts.cannot_wrap, (low, high, length)))
    guard = builder.all_of(advances, TRUE if fits else builder.relate(Opcode.LT, low, high))
    with facts.scope():
        facts.assume(guard)
        if stride == 1 and (fits or facts.cannot_wrap(length)):
            return Axis(length, start, step, guard)
        if stride.constant and facts.cannot_wrap(length + stride):
            return Axis(length.ceil_div(stride), start, step, guard)
    guard = builder.all_of(guard, builder.relate(Opcode.LT, low, high))
    limits = (low + 1, high) if is_backward else (low, high - 1)
    return Axis(_unsigned_count(cx, length, stride), start, step, guard, limits)


def _step(cx: Context, node: ast.Expr | None) -> tuple[Poly, bool, Value]:
    """A range's step, whether it runs backward, and the condition for it to advance at all."""
    if node is None:
        return ONE, False, TRUE
    scalar = integers.integer(cx, expressions.value(cx, node), "a step", node)
    step = integers.as_index(cx, scalar.value)
    if scalar.is_static and step.constant:
        return step, step.constant < 0, TRUE
    cx.check(cx.builder.relate(Opcode.NE, step, 0), "the step of this range is 0", node)
    return step, False, cx.builder.relate(Opcode.LT, 0, step)


def _unsigned_count(cx: Context, length: Poly, stride: Poly) -> Poly:
    """The steps that cover a positive length, which may be too long for an `i64`."""
    builder = cx.builder
    last, divisor = (builder.cast(builder.index(each), Elem.U64) for each in (length - 1, stride))
    steps = builder.compute(Opcode.FLOORDIV, last, divisor)
    capped = builder.compute(Opcode.MIN, steps, constant(Elem.U64, integers.GREATEST - 1))
    return Poly.of(builder.cast(capped, Elem.I64)) + 1
