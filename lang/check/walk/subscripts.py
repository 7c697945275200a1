"""`x[...]`: turns subscripts into a view."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from klc.lang.check.model.context import Context, RefusedError
from klc.lang.check.model.items import Item, Scalar, Tensor, View
from klc.lang.check.model.wording import described, extent_text, source_text, type_text
from klc.lang.check.operands import integers, offsets, tensors, views
from klc.lang.check.operands.conversions import is_integer, settled
from klc.lang.check.walk import expressions
from klc.lang.elements import Elem
from klc.lang.ir.ops import Index, Opcode
from klc.lang.ir.poly import ONE, ZERO, Poly
from klc.lang.phrases import counted
from klc.lang.syntax import ast


@dataclass(frozen=True, eq=False)
class _Selection:
    """What one subscript does: it takes one axis of the tensor, and gives the view `extents`."""

    extents: Index
    locate: Callable[[Index], Poly]
    is_doubtful: bool = True
    gathers: bool = False
    is_polynomial: bool = True
    """Whether `locate` reads no tensor."""


@dataclass(frozen=True)
class _Subject:
    """The axis that a subscript applies to."""

    tensor: Tensor
    extent: Poly

    @property
    def forgives(self) -> bool:
        return self.tensor.edge is not None and self.tensor.edge.mode != "unchecked"


def subscripted(cx: Context, tensor: Tensor, node: ast.Index) -> Tensor:
    """The view that the subscripts of `node` take of `tensor`."""
    taken = sum(not isinstance(each, ast.NewAxis) for each in node.subscripts)
    if taken > len(tensor.shape):
        raise cx.error(
            "bad-subscript",
            f"`{tensor.name}` has {counted(len(tensor.shape), 'axis', 'axes')}, "
            f"but {counted(taken, 'subscript')}",
            node,
            hint=f"it is `{type_text(tensor)}`, so give it at most {len(tensor.shape)}",
        )
    remaining = iter(tensor.shape)
    plan: list[_Selection | None] = []
    is_refused = False
    for each in node.subscripts:
        try:
            is_new = isinstance(each, ast.NewAxis)
            plan.append(None if is_new else _axis(cx, _Subject(tensor, next(remaining)), each))
        except RefusedError:
            is_refused = True
    if is_refused:
        raise RefusedError
    plan += map(_whole, remaining)
    axes = [axis for axis in plan if axis]
    gathers = [axis for axis in axes if axis.gathers]
    nodes = [each for each, axis in zip(node.subscripts, plan, strict=False) if axis in gathers]
    gathered = tensors.joint_shape(cx, [axis.extents for axis in gathers], node, nodes)
    shape, places = _laid_out(plan, gathered)
    integers.require_shape(cx, shape, node)
    doubtful = tuple(k for k, axis in enumerate(axes) if axis.is_doubtful)
    if not doubtful and shape == tensor.shape and all(axis.locate is _first for axis in axes):
        return replace(tensor, edge=None)

    def locate(index: Index) -> Index:
        return tuple(axis.locate(index[place]) for axis, place in zip(axes, places, strict=True))

    polynomials = [axis.locate for axis in gathers if axis.is_polynomial]
    is_distinct = not gathers or (
        tensor.is_writable and bool(polynomials) and offsets.is_injective(cx, gathered, polynomials)
    )

    return replace(
        tensor,
        name=source_text(node),
        shape=shape,
        origin=View(tensor, locate, doubtful, cx.site(node)),
        edge=None,
        scatters=bool(shape) and (tensor.scatters or not is_distinct),
    )


def _laid_out(plan: Sequence[_Selection | None], gathered: Index) -> tuple[Index, list[slice]]:
    """The view's shape, and the axes of it that each selection reads. None is a new axis.

    All gathers share the axes `gathered`, which stand where the first of them does.
    """
    shape: Index = ()
    places: list[slice] = []
    shared: slice | None = None
    for selection in plan:
        if selection is None:
            shape += (ONE,)
        elif selection.gathers and shared:
            places.append(shared)
        else:
            extents = gathered if selection.gathers else selection.extents
            places.append(slice(len(shape), len(shape) + len(extents)))
            shape += extents
            if selection.gathers:
                shared = places[-1]
    return shape, places


def _first(index: Index) -> Poly:
    return index[0]


def _whole(extent: Poly) -> _Selection:
    return _Selection((extent,), _first, is_doubtful=False)


def _axis(cx: Context, subject: _Subject, node: ast.Subscript) -> _Selection:
    if isinstance(node, ast.Slice):
        return _slice(cx, subject, node)
    assert not isinstance(node, ast.NewAxis)
    item = expressions.value(cx, node)
    if isinstance(item, Tensor):
        return _gather(cx, subject, item, node)
    position = integers.as_index(cx, _bound(cx, subject, item, subject.extent - 1, node).value)
    return _Selection((), lambda _: position)


def _gather(cx: Context, subject: _Subject, positions: Tensor, node: ast.Node) -> _Selection:
    if not is_integer(positions.kind):
        is_mask = positions.kind is Elem.BOOL
        raise cx.error(
            "type-mismatch",
            f"a subscript holds integers, and this is {described(positions)}",
            node,
            hint="a mask cannot change a shape: use `where(mask, a, b)`" if is_mask else "",
        )
    fixed = tensors.kept(cx, positions, node)
    assert isinstance(fixed, Tensor)
    polynomial = offsets.polynomial_of(cx, fixed, node) if subject.tensor.changes else None

    def locate(index: Index) -> Poly:
        index = views.stretched_index(index, fixed.shape)
        if polynomial:
            return polynomial(index)
        return integers.as_index(cx, settled(cx, views.read(cx, fixed, index, node), node).value)

    return _Selection(fixed.shape, locate, gathers=True, is_polynomial=polynomial is not None)


def _bound(cx: Context, subject: _Subject, item: Item, greatest: Poly, node: ast.Node) -> Scalar:
    """A subscript or an end of a slice, from the start. A constant out of range is refused."""
    scalar = integers.integer(cx, item, "a subscript", node)
    number = scalar.value.constant
    if number is None or not scalar.is_static or subject.forgives:
        return scalar
    position = Poly.of(int(number))
    if number < 0 and counts_from_end(node) and not subject.tensor.edge:
        position += subject.extent
        scalar = Scalar(cx.builder.index(position))
    elif number < 0 and cx.judges_sizes:
        raise _negative(cx, subject, int(number), node)
    is_outside = greatest.constant is not None and not 0 <= position.offset <= greatest.constant
    if is_outside and cx.judges_sizes:
        raise cx.error(
            "index-out-of-range",
            f"{number} is out of range for `{subject.tensor.name}`",
            node,
            f"this axis has extent {subject.extent}",
            "subscripts count from 0; `padded` and `clamped` read past the edges",
        )
    return scalar


def counts_from_end(node: ast.Node) -> bool:
    """Whether a subscript is written so that, if it is a negative constant, it does."""
    return node.span.text.startswith("-")


def _negative(cx: Context, subject: _Subject, number: int, node: ast.Node) -> RefusedError:
    message = f"this is {number}, and only a subscript written with a minus counts from the end"
    hint = f"write `{number}`, or read through `wrapped(...)`"
    if subject.tensor.edge:
        message = f"under `{subject.tensor.edge.mode}`, subscripts do not count from the end"
        hint = f"count from the extent: write `{extent_text(subject.extent + number)}`"
    return cx.error("negative-index", message, node, "negative", hint)


def _slice(cx: Context, subject: _Subject, node: ast.Slice) -> _Selection:
    builder, extent = cx.builder, subject.extent
    step, sign = _step(cx, node.step)
    if node.start is None and node.stop is None and step == 1:
        return _whole(extent)

    def end(part: ast.Expr | None, omitted: Poly) -> Poly:
        if part is None:
            return omitted
        scalar = _bound(cx, subject, expressions.value(cx, part), extent, part)
        return integers.exact_index(cx, scalar.value, part)

    start = end(node.start, ZERO if sign > 0 else extent - 1)
    stop = end(node.stop, extent if sign > 0 else -ONE)
    length, stride = (stop - start) * sign, step * sign
    # With the end left out, `x[1::2]` of an empty tensor is empty, and no mistake.
    room = length + stride - 1 if node.stop is None and stride.constant else length
    if (room.constant or 0) < 0 and cx.judges_sizes:
        hint = "put the lesser bound first, or give a negative step"
        raise cx.error("bad-extent", "this slice ends before it starts", node, hint=hint)
    if not (builder.facts.nonnegative(room) and builder.facts.cannot_wrap(room)):
        is_ordered = builder.relate(Opcode.LE, 0, room)
        if not builder.facts.cannot_wrap(room):
            low, high = (start, stop) if sign > 0 else (stop, start)
            is_ordered = builder.all_of(builder.relate(Opcode.LE, low, high), is_ordered)
        cx.check(is_ordered, "the slice {}:{} ends before it starts", node, start, stop)
    if stride.constant is not None and builder.facts.cannot_wrap(length + stride):
        count = length.ceil_div(stride)
    else:
        count = length if stride == 1 else (length - 1) // stride + 1
    is_doubtful = node.start is not None or node.stop is not None
    return _Selection((count,), lambda index: start + index[0] * step, is_doubtful)


def _step(cx: Context, node: ast.Expr | None) -> tuple[Poly, int]:
    """A slice's step and its sign. Only a constant one may be negative."""
    if node is None:
        return ONE, 1
    scalar = integers.integer(cx, expressions.value(cx, node), "a step", node)
    step = integers.as_index(cx, scalar.value)
    if scalar.is_static and step.constant:
        return step, 1 if step.constant > 0 else -1
    if scalar.is_static:
        raise cx.error("bad-extent", "a slice cannot have the step 0", node)
    message = "a slice's step is {}, but only a constant step may be less than 1"
    cx.check(cx.builder.relate(Opcode.LT, 0, step), message, node, step)
    return step, 1
