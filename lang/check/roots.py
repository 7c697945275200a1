"""Elaborates one declaration from the top, with unknowns for its parameters."""

from __future__ import annotations

from collections.abc import Sequence

from klc.lang.analysis.ownership import data_races
from klc.lang.check import (
    attributes,
    bodies,
    conditions,
    constants,
    expressions,
    generics,
    headers,
    integers,
    limits,
    operators,
    parameters,
    tensors,
    types,
    variables,
)
from klc.lang.check.context import Context, Scope
from klc.lang.check.items import Callee, Item, Scalar, Variable
from klc.lang.check.signatures import test_key
from klc.lang.elements import Elem, Number, plain
from klc.lang.ir import ops
from klc.lang.ir.ops import Access, Assume, Block, Opcode, Store
from klc.lang.ir.traverse import blocks
from klc.lang.ir.values import Buffer, Dimension, Role, Value
from klc.lang.signature import EXTENT_LIMIT, Generics
from klc.lang.syntax import ast


def test(cx: Context, node: ast.Test) -> ops.Kernel:
    cx.builder.fast = attributes.find(node, "fast") is not None
    bodies.run(cx, node)
    return ops.Kernel(test_key(node), (), (), (), _written(cx), node.name.span)


def kernel(
    cx: Context, node: ast.Kernel, names: Sequence[ast.Name], choice: Generics
) -> ops.Kernel:
    header = _Header(cx, node, names, choice)
    for requirement in node.requires:
        with cx.recovering():
            _assume(cx, conditions.condition(cx, requirement), requirement, node)
    results: dict[Buffer, Item] = {}
    for result in node.results:
        with cx.recovering(result.name):
            declared = header.declared(result.type, may_be_atomic=True)
            buffer = header.buffer(result, result.type, declared, Role.RESULT)
            results[buffer] = bodies.start_result(
                cx, result, declared, buffer if bodies.is_in_memory(declared) else None
            )
    bodies.run(cx, node)
    for buffer, item in results.items():
        if isinstance(item, Variable):
            cx.builder.emit(
                Store(buffer, (), variables.read(cx, item, node.name).value, Access(buffer.span))
            )
    dimensions = tuple(header.dimensions.values())
    return ops.Kernel(
        node.name.name,
        dimensions,
        tuple(header.inputs),
        tuple(results),
        _written(cx),
        node.name.span,
    )


def function(cx: Context, node: ast.Function, names: Sequence[ast.Name], choice: Generics) -> None:
    """Checks a function apart from its callers, so in no particular scope."""
    with cx.moved(scope=Scope.ANY):
        _Header(cx, node, names, choice)
        if trait := attributes.find(node, "associative"):
            with cx.recovering():
                operators.identity_of(cx, node, trait)
        bodies.function(cx, node, {})
    cx.diagnostics += data_races(_written(cx))


