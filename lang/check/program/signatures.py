"""A kernel's header as a `Signature`: what callers must know before any generic is chosen."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from klc.lang import signature
from klc.lang.binding import plan_binding
from klc.lang.check.model import patterns
from klc.lang.check.model.context import Context
from klc.lang.check.model.items import ScalarOperand
from klc.lang.check.model.wording import header_text
from klc.lang.check.operands import conversions
from klc.lang.check.walk import constants, formulas, generics, types
from klc.lang.elements import Elem, Number
from klc.lang.signature import (
    ConstGeneric,
    FunctionGeneric,
    GenericDeclaration,
    GenericElem,
    Signature,
    Term,
    TypeGeneric,
)
from klc.lang.syntax import ast


def test_key(node: ast.Test) -> str:
    return f'test "{node.name.value}"'


def of_test(node: ast.Test) -> Signature:
    return Signature(
        test_key(node),
        (),
        (),
        (),
        (),
        (),
        header_text(node),
        node.doc,
        node.span.source.path,
        node.span.line,
    )


def of_kernel(cx: Context, node: ast.Kernel, dimensions: Sequence[ast.Name]) -> Signature:
    reader = _HeaderReader(cx, node, dimensions)
    declared = Signature(
        node.name.name,
        tuple(map(reader.generic, node.generics)),
        tuple(reader.parameter(each, is_result=False) for each in node.parameters),
        tuple(reader.parameter(each, is_result=True) for each in node.results),
        tuple(name.name for name in dimensions),
        tuple(map(reader.term, node.requires)),
        header_text(node),
        node.doc,
        node.span.source.path,
        node.span.line,
    )
    return replace(declared, plan=plan_binding(declared))


class _HeaderReader:
    def __init__(self, cx: Context, node: ast.Kernel, dimensions: Sequence[ast.Name]) -> None:
        self._cx = cx
        self._types = {
            each.name.name for each in node.generics if isinstance(each, ast.TypeParameter)
        }
        own = {each.name.name for each in (*node.generics, *node.parameters, *node.results)}
        self._variables = {
            *(name.name for name in dimensions),
            *(each.name.name for each in node.generics if isinstance(each, ast.ConstParameter)),
            *(
                each.name.name
                for each in node.parameters
                if not isinstance(each.type, ast.TensorType)
            ),
        }
        self._opaque = own - self._variables

    def term(self, node: ast.Expr) -> Term:
        found = formulas.formula(self._cx, node, self._variables, self._opaque)
        return Term(found, " ".join(node.span.text.split()))

    def generic(self, node: ast.Generic) -> GenericDeclaration:
        if isinstance(node, ast.FunctionParameter):
            if node.default and not isinstance(node.default, ast.Name | ast.Member):
                message, hint = "the default is not the name of a function", "write it as `nn.relu`"
                raise self._cx.error("type-mismatch", message, node.default, hint=hint)
            default = "".join(node.default.span.text.split()) if node.default else None
            return FunctionGeneric(node.name.name, default)
        if isinstance(node, ast.TypeParameter):
            return TypeGeneric(node.name.name, generics.allowed(self._cx, node))
        return ConstGeneric(node.name.name, self._default(node.default))

    def parameter(self, node: ast.Parameter, is_result: bool) -> signature.Parameter:
        written = node.type
        elem = self._element(written, is_result or node.mutable)
        if isinstance(written, ast.TensorType):
            shape = tuple(map(self.term, written.shape))
            batch = written.batch.name if written.batch else None
            return signature.Parameter(
                node.name.name, elem, shape, batch, node.mutable, optional=node.is_optional
            )
        return signature.Parameter(
            node.name.name, elem, () if is_result else None, default=self._default(node.default)
        )

    def _default(self, node: ast.Expr | None) -> Number | None:
        if node is None:
            return None
        own = self._variables | self._opaque
        if used := [each for each in patterns.names_in(node) if each.name in own]:
            message = "a kernel's default cannot depend on its generics or its other parameters"
            raise self._cx.error("not-constant", message, used[0], hint="give a plain constant")
        item = constants.value(self._cx, node, "a default")
        is_complex = isinstance(item, ScalarOperand) and conversions.is_complex(item.kind)
        return constants.number_of(item if is_complex else generics.as_value(self._cx, item, node))

    def _element(self, node: ast.Type, may_be_atomic: bool) -> Elem | GenericElem:
        inner, functions, is_atomic = node, set(), False
        while isinstance(inner, ast.TensorType | ast.DerivedType | ast.AtomicType):
            if isinstance(inner, ast.DerivedType):
                functions.add(inner.function)
            is_atomic |= isinstance(inner, ast.AtomicType)
            inner = inner.element
        if isinstance(inner, ast.Name) and inner.name in self._types:
            return GenericElem(inner.name, "wide" in functions, is_atomic, "real" in functions)
        return types.element(self._cx, node, may_be_atomic)
