"""Elaborates one declaration from the top, with unknowns for its parameters."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

from klc.lang.analysis.overflow import is_below
from klc.lang.analysis.ownership import Ownership
from klc.lang.check.model import attributes, limits
from klc.lang.check.model.context import Context, RefusedError, Scope, escaped
from klc.lang.check.model.items import Callee, Item, Scalar, Variable, grouped_like
from klc.lang.check.model.wording import source_text
from klc.lang.check.operands import integers, tensors, updates
from klc.lang.check.program.signatures import test_key
from klc.lang.check.walk import (
    bodies,
    combiners,
    conditions,
    constants,
    expressions,
    functions,
    generics,
    headers,
    parameters,
    types,
    variables,
)
from klc.lang.elements import Elem, Number, exact_key, plain
from klc.lang.ir import ops
from klc.lang.ir.ops import Access, Assume, Block, Opcode, Store
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import blocks
from klc.lang.ir.values import Buffer, Dimension, Role, Value
from klc.lang.signature import ABSENT, EXTENT_LIMIT, GenericChoice, Generics
from klc.lang.syntax import ast

_CAN_WRAP = Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.NEG, Opcode.SHL
_NEED_EXACT_OPERANDS = Opcode.FLOORDIV, Opcode.MOD, Opcode.SHR, Opcode.MIN, Opcode.MAX
_SAFE_MAGNITUDE = (1 << 63) - (1 << 20)
"""It leaves room for rounding."""


def test(cx: Context, node: ast.Test) -> ops.KernelIR:
    """The IR of a test, as a kernel without parameters."""
    bodies.run(cx, node)
    return ops.KernelIR(
        test_key(node), (), (), (), _written(cx), node.name.span, advice=tuple(cx.advice)
    )


def kernel(
    cx: Context, node: ast.Kernel, names: Sequence[ast.Name], choice: Generics
) -> ops.KernelIR:
    """The IR of a kernel whose dimensions are `names`, for one choice of generics."""
    header = _Header(cx, node, names, choice)
    for requirement in node.requires:
        with cx.recovering(), _as_the_caller_computes(cx):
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
    return ops.KernelIR(
        node.name.name,
        dimensions,
        tuple(header.inputs),
        tuple(results),
        _written(cx),
        node.name.span,
        advice=tuple(cx.advice),
    )


def function(cx: Context, node: ast.Function, names: Sequence[ast.Name], choice: Generics) -> None:
    """Checks a function apart from its callers, so in no particular scope."""
    with cx.moved(scope=Scope.ANY):
        _Header(cx, node, names, choice)
        if trait := attributes.find(node, "associative"):
            with cx.recovering():
                combiners.identity_of(cx, node, trait)
        bodies.function(cx, node, {})
    ownership = Ownership(_written(cx))
    cx.diagnostics += ownership.races
    cx.racing_writes |= ownership.racing_writes


class _Header:
    """Binds a declaration's generics, dimensions and parameters."""

    def __init__(
        self, cx: Context, node: Callee, names: Sequence[ast.Name], choice: Generics
    ) -> None:
        self._cx = cx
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
        for parameter in sorted(node.parameters, key=_binding_order):
            with cx.recovering(parameter.name):
                self._bind(parameter, choice, made[parameter])
        self.inputs = [each for parts in made.values() for each in parts]

    def _bind(self, parameter: ast.Parameter, choice: Generics, made: list[Buffer | Value]) -> None:
        cx = self._cx
        if parameter.is_optional and choice.get(parameter.name.name) == ABSENT:
            # Gradients count parameters, so it keeps its place until they are done.
            self._unknown(parameter, parameter.type, made)
            cx.bind(parameter.name, None, "absent")
            return
        if parameter.default and not parameter.is_optional:
            parameters.default_of(cx, parameter, parameter.default)  # Only for its faults.
        if isinstance(parameter.type, ast.FunctionType):
            functions.bind_unknown(cx, parameter)
        else:
            cx.bind(parameter.name, self._unknown(parameter, parameter.type, made), "parameter")

    def _generic(self, node: Callee, generic: ast.Generic, chosen: GenericChoice | None) -> Item:
        cx = self._cx
        if isinstance(generic, ast.TypeParameter):
            if not isinstance(chosen, Elem):
                raise generics.unknown(cx, node, generic, generic)
            if chosen not in generics.allowed(cx, generic):
                raise generics.outside(cx, node, generic, chosen, generic)
            return chosen
        if isinstance(generic, ast.FunctionParameter):
            if chosen is not None:
                # A caller names it. The gradient of a kernel passes on the function itself.
                item = (
                    functions.spelled(cx, chosen, generic)
                    if isinstance(chosen, str)
                    else cast(Item, chosen)
                )
                return functions.require_callable(cx, item, generic.name.name, generic)
            if generic.default is None:
                raise RefusedError  # What uses it is checked when a caller has chosen it.
            return generics.default_function(cx, generic.name, generic.default)
        assert not isinstance(chosen, str)
        if generic.default:
            exact = generics.default_of(cx, generic.default)
            # A caller can pass a default only as a Python number, which is less precise.
            if chosen is None or _is_same(chosen, constants.number_of(exact)):
                return exact
        if chosen is None or isinstance(chosen, Elem):
            raise generics.unknown(cx, node, generic, generic)
        return constants.of_number(chosen)

    def _unknown(
        self, parameter: ast.Parameter, written: ast.Type, made: list[Buffer | Value]
    ) -> Item:
        cx = self._cx
        if isinstance(written, ast.TupleType):
            return grouped_like(
                written, [self._unknown(parameter, item, made) for item in written.items]
            )
        declared = self.declared(written, parameter.mutable)
        if not isinstance(written, ast.TensorType):
            value = Value(declared.elem, parameter.name.name)
            made.append(value)
            return Scalar(value)
        role = Role.MUTABLE if parameter.mutable else Role.INPUT
        buffer = self.buffer(parameter, written, declared, role)
        made.append(buffer)
        return tensors.over(cx, buffer, parameter.mutable, declared.elem.is_atomic)

    def declared(self, written: ast.Type, may_be_atomic: bool) -> types.Shaped:
        """A type whose extents the caller has checked."""
        cx = self._cx
        elem = types.element(cx, written, may_be_atomic)
        if not isinstance(written, ast.TensorType):
            return types.Shaped(elem)
        nodes = (written.batch, *written.shape) if written.batch else written.shape
        shape = tuple(map(self._extent, nodes))
        integers.require_shape(cx, shape, written)
        return types.Shaped(elem, shape)

    def _extent(self, node: ast.Expr) -> Poly:
        cx, builder = self._cx, self._cx.builder
        scalar = integers.integer(cx, expressions.value(cx, node), "an extent", node)
        if scalar.is_static:
            return integers.extent(cx, scalar, node)
        extent = integers.unwrapped(cx, scalar.value)
        with _as_the_caller_computes(cx):
            exact = integers.integer(cx, expressions.value(cx, node), "an extent", node)
        agrees = builder.relate(Opcode.EQ, extent, integers.as_index(cx, exact.value))
        cx.check(agrees, f"`{escaped(source_text(node))}` overflows `{scalar.kind}`", node)
        for part in _must_not_wrap(exact.value):
            if not builder.facts.cannot_wrap(part):
                message = f"a part of `{escaped(source_text(node))}` overflows `i64`"
                cx.check(is_below(builder, part, _SAFE_MAGNITUDE), message, node)
        if not (builder.facts.nonnegative(extent) and builder.facts.at_most(extent, EXTENT_LIMIT)):
            builder.emit(Assume(builder.relate(Opcode.IN_RANGE, extent, EXTENT_LIMIT)))
        return extent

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


