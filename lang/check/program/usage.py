"""Warnings that need only the text: unused names, results never written, statements never reached.

A branch that a generic rules out still counts, so the warnings are the same for every type.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

from klc.lang.check.model import attributes
from klc.lang.check.model.jumps import always_jumps
from klc.lang.check.model.patterns import names_in
from klc.lang.diagnostics import Diagnostic, Label
from klc.lang.syntax import ast


@dataclass
class _NameRecord:
    name: ast.Name
    noun: str
    """Empty for a name that may go unused."""
    is_read: bool = False
    is_written: bool = False


def warnings(tree: ast.Module, exported: Iterable[str]) -> list[Diagnostic]:
    walker = _Walker()
    with walker.scope():
        for node in tree.declarations:
            if isinstance(node, ast.Import | ast.FromImport):
                walker.declare(
                    node.names if isinstance(node, ast.FromImport) else [node.module], "import"
                )
        for node in tree.declarations:
            walker.visit(node)
        for name in exported:
            walker.mark(name, is_read=True)
    return walker.found


class _Walker:
    def __init__(self) -> None:
        self.found: list[Diagnostic] = []
        self._scopes: list[dict[str, _NameRecord]] = []

    @contextmanager
    def scope(self) -> Iterator[None]:
        self._scopes.append({})
        yield
        for entry in self._scopes.pop().values():
            self._judge(entry)

    def declare(self, names: Iterable[ast.Name], noun: str = "") -> None:
        for name in names:
            if hidden := self._scopes[-1].get(name.name):
                self._judge(hidden)
            self._scopes[-1][name.name] = _NameRecord(name, noun)

    def visit(self, node: ast.Node | None) -> None:
        match node:
            case None | ast.Import() | ast.FromImport():
                pass
            case ast.Name(name):
                self.mark(name, is_read=True)
            case ast.Invalid():
                for name in node.mentions:
                    self.mark(name, is_read=True, is_written=True)
            case ast.Member(inner, _) | ast.Argument(_, inner):
                self.visit(inner)
            case ast.Gradient():
                self.visit(node.of)
            case ast.Function() | ast.Kernel():
                self._visit_callee(node)
            case ast.Parameter():
                self.visit(node.type)
                self.visit(node.default)
            case ast.Block(statements):
                with self.scope():
                    self._visit_statements(statements)
            case ast.Let():
                self.visit(node.type)
                self.visit(node.value)
                self.declare(names_in(node.pattern), "variable")
            case ast.Assign(target, _, value):
                self._mark_written(target)
                if not isinstance(target, ast.Name):
                    self.visit(target)
                self.visit(value)
            case ast.For() | ast.ParallelLoop() | ast.Comprehension():
                self._visit_loop(node)
            case _:
                for argument in node.arguments if isinstance(node, ast.Call) else ():
                    self._mark_written(argument.value)
                for child in node.children():
                    self.visit(child)

    def _visit_callee(self, node: ast.Function | ast.Kernel) -> None:
        results = node.results if isinstance(node, ast.Kernel) else ()
        is_rule = any(attributes.find(node, word) for word in ("derivative", "gradient"))
        with self.scope():
            for parameter in node.parameters:
                # A tensor may be there for its shape alone, and a rule has no choice.
                may_idle = is_rule or _has_axes(parameter)
                self.declare([parameter.name], "" if may_idle else "parameter")
            self.declare((result.name for result in results), "result")
            for child in node.children():
                self.visit(None if child is node.name else child)

    def _visit_loop(self, node: ast.For | ast.ParallelLoop | ast.Comprehension) -> None:
        body = node.element if isinstance(node, ast.Comprehension) else node.body
        for child in node.children():
            self.visit(None if child in (body, node.pattern) else child)
        with self.scope():
            self.declare(names_in(node.pattern))
            self.visit(body)

    def _visit_statements(self, statements: tuple[ast.Stmt, ...]) -> None:
        for statement in statements:
            self.visit(statement)
            if isinstance(statement, ast.Function):
                self.declare([statement.name], "function")
        for jump, following in pairwise(statements):
            if always_jumps(jump):
                self._warn(
                    "unreachable-code",
                    "this never runs",
                    following,
                    "remove it, or move it before the jump",
                )
                break

    def _mark_written(self, target: ast.Node) -> None:
        match target:
            case ast.Name(name):
                self.mark(name, is_written=True)
            case ast.Index(base, _) | ast.TupleItem(base, _) | ast.Member(base, _):
                self._mark_written(base)
            case ast.Call(_, _, [first, *_]):
                self._mark_written(first.value)
            case ast.Tuple(items):
                for item in items:
                    self._mark_written(item)

    def mark(self, name: str, is_read: bool = False, is_written: bool = False) -> None:
        if entry := next((scope[name] for scope in reversed(self._scopes) if name in scope), None):
            entry.is_read |= is_read
            entry.is_written |= is_written

    def _judge(self, entry: _NameRecord) -> None:
        name = entry.name.name
        if entry.noun == "result" and not entry.is_written:
            hint = f"assign to it, as in `{name} = ...`, with no `let`"
            self._warn(
                "unwritten-result", f"`{name}` is never written, so it stays zero", entry.name, hint
            )
        elif entry.noun not in ("", "result") and not entry.is_read and not name.startswith("_"):
            hint = "remove it" if entry.noun == "import" else f"remove it, or call it `_{name}`"
            self._warn("unused-name", f"the {entry.noun} `{name}` is never used", entry.name, hint)

    def _warn(self, code: str, message: str, at: ast.Node, hint: str) -> None:
        self.found.append(Diagnostic(code, message, (Label(at.span),), hint, "warning"))


def _has_axes(parameter: ast.Parameter) -> bool:
    return isinstance(parameter.type, ast.TensorType)
