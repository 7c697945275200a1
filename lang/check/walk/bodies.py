"""The bodies of functions and kernels, once their parameters are bound: results and returns."""

from __future__ import annotations

from dataclasses import replace

from klc.lang.check.model import jumps
from klc.lang.check.model.context import Context, Frame, RefusedError, escaped
from klc.lang.check.model.derived import DerivedKernel
from klc.lang.check.model.items import (
    Declared,
    Item,
    Scalar,
    Tensor,
    grouped_like,
    leaves,
    shaped_like,
)
from klc.lang.check.model.wording import source_text
from klc.lang.check.operands import tensors, views
from klc.lang.check.operands.joins import Join
from klc.lang.check.walk import (
    conditions,
    expressions,
    gradients,
    parameters,
    statements,
    types,
    variables,
    whole_calls,
)
from klc.lang.elements import plain
from klc.lang.ir.ops import Clear
from klc.lang.ir.values import Buffer, constant
from klc.lang.syntax import ast


def run(cx: Context, node: ast.Function | ast.Kernel | ast.Test) -> bool:
    """Checks the statements of a declaration. Gives whether control can reach their end."""
    if isinstance(node, DerivedKernel):
        gradients.derived_body(cx, node)
        return True
    with jumps.region(cx, node):
        return statements.block(cx, node.body)


def function(cx: Context, node: ast.Function, batches: parameters.Batches) -> Item:
    """Inlines a function, whose frame is current, and gives its result."""
    frame = cx.frame
    frame.result_type = types.resolve(cx, node.result) if node.result else None
    returns = frame.returns = Join(cx, node.name)
    reaches_end = run(cx, node)
    if frame.has_faults:
        raise RefusedError
    if reaches_end and (node.result or returns.arrivals):
        raise cx.error(
            "missing-return",
            f"`{node.name.name}` can reach its end without returning a value",
            node.name,
            hint="end every path with `return`",
        )
    if not returns.arrivals:
        return None if node.result is None else _never(cx, frame.result_type, node.name)
    if frame.bare_return:
        raise cx.error(
            "missing-return", "this `return` needs a value, as the others have", frame.bare_return
        )
    result = returns.close()
    if node.result is None:
        return result
    parts = zip(leaves(result), types.leaf_types(node.result), strict=True)
    return shaped_like(result, [_as_callers(cx, *part, batches) for part in parts])


def _never(cx: Context, declared: types.ResolvedType | None, at: ast.Node) -> Item:
    """A stand-in for the result of a function that does not end."""
    if isinstance(declared, tuple):
        return grouped_like(declared, [_never(cx, part, at) for part in declared])
    assert declared is not None
    return tensors.filled(cx, declared.shape, Scalar(constant(declared.elem, 0)), at)


def give_result(cx: Context, node: ast.Return) -> None:
    """Checks a `return`: hands its value to the function's join, and jumps."""
    frame = cx.frame
    jumps.regions_left(cx, node)
    if node.value is None:
        if frame.result_type is not None:
            raise cx.error(
                "missing-return", f"this must return `{types.spelled(frame.result_type)}`", node
            )
        frame.bare_return = node
    elif frame.returns is None:
        hint = "name the result in the signature, as in `-> (y: f32[N])`, and assign to it"
        raise cx.error("misplaced-jump", "a kernel does not return a value", node, hint=hint)
    else:
        item = expressions.value(cx, node.value)
        if any(isinstance(leaf, Declared) and leaf.closure for leaf in leaves(item)):
            message = "a function cannot leave the body that it is declared in"
            raise cx.error("type-mismatch", message, node.value, hint="pass it down instead")
        if frame.result_type is not None:
            item = types.conform(cx, item, frame.result_type, node.value)
        frame.returns.arrive(tensors.snapshot(cx, item, node.value), node.value)
    jumps.take(cx, node)


def start_result(
    cx: Context, result: ast.Parameter, declared: types.Shaped, buffer: Buffer | None
) -> Item:
    """Binds a result, as zeros. One without a buffer is a scalar that lives in a variable."""
    item: Item
    if buffer is None:
        item = variables.scalar(cx, result.name.name, Scalar(constant(declared.elem, 0)))
    else:
        cx.builder.emit(Clear(buffer))
        item = tensors.over(cx, buffer, is_writable=True, is_atomic=declared.elem.is_atomic)
    cx.bind(result.name, item, "result")
    return item


def result_type(cx: Context, result: ast.Parameter) -> types.Shaped:
    declared = types.resolve(cx, result.type, may_be_atomic=True)
    assert isinstance(declared, types.Shaped)
    return declared


def is_in_memory(declared: types.Shaped) -> bool:
    """Whether a result of this type is a buffer, rather than a variable."""
    return bool(declared.shape) or declared.elem.is_atomic


def called_kernel(
    cx: Context,
    frame: Frame,
    callee: Declared,
    node: ast.Kernel,
    batches: parameters.Batches,
    at: ast.Node,
) -> Item:
    """Inlines a kernel, with checks of what it requires, and gives its results."""
    for requirement in node.requires:
        _require(cx, frame, node, requirement, at)
    with cx.within(frame):
        results = []
        for result, declared in [(each, result_type(cx, each)) for each in node.results]:
            name, elem = result.name.name, plain(declared.elem)
            buffer = (
                tensors.allocate(cx, name, elem, declared.shape, result.name)
                if is_in_memory(declared)
                else None
            )
            results.append(start_result(cx, result, declared, buffer))
        run(cx, node)
        whole_calls.record_kernel_call(cx, callee, node, results)
        final = [
            _as_callers(cx, _finished(cx, item, each), each.type, batches)
            for item, each in zip(results, node.results, strict=True)
        ]
    if not final:
        return None
    return final[0] if len(final) == 1 else tuple(final)


def _require(
    cx: Context, frame: Frame, node: ast.Kernel, requirement: ast.Expr, at: ast.Node
) -> None:
    with cx.within(frame):
        holds = conditions.condition(cx, requirement)
    claim = f"`{node.name.name}` requires `{source_text(requirement)}`"
    if holds.is_static and not holds.value.constant and cx.judges_sizes:
        raise cx.error(
            "unmet-requirement", f"{claim}, which is false here", at, also=[(requirement, "")]
        )
    cx.check(holds.value, f"{escaped(claim)}, which is false", at)


def _finished(cx: Context, result: Item, at: ast.Node) -> Item:
    if isinstance(result, Tensor):
        result = replace(result, changes=False, is_writable=False, is_atomic=False)
    return expressions.contents(cx, result, at)


def _as_callers(cx: Context, item: Item, written: ast.Type, batches: parameters.Batches) -> Item:
    """A result, with `*B` turned back into the caller's axes."""
    if isinstance(item, Scalar):
        return Scalar(item.value)
    if (
        isinstance(item, Tensor)
        and isinstance(written, ast.TensorType)
        and written.batch
        and written.batch.name in batches
    ):
        return expressions.contents(
            cx, views.reshaped(cx, item, batches[written.batch.name] + item.shape[1:]), written
        )
    return item
