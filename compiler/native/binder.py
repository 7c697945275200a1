"""Runs the programs of `klc.compiler.abi.binder`. Python's entry and each C export hold a copy."""

from __future__ import annotations

from collections.abc import Callable

from klc.compiler.abi.binder import LEAST_WORD, BinderOp, Instruction
from klc.compiler.native import floats, tensors
from klc.compiler.native.integers import checked, floor_divide
from klc.compiler.native.words import (
    Word,
    WordOperand,
    WordVariable,
    choose,
    flag,
    give_if,
    greatest,
    instruction,
    least,
    routine,
    rows,
    switch,
)

_Cases = dict[int, Callable[[], WordOperand]]


@routine
def run_binder(program: Word, frame: Word) -> WordOperand:
    """The caller must have set the default floating-point mode."""
    frame[0], overflowed = 0, WordVariable(False)
    with rows(program, Instruction) as (index, step):
        left = frame[step.left] + step.left_constant
        right = frame[step.right] + step.right_constant
        cases = _on_integers(left, right, overflowed) | _on_reals(left, right)
        cases |= _on_records(lambda place: frame + 8 * place, left, right, lambda: step.extra)
        frame[step.target] = value = switch(step.op, cases)
        is_refused = (value < step.low) | (value > step.high) | overflowed
        give_if(is_refused, choose(overflowed, -index - 1, index + 1))
    return 0


def _on_integers(left: Word, right: Word, overflowed: WordVariable) -> _Cases:
    def quotient() -> Word:
        overflowed.set((left == LEAST_WORD) & (right == -1))
        return floor_divide(left, right)[0]

    return {
        BinderOp.COPY: lambda: left,
        BinderOp.ADD: lambda: checked("add", left, right, overflowed),
        BinderOp.SUBTRACT: lambda: checked("sub", left, right, overflowed),
        BinderOp.MULTIPLY: lambda: checked("mul", left, right, overflowed),
        BinderOp.FLOOR_DIVIDE: quotient,
        BinderOp.REMAINDER: lambda: floor_divide(left, right)[1],
        BinderOp.MIN: lambda: least(left, right),
        BinderOp.MAX: lambda: greatest(left, right),
        BinderOp.LESS: lambda: left < right,
        BinderOp.AT_MOST: lambda: left <= right,
        BinderOp.EQUAL: lambda: left == right,
        BinderOp.UNEQUAL: lambda: left != right,
        BinderOp.BIT_AND: lambda: left & right,
        BinderOp.BIT_OR: lambda: left | right,
    }


def _on_reals(left: Word, right: Word) -> _Cases:
    def apply(name: str) -> str:
        return instruction("{} double {}, {}", name, *map(floats.as_double, (left, right)))

    return {
        BinderOp.TO_REAL: lambda: floats.to_real(left),
        BinderOp.REAL_ADD: lambda: floats.bits_of(apply("fadd")),
        BinderOp.REAL_SUBTRACT: lambda: floats.bits_of(apply("fsub")),
        BinderOp.REAL_MULTIPLY: lambda: floats.bits_of(apply("fmul")),
        BinderOp.REAL_MIN: lambda: choose(flag(apply("fcmp ogt")), right, left),
        BinderOp.REAL_MAX: lambda: choose(flag(apply("fcmp olt")), right, left),
        BinderOp.REAL_LESS: lambda: flag(apply("fcmp olt")),
        BinderOp.REAL_AT_MOST: lambda: flag(apply("fcmp ole")),
        BinderOp.REAL_EQUAL: lambda: flag(apply("fcmp oeq")),
        BinderOp.REAL_UNEQUAL: lambda: flag(apply("fcmp une")),
        BinderOp.NARROW: lambda: floats.narrow(left, right),
        BinderOp.WIDEN: lambda: floats.widen(left, right),
    }


def _on_records(
    at: Callable[[Word], Word], left: Word, right: Word, extra: Callable[[], Word]
) -> _Cases:
    return {
        BinderOp.BROADCAST: lambda: tensors.broadcast(at(left), at(right), extra()),
        BinderOp.FILLING: lambda: tensors.filling(at(left), at(right), extra()),
        BinderOp.MERGE: lambda: tensors.merge_axes(at(left), right, extra()),
        BinderOp.IS_DISTINCT: lambda: tensors.is_distinct(at(left)),
        BinderOp.SHARING: lambda: tensors.sharing(at(left), at(right)),
    }