def _binding_order(parameter: ast.Parameter) -> int:
    """Scalars, then tensors, then functions: the types of each may mention those before."""
    if isinstance(parameter.type, ast.FunctionType):
        return 2
    return 1 if headers.tensor_types((parameter,)) else 0


def _is_same(chosen: Elem | Number, default: Number | None) -> bool:
    if isinstance(chosen, Elem) or default is None:
        return False
    return exact_key(chosen) == exact_key(default)


def _must_not_wrap(value: Value) -> Iterator[Poly]:
    """The operands of its quotients and choices, where a wrap would not cancel out."""
    if (op := value.definition) is not None:
        for arg in op.args:
            yield from _must_not_wrap(arg)
            if op.opcode in _NEED_EXACT_OPERANDS and arg.elem is Elem.I64:
                yield Poly.of(arg)


def _assume(cx: Context, holds: Scalar, requirement: ast.Expr, node: ast.Kernel) -> None:
    if holds.value.constant is False and holds.is_static:
        message = f"`{node.name.name}` requires this, which is false"
        raise cx.error("unmet-requirement", message, requirement)
    if holds.value.constant is None and _is_exact(cx, holds.value):
        cx.builder.emit(Assume(holds.value))


def _is_exact(cx: Context, value: Value) -> bool:
    """Whether the kernel computes it as the caller did, who neither rounds nor wraps."""
    op = value.definition
    if op is None or value.elem.is_float:
        return not value.elem.is_float
    if op.opcode in _CAN_WRAP:
        poly = value.poly
        counts_elements = poly is not None and all(isinstance(a, Dimension) for a in poly.atoms())
        if poly is None or not (counts_elements or cx.builder.facts.cannot_wrap(poly)):
            return False
    return all(_is_exact(cx, arg) for arg in op.args)


@contextmanager
def _as_the_caller_computes(cx: Context) -> Iterator[None]:
    """Widens the narrow integer parameters inside, since a signature's arithmetic is exact."""
    with cx.scope():
        for name, binding in cx.frame.header.items():
            item = binding.item
            if isinstance(item, Scalar) and item.kind.is_int and item.kind.size < 8:
                widened = Scalar(cx.builder.cast(item.value, Elem.I64))
                cx.frame.scopes[-1][name] = replace(binding, item=widened)
        yield


def _written(cx: Context) -> Block:
    body = tuple(cx.builder.ops)
    level = [body]
    for _ in range(limits.NESTING):
        level = [inner for block in level for op in block for inner in blocks(op)]
        if not level:
            return updates.lowered(body) if cx.shared_updates else body
    raise cx.limit(
        f"once calls are inlined, blocks here nest more than {limits.NESTING} deep",
        "each early `return`, `break` or `continue` nests what follows it; use a loop or a table",
    )
