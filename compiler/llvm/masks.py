"""Keeps masks as comparisons give them on a CPU: a lane as wide as the operands' for each.

Left alone, LLVM narrows a mask to vote on it or to hold it, and widens it again for each use.
"""

from __future__ import annotations

from functools import partial, reduce

from klc.compiler.llvm import vectors
from klc.compiler.llvm.writer import VOID, Code, Reg, Type, literal
from klc.lang.elements import Elem
from klc.lang.ir.values import Value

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


def merge_registers(code: Code, instruction: str, source: Value, mask: Reg) -> Reg:
    """Folds a mask that fills several registers into one. `mask` is the register of `source`."""
    while source.elem is Elem.BOOL and source.definition is not None:
        source = max(source.definition.args, key=lambda arg: arg.lanes)
    lanes = code.target.vector_bytes // source.elem.size
    if code.target.arch not in _VECTOR_REGISTERS or mask.type.lanes <= lanes:
        return mask
    widened = code.resize(mask, 8 * source.elem.size, signed=True)
    merged = reduce(partial(code.op, instruction), vectors.split(code, widened, lanes))
    return code.compare("slt", merged, 0)


def use_every_register(code: Code) -> None:
    """Stops LLVM 22 from fusing `vpmovd2m` and `kmov`, if this is in a block of its own.

    The `vmovmskps` that it makes cannot name the upper 16 vector registers, and reads a lower one.
    It leaves alone any mask register that another block uses.
    """
    nothing = literal(Type("i1", 16), False)
    code.asm(VOID, "", ",".join(f"{{k{n}}}" for n in range(8)), *[nothing] * 8, pure=False)
