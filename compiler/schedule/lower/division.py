"""Spares a GPU its 64-bit divisions, which take hundreds of cycles, while operands are small.

A divisor that the host knows costs one multiplication, and any other a division of 32 bits. The
host computes `m = 2^(31 + s) // d + 1`, with `s = ceil(log2 d)`. Then `n // d` is
`n * m >> (31 + s)` for every `n` below 2^31 (Granlund and Montgomery, 1994).
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Block, Compute, Declare, Get, If, Op, Opcode, Set
from klc.lang.ir.traverse import blocks, with_blocks
from klc.lang.ir.values import Cell, Value, constant

_BITS = 31
_LIMIT = 1 << _BITS


def _u64(number: int) -> Value:
    return constant(Elem.U64, number)


class Reciprocal:
    def __init__(self, host: Builder, divisor: Value) -> None:
        compute, unsigned = host.compute, host.cast(divisor, Elem.U64)
        less_one = compute(Opcode.SUB, unsigned, _u64(1))
        self._divisor = divisor
        shift = compute(Opcode.SUB, _u64(64 + _BITS), compute(Opcode.CLZ, less_one))
        self._shift = host.cast(shift, Elem.U32)
        scaled = compute(Opcode.FLOORDIV, compute(Opcode.SHL, _u64(1), shift), unsigned)
        self._multiplier = host.cast(compute(Opcode.ADD, scaled, _u64(1)), Elem.U32)
        is_fit = compute(Opcode.LT, less_one, _u64(_LIMIT))
        self.limit = host.select(is_fit, _u64(_LIMIT), _u64(0))
        """`divide` works for dividends below this, which is 0 if the divisor is out of range."""

    def divide(self, builder: Builder, dividend: Value) -> tuple[Value, Value]:
        """The quotient and the remainder."""
        compute, cast = builder.compute, builder.cast
        narrow = cast(dividend, Elem.U32)
        scaled = compute(Opcode.MUL, cast(narrow, Elem.U64), cast(self._multiplier, Elem.U64))
        quotient = compute(Opcode.SHR, scaled, cast(self._shift, Elem.U64))
        quotient = cast(quotient, Elem.U32)
        whole = compute(Opcode.MUL, quotient, cast(self._divisor, Elem.U32))
        return cast(quotient, Elem.I64), cast(compute(Opcode.SUB, narrow, whole), Elem.I64)


def shorten_divisions(body: Block, hosts: Container[Value], host: Builder) -> Block:
    """`hosts` are the values that `body` captures. Large operands still get a real division."""
    ops: list[Op] = []
    for op in body:
        match op:
            case Compute(result, Opcode.FLOORDIV | Opcode.MOD, (_, divisor)) if (
                divisor.constant is None and result.elem is Elem.I64 and result.lanes == 1
            ):
                builder = Builder()
                is_small, quick = (
                    _by_reciprocal(builder, op, Reciprocal(host, divisor))
                    if divisor in hosts
                    else _in_32_bits(builder, op)
                )
                cell, slow = Cell(Elem.I64), replace(op, result=Value(Elem.I64))
                fall_back = If(is_small, (), (slow, Set(cell, slow.result)))
                ops += *builder.ops, Declare(cell, quick), fall_back, Get(op.result, cell)
            case _:
                inner = [shorten_divisions(each, hosts, host) for each in blocks(op)]
                ops.append(with_blocks(op, inner))
    return tuple(ops)


def _by_reciprocal(builder: Builder, op: Compute, reciprocal: Reciprocal) -> tuple[Value, Value]:
    """Whether the result is right, and the result."""
    dividend = op.args[0]
    is_small = builder.compute(Opcode.LT, builder.cast(dividend, Elem.U64), reciprocal.limit)
    quotient, remainder = reciprocal.divide(builder, dividend)
    return is_small, remainder if op.opcode is Opcode.MOD else quotient


def _in_32_bits(builder: Builder, op: Compute) -> tuple[Value, Value]:
    either = builder.cast(builder.compute(Opcode.OR, *op.args), Elem.U64)
    quick = builder.compute(op.opcode, *(builder.cast(each, Elem.U32) for each in op.args))
    return builder.compute(Opcode.LT, either, _u64(_LIMIT)), builder.cast(quick, Elem.I64)
