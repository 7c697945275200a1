"""The header of a gradient, which follows from that of its kernel by the text alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from klc.lang.diagnostics import Diagnostic, Label
from klc.lang.elements import ELEMS, real
from klc.lang.errors import CompileError
from klc.lang.ir.ops import GradientLayout
from klc.lang.phrases import listed
from klc.lang.syntax import ast

if TYPE_CHECKING:
    from klc.lang.check.model.modules import Namespace

_CLASSES_WITH_FLOATS = "float", "complex", "number", "any"


class GradientSource(NamedTuple):
    module: Namespace
    """That of `forward`, in which the names of the header are looked up."""
    forward: ast.Kernel
    layout: GradientLayout
    text: str


@dataclass(frozen=True, eq=False, repr=False)
class DerivedKernel(ast.Kernel):
    """A gradient. Its body is empty, and stands for what `source` describes."""

    source: GradientSource = field(kw_only=True)


def may_be_float(owner: ast.Function | ast.Kernel, written: ast.Type) -> bool:
    """Whether the elements are floats, or complex, for some choice of generics."""
    while isinstance(written, ast.TensorType | ast.DerivedType | ast.AtomicType):
        written = written.element
    generics = {g.name.name: g.choices for g in owner.generics if isinstance(g, ast.TypeParameter)}
    choices = generics.get(written.name, (written,)) if isinstance(written, ast.Name) else [written]
    return any(map(_has_floats, choices))


def _has_floats(choice: ast.Node) -> bool:
    if isinstance(choice, ast.Quoted):
        return _has_floats(choice.inner)
    if isinstance(choice, ast.DerivedType):
        return _has_floats(choice.element)
    name = choice.name if isinstance(choice, ast.Name) else ""
    return name in _CLASSES_WITH_FLOATS or (name in ELEMS and real(ELEMS[name]).is_float)


def derive(module: Namespace, forward: ast.Kernel, declared: ast.Gradient) -> DerivedKernel:
    """The kernel that `declared` stands for. Raises `CompileError`."""
    name, module = forward.name.name, module.home_of(forward)
    for each in forward.parameters:
        if each.mutable and may_be_float(forward, each.type):
            message = f"`{name}` has no gradient, since it changes `{each.name.name}` in place"
            cure = "take the old values as a parameter, and give the new ones as a result"
            raise _fault("not-differentiable", message, declared.of, cure, each)
    seeds, gives = _floats(forward, forward.results), _chosen(forward, declared.wrt)
    takes: tuple[int, ...] = ()
    for found, noun in (seeds, "result"), (gives, "tensor parameter"):
        if not found:
            cure = "name a float scalar with `wrt`" if seeds else "only floats have gradients"
            raise _fault("not-differentiable", f"`{name}` has no float {noun}", declared.of, cure)
    if isinstance(rule := module.rule_for(forward), ast.Kernel):
        own = layout_of(rule, forward)
        if missing := [forward.parameters[at] for at in gives if at not in own.gives]:
            message = f"`{rule.name.name}` gives no gradient for `{missing[0].name.name}`"
            cure = "add it to that kernel's results, or leave it out with `wrt`"
            raise _fault("not-differentiable", message, declared.of, cure, rule.name)
        takes = own.takes
    layout = GradientLayout(seeds, takes, gives)
    parameters, results = _header(forward, layout)
    text = _spelled(declared.name.name, forward, parameters, results)
    return DerivedKernel(
        declared.name,
        forward.generics,
        parameters,
        results,
        forward.requires,
        ast.Block((), span=declared.span),
        tuple(each for each in forward.attributes if each.name.name == "fast"),
        declared.doc or f"The gradient of `{name}`.",
        span=declared.span,
        source=GradientSource(module, forward, layout, text),
    )


def layout_of(rule: ast.Kernel, forward: ast.Kernel) -> GradientLayout:
    """That of a kernel under `@gradient`. Raises `CompileError` unless its header fits."""
    results = {each.name.name: at for at, each in enumerate(forward.results)}
    seeds, floats = _floats(forward, forward.results), _floats(forward, forward.parameters)
    takes = tuple(results[p.name.name] for p in rule.parameters if p.name.name in results)
    parameters, every = _header(forward, GradientLayout(seeds, takes, floats))
    offered = {each.name.name: (at, each) for at, each in zip(floats, every, strict=True)}
    given = [offered[each.name.name] for each in rule.results if each.name.name in offered]
    expected = *parameters, *(each for _, each in given)
    written = rule.parameters + rule.results
    if (
        given
        and len(written) == len(expected)
        and all(map(_is_same, written, expected))
        and ast.are_alike(rule.generics, forward.generics)
        and all(any(ast.are_alike(a, b) for b in forward.requires) for a in rule.requires)
    ):
        return GradientLayout(seeds, takes, tuple(at for at, _ in given))
    tensors = tuple(each for each in every if isinstance(each.type, ast.TensorType))
    cure = f"write `{_spelled(rule.name.name, forward, parameters, tensors or every)}`"
    message = f"this is not the header of a gradient of `{forward.name.name}`"
    raise _fault("bad-signature", message, rule.name, cure)


def _is_same(written: ast.Parameter, expected: ast.Parameter) -> bool:
    """A scalar does for a tensor with no axes."""
    types = [_as_tensor(each.type) for each in (written, expected)]
    is_alike = written.is_optional == expected.is_optional and ast.are_alike(*types)
    return written.name.name == expected.name.name and not written.mutable and is_alike


def _fault(code: str, message: str, at: ast.Node, cure: str, *also: ast.Node) -> CompileError:
    labels = tuple(Label(node.span) for node in (at, *also))
    return CompileError([Diagnostic(code, message, labels, cure)])


def _floats(owner: ast.Kernel, among: Sequence[ast.Parameter]) -> tuple[int, ...]:
    return tuple(at for at, each in enumerate(among) if may_be_float(owner, each.type))


def _chosen(forward: ast.Kernel, wrt: Sequence[ast.Name] | None) -> tuple[int, ...]:
    parameters = forward.parameters
    floats = {parameters[at].name.name: at for at in _floats(forward, parameters)}
    if wrt is None:
        return tuple(
            at for at in floats.values() if isinstance(parameters[at].type, ast.TensorType)
        )
    for count, name in enumerate(wrt):
        if name.name not in floats:
            message = f"`{forward.name.name}` has no float parameter `{name.name}`"
            raise _fault(
                "bad-arguments", message, name, f"it has {listed(floats)}" if floats else ""
            )
        if any(name.name == earlier.name for earlier in wrt[:count]):
            raise _fault("bad-arguments", f"`{name.name}` is given twice", name, "remove one")
    return tuple(floats[name.name] for name in wrt)


def _header(
    forward: ast.Kernel, layout: GradientLayout
) -> tuple[tuple[ast.Parameter, ...], tuple[ast.Parameter, ...]]:
    """The gradient's parameters and results."""
    kept = [
        *(
            replace(forward.results[at], type=_as_tensor(forward.results[at].type))
            for at in layout.takes
        ),
        *(replace(each, type=_plain(each.type), mutable=False) for each in forward.parameters),
    ]
    written = (*forward.generics, *kept, *forward.requires, *(r.type for r in forward.results))
    taken = {n.name for each in written for n in ast.walk(each) if isinstance(n, ast.Name)}

    def adjoint(of: ast.Parameter, written: ast.Type) -> ast.Parameter:
        name = f"d_{of.name.name}"
        while name in taken:
            name += "_"
        taken.add(name)
        return replace(of, name=replace(of.name, name=name), type=written, default=None)

    results, parameters = forward.results, forward.parameters
    seeds = [adjoint(results[at], _as_tensor(results[at].type)) for at in layout.seeds]
    return (*seeds, *kept), tuple(
        adjoint(parameters[at], parameters[at].type) for at in layout.gives
    )


