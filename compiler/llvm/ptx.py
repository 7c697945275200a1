"""Pieces of inline PTX. In its text, `$k` is operand `k`, and results come first."""

from __future__ import annotations

from klc.compiler.llvm.writer import I1, VOID, Code, Reg, listed


def do(code: Code, text: str, *args: Reg) -> None:
    """Instructions with no result, which keep their place among accesses to memory."""
    code.asm(VOID, text, _constraints(args), *args, pure=False)


def repeat_until(code: Code, text: str, *args: Reg) -> None:
    """Repeats an instruction until its result, a predicate, holds."""
    with code.loop() as only_while:
        holds = code.asm(I1, text, f"=b,{_constraints(args)}", *args, pure=False)
        only_while(code.op("xor", holds, True))


def vector(first: int, count: int) -> str:
    """So many consecutive operands, in braces."""
    return "{" + listed([f"${first + k}" for k in range(count)]) + "}"


def shared_address(code: Code, pointer: Reg) -> Reg:
    return code.convert("ptrtoint", pointer, "i32")


def _constraints(args: tuple[Reg, ...]) -> str:
    return ",".join(arg.type.ptx_register for arg in args)
