"""Numbers, lists and generator calls, read from Python's syntax tree. Nothing is evaluated."""

from __future__ import annotations

import ast
import math
import re
import warnings
from dataclasses import dataclass
from typing import TypeAlias

from klc.cli.errors import DataError
from klc.lang.elements import Number, complex_number

Nested: TypeAlias = "Number | list[Nested]"

NAMED: dict[str, Number] = {"true": True, "false": False, "inf": math.inf, "nan": math.nan}
OVERLONG = re.compile(r"(?<![\w.])\d\w{3000}")
"""A number that is past every limit of KL's, and soon past what Python will print."""


@dataclass(frozen=True)
class GeneratorCall:
    name: str
    arguments: tuple[Number, ...]


def parse_literal(text: str) -> Nested | GeneratorCall:
    """What `text` spells. Raises `DataError` if that is no value."""
    if (literal := _literal(text)) is None:
        raise DataError(
            f"{quoted(text)} is not a value; write a number, true or false, a list such as"
            " [1,2,3], a generator such as randn(4,8), or the name of a .npy, .npz, .safetensors,"
            " .csv or .png file"
        )
    return literal


def parse_number(text: str) -> Number | None:
    """The number that `text` spells, if any. Raises `DataError` for one that is too large."""
    literal = _literal(text)
    return literal if isinstance(literal, Number) else None


def quoted(text: str) -> str:
    """A user's text for a message, cut short if it is long."""
    return f"`{text}`" if len(text) <= 60 else f"`{text[:57]}...`"


def _literal(text: str) -> Nested | GeneratorCall | None:
    try:
        if OVERLONG.search(text):
            raise OverflowError
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.strip(), mode="eval").body
        match tree:
            case ast.Call(ast.Name(name), [ast.Tuple(items) | ast.List(items)] | items, []):
                return GeneratorCall(name, tuple(map(_number, items)))
        return _nested(tree)
    # Python's parser reports nesting that is too deep as a lack of memory.
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    except OverflowError:
        limits = "floats stop at 1.8e308, and integer constants at 2^8192"
        raise DataError(f"{quoted(text)} has a number that is too large; {limits}") from None


def _nested(tree: ast.expr) -> Nested:
    return [_nested(item) for item in tree.elts] if isinstance(tree, ast.List) else _number(tree)


def _number(tree: ast.expr) -> Number:
    match tree:
        case ast.Constant(math.inf):
            raise OverflowError
        case ast.Constant(int(value) | float(value)):
            return value
        case ast.Constant(complex() as imaginary):
            return complex_number(0, _number(ast.Constant(imaginary.imag)))
        case ast.BinOp(left, ast.Add() | ast.Sub() as sign, ast.Constant(complex()) as right):
            imaginary_part = _number(right)
            return _number(left) + (
                imaginary_part if isinstance(sign, ast.Add) else -imaginary_part
            )
        case ast.Name(name) if name.lower() in NAMED:
            return NAMED[name.lower()]
        case ast.UnaryOp(ast.USub(), operand):
            return -_number(operand)
        case ast.UnaryOp(ast.UAdd(), operand):
            return _number(operand)
    raise ValueError
