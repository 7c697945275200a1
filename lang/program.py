"""A source file with all that it imports: its signatures, its faults, and its kernels as IR."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from klc.lang.analysis.rules import violations
from klc.lang.check import (
    attributes,
    choices,
    headers,
    limits,
    names,
    reports,
    roots,
    signatures,
    types,
    usage,
)
from klc.lang.check.context import Context, Declaration, LimitError, RefusedError
from klc.lang.check.modules import Loader
from klc.lang.check.references import Recorder, Reference
from klc.lang.diagnostics import Diagnostic
from klc.lang.errors import CompileError
from klc.lang.imports import Resolver
from klc.lang.ir import ops
from klc.lang.machine import Machine
from klc.lang.signature import Generics, Signature
from klc.lang.source import Source
from klc.lang.syntax import ast

Callee = ast.Function | ast.Kernel


class Program:
    """Never raises for a bad source: `check` lists the faults, and `instantiate` raises them."""

    def __init__(self, root: Source, resolver: Resolver) -> None:
        loader = Loader(resolver)
        self.root = root
        self.imports = loader.imports
        """Keyed by the importer's path and the module's name."""
        self.signatures: dict[str, Signature] = {}
        self.tests: dict[str, Signature] = {}
        self._runnable: dict[str, ast.Kernel | ast.Test] = {}
        self._dimensions: dict[Callee, list[ast.Name]] = {}
        """For each declaration whose header is sound."""
        self._is_over_limit = False
        with limits.deep_recursion():
            self._module, self._tree = loader.load(root)
            self._faults = loader.diagnostics
            for node in self._tree.declarations:
                self._read_header(node)

    def check(self, every_type: bool = True) -> list[Diagnostic]:
        """Errors and warnings, in order. Unless `every_type`, each generic tries one type."""
        with limits.deep_recursion():
            found = [*self._faults, *self._survey(every_type, None)]
            if not any(each.severity == "error" for each in found):
                found += usage.warnings(self._tree)
        return reports.in_order(found, self.root)

    def instantiate(self, name: str, generics: Generics, machine: Machine) -> ops.Kernel:
        """The IR of a kernel, or of a test by its key. Raises `CompileError`."""
        kernel, faults = None, self._faults
        if not faults:
            with limits.deep_recursion():
                kernel, faults = self._elaborate(self._runnable[name], generics, machine, None)
        if kernel is None or faults:
            raise CompileError(reports.in_order(faults, self.root))
        return kernel

    def references(self) -> list[Reference]:
        """What each name in the root stands for."""
        recorder = Recorder(self.root)
        with limits.deep_recursion():
            self._survey(False, recorder)
        return sorted(recorder.references.values(), key=lambda each: each.use.start)

    @contextmanager
    def _context(
        self,
        node: Declaration,
        faults: list[Diagnostic],
        machine: Machine | None = None,
        recorder: Recorder | None = None,
    ) -> Iterator[Context]:
        """One elaboration, whose faults go to `faults`."""
        cx = Context(self._module, node, machine or Machine(), recorder)
        try:
            yield cx
        except RefusedError:
            pass
        except (LimitError, RecursionError) as error:
            if isinstance(error, RecursionError):
                cx.limit(
                    "once calls are inlined, this nests too deeply",
                    "name fewer values in terms of each other",
                )
            self._is_over_limit = True
        faults += (reports.blamed(each, self.root) for each in cx.diagnostics)

    def _read_header(self, node: ast.Decl) -> None:
        if isinstance(node, ast.Test):
            with self._context(node, self._faults) as cx:
                attributes.validate(cx, node)
                key = signatures.test_key(node)
                if (first := self._runnable.setdefault(key, node)) is not node:
                    message = "two tests have this name"
                    raise cx.error(
                        "duplicate-name", message, node.name, also=[(first.name, "first here")]
                    )
                self.tests[key] = signatures.of_test(node)
        elif isinstance(node, Callee):
            with self._context(node, self._faults) as cx:
                dimensions = headers.validate(cx, node)
                if cx.frame.has_faults:
                    self._module.refused.add(node.name.name)
                    return
                self._dimensions[node] = dimensions
                if (
                    isinstance(node, ast.Kernel)
                    and self._runnable.setdefault(node.name.name, node) is node
                ):
                    self.signatures[node.name.name] = signatures.of_kernel(cx, node, dimensions)

    def _survey(self, every_type: bool, recorder: Recorder | None) -> list[Diagnostic]:
        found: list[Diagnostic] = []
        self._is_over_limit = False
        for node in self._tree.declarations:
            if self._is_over_limit:
                break
            match node:
                case ast.Test():
                    found += self._elaborate(node, {}, Machine(), recorder)[1]
                case ast.Function() | ast.Kernel() if node in self._dimensions:
                    found += self._check_callee(node, every_type, recorder)
            for name in _declared_by(node):
                owner = (
                    node
                    if isinstance(node, Declaration)
                    else ast.Const(name, None, name, span=name.span)
                )
                with self._context(owner, found, recorder=recorder) as cx:
                    names.resolve(cx, name)
        return found

    def _check_callee(
        self, node: Callee, every_type: bool, recorder: Recorder | None
    ) -> list[Diagnostic]:
        is_private_helper = self._module.is_library and isinstance(node, ast.Function)
        cx = Context(self._module, node, Machine())
        if any(types.takes_anything(cx.frame, each.type) for each in node.parameters):
            return []
        results = []
        for choice in choices.of_types(cx, node, every_type):
            attempts = ({**choice, **values} for values in choices.of_values(node))
            results.append((choice, self._shared_faults(node, attempts, recorder)))
            # Some of the library's helpers are meant for only some combinations of their types.
            if self._is_over_limit or (is_private_helper and not results[-1][1]):
                return results[-1][1]
        return reports.across_choices(results)

    def _shared_faults(
        self, node: Callee, attempts: Iterator[Generics], recorder: Recorder | None
    ) -> list[Diagnostic]:
        shared = self._elaborate(node, next(attempts), Machine(), recorder)[1]
        for attempt in attempts:
            if not shared or self._is_over_limit:
                break
            keys = set(map(reports.key, self._elaborate(node, attempt, Machine(), None)[1]))
            shared = [each for each in shared if reports.key(each) in keys]
        return shared

    def _elaborate(
        self,
        node: Callee | ast.Test,
        generics: Generics,
        machine: Machine,
        recorder: Recorder | None,
    ) -> tuple[ops.Kernel | None, list[Diagnostic]]:
        kernel = None
        faults: list[Diagnostic] = []
        with self._context(node, faults, machine, recorder) as cx:
            match node:
                case ast.Test():
                    kernel = roots.test(cx, node)
                case ast.Kernel():
                    kernel = roots.kernel(cx, node, self._dimensions[node], generics)
                case ast.Function():
                    roots.function(cx, node, self._dimensions[node], generics)
            if kernel is not None and recorder is None:
                cx.diagnostics += violations(kernel)
        return kernel, faults


def _declared_by(node: ast.Decl) -> tuple[ast.Name, ...]:
    match node:
        case ast.FromImport():
            return node.names
        case ast.Import():
            return (node.module,)
        case ast.Const() | ast.Function() | ast.Kernel():
            return (node.name,)
    return ()
