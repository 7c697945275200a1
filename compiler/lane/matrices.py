"""The operations of lane IR that feed a GPU's tensor cores, and use them.

A whole warp must reach `ReadMatrices` and `WarpProduct` together, and a whole warpgroup
`StartProduct` and `AwaitProducts`.
"""

from __future__ import annotations

from dataclasses import dataclass

from klc.compiler.lane.ops import Location, Private
from klc.lang.elements import Elem
from klc.lang.ir.ops import Effect, Op
from klc.lang.ir.traverse import Compound
from klc.lang.ir.values import Value

UNIT_BYTES = 16
"""What one thread copies at once, and what a swizzle moves."""
DEPTH_BYTES = 32
"""Of each row of an operand, one instruction takes this much."""
FRAGMENT_ROWS, ROW_THREADS = 16, 4
"""The rows of totals that a warp's product gives, and how many threads share each."""
PANEL_BYTES = 128
"""A row of a swizzled panel is at most this long: once across the banks of shared memory."""


@dataclass(frozen=True)
class MatrixInstruction:
    """The types that tensor cores multiply, with their names in PTX."""

    operand: Elem
    total: Elem
    operand_name: str
    total_name: str

    @property
    def depth(self) -> int:
        return DEPTH_BYTES // self.operand.size

    @property
    def can_transpose(self) -> bool:
        """Whether an operand may lie with its depth across the rows of its tile."""
        return self.operand.size >= 2

    @property
    def drops_low_bits(self) -> bool:
        """Whether its own totals are less precise than their type."""
        return self.operand.size == 1 and self.total.is_float


MATRIX_INSTRUCTIONS = {
    row.operand: row
    for row in (
        MatrixInstruction(Elem.BF16, Elem.F32, "bf16", "f32"),
        MatrixInstruction(Elem.F16, Elem.F32, "f16", "f32"),
        MatrixInstruction(Elem.F64, Elem.F64, "f64", "f64"),
        MatrixInstruction(Elem.F8E4M3, Elem.F32, "e4m3", "f32"),
        MatrixInstruction(Elem.F8E5M2, Elem.F32, "e5m2", "f32"),
        MatrixInstruction(Elem.I8, Elem.I32, "s8", "s32"),
        MatrixInstruction(Elem.U8, Elem.I32, "u8", "s32"),
    )
}


@dataclass(frozen=True, eq=False)
class CopyAsync(Op):
    """Starts to fill the unit at `place`, in shared memory, from global memory.

    It reads the first `size` bytes, an `i32`, and writes zeros for the rest.
    """

    place: Location
    source: Location
    size: Value

    effect = Effect(reads=True, writes=True)


@dataclass(frozen=True, eq=False)
class AwaitCopies(Op):
    """Closes a batch of this thread's copies, and waits for all but the last `pending` batches."""

    pending: int

    effect = Effect(communicates=True)


@dataclass(frozen=True, eq=False)
class FenceShared(Op):
    """Lets warpgroup products and the copy engine see what this thread wrote to shared memory."""

    effect = Effect(communicates=True)


@dataclass(frozen=True, eq=False)
class ReadMatrices(Op):
    """Reads four 8 by 8 matrices of 16-bit elements. Thread `8 m + r` names row `r` of matrix `m`.

    Word `m` of thread `4 r + c` gets elements `2 c` and `2 c + 1` of that row, or of that column.
    """

    result: Value
    place: Location
    by_columns: bool

    effect = Effect(reads=True, communicates=True)


@dataclass(frozen=True, eq=False)
class WarpProduct(Op):
    """`totals + left @ right`, for 16 rows and 8 columns.

    The totals lie as `linear.fragment` says. Each word of an operand is a matrix of `ReadMatrices`,
    whose rows run along the depth. `left` has four, rows before depth, and `right` two.
    In `f64` they have two elements and one instead: thread `4 r + c` has depth `c` of line `r`.
    """

    result: Value
    instruction: MatrixInstruction
    left: Value
    right: Value
    totals: Value

    effect = Effect(communicates=True)


@dataclass(frozen=True)
class PanelOperand(Compound):
    """A matrix in swizzled panels of `PANEL_BYTES`, as a warpgroup product reads it."""

    start: Location
    """In a row whose number is a multiple of 8."""
    shares: tuple[int, ...]
    """The bytes from there to each instruction's share of the depth."""
    panel_stride: int | None = None
    """If the depth runs across the rows, the bytes from one panel to the next."""


@dataclass(frozen=True, eq=False)
class StartProduct(Op):
    """Starts `totals += left @ right`, for 64 rows and as many columns as `totals` has room for.

    Until it is awaited, only other such products may touch `totals`, and nothing write an operand.
    """

    totals: Private
    instruction: MatrixInstruction
    left: PanelOperand | tuple[Value, ...]
    """In registers, each instruction's share of the depth is four words, as for `WarpProduct`."""
    right: PanelOperand
    adds: bool = True
    """If false, it overwrites the totals."""

    effect = Effect(reads=True, writes=True, communicates=True)

    @property
    def columns(self) -> int:
        return 2 * self.totals.size // self.instruction.total.size


@dataclass(frozen=True, eq=False)
class AwaitProducts(Op):
    """Waits for all but the last `pending` products, which add into `totals` of type `elem`."""

    pending: int
    totals: tuple[Private, ...]
    elem: Elem

    effect = Effect(communicates=True)
