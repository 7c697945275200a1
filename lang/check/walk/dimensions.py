"""Finds a callee's dimensions, batches and `const` generics from the shapes of its arguments."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from klc.lang.binding import propagate
from klc.lang.check.model import patterns
from klc.lang.check.model.context import Context, Frame, RefusedError, escaped
from klc.lang.check.model.items import Callee, Operand, Scalar, Tensor, Untyped, shape_of
from klc.lang.check.model.wording import described, extent_text, shape_text, source_text
from klc.lang.check.operands import integers, tensors, views
from klc.lang.check.walk import expressions, generics, names, parameters, types
from klc.lang.ir.ops import Index, Opcode
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.values import Dimension
from klc.lang.syntax import ast


def unbound_names(cx: Context, callee: Callee, root: ast.Node) -> list[ast.Name]:
    """The dimensions and `const` generics in an extent that have no value yet, each once."""
    declared = {generic.name.name for generic in callee.generics}
    members = {node.name for node in ast.walk(root) if isinstance(node, ast.Member)}
    found = {
        node.name: node
        for node in reversed(list(ast.walk(root)))
        if isinstance(node, ast.Name)
        and node not in members
        and not cx.frame.find(node.name)
        and (
            node.name in declared or (node.name[0].isupper() and not names.is_known(cx, node.name))
        )
    }
    return list(reversed(found.values()))


def solve(
    cx: Context,
    frame: Frame,
    callee: Callee,
    parts: Sequence[parameters.ArgumentPart],
    at: ast.Node,
) -> tuple[parameters.Batches, dict[parameters.ArgumentPart, parameters.ArgumentPart]]:
    """Binds them in `frame`. Gives the batches, and each argument at its parameter's shape."""
    axes = [(part, *pair) for part in parts for pair in _named_axes(cx, part)]
    batches = _batches(cx, frame, parts, at)
    solved = _propagate(cx, frame, callee, axes)
    with cx.within(frame):
        generics.take_defaults(cx, callee)
    solved |= _propagate(cx, frame, callee, axes)
    generics.require_chosen(cx, frame, callee, at)
    return batches, {
        part: replace(part, item=_fitted(cx, frame, part, batches, solved)) for part in parts
    }


def _type_of(part: parameters.ArgumentPart) -> ast.TensorType:
    assert isinstance(part.type, ast.TensorType)
    return part.type


def _named_axes(cx: Context, part: parameters.ArgumentPart) -> Iterable[tuple[ast.Expr, Poly]]:
    written, shape = _type_of(part), shape_of(part.item)
    spare = len(shape) - len(written.shape)
    if spare < 0 or (spare and not written.batch):
        raise _misfit(cx, part)
    return zip(written.shape, shape[spare:], strict=True)


def _leading(part: parameters.ArgumentPart) -> Index:
    shape = shape_of(part.item)
    return shape[: len(shape) - len(_type_of(part).shape)]


def _batches(
    cx: Context, frame: Frame, parts: Sequence[parameters.ArgumentPart], at: ast.Node
) -> dict[str, Index]:
    batches: dict[str, Index] = {}
    for name in [written for part in parts if (written := _type_of(part).batch)]:
        if name.name in batches:
            continue
        sharing = [s for s in parts if (other := _type_of(s).batch) and other.name == name.name]
        shape = tensors.joint_shape(cx, list(map(_leading, sharing)), at, [s.node for s in sharing])
        for part in sharing:
            if part.parameter.mutable and not tensors.same_extent(
                cx, product(_leading(part)), product(shape)
            ):
                message = f"`{part.name}` is `mut`, so it cannot stretch to {shape_text(shape)}"
                raise cx.error(
                    "shape-mismatch", message, part.node, shape_text(shape_of(part.item))
                )
        batches[name.name] = shape
        with cx.within(frame):
            cx.bind(name, integers.of_extent(cx, product(shape)), "dimension")
    return batches


