"""What a built-in function is, and the decorator that declares one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from klc.lang.check.model.arguments import Parameters
from klc.lang.check.model.items import Item
from klc.lang.syntax import ast

if TYPE_CHECKING:
    from klc.lang.check.model.context import Context


@dataclass(frozen=True)
class Invocation:
    """A call, with its arguments matched but not yet evaluated."""

    name: str
    node: ast.Call
    arguments: Mapping[str, ast.Expr]

    def __getitem__(self, parameter: str) -> ast.Expr:
        return self.arguments[parameter]

    def get(self, parameter: str) -> ast.Expr | None:
        return self.arguments.get(parameter)

    @property
    def rest(self) -> list[ast.Expr]:
        """The arguments that `...` took."""
        return [node for name, node in self.arguments.items() if name.isdigit()]


Implementation = Callable[["Context", Invocation], Item]
_Decorator = Callable[[Implementation], Implementation]


@dataclass(frozen=True, eq=False)
class Builtin:
    """A function that the checker implements."""

    name: str
    written_parameters: str
    """As in `x, fill?, *, axis?`: `?` marks an optional one, and those after `*` need their names.
    `...` takes any number."""
    doc: str
    run: Implementation
    writes: bool
    """Whether a call counts as changing a tensor."""

    @property
    def description(self) -> str:
        return f"the function `{self.name}`"

    @cached_property
    def parameters(self) -> Parameters:
        parts = self.written_parameters.split(", ") if self.written_parameters else []
        positional = parts.index("*") if "*" in parts else len(parts)
        parts = [part for part in parts if part != "*"]
        names = [part.rstrip("?") for part in parts]
        shown = [name if k < positional else f"{name} = ..." for k, name in enumerate(names)]
        optional = {part[:-1] for part in parts if part.endswith("?")}
        return Parameters(names, optional, positional, f"{self.name}({', '.join(shown)})")

    def parameters_for(self, call: ast.Call) -> Parameters:
        """With a numbered parameter for each argument that `...` takes."""
        names = list(self.parameters.names)
        if "..." not in names:
            return self.parameters
        start, count = names.index("..."), sum(each.name is None for each in call.arguments)
        names[start : start + 1] = map(str, range(start, count))
        return replace(self.parameters, names=names, positional=max(start, count))


registered: dict[str, Builtin] = {}
"""Complete only once `klc.lang.check.builtins.table` is imported: read it there."""


def builtin(parameters: str, **docs: str) -> _Decorator:
    """Registers a function under each keyword's name, with that documentation."""
    return _registering(parameters, docs, writes=False)


def writing_builtin(parameters: str, **docs: str) -> _Decorator:
    """As `builtin`, for a function after which a tensor may hold other values."""
    return _registering(parameters, docs, writes=True)


def _registering(parameters: str, docs: Mapping[str, str], writes: bool) -> _Decorator:
    def register(run: Implementation) -> Implementation:
        for name, doc in docs.items():
            registered[name] = Builtin(name, parameters, doc, run, writes)
        return run

    return register
