"""Makes a GPU divide by a value that the host knows with one multiplication.

The host computes `m = 2^(31 + s) // d + 1`, with `s = ceil(log2 d)`. Then `n // d` is
`n * m >> (31 + s)` for every `n` below 2^31 (Granlund and Montgomery, 1994).
"""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace

from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Block, Compute, Declare, Get, If, Op, Opcode
from klc.lang.ir.ops import Set as Assign
from klc.lang.ir.traverse import blocks, with_blocks
from klc.lang.ir.values import Cell, Value, constant

_BITS = 31


def multiply_by_reciprocals(body: Block, hosts: Set[Value], host: Builder) -> Block:
    """`hosts` are the values that `body` captures; the reciprocals are written to `host`."""
    ops: list[Op] = []
    for op in body:
        divides = isinstance(op, Compute) and op.opcode in (Opcode.FLOORDIV, Opcode.MOD)
        if divides and isinstance(op, Compute) and op.args[1] in hosts and _is_index(op.result):
            ops += _divide(op, *_reciprocal(host, op.args[1]))
        else:
            ops.append(
                with_blocks(op, [multiply_by_reciprocals(each, hosts, host) for each in blocks(op)])
            )
    return tuple(ops)


def _is_index(value: Value) -> bool:
    return value.elem is Elem.I64 and value.lanes == 1


def _u64(number: int) -> Value:
    return constant(Elem.U64, number)


def _reciprocal(host: Builder, divisor: Value) -> tuple[Value, Value, Value]:
    """The multiplier, the shift, and the limit below which they work: 0 for an unfit divisor."""
    compute, unsigned = host.compute, host.cast(divisor, Elem.U64)
    less_one = compute(Opcode.SUB, unsigned, _u64(1))
    shift = compute(Opcode.SUB, _u64(64 + _BITS), compute(Opcode.CLZ, less_one))
    scaled = compute(Opcode.FLOORDIV, compute(Opcode.SHL, _u64(1), shift), unsigned)
    multiplier = host.cast(compute(Opcode.ADD, scaled, _u64(1)), Elem.U32)
    is_fit = compute(Opcode.LT, less_one, _u64(1 << _BITS))
    return multiplier, shift, host.select(is_fit, _u64(1 << _BITS), _u64(0))


def _divide(op: Compute, multiplier: Value, shift: Value, limit: Value) -> list[Op]:
    builder, (dividend, divisor) = Builder(), op.args
    compute, cast = builder.compute, builder.cast
    scaled = compute(
        Opcode.MUL, cast(cast(dividend, Elem.U32), Elem.U64), cast(multiplier, Elem.U64)
    )
    quick = cast(compute(Opcode.SHR, scaled, compute(Opcode.AND, shift, _u64(63))), Elem.I64)
    if op.opcode is Opcode.MOD:
        product = compute(Opcode.MUL, cast(quick, Elem.U32), cast(divisor, Elem.U32))
        quick = cast(compute(Opcode.SUB, cast(dividend, Elem.U32), product), Elem.I64)
    is_small = compute(Opcode.LT, cast(dividend, Elem.U64), limit)
    cell, slow = Cell(Elem.I64), replace(op, result=Value(Elem.I64))
    fall_back = If(is_small, (), (slow, Assign(cell, slow.result)))
    return [*builder.ops, Declare(cell, quick), fall_back, Get(op.result, cell)]
