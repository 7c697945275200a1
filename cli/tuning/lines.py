"""Words `@schedule` lines for one class of calls, and puts them into a file's text."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from klc.cli.tuning.statements import Lever
from klc.compiler.abi.variant import Request
from klc.lang.advice import Option, spelled
from klc.lang.elements import Elem
from klc.lang.signature import ABSENT, Signature
from klc.lang.source import Source
from klc.lang.syntax import ast

Settings = Mapping[Lever, Option]


class Edit(NamedTuple):
    """Offsets are those of a `Source`."""

    start: int
    end: int
    text: str


def heading(signature: Signature, request: Request) -> list[str]:
    """The `target` and the `when` for calls like this one: each size within a power of two."""
    terms = []
    for name, choice in request.generics.items():
        if name in signature.tensors:
            terms.append(f"{name} is {'' if choice == ABSENT else 'not '}None")
        elif isinstance(choice, Elem | int):
            terms.append(f"{name} == {str(choice).lower()}")
    sizes = (p.name for p in signature.parameters if p.elem is Elem.I64 and p.shape is None)
    for name in (*signature.dimensions, *(n for n in sizes if n in signature.names_checked)):
        size = int(request.example[name])
        most = 1 << (size - 1).bit_length()
        terms.append(f"{most // 2} < {name} <= {most}" if size > 2 else f"{name} == {size}")
    target = f'target = "{request.arch}"'
    return [target, f"when = {' and '.join(terms)}"] if terms else [target]


def line(head: Sequence[str], settings: Mapping[str, Option]) -> str:
    parts = (f"{name} = {spelled(value)}" for name, value in sorted(settings.items()))
    return f"@schedule({', '.join([*head, *parts])})"


def edits(
    statements: Sequence[ast.Node], head: Sequence[str], lines: Mapping[int, str]
) -> list[Edit]:
    """Puts each line first above its statement, in place of all earlier ones with this heading."""
    found = []
    for number, statement in enumerate(statements):
        text, start = statement.span.source.text, statement.span.start
        stale = [each for each in _schedules(statement) if _heading_of(each) == _packed(head)]
        if number in lines and stale and stale[0].span.start == start:
            found.append(Edit(start, _end_of(stale.pop(0)), lines[number]))
        elif number in lines:
            before = text[text.rfind("\n", 0, start) + 1 : start]
            found.append(
                Edit(start, start, lines[number] + ("; " if before.strip() else f"\n{before}"))
            )
        for each in stale:
            # A comment after it stays.
            following = re.compile(r"[ \t]*;?[ \t]*(\n[ \t]*)?").match(text, _end_of(each))
            assert following
            found.append(Edit(each.span.start, following.end(), ""))
    return found


def edited(source: Source, changes: Sequence[Edit]) -> Source:
    return Source(source.path, applied(source.text, changes))


def applied(saved: str, changes: Sequence[Edit]) -> str:
    """Edits text as it was saved, with any byte-order mark and any kind of line ending."""
    body = saved.removeprefix("\ufeff")
    characters = re.findall(r"(?s)\r\n|.", body)
    offsets = list(accumulate(map(len, characters), initial=len(saved) - len(body)))
    newline = next((each for each in characters if each in ("\n", "\r\n", "\r")), "\n")
    for start, end, text in sorted(changes, reverse=True):
        saved = saved[: offsets[start]] + text.replace("\n", newline) + saved[offsets[end] :]
    return saved


def _schedules(statement: ast.Node) -> Iterator[ast.Attribute]:
    while isinstance(statement, ast.Attributed):
        if statement.attribute.name.name == "schedule":
            yield statement.attribute
        statement = statement.statement


def _heading_of(attribute: ast.Attribute) -> set[str]:
    head = (a for a in attribute.arguments if a.name and a.name.name in ("target", "when"))
    return _packed([each.span.text for each in head])


def _packed(arguments: Sequence[str]) -> set[str]:
    """Without their spaces and their order, so that two spellings of a heading are equal."""
    return {"".join(each.split()) for each in arguments}


def _end_of(attribute: ast.Attribute) -> int:
    """Just past its closing parenthesis. Its span runs on to the end of the statement."""
    last = attribute.arguments[-1].span
    closing = re.compile(r"(?:[\s,]|#.*)*\)").match(last.source.text, last.end)
    assert closing
    return closing.end()
