"""`while`, `for`, and the three parallel loops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from klc.lang.check.model import jumps, patterns
from klc.lang.check.model.context import Context, Scope
from klc.lang.check.model.items import Scalar, Variable, leaves
from klc.lang.check.model.patterns import AxisPattern
from klc.lang.check.operands import integers, updates
from klc.lang.check.operands.tensors import polys
from klc.lang.check.walk import conditions, constants, domains, expressions, statements
from klc.lang.ir.ops import Forall, Index, Opcode
from klc.lang.ir.poly import product, unflatten
from klc.lang.ir.values import TRUE, Cell, Value
from klc.lang.syntax import ast

WIDTHS = 1, 2, 4, 8, 16, 32, 64

_IndexedLoop = ast.For | ast.ParallelLoop


class _Clobbers:
    """The cells that a loop may assign. Any other holds inside it what it held before."""

    def __init__(self, cx: Context, body: ast.Block) -> None:
        self._variables = cx.variable_cells
        self._assigned = {
            leaf.cell
            for name in _assigned_names(body)
            if (binding := cx.frame.find(name))
            for leaf in leaves(binding.item)
            if isinstance(leaf, Variable)
        }

    def __contains__(self, cell: object) -> bool:
        return cell in self._assigned or cell not in self._variables


def _assigned_names(node: ast.Node) -> Iterator[str]:
    match node:
        case ast.Assign():
            yield from _target_names(node.target)
        case (
            ast.Block() | ast.If() | ast.Attributed() | ast.While() | ast.For() | ast.ParallelLoop()
        ):
            for child in node.children():
                yield from _assigned_names(child)


def _target_names(node: ast.Node) -> Iterator[str]:
    """Those that are assigned, and not those that only pick an element."""
    if isinstance(node, ast.Name):
        yield node.name
    for child in [node.base] if isinstance(node, ast.Index) else node.children():
        yield from _target_names(child)


def while_loop(cx: Context, node: ast.While) -> bool:
    """Checks a `while`. Gives whether control can reach what follows it."""
    builder, running = cx.builder, jumps.running_flag(cx, node.body)
    tests: list[Scalar] = []
    regions: list[jumps.JumpRegion] = []

    def test() -> Scalar:
        tests.append(conditions.condition_or_unknown(cx, node.condition))
        return tests[0]

    def head() -> Value:
        if running is None:
            return test().value
        is_running = Scalar(builder.get(running, cx.site(node.condition)))
        return conditions.short_circuit(cx, is_running, test, True, node.condition).value

    def body() -> None:
        with jumps.region(cx, node, running) as region:
            regions.append(region)
            statements.block(cx, node.body)

    builder.repeat(head, body, cx.site(node.condition), _Clobbers(cx, node.body))
    is_endless = tests[0].is_static and tests[0].value is TRUE and not regions[0].is_broken
    return not is_endless


def for_loop(cx: Context, node: ast.For) -> None:
    _in_order(cx, node, jumps.running_flag(cx, node.body))


def parallel_loop(cx: Context, node: ast.ParallelLoop) -> None:
    simd = None
    with cx.recovering():
        simd = _width(cx, node)
    if node.at is not None:
        _one_visit(cx, node, node.at, *_header(cx, node))
    elif node.kind == "sweep" and cx.place.scope in (Scope.LANE, Scope.ANY):
        _in_order(cx, node, running=None)
    else:
        _in_any_order(cx, node, simd)


def _in_any_order(cx: Context, node: ast.ParallelLoop, simd: int | None) -> None:
    """Where later axes depend on the first, a group takes each index of those."""
    head, rest = domains.independent_axes(cx, node)
    (parts, axes), outer = _header(cx, head), cx.place
    inner = outer.scope
    if inner in (Scope.DEVICE, Scope.GROUP):
        inner = Scope.GROUP if node.kind == "parallel" or rest else Scope.LANE
    has_planes = node.kind == "elementwise" and outer.scope is not Scope.LANE
    extents, names = tuple(axis.count for axis in axes), patterns.index_names(parts)
    clobbers = _Clobbers(cx, node.body)

    def write() -> None:
        start = cx.builder.bookmark()
        with (
            cx.builder.forall(
                extents, cx.site(node.domain), names, node.kind, simd, outer.label, clobbers
            ) as steps,
            cx.moved(
                scope=inner,
                depth=outer.depth + 1,
                plane_loop=node if has_planes else None,
                plane_step=polys(steps)[-1] if steps else None,
                label="",
            ),
            _indices(cx, head, parts, axes, polys(steps)),
        ):
            if rest:
                _in_any_order(cx, rest, simd)
            else:
                _body(cx, node)
        if rest:
            written = cx.builder.written_since(start)
            halves = (updates.around(op) if isinstance(op, Forall) else op for op in written)
            cx.builder.rewrite_since(start, halves)

    cx.branch(Scalar(domains.has_indices(cx, axes)), write, lambda: None, node.domain)
    _round_reductions(cx, node)


def _header(cx: Context, node: _IndexedLoop) -> tuple[list[AxisPattern], list[domains.Axis]]:
    """The patterns and the axes. After a fault there are none, but the body is still checked."""
    is_sweep = isinstance(node, ast.ParallelLoop) and node.kind == "sweep"
    with cx.recovering():
        axes = domains.of_loop(cx, node.domain, takes_tensor=is_sweep)
        parts = patterns.per_axis(cx, node.pattern, len(axes), node.domain)
        return parts, [domains.in_runs(cx, *pair) for pair in zip(axes, parts, strict=True)]
    return [], []


@contextmanager
def _indices(
    cx: Context,
    node: _IndexedLoop,
    parts: Sequence[AxisPattern],
    axes: Sequence[domains.Axis],
    steps: Index,
) -> Iterator[None]:
    """A scope in which the loop's indices have their names."""
    with cx.scope():
        for name in [] if parts else patterns.names_in(node.pattern):
            cx.bind(name, None, "refused")
        domains.bind_indices(cx, parts, axes, steps)
        yield


