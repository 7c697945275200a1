"""A read or a write with its operands in registers, as `cpu_memory` and `gpu_memory` take it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from klc.compiler.lane.ops import Memory
from klc.compiler.llvm import vectors
from klc.compiler.llvm.writer import I64, INVARIANT, Code, Reg, Type, literal, literals
from klc.lang.ir.ops import CacheHint


@dataclass(frozen=True)
class Transfer:
    memory: Memory
    start: Reg
    """A pointer."""
    step: Reg
    """A scalar is the bytes from each lane to the next; a vector, from `start` to each lane."""
    type: Type
    align: int
    mask: Reg | None
    cache: CacheHint | None
    is_invariant: bool
    """Nothing writes the memory while this function runs."""

    @property
    def lane_size(self) -> int:
        return self.type.bits // 8

    @property
    def lane_align(self) -> int:
        return min(self.align, self.lane_size)

    @property
    def stride(self) -> int | None:
        """In bytes, if it is a constant."""
        is_known = self.step.type.lanes == 1 and self.step.number is not None
        return int(self.step.number or 0) if is_known else None

    @property
    def is_contiguous(self) -> bool:
        return self.type.lanes == 1 or self.stride == self.lane_size

    @property
    def is_backward(self) -> bool:
        return self.type.lanes > 1 and self.stride == -self.lane_size

    @property
    def load_tag(self) -> str:
        return INVARIANT * self.is_invariant

    def unmasked(self) -> Transfer:
        return replace(self, mask=None)

    def forward(self, code: Code) -> Transfer:
        """A backward transfer's memory, with its lanes in the opposite order."""
        return replace(
            self,
            start=code.advance(self.start, self.lane_size - self.type.size),
            step=literal(I64, self.lane_size),
            mask=self.mask and vectors.reverse(code, self.mask),
        )

    def pointer(self, code: Code, lane: Reg | int) -> Reg:
        """The address of one lane."""
        if self.step.type.lanes > 1:
            return code.advance(self.start, vectors.extract(code, self.step, lane))
        return code.advance(self.start, code.op("mul", self.step, lane))

    def pointers(self, code: Code) -> Reg:
        offsets, lanes = self.step, self.type.lanes
        if offsets.type.lanes == 1:
            ramp = literals("i64", range(lanes))
            offsets = code.op("mul", vectors.splat(code, offsets, lanes), ramp)
        return code.advance(self.start, offsets)
