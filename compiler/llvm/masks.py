"""How a variable holds a mask on a CPU with no mask registers: as comparisons give it.

Left alone, LLVM narrows a mask that lives across blocks, and widens it again for each use.
"""

from __future__ import annotations

from klc.compiler.llvm.writer import Code, Reg, Type

_VECTOR_REGISTERS = {"x86-64-v3": "x", "aarch64": "w"}


def held_type(code: Code, type: Type) -> Type:
    """Lanes of all ones or all zeros, if 32 or 64 bits of each fill a register; else `type`."""
    bits = 8 * code.target.vector_bytes // type.lanes
    is_widened = type.bits == 1 and bits in (32, 64) and code.target.arch in _VECTOR_REGISTERS
    return type.of(f"i{bits}") if is_widened else type


def to_held(code: Code, value: Reg) -> Reg:
    type = held_type(code, value.type)
    if type == value.type:
        return value
    # The empty assembly hides from LLVM that one bit of each lane would do.
    widened = code.resize(value, type.bits, signed=True)
    return code.asm(type, "", f"={_VECTOR_REGISTERS[code.target.arch]},0", widened, pure=False)


def from_held(code: Code, held: Reg, type: Type) -> Reg:
    return held if held.type == type else code.compare("slt", held, 0)
