"""Files as namespaces, and the loader that follows their imports."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache, cached_property
from pathlib import Path

from klc.lang.check.model import expansion, limits
from klc.lang.check.model.derived import DerivedKernel, derive
from klc.lang.check.model.items import Callee, Item
from klc.lang.check.model.wording import suggestion
from klc.lang.diagnostics import Diagnostic, Label
from klc.lang.errors import CompileError
from klc.lang.imports import LIBRARY_FOLDER, Resolver, library_source
from klc.lang.ir.ops import QualifiedName
from klc.lang.machine import Machine
from klc.lang.source import Source
from klc.lang.syntax import ast
from klc.lang.syntax.library import Definition, Library
from klc.lang.syntax.parser import parse

_FOREIGN = "numpy", "np", "torch", "triton", "tl", "jax", "cupy", "numba", "scipy"


class Namespace:
    """One file's declarations and imports, by name."""

    def __init__(self, source: Source, definitions: Mapping[str, Definition]) -> None:
        self.source = source
        self.name = Path(source.path).stem
        self.definitions = definitions
        self.is_library = is_library(source)
        """Only the library sees the primitives."""
        self.imported: dict[str, tuple[ast.Name, ast.Name]] = {}
        """For each name that an import binds, the module's name and that name, as written."""
        self.modules: dict[str, Namespace] = {}
        self.refused: set[str] = set()
        """Names whose declaration or import is at fault, so that their uses are not."""
        self.constants: dict[tuple[str, Machine], Item] = {}
        self.callees: dict[ast.Node, Callee] = {}
        """For each function, kernel and `struct` as it is written, what a call of it runs."""
        self.type_uses: dict[ast.Name, ast.Alias | ast.Struct] = {}
        """The names that expansion has replaced, for the language server."""

    @property
    def description(self) -> str:
        return f"the module `{self.name}`"

    def exported(self) -> list[str]:
        """Its public names. What `math` imports is its own, since it is written in parts."""
        parts = self.imported if self.is_library and self.name == "math" else ()
        return [name for name in (*self.definitions, *parts) if not is_private(name)]

    def qualified(self, name: str) -> QualifiedName:
        """The full name of one of its declarations. The parts of `math` count as `math`."""
        if not self.is_library:
            return QualifiedName(self.name, name, self.source.path)
        origin, _ = math().imported.get(name, (None, None))
        return QualifiedName("math" if origin and origin.name == self.name else self.name, name)

    def offers(self, name: str) -> bool:
        """Whether one of its declarations is part of the library's public interface."""
        return self.is_library and not any(map(is_private, (self.qualified(name).module, name)))

    def home_of(self, node: ast.Node) -> Namespace:
        """Where the names in one of its declarations are looked up."""
        return node.source.module if isinstance(node, DerivedKernel) else self

    def rule_for(self, node: Callee) -> Callee | None:
        """The declaration that is the `@derivative` or the `@gradient` of one of its own."""
        rule = self.definitions[self._rules[node.name.name]] if self.has_rule(node) else None
        return rule if isinstance(rule, Callee) else None

    def has_rule(self, node: Callee) -> bool:
        """It parses nothing, so a program that takes no gradient pays for no rule."""
        return node.name.name in self._rules and self.definitions.get(node.name.name) is node

    @cached_property
    def _rules(self) -> Mapping[str, str]:
        if isinstance(self.definitions, Library):
            return self.definitions.rules
        return {
            argument.value.name: name
            for name, node in reversed(list(self.definitions.items()))
            for attribute in (node.attributes if isinstance(node, Callee) else ())
            for argument in attribute.arguments
            if attribute.name.name in ("derivative", "gradient")
            and isinstance(argument.value, ast.Name)
        }

    def module(self, name: str) -> Namespace | None:
        """What this one imports as `name`."""
        return library(name) if self.is_library else self.modules.get(name)


def is_private(name: str) -> bool:
    return name.startswith("_")


def is_library(source: Source) -> bool:
    """Whether `source` is a file of the standard library, or a copy of one."""
    path = Path(source.path)
    own = library_source(path.stem)
    return own is not None and (
        own.text == source.text or path.resolve().parent == LIBRARY_FOLDER.resolve()
    )


@cache
def library(name: str) -> Namespace | None:
    """A module of the standard library. It is trusted, and parsed only as far as it is used."""
    if (source := library_source(name)) is None:
        return None
    definitions = Library(source)
    module = Namespace(source, definitions)
    module.imported = {
        bound.name: (each.module, bound)
        for each in definitions.imports
        for bound in _bound_by(each)
    }
    return module


def math() -> Namespace:
    module = library("math")
    assert module is not None
    return module


def _bound_by(node: ast.Import | ast.FromImport) -> tuple[ast.Name, ...]:
    return node.names if isinstance(node, ast.FromImport) else (node.module,)


