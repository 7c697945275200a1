"""How KL's elements are held in LLVM's types.

A float of under 32 bits is an integer with its bits, so LLVM never calls a library to convert it.
A `bool` is an `i1` in a register and a byte in memory.
"""

from __future__ import annotations

from klc.compiler.llvm.writer import Code, Reg, Type, literal
from klc.lang.elements import Elem, Number
from klc.lang.ir.arithmetic import encode

HALVES = {Elem.F16: "half", Elem.BF16: "bfloat"}
"""LLVM's own types for 16-bit floats, in which a GPU can compute."""
_SCALARS = {Elem.F32: "float", Elem.F64: "double", Elem.BOOL: "i1"}


def type_of(elem: Elem, lanes: int = 1) -> Type:
    return Type(_SCALARS.get(elem) or f"i{8 * elem.size}", lanes)


def stored_type(elem: Elem, lanes: int = 1) -> Type:
    return type_of(Elem.U8 if elem is Elem.BOOL else elem, lanes)


def constant(elem: Elem, number: Number, lanes: int = 1) -> Reg:
    if elem.is_float and elem.size < 4:
        number = encode([number], elem).item()
    return literal(type_of(elem, lanes), number)


def to_stored(code: Code, value: Reg) -> Reg:
    return code.resize(value, 8) if value.type.bits == 1 else value


def from_stored(code: Code, stored: Reg, elem: Elem) -> Reg:
    return code.compare("ne", stored, 0) if elem is Elem.BOOL else stored


def to_word(code: Code, value: Reg, bits: int = 64) -> Reg:
    """An integer with the bits of `value` at its low end."""
    return code.resize(code.as_integer(value), bits)


def from_word(code: Code, word: Reg, elem: Elem) -> Reg:
    stored = code.convert("bitcast", code.resize(word, 8 * elem.size), stored_type(elem).scalar)
    return from_stored(code, stored, elem)
