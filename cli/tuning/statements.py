"""The statements of a kernel that `@schedule` can stand above, and the choices that each has."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from klc.compiler.schedule.choices import Choice
from klc.lang.advice import Option
from klc.lang.source import Source
from klc.lang.syntax import ast
from klc.lang.syntax.parser import parse


class Lever(NamedTuple):
    """All the choices of one name in one statement, which a setting moves together."""

    statement: int
    """Its position among `device_statements`, which adding advice does not change."""
    name: str


class LeverState(NamedTuple):
    taken: tuple[Option, ...]
    """Several, if the statement's loops differ."""
    options: tuple[Option, ...]


def device_statements(source: Source, kernel: str) -> list[ast.Node]:
    """With their attributes, each before those nested in it. A derived kernel has none."""
    kernels = (each for each in parse(source)[0].declarations if isinstance(each, ast.Kernel))
    return [found for each in kernels if each.name.name == kernel for found in _within(each.body)]


def _within(block: ast.Block) -> Iterator[ast.Node]:
    for statement in block.statements:
        if isinstance(statement, ast.Function):
            continue
        # The `if` of an `else if` has no place for an attribute.
        if statement.span.start > block.span.start:
            yield statement
        bare = ast.without_attributes(statement)
        if isinstance(bare, ast.If | ast.For | ast.While):
            for child in bare.children():
                if isinstance(child, ast.Block):
                    yield from _within(child)


def levers(statements: list[ast.Node], choices: Mapping[Choice, Option]) -> dict[Lever, LeverState]:
    """In the order of the statements. A choice belongs to the innermost one that holds it."""
    ranges = [
        (each.span.source.position(each.span.start), each.span.source.position(each.span.end))
        for each in statements
    ]
    found: dict[Lever, LeverState] = {}
    for choice, option in choices.items():
        place = choice.site.line, choice.site.column
        if around := [n for n, (start, end) in enumerate(ranges) if start <= place < end]:
            lever = Lever(around[-1], choice.site.name)
            taken, options = found.get(lever, ((), ()))
            options = tuple(sorted({*options, *choice.options}, key=_rank))
            found[lever] = LeverState(tuple(dict.fromkeys((*taken, option))), options)
    return dict(sorted(found.items(), key=lambda item: item[0].statement))


def _rank(option: Option) -> tuple[bool, Option]:
    return isinstance(option, str), option