class Loader:
    """Parses a root and all that it imports, and reports what is wrong at the top of each file."""

    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        self.loaded: dict[str, Namespace] = {}
        """Those outside the library, by path."""
        self._open: list[Namespace] = []
        self.imports: dict[tuple[str, str], Source] = {}
        self.diagnostics: list[Diagnostic] = []

    def load(self, source: Source) -> tuple[Namespace, ast.Module]:
        tree, faults = parse(source)
        self.diagnostics += faults
        definitions: dict[str, Definition] = {}
        module = self.loaded[source.path] = Namespace(source, definitions)
        self._open.append(module)
        declared: dict[str, ast.Name] = {}
        gradients: dict[str, ast.Gradient] = {}
        for node in tree.declarations:
            match node:
                case ast.Invalid():
                    module.refused.update(name.name for name in node.binds)
                case ast.Import() | ast.FromImport():
                    self._import(module, node, self._new_names(_bound_by(node), declared))
                case ast.Const() | ast.Alias() | ast.Struct() | ast.Function() | ast.Kernel():
                    if self._new_names([node.name], declared):
                        definitions[node.name.name] = node
                case ast.Gradient() if self._new_names([node.name], declared):
                    gradients[node.name.name] = node
        for name, written in definitions.items():
            if isinstance(written, Callee | ast.Struct):
                callee = module.callees[written] = expansion.callee(module, written)
                definitions[name] = written if isinstance(written, ast.Struct) else callee
        while gradients:
            self._derive(module, definitions, gradients, next(iter(gradients)))
        self._open.pop()
        return module, tree

    def _derive(
        self,
        module: Namespace,
        definitions: dict[str, Definition],
        pending: dict[str, ast.Gradient],
        name: str,
    ) -> None:
        """Defines one of the `pending` gradients, after any that it is the gradient of."""
        chain = [pending.pop(name)]
        while isinstance(of := chain[-1].of, ast.Name) and of.name in pending:
            chain.append(pending.pop(of.name))
        for order, node in enumerate(reversed(chain), 1):
            module.refused.add(node.name.name)
            if order > limits.GRADIENT_ORDER:
                message = f"this is a gradient of more than order {limits.GRADIENT_ORDER}"
                self._report("program-limit", message, node.name)
            elif found := self._kernel(module, node.of, chain):
                try:
                    definitions[node.name.name] = derive(*found, node)
                    module.refused.remove(node.name.name)
                except CompileError as error:
                    self.diagnostics += error.diagnostics

    def _kernel(
        self, module: Namespace, named: ast.Name | ast.Member, chain: list[ast.Gradient]
    ) -> tuple[Namespace, ast.Kernel] | None:
        """The kernel that a gradient is of, with its file."""
        words = [each.name for each in ast.walk(named) if isinstance(each, ast.Name)]
        first, name = words[0], words[-1]
        origin: Namespace | None = module
        if first in module.imported:
            origin = module.module(module.imported[first][0].name)
        elif isinstance(named, ast.Member):
            origin = None
        found = origin.definitions.get(name) if origin else None
        if origin and isinstance(found, ast.Kernel) and (origin is module or not is_private(name)):
            return origin, found
        if named is chain[-1].of and any(each.name.name == name for each in chain):
            self._report("recursion", "this leads back to itself", named)
        elif first not in module.refused and not (origin and name in origin.refused):
            hint = "only a kernel has a gradient" if found else ""
            known = origin.exported() if origin else ()
            message = f"there is no kernel `{named.span.text}`"
            self._report("unknown-name", message, named, hint or suggestion(name, known))
        return None

    def _new_names(
        self, names: Iterable[ast.Name], declared: dict[str, ast.Name]
    ) -> list[ast.Name]:
        fresh = []
        for name in names:
            first = declared.setdefault(name.name, name)
            if first is name:
                fresh.append(name)
            else:
                labels = Label(name.span), Label(first.span, "first here")
                message = f"`{name.name}` is declared twice"
                hint = "rename one; to serve several types, use a generic"
                self.diagnostics.append(Diagnostic("duplicate-name", message, labels, hint))
        return fresh

    def _import(
        self, importer: Namespace, node: ast.Import | ast.FromImport, names: list[ast.Name]
    ) -> None:
        found = self._find(importer, node.module)
        if found is None:
            importer.refused.update(name.name for name in names)
            return
        importer.modules[node.module.name] = found
        importer.imported.update({name.name: (node.module, name) for name in names})

    def _find(self, importer: Namespace, node: ast.Name) -> Namespace | None:
        name = node.name
        try:
            source = (
                library_source(name)
                if importer.is_library
                else self._resolver(importer.source, name)
            )
        except CompileError as error:
            self.diagnostics += error.diagnostics
            return None
        except OSError as error:
            self._report("unknown-module", f"`{name}.kl` cannot be read: {error.strerror}", node)
            return None
        if source is None:
            self._report(
                "unknown-module", f"there is no module `{name}`", node, _missing_hint(name)
            )
            return None
        self.imports[importer.source.path, name] = source
        if source == library_source(name):
            return library(name)
        known = self.loaded.get(source.path)
        if known in self._open:
            cycle = " -> ".join(
                each.name for each in (*self._open[self._open.index(known) :], known)
            )
            hint = "move what they share into a module of its own"
            if known is importer:
                hint = "rename this file, which hides the module that it imports"
            self._report("import-cycle", f"these modules import each other: {cycle}", node, hint)
            return None
        if known is None and len(self._open) > limits.IMPORT_DEPTH:
            self._report("program-limit", f"imports go more than {limits.IMPORT_DEPTH} deep", node)
            return None
        return known or self.load(source)[0]

    def _report(self, code: str, message: str, at: ast.Node, hint: str = "") -> None:
        self.diagnostics.append(Diagnostic(code, message, (Label(at.span),), hint))


def library_names() -> list[str]:
    return sorted(path.stem for path in LIBRARY_FOLDER.glob("[!_]*.kl"))


def _missing_hint(name: str) -> str:
    if name in _FOREIGN:
        return "KL imports only `.kl` files; `exp`, `sum` and the like need no import"
    return (
        suggestion(name, library_names())
        or f"put `{name}.kl` beside this file, or pass its folder with `-I`"
    )
