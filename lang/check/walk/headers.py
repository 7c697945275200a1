"""The rules for a declaration's header that hold whatever its generics turn out to be."""

from __future__ import annotations

from dataclasses import replace

from klc.lang.binding import propagate
from klc.lang.check.model import attributes, patterns
from klc.lang.check.model.context import Context
from klc.lang.check.model.items import Callee
from klc.lang.check.walk import dimensions, generics, gradients, names, types
from klc.lang.phrases import listed
from klc.lang.syntax import ast

RESERVED = "out", "device", "stream"
"""Python callers pass these to every kernel."""


def validate(cx: Context, node: Callee) -> list[ast.Name]:
    """Reports every fault, and gives the dimensions in the order that they appear."""
    is_kernel = isinstance(node, ast.Kernel)
    results = node.results if isinstance(node, ast.Kernel) else ()
    attributes.validate(cx, node)
    if not cx.frame.has_faults:
        with cx.recovering():
            gradients.validate(cx, node)
    with cx.recovering():
        patterns.require_distinct(
            cx, (each.name for each in (*node.generics, *node.parameters, *results))
        )
    for generic in node.generics:
        with cx.recovering():
            if isinstance(generic, ast.TypeParameter):
                generics.allowed(cx, generic)
    for name in (each.name for each in (*node.generics, *node.parameters) if is_kernel):
        if name.name in RESERVED:
            hint = "rename it" + ("; results are declared after `->`" if name.name == "out" else "")
            cx.error(
                "reserved-name",
                f"callers pass `{name.name}` to every kernel, so no parameter can be called that",
                name,
                hint=hint,
            )
    for parameter in node.parameters:
        with cx.recovering():
            _validate_parameter(cx, parameter, is_kernel)
    for result in (each for each in results if isinstance(each.type, ast.TupleType)):
        with cx.recovering():
            message = "a result is a scalar or a tensor"
            raise cx.error("bad-signature", message, result.type, hint="list several results")
    found: list[ast.Name] = []
    with cx.scope(), cx.recovering():
        found = _dimensions(cx, node)
    _validate_batches(cx, node)
    if not cx.frame.has_faults:
        with cx.recovering():
            _validate_optionals(cx, node)
    return found


def tensor_types(parameters: tuple[ast.Parameter, ...]) -> list[ast.TensorType]:
    leaves = (leaf for each in parameters for leaf in types.leaf_types(each.type))
    return [leaf for leaf in leaves if isinstance(leaf, ast.TensorType)]


def _validate_parameter(cx: Context, parameter: ast.Parameter, is_kernel: bool) -> None:
    written = parameter.type
    if is_kernel and isinstance(written, ast.FunctionType):
        hint = f"make it a generic: `[fn {parameter.name.name.upper()}]`"
        raise cx.error("bad-signature", "a kernel's parameter is no function", written, hint=hint)
    if is_kernel and isinstance(written, ast.TupleType):
        noun = "records" if isinstance(written, ast.RecordType) else "tuples"
        raise cx.error(
            "bad-signature",
            f"a kernel takes scalars and tensors, not {noun}",
            written,
            hint="give each item a parameter",
        )
    has_axes = isinstance(written, ast.TensorType) and (written.shape or written.batch)
    if parameter.mutable and not has_axes and not isinstance(written, ast.Invalid):
        hint = "give it back as a result, or copy it into a `var`"
        raise cx.error(
            "bad-signature", "only a tensor parameter can be `mut`", parameter, hint=hint
        )


def _validate_optionals(cx: Context, node: Callee) -> None:
    """Whichever tensors a call leaves out, the others must still tell their own dimensions."""
    required = tuple(each for each in node.parameters if not each.is_optional)
    optional = [each for each in node.parameters if each.is_optional]
    batches = {each.batch.name for each in tensor_types(required) if each.batch}
    for batch in (each.batch for each in tensor_types(tuple(optional))):
        if batch and batch.name not in batches:
            message = f"only an optional tensor has `*{batch.name}`"
            raise cx.error("bad-signature", message, batch, hint="give a required one that batch")
    for given in [(), *((each,) for each in optional)] if optional else []:
        with cx.scope():
            _dimensions(cx, replace(node, parameters=required + given))


def _validate_batches(cx: Context, node: Callee) -> None:
    batches = {written.batch.name for written in tensor_types(node.parameters) if written.batch}
    results = (
        [each.type for each in node.results] if isinstance(node, ast.Kernel) else [node.result]
    )
    for written in (leaf for each in results if each for leaf in types.leaf_types(each)):
        if (
            isinstance(written, ast.TensorType)
            and written.batch
            and written.batch.name not in batches
        ):
            name = written.batch.name
            cx.error(
                "bad-signature",
                f"no parameter has `*{name}`",
                written.batch,
                hint=f"start a parameter's shape with `*{name}`",
            )


def _dimensions(cx: Context, node: Callee) -> list[ast.Name]:
    """Checks that the arguments' shapes can tell each of them."""
    for each in (*node.generics, *node.parameters):
        cx.bind(each.name, None, "refused")
    written = tensor_types(node.parameters)
    roots = [part for each in written for part in (each.batch, *each.shape) if part]
    for root in roots:
        if isinstance(root, ast.Name) and root.name.islower() and not names.is_known(cx, root.name):
            hint = f"a new dimension is capitalised: write `{root.name.capitalize()}`"
            raise cx.error("unknown-name", f"there is no name `{root.name}`", root, hint=hint)
    found: dict[str, ast.Name] = {}
    for name in (name for root in roots for name in dimensions.unbound_names(cx, node, root)):
        found.setdefault(name.name, name)
    for batch in (each.batch for each in written if each.batch and each.batch.name not in found):
        message = "`*` is followed by a new name that starts with a capital letter"
        raise cx.error("bad-signature", message, batch, hint="write `*B`")

    def solve(root: ast.Expr) -> bool:
        new = dimensions.unbound_names(cx, node, root)
        if is_solvable := len(new) == 1 and _is_linear(root, new[0].name):
            cx.bind(new[0], None, "refused")
        return is_solvable

    propagate(roots, lambda root: isinstance(root, ast.Name), solve)
    for root in roots:
        if new := dimensions.unbound_names(cx, node, root):
            raise cx.error(
                "bad-signature",
                f"a call cannot tell {listed(name.name for name in new)} from this extent",
                root,
                hint="an extent is linear in at most one new name; pass the others as integers",
            )
    return list(found.values())


def _is_linear(node: ast.Node, name: str) -> bool:
    match node:
        case ast.Unary("+" | "-", operand):
            return _is_linear(operand, name)
        case ast.Binary(operator, left, right) if operator in ("+", "-", "*"):
            sides = [side for side in (left, right) if patterns.mentions(side, name)]
            return (operator != "*" or len(sides) == 1) and all(
                _is_linear(side, name) for side in sides
            )
    return isinstance(node, ast.Name)
