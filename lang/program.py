"""A source file with all that it imports: its signatures, its faults, and its kernels as IR."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from klc.lang.advice import Advice
from klc.lang.check.model import attributes
from klc.lang.check.model.derived import DerivedKernel, derive
from klc.lang.check.model.items import Callee
from klc.lang.check.model.modules import Loader, Namespace
from klc.lang.check.model.references import Recorder, Reference
from klc.lang.check.program import reports, signatures, usage
from klc.lang.check.program.elaborator import Elaborator
from klc.lang.check.walk import headers
from klc.lang.diagnostics import Diagnostic
from klc.lang.environment import standard_environment
from klc.lang.errors import CompileError
from klc.lang.imports import Resolver
from klc.lang.ir import ops
from klc.lang.ir.complex_splitting import split_complex
from klc.lang.machine import Machine
from klc.lang.signature import ABSENT, Generics, Signature, split_gradient_key
from klc.lang.source import Source, Span
from klc.lang.syntax import ast


class Program:
    """A checked source and its imports.

    It never raises for a bad source: `check` lists the faults, and `instantiate` raises them.
    """

    def __init__(self, root: Source, resolver: Resolver) -> None:
        loader = Loader(resolver)
        self.root = root
        self.imports = loader.imports
        """Keyed by the importer's path and the module's name."""
        self.signatures: dict[str, Signature] = {}
        self.tests: dict[str, Signature] = {}
        self._runnable: dict[str, ast.Kernel | ast.Test] = {}
        self._dimensions: dict[Callee, list[ast.Name]] = {}
        self._faults = loader.diagnostics
        with standard_environment():
            self._module, self._tree = loader.load(root)
            for module in loader.loaded.values():
                self._read_headers(module)
            self._read_tests()

    def check(
        self,
        every_type: bool = True,
        review: Callable[[Advice], Iterable[Diagnostic]] = lambda advice: advice.faults,
    ) -> list[Diagnostic]:
        """The errors in order, or else the warnings. Unless `every_type`, a generic tries one.

        `review` gives the warnings for each `@schedule`, whose names mean nothing to the language.
        """
        with standard_environment():
            elaborator = Elaborator(self._module, self._dimensions, Machine())
            found = self._faults + elaborator.of_file(self._tree, every_type)
            found = found or [
                *elaborator.warnings,
                *usage.warnings(self._tree, self._module.exported()),
                *(warning for advice in elaborator.advice for warning in review(advice)),
            ]
        return reports.in_order(found, self.root)

    def instantiate(self, name: str, generics: Generics, machine: Machine) -> ops.KernelIR:
        """The IR of a kernel, or of a test by its key. Raises `CompileError`."""
        kernel, faults = None, self._faults
        if not faults:
            with standard_environment():
                elaborator = Elaborator(self._module, self._dimensions, machine)
                kernel, faults = elaborator.elaborate(self._declaration(name), generics)
        if kernel is None or faults:
            raise CompileError(reports.in_order(faults, self.root))
        given = tuple(each for each in kernel.parameters if generics.get(each.name) != ABSENT)
        with standard_environment():
            return split_complex(replace(kernel, parameters=given))

    def gradient(self, key: str) -> Signature:
        """The signature for a `gradient_key`, checked for one type. Raises `CompileError`."""
        with standard_environment():
            node = self._declaration(key)
            assert isinstance(node, ast.Kernel)
            elaborator = Elaborator(self._module, self._dimensions, Machine())
            faults = elaborator.of_callee(node, every_type=False)
            with elaborator.context(node, faults) as cx:
                signature = signatures.of_kernel(cx, node, self._dimensions[node])
        if faults:
            raise CompileError(reports.in_order(faults, self.root))
        return signature

    def written_out(self, name: str) -> Span:
        """The declaration that a kernel's code comes from, which for a gradient is another."""
        node = self._declaration(name)
        while isinstance(node, DerivedKernel):
            module, forward, _, _ = node.source
            rule = module.rule_for(forward)
            node = rule if isinstance(rule, ast.Kernel) else forward
        return node.span

    def _declaration(self, key: str) -> ast.Kernel | ast.Test:
        """A gradient that only a caller asks for is declared when it is first needed."""
        if key not in self._runnable:
            of, wrt = split_gradient_key(key)
            forward = self._declaration(of)
            assert isinstance(forward, ast.Kernel)
            named = partial(ast.Name, span=forward.name.span)
            names = tuple(map(named, wrt)) or None
            declared = ast.Gradient(named(key), forward.name, names, span=forward.span)
            node = derive(self._module, forward, declared)
            with Elaborator(self._module, {}, Machine()).context(node, self._faults) as cx:
                self._dimensions[node] = headers.validate(cx, node)
            self._runnable[key] = node
        return self._runnable[key]

    def references(self) -> list[Reference]:
        """What each name in the root stands for."""
        recorder = Recorder(self.root)
        self._module.constants.clear()
        with standard_environment():
            elaborator = Elaborator(self._module, self._dimensions, Machine(), recorder)
            elaborator.of_file(self._tree, every_type=False)
        for use, definition in self._module.type_uses.items():
            recorder.named_type(use, definition)
        return sorted(recorder.references.values(), key=lambda each: each.use.start)

    def _read_headers(self, module: Namespace) -> None:
        elaborator = Elaborator(module, {}, Machine())
        for name, written in module.definitions.items():
            if isinstance(written, ast.Const | ast.Alias):
                continue
            node = module.callees[written] if isinstance(written, ast.Struct) else written
            with elaborator.context(node, self._faults) as cx:
                dimensions = headers.validate(cx, node)
                if cx.frame.has_faults:
                    module.refused.add(name)
                    continue
                self._dimensions[node] = dimensions
                if isinstance(node, ast.Kernel) and module is self._module:
                    self.signatures[name] = signatures.of_kernel(cx, node, dimensions)
                    self._runnable[name] = node

    def _read_tests(self) -> None:
        elaborator = Elaborator(self._module, {}, Machine())
        for node in self._tree.declarations:
            if not isinstance(node, ast.Test):
                continue
            with elaborator.context(node, self._faults) as cx:
                attributes.validate(cx, node)
                key = signatures.test_key(node)
                if (first := self._runnable.setdefault(key, node)) is not node:
                    also = [(first.name, "first here")]
                    raise cx.error(
                        "duplicate-name", "two tests have this name", node.name, also=also
                    )
                self.tests[key] = signatures.of_test(node)
