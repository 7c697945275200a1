"""The checker's part in gradients: the body of a derived kernel, and the rules that users give."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import cast

from klc.lang.check.model import attributes, derived
from klc.lang.check.model.arguments import Given
from klc.lang.check.model.context import Context, LimitError, RefusedError
from klc.lang.check.model.derived import DerivedKernel
from klc.lang.check.model.items import Callee, Declared, Item, Scalar, Tensor, Variable
from klc.lang.check.model.modules import Namespace
from klc.lang.check.model.wording import described, suggestion
from klc.lang.check.operands import conversions, views
from klc.lang.check.walk import calls, expressions, optionals, schedules, whole_calls
from klc.lang.elements import wide
from klc.lang.errors import CompileError
from klc.lang.ir import ops
from klc.lang.ir.complex_splitting import split_inside
from klc.lang.ir.traverse import computes_only, walk
from klc.lang.ir.values import Buffer, Cell, Lazy, Value, constant
from klc.lang.signature import ABSENT, Generics
from klc.lang.syntax import ast

_KINDS = {"derivative": ast.Function, "gradient": ast.Kernel}


def validate(cx: Context, node: Callee) -> None:
    """Checks the header of a declaration under `@derivative` or `@gradient`."""
    module = cx.frame.module
    for word, kind in _KINDS.items():
        if not (isinstance(node, kind) and (attribute := attributes.find(node, word))):
            continue
        named = attributes.subject(cx, attribute)
        subject = module.definitions.get(named.name)
        if named.name in module.refused:
            raise RefusedError
        if not isinstance(subject, kind) or isinstance(subject, DerivedKernel) or subject is node:
            noun = "function" if kind is ast.Function else "kernel"
            message = f"this file writes out no other {noun} `{named.name}`"
            hint = suggestion(named.name, module.definitions) or f"a rule goes beside its {noun}"
            raise cx.error("bad-attribute", message, named, hint=hint)
        assert isinstance(subject, Callee)
        if (first := module.rule_for(subject)) and first is not node:
            also = [(first.name, "first here")]
            raise cx.error("bad-attribute", f"`{named.name}` has two rules", named, also=also)
        if isinstance(node, ast.Kernel) and isinstance(subject, ast.Kernel):
            with _reporting_here(cx):
                derived.layout_of(node, subject)
        else:
            _validate_derivative(cx, node, subject)


def _validate_derivative(cx: Context, rule: Callee, function: Callee) -> None:
    name = function.name.name
    for each in function.parameters:
        if isinstance(each.type, ast.TensorType | ast.TupleType | ast.FunctionType):
            message = f"`@derivative` is for a function of scalars, which `{name}` is not"
            hint = "make both kernels, and use `@gradient`"
            raise cx.error("bad-signature", message, rule.name, hint=hint, also=[(each, "")])
    own, wanted = (tuple(p.type for p in each.parameters) for each in (rule, function))
    if not (ast.are_alike(own, wanted) and ast.are_alike(rule.generics, function.generics)):
        message = f"a rule has the generics and the parameters of `{name}`"
        raise cx.error("bad-signature", message, rule.name, also=[(function.name, "")])


@contextmanager
def _reporting_here(cx: Context) -> Iterator[None]:
    try:
        yield
    except CompileError as error:
        cx.diagnostics += error.diagnostics
        raise RefusedError from None


def derivative(
    cx: Context, callee: Declared, parameters: tuple[Value, ...]
) -> Callable[[], ops.Derivative] | None:
    """What elaborates the rule of the function whose frame is current, if it has one."""
    module, function, fast = cx.frame.module, callee.node, cx.builder.fast
    if not module.has_rule(function):
        return None
    chosen = {each.name.name: cx.frame.header[each.name.name].item for each in function.generics}

    @cache
    def elaborate() -> ops.Derivative:
        rule = module.rule_for(function)
        assert rule is not None
        at, names = rule.name, (each.name.name for each in rule.parameters)
        given = {name: Given(Scalar(v), at) for name, v in zip(names, parameters, strict=True)}
        named = {name: Given(item, at) for name, item in chosen.items()}
        with _reporting_to_caller(cx), cx.apart() as written, cx.builder.fast_math(fast):
            declared = Declared(module, rule)
            result = calls.inline(
                cx, declared, calls.enter(cx, declared, given, named, at), given, at
            )
            partials = _partials(cx, function, parameters, result, at)
            if not computes_only(tuple(written)):
                raise unfit_for_rule(cx, at)
        return ops.Derivative(parameters, *split_inside(tuple(written), partials))

    return elaborate


@contextmanager
def _reporting_to_caller(cx: Context) -> Iterator[None]:
    """A rule is asked for after the elaboration that found it, whose faults have been read."""
    try:
        yield
    except (RefusedError, LimitError):
        raise CompileError(cx.diagnostics) from None


def unfit_for_rule(cx: Context, name: ast.Name) -> RefusedError:
    """Reports a function that a `Call` cannot stand for."""
    message = f"for `@derivative`, `{name.name}` must only compute floats from scalars"
    hint = "move its assertions, printing and tensors to its callers"
    return cx.error("bad-attribute", message, name, hint=hint)


def _partials(
    cx: Context, function: Callee, parameters: Sequence[Value], result: Item, at: ast.Name
) -> tuple[Value, ...]:
    """One for each parameter: 0 for those that are no floats."""
    counted = [derived.may_be_float(function, each.type) for each in function.parameters]
    items = list(result) if isinstance(result, tuple) else [result]
    if len(items) != sum(counted) or any(isinstance(each, Tensor | tuple | None) for each in items):
        message = (
            f"`{at.name}` gives {described(result)}, and not one scalar for each float parameter"
        )
        raise cx.error("type-mismatch", message, at)
    partials = []
    for parameter, is_counted in zip(parameters, counted, strict=True):
        item, elem = items.pop(0) if is_counted else None, wide(parameter.elem)
        if item is None or not elem.is_float:
            partials.append(constant(elem, 0))
        else:
            operand = expressions.as_operand(cx, item, at)
            assert not isinstance(operand, Tensor)
            partials.append(conversions.convert(cx, operand, elem, at).value)
    return tuple(partials)


def own_gradient(
    cx: Context, node: ast.Kernel
) -> Callable[[], tuple[ops.KernelIR, ops.GradientLayout]] | None:
    """What elaborates the `@gradient` of the kernel whose frame is current, if it has one."""
    module, generics = cx.frame.module, _generics(cx, node)
    return cache(lambda: _given(cx, module, node, generics)) if module.has_rule(node) else None


def _generics(cx: Context, node: ast.Kernel) -> Generics:
    names = (each.name.name for each in node.generics)
    chosen: dict[str, object] = dict(
        zip(names, whole_calls.generics_of(cx.frame, node), strict=True)
    )
    for generic in (each for each in node.generics if isinstance(each, ast.FunctionParameter)):
        chosen[generic.name.name] = cx.frame.header[generic.name.name].item
    chosen |= {name: ABSENT for name, each in cx.frame.header.items() if each.role == "absent"}
    # A fraction is taken as a `Number`, and so loses no digit. A function needs no name.
    return cast(Generics, chosen)


def _given(
    cx: Context, module: Namespace, forward: ast.Kernel, generics: Generics
) -> tuple[ops.KernelIR, ops.GradientLayout]:
    rule = module.rule_for(forward)
    if not isinstance(rule, ast.Kernel):
        raise CompileError([])
    return cx.standalone(module, rule, generics), derived.layout_of(rule, forward)


def derived_body(cx: Context, node: DerivedKernel) -> None:
    """Writes the body of a gradient, whose parameters and results the current frame has bound."""
    # Most programs have no gradient, and should not wait for these.
    from klc.lang.gradient.kernels import gradient_of
    from klc.lang.gradient.splice import splice

    module, original, layout, _ = node.source
    bound, generics = cx.frame.header, _generics(cx, node)
    holders = (_holder(bound[each.name.name].item) for each in node.results)
    targets = dict(zip(layout.gives, holders, strict=True))
    with _reporting_here(cx):
        if module.has_rule(original):
            kernel, layout = _given(cx, module, original, generics)
        else:
            kernel = gradient_of(cx.standalone(module, original, generics), layout)
    cx.count_inlined(expressions=sum(1 for _ in walk(kernel.body)))
    args = [_argument(cx, optionals.passed(cx, each), each) for each in node.parameters]
    dimensions = dict(whole_calls.dimensions_of(cx.frame))
    splice(cx.builder, kernel, dimensions, args, [targets.get(at) for at in layout.gives])
    # A derived body is other code than the one that was advised.
    if module.has_rule(original) and kernel.advice:
        given = zip(kernel.parameters, args, strict=True)
        values = {each.name: arg for each, arg in given if isinstance(arg, Value)}
        values |= {name: cx.builder.index(extent) for name, extent in dimensions.items()}
        schedules.adopt(cx, kernel.advice, values)


def _holder(result: Item) -> Buffer | Cell:
    assert isinstance(result, Variable | Tensor)
    return result.cell if isinstance(result, Variable) else views.memory(result)


def _argument(cx: Context, item: Item, at: ast.Node) -> Value | Buffer | Lazy:
    if isinstance(item, Tensor) and isinstance(item.origin, Buffer) and item.origin.is_read_only:
        return item.origin
    return whole_calls.argument(cx, item, at)
