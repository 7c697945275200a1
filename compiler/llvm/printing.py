"""What `print` asks of C's `printf`. The simulator formats by the same rules."""

from __future__ import annotations

from collections.abc import Sequence

from klc.compiler.llvm.writer import POINTER, Code, Reg
from klc.lang.elements import Elem
from klc.lang.ir.values import Value

FLOAT_CONVERSIONS = {Elem.F32: "%.9g", Elem.F64: "%.17g"}
"""Enough digits that no two numbers look alike."""


def template(parts: Sequence[str | Value]) -> str:
    return "".join(
        part.replace("%", "%%") if isinstance(part, str) else _conversion(part.elem)
        for part in parts
    )


def _conversion(elem: Elem) -> str:
    if elem.is_int:
        return "%lld" if elem.is_signed else "%llu"
    return "%s" if elem is Elem.BOOL else FLOAT_CONVERSIONS[elem]


def string(code: Code, text: str) -> Reg:
    return code.convert("addrspacecast", code.module.data(text.encode() + b"\0"), POINTER.scalar)


def argument(code: Code, value: Reg, elem: Elem) -> Reg:
    """The 8 bytes that `template` expects for a value."""
    if elem is Elem.BOOL:
        return code.select(value, string(code, "true"), string(code, "false"))
    if elem.is_int:
        return code.resize(value, 64, elem.is_signed)
    # C shows the sign of a NaN, which differs between targets.
    number = code.convert("fpext", value, "double")
    is_nan = code.compare("uno", number, number)
    return code.select(is_nan, code.lanewise("fabs", number), number)
