"""Lazy tensors: making them from their elements, broadcasting, snapshots and stores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from klc.lang.analysis.effects import effects
from klc.lang.check.model import precision
from klc.lang.check.model.context import Context, Scope
from klc.lang.check.model.items import (
    Item,
    Operand,
    Palette,
    PaletteEntry,
    Scalar,
    ScalarOperand,
    Tensor,
    Untyped,
    leaves,
    map_leaves,
    shape_of,
    shaped_like,
)
from klc.lang.check.model.wording import (
    described,
    extent_text,
    namesake_hint,
    shape_text,
    source_text,
)
from klc.lang.check.operands import conversions, views
from klc.lang.elements import Elem
from klc.lang.ir import ops
from klc.lang.ir.ops import Block, Index
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains
from klc.lang.ir.values import Buffer, Lazy, Role, Value, constant
from klc.lang.syntax import ast


def polys(indices: Sequence[Value]) -> Index:
    return tuple(map(Poly.of, indices))


def element(cx: Context, operand: Operand, index: Index, at: ast.Node) -> ScalarOperand:
    """What `operand` gives to the element `index` of a result that it broadcasts to."""
    if isinstance(operand, Tensor):
        return views.read(cx, operand, views.stretched_index(index, operand.shape), at)
    return operand


def element_as(cx: Context, operand: Operand, index: Index, elem: Elem, at: ast.Node) -> Value:
    """That element, converted implicitly to `elem`."""
    return conversions.convert(cx, element(cx, operand, index, at), elem, at).value


def same_extent(cx: Context, a: Poly, b: Poly) -> bool:
    return cx.builder.facts.equal(a, b)


def same_shape(cx: Context, a: Index, b: Index) -> bool:
    return len(a) == len(b) and all(map(cx.builder.facts.equal, a, b))


def joint_shape(
    cx: Context, shapes: Sequence[Index], at: ast.Node, nodes: Sequence[ast.Node] = ()
) -> Index:
    """The shape that `shapes` broadcast to. `nodes`, if given, are where each comes from."""
    joint: list[Poly] = []
    for shape in shapes:
        joint[:0] = shape[: max(len(shape) - len(joint), 0)]
        for axis, extent in enumerate(shape, len(joint) - len(shape)):
            if joint[axis] == 1:
                joint[axis] = extent
            elif extent != 1 and not same_extent(cx, extent, joint[axis]):
                raise cx.error(
                    "shape-mismatch",
                    f"the shapes {' and '.join(shape_text(s) for s in shapes if s)} do not match",
                    at,
                    hint=mismatch_hint(joint[axis], extent),
                    also=[(n, shape_text(s)) for n, s in zip(nodes, shapes, strict=False) if s],
                )
    return tuple(joint)


def mismatch_hint(a: Poly, b: Poly) -> str:
    return namesake_hint(a, b) or (
        f"`{extent_text(a)}` and `{extent_text(b)}` must be the same extent; shapes line up "
        "from the last axis, and `x[:, None]` adds an axis that stretches"
    )


def require_stretches(
    cx: Context, shape: Index, target: Index, at: ast.Node, target_node: ast.Node | None = None
) -> None:
    """Refuses a value of `shape` where one that broadcasts to `target` is needed."""
    spare = max(len(shape) - len(target), 0)
    pairs = zip(reversed(shape), reversed(target), strict=False)
    clash = next(((a, b) for a, b in pairs if a != 1 and not same_extent(cx, a, b)), None)
    if clash is None and all(extent == 1 for extent in shape[:spare]):
        return
    room = f"the shape {shape_text(target)}" if target else "a scalar"
    raise cx.error(
        "shape-mismatch",
        f"a tensor of shape {shape_text(shape)} does not fit {room}",
        at,
        shape_text(shape),
        mismatch_hint(*clash) if clash else "subscript it, or reduce it, as with `sum`",
        [(target_node, shape_text(target) if target else "a scalar")] if target_node else [],
    )


def mapped(
    cx: Context,
    operands: Sequence[Operand],
    compute: Callable[..., ScalarOperand],
    at: ast.Node,
    nodes: Sequence[ast.Node] = (),
) -> Operand:
    """`compute` on the elements of the operands, broadcast together."""
    if not any(isinstance(operand, Tensor) for operand in operands):
        return compute(*operands)
    shape = joint_shape(cx, [shape_of(operand) for operand in operands], at, nodes)
    return tabulate(cx, shape, lambda i: compute(*(element(cx, x, i, at) for x in operands)), at)


def tabulate(
    cx: Context, shape: Index, compute: Callable[[Index], ScalarOperand], at: ast.Node
) -> Operand:
    """As `generate`, where each element is one scalar."""
    result = generate(cx, shape, compute, at)
    assert isinstance(result, Operand)
    return result


def filled(cx: Context, shape: Index, fill: ScalarOperand, at: ast.Node) -> Operand:
    """The tensor of `shape` whose every element is `fill`."""
    return tabulate(cx, shape, lambda _: fill, at)


def generate(
    cx: Context,
    shape: Index,
    compute: Callable[[Index], Item],
    at: ast.Node,
    names: Sequence[str] = (),
) -> Item:
    """The tensor of what `compute` gives at each index: a tuple of tensors, if it gives tuples."""
    if not shape:
        return compute(())
    builder = cx.builder
    scope = Scope.ANY if cx.place.scope is Scope.ANY else Scope.LANE
    with cx.moved(scope=scope, label=""), builder.block() as written:
        indices = builder.indices(shape, names)
        item = compute(polys(indices))
    parts = [_encoded(cx, leaf, at) for leaf in leaves(item) if leaf is not None]
    body, name = tuple(written), source_text(at)
    if not effects(body).is_pure or not parts or (len(parts) > 1 and contains(body, ops.Forall)):
        origins: Sequence[Buffer | Lazy] = _evaluate_now(cx, shape, indices, body, parts, at)
    else:
        origins = [
            _define(cx, shape, indices, body, value, len(parts) > 1, at) for value, _ in parts
        ]
    results = [
        Tensor(name, shape, origin.elem, origin, palette)
        for origin, (_, palette) in zip(origins, parts, strict=True)
    ]
    return shaped_like(item, results) if results else None


def _encoded(cx: Context, item: Item, at: ast.Node) -> tuple[Value, Palette | None]:
    match item:
        case Scalar():
            return item.value, None
        case PaletteEntry():
            return item.position, item.palette
        case Untyped():
            return constant(Elem.I32, 0), Palette([item.number])
    raise cx.error(
        "type-mismatch",
        f"an element of a tensor is a scalar, not {described(item)}",
        at,
        hint="give every axis an index, as in `[x[i, j] for (i, j) in (M, N)]`",
    )


def _define(
    cx: Context,
    shape: Index,
    indices: tuple[Value, ...],
    body: Block,
    value: Value,
    is_shared: bool,
    at: ast.Node,
) -> Lazy:
    lazy = Lazy(source_text(at), value.elem, shape)
    op = ops.Generate(lazy, indices, body, value, cx.site(at), cx.place.label)
    if not is_shared:
        cx.builder.emit(op)
        cx.lazy_definitions[lazy] = op
        return lazy
    # A value is defined once, so each tensor of a tuple gets its own copy of the body.
    copier = Rewriter(cx.builder)
    copier.copy(op)
    return copier.mapped(lazy)


def _evaluate_now(
    cx: Context,
    shape: Index,
    indices: tuple[Value, ...],
    body: Block,
    parts: Sequence[tuple[Value, Palette | None]],
    at: ast.Node,
) -> list[Buffer]:
    """Runs a body that must not be repeated or skipped, and keeps its values in memory."""
    builder, span = cx.builder, cx.site(at)
    buffers = [allocate(cx, source_text(at), value.elem, shape, at) for value, _ in parts]
    for buffer, (value, _) in zip(buffers, parts, strict=True):
        body += (ops.Store(buffer, polys(indices), value, ops.Access(span)),)
    if cx.place.scope in (Scope.LANE, Scope.ANY):
        for index, extent in zip(reversed(indices), reversed(shape), strict=True):
            body = (ops.For(index, builder.index(extent), body, span=span),)
        builder.emit(body[0])
    else:
        builder.emit(ops.Forall(indices, shape, body, span, "elementwise", label=cx.place.label))
    return buffers


def allocate(cx: Context, name: str, elem: Elem, shape: Index, at: ast.Node) -> Buffer:
    buffer = Buffer(name, elem, shape, Role.LOCAL, cx.site(at))
    cx.builder.emit(ops.Allocate(buffer))
    return buffer


def over(cx: Context, buffer: Buffer, is_writable: bool, is_atomic: bool = False) -> Tensor:
    """The whole of a buffer. Unless it `is_writable`, nothing may write it from here on."""
    return Tensor(
        buffer.name,
        buffer.shape,
        buffer.elem,
        buffer,
        changes=is_writable,
        is_writable=is_writable,
        is_atomic=is_atomic,
        depth=cx.place.depth,
    )


def snapshot(cx: Context, item: Item, at: ast.Node) -> Item:
    """`item` as it is now, whatever is written later."""
    return map_leaves(lambda leaf: kept(cx, leaf, at) if isinstance(leaf, Tensor) else leaf, item)


def kept(cx: Context, operand: Operand, at: ast.Node) -> Operand:
    """`operand`, or if its memory may change, a lazy copy of it as it is now."""
    if not (isinstance(operand, Tensor) and operand.changes):
        return operand
    copy = tabulate(cx, operand.shape, lambda index: views.read(cx, operand, index, at), at)
    return replace(copy, name=operand.name, edge=operand.edge) if isinstance(copy, Tensor) else copy


def retyped(
    cx: Context, operand: Operand, elem: Elem, at: ast.Node, is_cast: bool = False
) -> Operand:
    """Converts or casts a scalar, or each element of a tensor."""
    if isinstance(operand, Tensor):
        return retyped_tensor(cx, operand, elem, at, is_cast)
    return (conversions.cast if is_cast else conversions.convert)(cx, operand, elem, at)


def retyped_tensor(
    cx: Context, tensor: Tensor, elem: Elem, at: ast.Node, is_cast: bool = False
) -> Tensor:
    if tensor.kind is elem:
        return precision.made_firm(tensor)
    require = conversions.require_castable if is_cast else conversions.require_implicit
    require(cx, tensor.kind, elem, at)
    if tensor.origin is None and tensor.palette is not None:
        flat = conversions.table(cx, tensor.palette, elem, at, is_cast)
        return replace(over(cx, replace(flat, shape=tensor.shape), False), name=tensor.name)
    change = conversions.cast if is_cast else conversions.convert
    typed = mapped(cx, [tensor], lambda each: change(cx, each, elem, at), at)
    assert isinstance(typed, Tensor)
    return typed


def for_each(cx: Context, shape: Index, act: Callable[[Index], object], at: ast.Node) -> None:
    """Writes a tensor statement: a `Forall` whose body `act` writes."""
    with cx.builder.forall(shape, cx.site(at), label=cx.place.label, clobbers=()) as indices:
        act(polys(indices))


def store(cx: Context, target: Tensor, value: Operand, at: ast.Node, value_node: ast.Node) -> None:
    """Writes `value`, which broadcasts to the target and does not change meanwhile."""

    def write(index: Index) -> None:
        views.write(cx, target, index, element_as(cx, value, index, target.elem, value_node), at)

    for_each(cx, target.shape, write, at)
