"""Relaxed atomic updates, which every worker of the device sees."""

from __future__ import annotations

from collections.abc import Sequence

from klc.compiler.llvm import floats
from klc.compiler.llvm.representation import type_of
from klc.compiler.llvm.writer import I1, Code, Reg, Type
from klc.lang.elements import Elem
from klc.lang.ir.ops import AtomicKind, Opcode


def update(code: Code, kind: AtomicKind, elem: Elem, pointer: Reg, args: Sequence[Reg]) -> Reg:
    """Gives the old value, but for `store`."""
    type, order = type_of(elem), _order(code)
    match kind:
        case "load":
            return code.let(type, f"load atomic {type}, {pointer} {order}, align {type.size}")
        case "store":
            code.do(f"store atomic {args[0]}, {pointer} {order}, align {type.size}")
            return args[0]
        case "cas":
            return code.bitcast(exchange_if(code, pointer, args[0], args[1])[0], type)
        case "min" | "max" if elem.is_float:
            return _extreme(code, Opcode(kind), elem, pointer, args[0])
        case "min" | "max":
            name = kind if elem.is_signed else f"u{kind}"
        case "swap":
            name = "xchg"
        case _:
            name = "fadd" if elem.is_float else kind
    return code.let(type, f"atomicrmw {name} {pointer}, {args[0]} {order}")


def exchange_if(code: Code, pointer: Reg, expected: Reg, desired: Reg) -> tuple[Reg, Reg]:
    """Compares bits. Gives the old bits, and whether they were replaced."""
    old, new = code.as_integer(expected), code.as_integer(desired)
    instruction = f"cmpxchg {pointer}, {old}, {new} {_order(code)} monotonic"
    pair = code.let(Type(f"{{{old.type}, i1}}"), instruction)
    return code.let(old.type, f"extractvalue {pair}, 0"), code.let(I1, f"extractvalue {pair}, 1")


def _order(code: Code) -> str:
    return 'syncscope("device") monotonic' if code.target.is_gpu else "monotonic"


def _extreme(code: Code, opcode: Opcode, elem: Elem, pointer: Reg, value: Reg) -> Reg:
    """Most values change nothing, and those need no exclusive hold on the memory."""
    seen = code.variable(update(code, "load", elem, pointer, ()))
    with code.loop() as only_while:
        old = code.load(value.type, seen)
        new = floats.compute(code, opcode, (old, value), fast=False)
        only_while(code.compare("ne", code.as_integer(old), code.as_integer(new)))
        found, was_replaced = exchange_if(code, pointer, old, new)
        only_while(code.op("xor", was_replaced, True))
        code.store(found, seen)
    return old
