"""Matches a call's arguments, by position and by name, with the callee's parameters."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from klc.lang.check.model import newcomers
from klc.lang.check.model.context import Context
from klc.lang.check.model.items import Item
from klc.lang.check.model.wording import suggestion
from klc.lang.phrases import counted, listed
from klc.lang.syntax import ast


@dataclass(frozen=True)
class Given:
    """An evaluated argument."""

    item: Item
    node: ast.Node


@dataclass(frozen=True)
class Parameters:
    """What a callee takes, as far as matching arguments to names needs."""

    names: Sequence[str]
    optional: Collection[str]
    positional: int
    """How many of the first may be given without their names."""
    usage: str


def matched(
    cx: Context, call: ast.Call | ast.Attribute, callee: str, parameters: Parameters
) -> dict[str, ast.Expr]:
    """The argument for each parameter that has one, in the order written."""
    names, usage = parameters.names, f"it is called as `{parameters.usage}`"
    found: dict[str, ast.Expr] = {}
    for place, argument in enumerate(call.arguments):
        if argument.name is None and place >= parameters.positional:
            takes = counted(parameters.positional, "argument")
            unnamed = " without a name" if parameters.positional < len(names) else ""
            raise cx.error(
                "bad-arguments",
                f"`{callee}` takes {takes}{unnamed}",
                argument,
                "one too many",
                usage,
            )
        name = argument.name.name if argument.name else names[place]
        if name not in names:
            hint = newcomers.ARGUMENTS.get(name) or suggestion(name, names) or usage
            raise cx.error(
                "bad-arguments",
                f"`{callee}` has no parameter `{name}`",
                argument.name or argument,
                hint=hint,
            )
        if name in found:
            raise cx.error(
                "bad-arguments",
                f"`{name}` is given twice",
                argument,
                also=[(found[name], "first here")],
            )
        found[name] = argument.value
    if missing := [name for name in names if name not in found and name not in parameters.optional]:
        raise cx.error("bad-arguments", f"`{callee}` needs {listed(missing)}", call, hint=usage)
    return found
