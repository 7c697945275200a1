"""Reads and writes through views. However many are stacked, they end in one load or store."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from klc.lang.check.model import limits
from klc.lang.check.model.context import Context
from klc.lang.check.model.items import PaletteEntry, Scalar, ScalarOperand, Tensor, Untyped, View
from klc.lang.elements import Elem
from klc.lang.ir.ops import Access, Bounds, Generate, Index, Opcode, Store
from klc.lang.ir.poly import ZERO, Poly, flatten, unflatten
from klc.lang.ir.values import Buffer, Lazy, Value
from klc.lang.source import Span
from klc.lang.syntax import ast

Action = Callable[[Tensor, Index, Access], Value | None]
"""What to do at an element of the tensor that lies under all views."""


def viewed(parent: Tensor, shape: Index, locate: Callable[[Index], Index]) -> Tensor:
    """A view whose indices all land inside `parent`."""
    return replace(parent, shape=shape, origin=View(parent, locate), edge=None)


def permuted(source: Tensor, order: Sequence[int]) -> Tensor:
    places = [order.index(axis) for axis in range(len(order))]
    shape = tuple(source.shape[axis] for axis in order)
    return viewed(source, shape, lambda index: tuple(index[place] for place in places))


def require_no_mode(cx: Context, tensor: Tensor, use: str, at: ast.Node) -> None:
    """Refuses a tensor that waits for a subscript, where `use` would take its place."""
    if tensor.edge:
        message = f"`{tensor.edge.mode}` must be followed by a subscript"
        hint = f"put the mode outside: `{tensor.edge.mode}({use})[...]`"
        raise cx.error("bad-mode", message, at, hint=hint)


def stretched_index(index: Index, shape: Index) -> Index:
    """Where an operand of `shape` is read, for the element `index` of what it broadcasts to."""
    own = index[max(len(index) - len(shape), 0) :]
    padded = (ZERO,) * (len(shape) - len(own)) + own
    return tuple(ZERO if extent == 1 else i for i, extent in zip(padded, shape, strict=True))


def stretched(tensor: Tensor, shape: Index) -> Tensor:
    """`tensor`, broadcast to `shape`."""
    if shape == tensor.shape:
        return tensor
    view = viewed(tensor, shape, lambda index: stretched_index(index, tensor.shape))
    return replace(view, is_writable=False)


def reshaped(cx: Context, tensor: Tensor, shape: Index) -> Tensor:
    """The same elements in row-major order. Axes that both shapes start or end with stay apart."""
    if tensor.shape == shape:
        return tensor
    below = tensor.origin
    parent = below.parent if isinstance(below, View) and below.is_reshape else tensor
    if sum(view.is_reshape for view in _stack(parent)) >= limits.STACKED_RESHAPES:
        message = f"more than {limits.STACKED_RESHAPES} reshapes are stacked here"
        raise cx.limit(message, "copy the tensor in between, with `var`")
    old = parent.shape
    first = _common_length(old, shape)
    last = _common_length(old[first:][::-1], shape[first:][::-1])

    def locate(index: Index) -> Index:
        middle = slice(first, len(shape) - last)
        inner = unflatten(flatten(index[middle], shape[middle]), old[first : len(old) - last])
        return *index[:first], *map(cx.builder.facts.simplify, inner), *index[middle.stop :]

    return replace(tensor, shape=shape, origin=View(parent, locate, is_reshape=True), edge=None)


def _stack(tensor: Tensor) -> Iterator[View]:
    while isinstance(view := tensor.origin, View):
        yield view
        tensor = view.parent


def root(tensor: Tensor) -> Tensor:
    """The tensor under all views."""
    while isinstance(tensor.origin, View):
        tensor = tensor.origin.parent
    return tensor


def subscript_spans(tensor: Tensor) -> list[Span]:
    """Where the views that make up `tensor` are written."""
    return [view.span for view in _stack(tensor) if view.span]


def is_unordered(tensor: Tensor) -> bool:
    return any(view.unordered for view in _stack(tensor))


def read(cx: Context, tensor: Tensor, index: Index, at: ast.Node) -> ScalarOperand:
    """The element at `index`, which lies inside the tensor's shape."""

    def load(source: Tensor, place: Index, access: Access) -> Value:
        if isinstance(source.origin, Buffer | Lazy):
            return cx.builder.load(source.origin, place, access)
        if not access.bounds:
            return cx.builder.index(flatten(place, source.shape))
        return cx.builder.load(_positions(cx, source, access.span), place, access)

    value = reach(cx, tensor, index, load, at)
    assert value is not None
    if tensor.palette is None:
        digits = _digits(cx, tensor, index, at)
        return Scalar(value, is_defaulted=tensor.is_defaulted, digits=digits)
    if value.constant is not None and value.constant < len(tensor.palette.numbers):
        return Untyped(tensor.palette.numbers[int(value.constant)])
    return PaletteEntry(value, tensor.palette)


