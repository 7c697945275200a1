"""The binder: the native routine that checks a call and flattens it to slots, for any caller.

    i64 run_binder(Instruction program[], i64 *frame)

It knows no kernel. What it does for one is a straight-line program, which `contract` generates
from the binding plan. So a new kernel, or new code for one, costs no LLVM time to bind.

A program works on a *frame* of words. The caller first fills in a `TensorRecord` there for each
tensor, and a word for each scalar. The binder gives 0, or else the number (from 1) of the
instruction that refused the call, negated if that overflowed.
"""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Iterable, Sequence
from enum import IntEnum, auto

from klc.compiler.abi.structures import words
from klc.lang.elements import Elem

MAX_RANK = 32
LEAST_WORD, GREATEST_WORD = -(2**63), 2**63 - 1

NARROW_FLOATS = (Elem.F32, Elem.BF16, Elem.F16, Elem.F8E4M3, Elem.F8E5M2)
"""An instruction names one by its index."""


class TensorRecord(ctypes.Structure):
    """An argument. Axes are listed innermost first, so that those it declares have fixed places.

    size            the bytes of an element
    low, high       the addresses that it spans, which are equal if it is empty
    misalignment    0 if each element lies at a multiple of its size
    is_nested       whether each axis steps over all that the axes inside it span
    named           how many axes it has after its batch
    strides         in bytes; those that are never used are the strides of a packed tensor
    batch_strides   along the merged axes of its batch
    """

    _fields_ = [
        *words("data", "size", "rank", "low", "high", "misalignment", "is_nested", "named"),
        *words("shape", "strides", "batch_strides", count=MAX_RANK),
    ]


class BatchRecord(ctypes.Structure):
    """A batch, innermost axis first. The records of the tensors that have it come right after."""

    _fields_ = [
        *words("rank", "length", "merged_rank"),
        *words("shape", "merged_shape", count=MAX_RANK + 1),
    ]


class TensorFault(IntEnum):
    """Why a `TensorRecord` could not be filled in."""

    RANK = auto()
    EXTENT = auto()
    SPAN = auto()


class Filling(IntEnum):
    """How a tensor's leading axes compare with its batch."""

    EXACT = 0
    LACKS_ONES = 1
    DIFFERENT = 2


class Sharing(IntEnum):
    """How two tensors lie in memory."""

    APART = 0
    INTERLEAVED = 1
    SAME_VIEW = 2
    MAY_OVERLAP = 3


class BinderOp(IntEnum):
    """Arithmetic is that of `klc.lang.formula`. A real is the bits of an `f64`."""

    COPY = 0
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    FLOOR_DIVIDE = auto()
    REMAINDER = auto()
    MIN = auto()
    MAX = auto()
    LESS = auto()
    AT_MOST = auto()
    EQUAL = auto()
    UNEQUAL = auto()
    BIT_AND = auto()
    BIT_OR = auto()

    TO_REAL = auto()
    REAL_ADD = auto()
    REAL_SUBTRACT = auto()
    REAL_MULTIPLY = auto()
    REAL_MIN = auto()
    REAL_MAX = auto()
    REAL_LESS = auto()
    REAL_AT_MOST = auto()
    REAL_EQUAL = auto()
    REAL_UNEQUAL = auto()
    NARROW = auto()
    """Rounds the real `left` to the bits of the narrow float type `right`."""
    WIDEN = auto()
    """The real that the bits `left` stand for in the narrow float type `right`."""

    # The operands of these are the places of records in the frame.
    BROADCAST = auto()
    """Stretches the batch `left` to fit the tensor `right`, which has `extra` named axes.
    Gives whether it could."""
    FILLING = auto()
    """The `Filling` of the batch `left` by the tensor `right`, which has `extra` named axes."""
    MERGE = auto()
    """Finds the fewest axes that walk the batch `left` in its `right` tensors, and pads them to
    `extra` with axes of one element."""
    IS_DISTINCT = auto()
    """Whether the elements of the tensor `left` are certainly at different addresses."""
    SHARING = auto()
    """The `Sharing` of the tensors `left` and `right`."""


class Instruction(ctypes.Structure):
    """`frame[target] = op(frame[left] + left_constant, frame[right] + right_constant, extra)`.

    That must lie from `low` to `high`, or the call is refused. Word 0 of a frame holds 0.
    """

    _fields_ = words(
        *("op", "target", "left", "left_constant", "right", "right_constant", "extra"),
        *("low", "high"),
    )


def table(rows: Sequence[ctypes.Structure] | Iterable[int]) -> bytes:
    """A count, then that many structures or words. A program is a table of instructions."""
    packed = [bytes(array("q", [row]) if isinstance(row, int) else row) for row in rows]
    return bytes(array("q", [len(packed)])) + b"".join(packed)
