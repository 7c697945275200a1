"""Numbers, lists and generator calls, read from Python's syntax tree. Nothing is evaluated."""

from __future__ import annotations

import ast
import math
import warnings
from dataclasses import dataclass
from textwrap import shorten
from typing import TypeAlias

from klc.cli.errors import DataError
from klc.lang.elements import Number

Nested: TypeAlias = "Number | list[Nested]"

NAMED: dict[str, Number] = {"true": True, "false": False, "inf": math.inf, "nan": math.nan}


@dataclass(frozen=True)
class GeneratorCall:
    name: str
    arguments: tuple[Number, ...]


def parse_literal(text: str) -> Nested | GeneratorCall:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.strip(), mode="eval").body
        match tree:
            case ast.Call(ast.Name(name), [ast.Tuple(items) | ast.List(items)] | items, []):
                return GeneratorCall(name, tuple(map(_number, items)))
        return _nested(tree)
    # Python's parser reports nesting that is too deep as a lack of memory.
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise DataError(
            f"`{shorten(text, 60)}` is not a value; write a number, true or false, a list such as"
            " [1,2,3], a generator such as randn(4,8), or the name of a .npy, .npz, .safetensors,"
            " .csv or .png file"
        ) from None


def parse_number(text: str) -> Number | None:
    try:
        literal = parse_literal(text)
    except DataError:
        return None
    return literal if isinstance(literal, Number) else None


def _nested(tree: ast.expr) -> Nested:
    return [_nested(item) for item in tree.elts] if isinstance(tree, ast.List) else _number(tree)


def _number(tree: ast.expr) -> Number:
    match tree:
        case ast.Constant(int(value) | float(value)):
            return value
        case ast.Name(name) if name.lower() in NAMED:
            return NAMED[name.lower()]
        case ast.UnaryOp(ast.USub(), operand):
            return -_number(operand)
        case ast.UnaryOp(ast.UAdd(), operand):
            return _number(operand)
    raise ValueError