def _plain(written: ast.Type) -> ast.Type:
    if isinstance(written, ast.TensorType):
        return replace(written, element=_plain(written.element))
    return written.element if isinstance(written, ast.AtomicType) else written


def _as_tensor(written: ast.Type) -> ast.Type:
    """A scalar result is a tensor with no axes to its caller, who can so leave it on its device."""
    if isinstance(written := _plain(written), ast.TensorType):
        return written
    return ast.TensorType(written, None, (), span=written.span)


def _spelled(
    name: str,
    forward: ast.Kernel,
    parameters: Sequence[ast.Parameter],
    results: Sequence[ast.Parameter],
) -> str:
    def text(*nodes: ast.Node) -> str:
        return ", ".join(" ".join(node.span.text.split()) for node in nodes)

    def spell(each: ast.Parameter) -> str:
        written = text(each.type)
        if isinstance(tensor := each.type, ast.TensorType):
            batch = [f"*{tensor.batch.name}"] if tensor.batch else []
            written = f"{text(tensor.element)}[{', '.join([*batch, *map(text, tensor.shape)])}]"
        return f"{each.name.name}: {written}" + (f" = {text(each.default)}" if each.default else "")

    generics = f"[{text(*forward.generics)}]" if forward.generics else ""
    requires = f" requires {text(*forward.requires)}" if forward.requires else ""
    takes, gives = (", ".join(map(spell, each)) for each in (parameters, results))
    return f"kernel {name}{generics}({takes}) -> ({gives}){requires}"