def _propagate(
    cx: Context,
    frame: Frame,
    callee: Callee,
    axes: Sequence[tuple[parameters.ArgumentPart, ast.Expr, Poly]],
) -> set[ast.Expr]:
    """Solves axes that have one unknown, for as long as there are any. Gives those extents."""
    solved: set[ast.Expr] = set()

    def solve(axis: tuple[parameters.ArgumentPart, ast.Expr, Poly]) -> bool:
        part, node, extent = axis
        with cx.within(frame):
            unknown = unbound_names(cx, callee, node)
        if len(unknown) != 1 or not _solve_axis(cx, frame, callee, unknown[0], part, node, extent):
            return False
        solved.add(node)
        return True

    propagate(axes, lambda axis: isinstance(axis[1], ast.Name), solve)
    return solved


def _solve_axis(
    cx: Context,
    frame: Frame,
    callee: Callee,
    name: ast.Name,
    part: parameters.ArgumentPart,
    node: ast.Expr,
    extent: Poly,
) -> bool:
    root = extent
    if node is not name:
        _hoist_known_parts(cx, frame, node, name.name)
        unknown = Dimension(name.name)
        with cx.within(frame), cx.scope(), cx.builder.block():
            cx.bind(name, Scalar(unknown), "dimension")
            scalar = integers.integer(cx, expressions.value(cx, node), "an extent", node)
            poly = integers.unwrapped(cx, scalar.value)
        slope = poly.slope(unknown)
        if slope is None or slope == 0:
            return False
        rest = extent - poly.split(unknown)[1]
        whole, remainder = rest.divide(slope)
        root = whole if remainder == 0 else Poly.of(cx.builder.relate(Opcode.FLOORDIV, rest, slope))
        is_solved = cx.builder.all_of(
            cx.builder.relate(Opcode.EQ, root * slope, rest), cx.builder.relate(Opcode.LE, 0, root)
        )
        if is_solved.constant is False and extent.constant is not None:
            raise _misfit(
                cx, part, f"no whole `{name.name}` makes `{source_text(node)}` equal {extent}"
            )
        message = f"`{part.name}` needs an extent like `{escaped(source_text(node))}`, not {{}}"
        cx.check(is_solved, message, part.node, extent)
    generic = next((each for each in callee.generics if each.name.name == name.name), None)
    if generic and root.constant is None:
        if isinstance(generic, ast.ConstParameter) and generic.default:
            return False
        message = (
            f"`{name.name}` is a `const`, and `{extent_text(extent)}` is not known at compile time"
        )
        raise cx.error(
            "not-constant", message, part.node, hint="make it a `const` in the caller too"
        )
    with cx.within(frame):
        if generic:
            cx.bind(generic.name, Untyped(root.constant or 0), "generic")
        else:
            cx.bind(name, integers.of_extent(cx, root), "dimension")
    return True


def _hoist_known_parts(cx: Context, frame: Frame, node: ast.Expr, unknown: str) -> None:
    """Computes here the parts of an extent that are known, so that its solution may use them."""
    if not patterns.mentions(node, unknown):
        with cx.within(frame):
            known = integers.integer(cx, expressions.value(cx, node), "an extent", node)
        integers.unwrapped(cx, known.value)
    elif isinstance(node, ast.Binary):
        for side in node.left, node.right:
            _hoist_known_parts(cx, frame, side, unknown)


def _fitted(
    cx: Context,
    frame: Frame,
    part: parameters.ArgumentPart,
    batches: parameters.Batches,
    solved: set[ast.Expr],
) -> Operand:
    written, item = _type_of(part), part.item
    with cx.within(frame):
        declared = types.extents(cx, written)
    named = declared[1:] if written.batch else declared
    for (node, actual), expected in zip(_named_axes(cx, part), named, strict=True):
        if node not in solved and not tensors.same_extent(cx, actual, expected):
            raise _misfit(
                cx, part, f"`{source_text(node)}` is `{extent_text(expected)}` in this call"
            )
    if not isinstance(item, Tensor):
        return tensors.filled(cx, declared, item, part.node)
    item = replace(item, shape=_leading(part) + named)
    if written.batch:
        item = views.reshaped(
            cx, views.stretched(item, batches[written.batch.name] + named), declared
        )
    return item


def _misfit(cx: Context, part: parameters.ArgumentPart, hint: str = "") -> RefusedError:
    message = f"`{part.name}` is `{source_text(part.type)}`, and this is {described(part.item)}"
    return cx.error("shape-mismatch", message, part.node, hint=hint)