class _Header:
    """Binds a declaration's generics, dimensions and parameters."""

    def __init__(
        self, cx: Context, node: Callee, names: Sequence[ast.Name], choice: Generics
    ) -> None:
        self._cx = cx
        cx.builder.fast = attributes.find(node, "fast") is not None
        for generic in node.generics:
            with cx.recovering(generic.name):
                item = self._generic(node, generic, choice.get(generic.name.name))
                cx.bind(generic.name, item, "generic")
        self.dimensions = {name.name: Dimension(name.name) for name in names}
        for name in names:
            cx.bind(name, Scalar(self.dimensions[name.name]), "dimension")
        with cx.recovering():
            cx.frame.default_float = types.default_float(cx, parameters.signature_types(node))
        made: dict[ast.Parameter, list[Buffer | Value]] = {each: [] for each in node.parameters}
        # Scalars go first, since shapes may mention them.
        for parameter in sorted(
            node.parameters, key=lambda each: bool(headers.tensor_types((each,)))
        ):
            with cx.recovering(parameter.name):
                if parameter.default:
                    parameters.default_of(cx, parameter, parameter.default)
                cx.bind(
                    parameter.name,
                    self._unknown(parameter, parameter.type, made[parameter]),
                    "parameter",
                )
        self.inputs = [each for parts in made.values() for each in parts]

    def _generic(self, node: Callee, generic: ast.Generic, chosen: Elem | Number | None) -> Item:
        cx = self._cx
        if isinstance(generic, ast.TypeParameter):
            if not isinstance(chosen, Elem):
                raise generics.unknown(cx, node, generic, generic)
            if chosen not in generics.allowed(cx, generic):
                raise generics.outside(cx, node, generic, chosen, generic)
            return chosen
        if generic.default:
            exact = generics.default_of(cx, generic.default)
            # A caller can pass a default only as a Python number, which is less precise.
            if chosen is None or repr(chosen) == repr(constants.number_of(exact)):
                return exact
        if chosen is None or isinstance(chosen, Elem):
            raise generics.unknown(cx, node, generic, generic)
        return constants.of_number(chosen)

    def _unknown(
        self, parameter: ast.Parameter, written: ast.Type, made: list[Buffer | Value]
    ) -> Item:
        cx = self._cx
        if isinstance(written, ast.TupleType):
            return tuple(self._unknown(parameter, item, made) for item in written.items)
        declared = self.declared(written, parameter.mutable)
        if not isinstance(written, ast.TensorType):
            made.append(value := Value(declared.elem, parameter.name.name))
            return Scalar(value)
        made.append(
            buffer := self.buffer(
                parameter, written, declared, Role.MUTABLE if parameter.mutable else Role.INPUT
            )
        )
        return tensors.over(cx, buffer, parameter.mutable, declared.elem.is_atomic)

    def declared(self, written: ast.Type, may_be_atomic: bool) -> types.Shaped:
        """A type whose extents the caller has checked."""
        cx, builder = self._cx, self._cx.builder
        elem = types.element(cx, written, may_be_atomic)
        if not isinstance(written, ast.TensorType):
            return types.Shaped(elem)
        shape = []
        for node in (written.batch, *written.shape) if written.batch else written.shape:
            item = expressions.value(cx, node)
            scalar = integers.integer(cx, item, "an extent", node)
            extent = (
                integers.extent(cx, item, node)
                if scalar.is_static
                else integers.unwrapped(cx, scalar.value)
            )
            if not (
                builder.facts.nonnegative(extent) and builder.facts.at_most(extent, EXTENT_LIMIT)
            ):
                builder.emit(Assume(builder.relate(Opcode.IN_RANGE, extent, EXTENT_LIMIT)))
            shape.append(extent)
        integers.require_shape(cx, tuple(shape), written)
        return types.Shaped(elem, tuple(shape))

    def buffer(
        self, owner: ast.Parameter, written: ast.Type, declared: types.Shaped, role: Role
    ) -> Buffer:
        batch = written.batch if isinstance(written, ast.TensorType) else None
        return Buffer(
            owner.name.name,
            plain(declared.elem),
            declared.shape,
            role,
            owner.name.span,
            self.dimensions.get(batch.name) if batch else None,
        )


def _assume(cx: Context, holds: Scalar, requirement: ast.Expr, node: ast.Kernel) -> None:
    if holds.value.constant is False and holds.is_static:
        message = f"`{node.name.name}` requires this, which is false"
        raise cx.error("unmet-requirement", message, requirement)
    # The caller compares floats exactly, and the kernel after rounding, so they may disagree.
    if holds.value.constant is None and not _involves_floats(holds.value):
        cx.builder.emit(Assume(holds.value))


def _involves_floats(value: Value) -> bool:
    op = value.definition
    return value.elem.is_float or (op is not None and any(map(_involves_floats, op.args)))


def _written(cx: Context) -> Block:
    body = tuple(cx.builder.ops)
    level = [body]
    for _ in range(limits.NESTING):
        level = [inner for block in level for op in block for inner in blocks(op)]
        if not level:
            return body
    raise cx.limit(
        f"once calls are inlined, blocks here nest more than {limits.NESTING} deep",
        "each early `return`, `break` or `continue` nests what follows it; use a loop or a table",
    )