def _body(cx: Context, node: _IndexedLoop, running: Cell | None = None) -> None:
    with jumps.region(cx, node, running):
        statements.block(cx, node.body)


def _in_order(cx: Context, node: _IndexedLoop, running: Cell | None) -> None:
    head, rest = domains.independent_axes(cx, node)
    parts, axes = _header(cx, head)
    builder, span, clobbers = cx.builder, cx.site(node.domain), _Clobbers(cx, node.body)

    def write() -> None:
        with ExitStack() as nest:
            steps = [
                nest.enter_context(builder.loop(axis.count, name, running, span, clobbers))
                for axis, name in zip(axes, patterns.index_names(parts), strict=True)
            ]
            with _indices(cx, head, parts, axes, polys(steps)):
                if rest:
                    _in_order(cx, rest, running)
                else:
                    _body(cx, node, running)

    guard = builder.all_of(*(axis.guard for axis in axes))
    cx.branch(Scalar(guard), write, lambda: None, node.domain)


def _one_visit(
    cx: Context,
    node: ast.ParallelLoop,
    at: ast.Expr,
    parts: Sequence[AxisPattern],
    axes: Sequence[domains.Axis],
) -> None:
    builder, scope = cx.builder, cx.place.scope
    if scope not in (Scope.LANE, Scope.ANY):
        hint = "put the sweep inside `elementwise`, where its visits have an order"
        raise cx.error(
            "wrong-scope", "`at` needs lane scope", at, f"this is {scope.value} scope", hint
        )
    number = integers.integer(cx, expressions.value(cx, at), "the number of a visit", at)
    visit, counts = integers.as_index(cx, number.value), tuple(axis.count for axis in axes)
    total = product(counts)
    exists = builder.all_of(
        domains.has_indices(cx, axes), builder.relate(Opcode.IN_RANGE, visit, total)
    )
    if number.is_static and exists.constant is False and parts and cx.judges_sizes:
        message = f"this sweep makes {total} visits, so none is number {visit}"
        raise cx.error("index-out-of-range", message, at, hint="visits count from 0")
    cx.check(exists, "a sweep of {} visits has no visit {}", at, total, visit)
    with _indices(cx, node, parts, axes, unflatten(visit, counts)):
        _body(cx, node)


def _width(cx: Context, node: ast.ParallelLoop) -> int | None:
    if node.simd is None:
        return None
    width = constants.integer(cx, node.simd, "a SIMD width")
    if width not in WIDTHS:
        hint = "choose a power of two up to 64, or `simd_width(T)`"
        raise cx.error("bad-simd", f"there is no SIMD width {width}", node.simd, hint=hint)
    if cx.place.scope is Scope.LANE:
        hint = "put `simd` on the outer loop, or make that loop `parallel`"
        message = "`simd` cannot be honoured in lane scope, which is one lane already"
        raise cx.error("bad-simd", message, node.simd, hint=hint)
    return width


def _round_reductions(cx: Context, at: ast.Node) -> None:
    """Narrow variables accumulate in their wide cells, and round once the outermost loop ends."""
    builder = cx.builder
    for variable in [each for each in cx.unrounded if each.depth >= cx.place.depth]:
        cx.unrounded.remove(variable)
        rounded = builder.cast(builder.get(variable.cell, cx.site(at)), variable.elem)
        builder.set(variable.cell, builder.cast(rounded, variable.cell.elem), cx.site(at))