def _digits(cx: Context, tensor: Tensor, index: Index, at: ast.Node) -> Value | None:
    """The element in `f64`, if the tensor is a constant that has it so. Padding has no more."""
    table = tensor.digits
    if table is None or any(view.parent.edge and view.parent.edge.fill for view in _stack(tensor)):
        return None
    return reach(cx, tensor, index, lambda _, *where: cx.builder.load(table, *where), at)


def write(cx: Context, tensor: Tensor, index: Index, value: Value, at: ast.Node) -> None:
    """Stores `value` at `index`, which lies inside the tensor's shape."""

    def store(target: Tensor, place: Index, access: Access) -> None:
        cx.builder.emit(Store(memory(target), place, value, access))

    reach(cx, tensor, index, store, at)


def memory(tensor: Tensor) -> Buffer:
    """The buffer under a tensor that can change."""
    buffer = root(tensor).origin
    assert isinstance(buffer, Buffer)
    return buffer


def reach(cx: Context, tensor: Tensor, index: Index, act: Action, at: ast.Node) -> Value | None:
    """Follows the views from `index` down, gathering their checks and modes, and acts there."""
    view = tensor.origin
    span = view.span if isinstance(view, View) and view.span else cx.site(at)
    return _descend(cx, tensor, index, Access(span), act)


def unproved_axes(cx: Context, view: View, index: Index) -> list[int]:
    """The axes of the view's parent on which `index`, an index of that, may be out of range."""
    shape = view.parent.shape
    return [k for k in view.doubtful if not cx.builder.facts.in_range(index[k], shape[k])]


def _descend(
    cx: Context, tensor: Tensor, index: Index, access: Access, act: Action
) -> Value | None:
    builder = cx.builder
    while isinstance(view := tensor.origin, View):
        tensor, index = view.parent, view.locate(index)
        if view.unordered or view.cache:
            unordered, cache = access.unordered or view.unordered, access.cache or view.cache
            access = replace(access, unordered=unordered, cache=cache)
        if not (unproved := unproved_axes(cx, view, index)):
            continue
        mode = tensor.edge.mode if tensor.edge else None
        if mode == "unchecked":
            access = replace(access, unchecked=True)
            continue
        if mode == "padded":
            return _padded(cx, tensor, index, unproved, access, act)
        checked = index
        if mode is not None:
            redirect = _nearest if mode == "clamped" else _periodic
            index = tuple(
                redirect(cx, i, tensor.shape[k]) if k in unproved else i
                for k, i in enumerate(index)
            )
            if all(builder.facts.at_most(1, tensor.shape[k]) for k in unproved):
                continue
            checked = (ZERO,) * len(index)
        span = access.span if access.bounds else view.span or access.span
        bounds = (*access.bounds, Bounds(tensor.name, checked, tensor.shape))
        access = replace(access, span=span, bounds=bounds)
    return act(tensor, index, access)


def _padded(
    cx: Context, tensor: Tensor, index: Index, axes: list[int], access: Access, act: Action
) -> Value | None:
    builder = cx.builder
    assert tensor.edge is not None and tensor.edge.fill is not None
    # The views above this one are checked whether or not the element is padding.
    builder.check_bounds(access)
    inside = [builder.relate(Opcode.IN_RANGE, index[k], tensor.shape[k]) for k in axes]
    result = builder.declare(tensor.edge.fill)

    def proceed() -> None:
        if (value := _descend(cx, tensor, index, replace(access, bounds=()), act)) is not None:
            builder.set(result, value)

    builder.branch(builder.all_of(*inside), proceed, span=access.span)
    return builder.get(result)


def _nearest(cx: Context, index: Poly, extent: Poly) -> Poly:
    builder = cx.builder
    below_end = builder.relate(Opcode.MIN, index, extent - 1)
    clamped = builder.compute(Opcode.MAX, below_end, builder.index(0))
    inside = builder.relate(Opcode.IN_RANGE, index, extent)
    return Poly.of(builder.select(inside, builder.index(index), clamped))


def _periodic(cx: Context, index: Poly, extent: Poly) -> Poly:
    builder, facts = cx.builder, cx.builder.facts
    if facts.in_range(index + extent, extent * 3):
        # Within one period of the tensor, no division is needed.
        is_before = builder.relate(Opcode.LT, index, 0)
        outside = builder.select(is_before, *map(builder.index, (index + extent, index - extent)))
    else:
        outside = builder.relate(Opcode.MOD, index, extent)
    inside = builder.relate(Opcode.IN_RANGE, index, extent)
    return Poly.of(builder.select(inside, builder.index(index), outside))


def _positions(cx: Context, constants: Tensor, span: Span) -> Lazy:
    """A list's positions as a tensor, which can carry a bounds check."""
    builder, lazy = cx.builder, Lazy(constants.name, Elem.I64, constants.shape)
    with builder.block() as body:
        indices = builder.indices(lazy.shape)
        position = builder.index(flatten(map(Poly.of, indices), lazy.shape))
    builder.emit(Generate(lazy, indices, tuple(body), position, span))
    return lazy


def _common_length(a: Index, b: Index) -> int:
    shortest = min(len(a), len(b))
    return next((k for k in range(shortest) if a[k] != b[k]), shortest)
