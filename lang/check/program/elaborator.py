"""Runs elaborations and gathers their faults: of one kernel, or of a whole file for every type."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager

from klc.lang.advice import Advice
from klc.lang.analysis.rules import enforce
from klc.lang.check.builtins.table import BUILTINS
from klc.lang.check.model import attributes
from klc.lang.check.model.context import Context, Frame, LimitError, RefusedError
from klc.lang.check.model.derived import DerivedKernel
from klc.lang.check.model.items import Callee
from klc.lang.check.model.modules import Namespace
from klc.lang.check.model.references import Recorder
from klc.lang.check.program import choices, reports, roots
from klc.lang.check.walk import headers, names, types
from klc.lang.diagnostics import Diagnostic, Label
from klc.lang.errors import CompileError
from klc.lang.ir import ops
from klc.lang.ir.complex_splitting import split_complex, with_complex_scalars_as_tensors
from klc.lang.machine import Machine
from klc.lang.signature import Generics
from klc.lang.source import Span
from klc.lang.syntax import ast


class Elaborator:
    """Elaborates the declarations of one file."""

    def __init__(
        self,
        module: Namespace,
        dimensions: Mapping[Callee, Sequence[ast.Name]],
        machine: Machine,
        recorder: Recorder | None = None,
    ) -> None:
        """`dimensions` has an entry for each declaration whose header is sound."""
        self._module, self._dimensions = module, dimensions
        self._machine, self._recorder = machine, recorder
        self._is_over_limit = False
        self._open: tuple[ast.Kernel, ...] = ()
        """The kernels that gradients further out are waiting for."""
        self.warnings: list[Diagnostic] = []
        self.advice: list[Advice] = []

    def _new_context(self, node: ast.Node) -> Context:
        module, standalone = self._module.home_of(node), self._standalone
        cx = Context(module, node, self._machine, BUILTINS, standalone, self._recorder)
        cx.is_for_gradient = bool(self._open)
        return cx

    def _standalone(self, module: Namespace, node: ast.Kernel, generics: Generics) -> ops.KernelIR:
        if node in self._open:
            message = "a gradient of this kernel is needed in order to define it"
            raise CompileError([Diagnostic("recursion", message, (Label(node.name.span),))])
        dimensions: dict[Callee, Sequence[ast.Name]] = {}
        inner, kernel = Elaborator(module, dimensions, self._machine), None
        inner._open = *self._open, node
        faults: list[Diagnostic] = []
        with inner.context(node, faults) as cx:
            dimensions[node] = headers.validate(cx, node)
        if not faults:
            kernel, faults = inner.elaborate(node, generics)
        if kernel is None or faults:
            raise CompileError(faults)
        return split_complex(with_complex_scalars_as_tensors(kernel))

    @contextmanager
    def context(self, node: ast.Node, faults: list[Diagnostic]) -> Iterator[Context]:
        """One elaboration, whose faults go to `faults`."""
        cx = self._new_context(node)
        try:
            yield cx
        except RefusedError:
            pass
        except LimitError:
            self._is_over_limit = True
        except RecursionError:
            cx.limit("this nests too deeply", "define fewer values in terms of each other")
            self._is_over_limit = True
        self.warnings += (each for each in cx.warnings if each.span.source is self._module.source)
        self.advice += (each for each in cx.advice if each.span.source is self._module.source)
        faults += (reports.blamed(each, self._module.source) for each in cx.diagnostics)

    def elaborate(
        self, node: Callee | ast.Test, generics: Generics, shared: Set[Span] = frozenset()
    ) -> tuple[ops.KernelIR | None, list[Diagnostic]]:
        """The IR of a kernel or a test, and its faults. A function has only faults.

        `y[i] += e` is a reduction only where iterations share the element, which takes the whole
        loop to tell. So stores that race are tried as reductions in a second run, as `shared`.
        """
        kernel = None
        faults: list[Diagnostic] = []
        with self.context(node, faults) as cx, cx.builder.fast_math(attributes.is_fast(node)):
            cx.shared_updates = shared
            match node:
                case ast.Test():
                    kernel = roots.test(cx, node)
                case ast.Kernel():
                    kernel = roots.kernel(cx, node, self._dimensions[node], generics)
                case ast.Function():
                    roots.function(cx, node, self._dimensions[node], generics)
            if kernel is not None and self._recorder is None:
                kernel, violations, cx.racing_writes = enforce(kernel)
                cx.diagnostics += violations
        if cx.racing_writes and not shared:
            return self.elaborate(node, generics, cx.racing_writes)
        return kernel, faults

    def of_file(self, tree: ast.Module, every_type: bool) -> list[Diagnostic]:
        """The faults of every declaration. Unless `every_type`, each generic tries one type."""
        found: list[Diagnostic] = []
        for node in tree.declarations:
            if self._is_over_limit:
                break
            if isinstance(node, ast.Test):
                found += self.elaborate(node, {})[1]
            elif isinstance(callee := self._module.callees.get(node, node), Callee):
                found += self.of_callee(callee, every_type) if callee in self._dimensions else []
            elif isinstance(node, ast.Gradient):
                derived = self._module.definitions.get(node.name.name)
                if isinstance(derived, DerivedKernel) and derived in self._dimensions:
                    found += self.of_callee(derived, every_type)
            for name in _declared_by(node):
                with self.context(node, found) as cx:
                    names.resolve(cx, name)
        return found

    def of_callee(self, node: Callee, every_type: bool) -> list[Diagnostic]:
        """The faults of one function or kernel."""
        if any(types.takes_anything(Frame(self._module, node), p.type) for p in node.parameters):
            return []
        # Some of the library's functions are meant for only some combinations of their types.
        one_is_enough = self._module.is_library and isinstance(node, ast.Function)
        results = []
        for choice in choices.of_types(self._new_context(node), node, every_type):
            faults = self._shared_by_probes(node, choice)
            if self._is_over_limit or (one_is_enough and not faults):
                return faults
            results.append((choice, faults))
        return reports.across_choices(results)

    def _shared_by_probes(self, node: Callee, choice: Generics) -> list[Diagnostic]:
        first, *others = ({**choice, **values} for values in choices.of_values(node))
        shared = self.elaborate(node, first)[1]
        for generics in others:
            if not shared or self._is_over_limit:
                break
            keys = set(map(reports.key, self.elaborate(node, generics)[1]))
            shared = [each for each in shared if reports.key(each) in keys]
        return shared


def _declared_by(node: ast.Decl) -> tuple[ast.Name, ...]:
    match node:
        case ast.FromImport():
            return node.names
        case ast.Import():
            return (node.module,)
        case (
            ast.Const()
            | ast.Alias()
            | ast.Struct()
            | ast.Function()
            | ast.Kernel()
            | ast.Gradient()
        ):
            return (node.name,)
    return ()
