"""The values of number and string tokens."""

from __future__ import annotations

import re
from fractions import Fraction

MAX_NUMBER_LENGTH = 1000
MAX_DECIMAL_EXPONENT = 1000
MAX_BINARY_EXPONENT = 4000

_DIGITS = "[0-9]+(?:_[0-9]+)*"
_HEX_DIGITS = "[0-9a-f]+(?:_[0-9a-f]+)*"
_DECIMAL = re.compile(rf"({_DIGITS})(?:\.({_DIGITS}))?(?:e([+-]?{_DIGITS}))?")
_HEX = re.compile(rf"0x({_HEX_DIGITS})(?:(?:\.({_HEX_DIGITS}))?p([+-]?{_DIGITS}))?")
_ESCAPES = {'"': '"', "\\": "\\", "n": "\n", "t": "\t"}


class LiteralError(Exception):
    """A token is malformed. The arguments are the message and the hint."""


def number_value(text: str) -> int | Fraction:
    """The exact value of a number: an `int` if it is written as one."""
    if len(text) > MAX_NUMBER_LENGTH:
        raise LiteralError(f"this number is over {MAX_NUMBER_LENGTH} characters long", "shorten it")
    if match := _DECIMAL.fullmatch(text.lower()):
        radix, base, limit = 10, 10, MAX_DECIMAL_EXPONENT
    elif match := _HEX.fullmatch(text.lower()):
        radix, base, limit = 16, 2, MAX_BINARY_EXPONENT
    else:
        raise _malformed(text)

    whole, fraction, exponent = (part.replace("_", "") for part in match.groups(""))
    digits = int(whole + fraction, radix)
    if not fraction and not exponent:
        if radix == 10 and digits and whole.startswith("0"):
            raise LiteralError("an integer cannot start with 0", f"write `{digits}`")
        return digits
    power = int(exponent or 0)
    if abs(power) > limit:
        hint = f"keep it between -{limit} and {limit}; for infinity write `inf`"
        raise LiteralError("this exponent is far beyond the range of every type", hint)
    return Fraction(digits, radix ** len(fraction)) * Fraction(base) ** power


def _malformed(text: str) -> LiteralError:
    if match := re.fullmatch(r"([0-9_]+)\.([eE][+-]?[0-9]+)?[fF]?", text):
        cure = f"{match[1]}.0{match[2] or ''}"
        return LiteralError("a decimal point needs a digit on each side", f"write `{cure}`")
    if match := re.fullmatch(r"(?i)(0x[0-9a-f]+|[0-9.e+-]*[0-9])([fhul]+|_?[fiu][0-9]+)", text):
        hint = f"write `{match[1]}`: it takes the type that its place calls for, or that of a cast"
        return LiteralError("a number takes no suffix", hint)
    if re.fullmatch(r"0b[01]+|0o[0-7]+", text):
        return LiteralError("numbers are decimal or hexadecimal", f"write `0x{int(text, 0):X}`")
    if match := re.fullmatch(r"([0-9]+)([A-Z]\w*)", text):
        return LiteralError("a product needs `*`", f"write `{match[1]} * {match[2]}`")
    hint = "numbers look like `12`, `1_000`, `0xFF`, `1.5`, `1e-6` and `0x1.8p3`"
    return LiteralError("this is not a number", hint)


def string_value(text: str) -> str:
    """What a string token says, without its quotes."""

    def unescape(match: re.Match[str]) -> str:
        if match[1] not in _ESCAPES:
            hint = r"the escapes are `\"`, `\\`, `\n` and `\t`; any other character is just itself"
            raise LiteralError(f"`{match[0]}` is not an escape", hint)
        return _ESCAPES[match[1]]

    return re.sub(r"\\(.)", unescape, text[1:-1])
