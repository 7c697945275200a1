"""Threads with tensor cores. Whatever runs by itself on a GPU here happens only when awaited.

So a missing wait is a fault, and so is a stage that is filled again too early.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from klc.compiler.abi.targets import WARP, WARPGROUP
from klc.compiler.lane import matrices
from klc.compiler.lane import ops as lane
from klc.compiler.lane.matrices import DEPTH_BYTES, PANEL_BYTES, UNIT_BYTES
from klc.compiler.sim import memory
from klc.compiler.sim.interpreter import FaultError
from klc.compiler.sim.races import Kind
from klc.compiler.sim.threads import MemoryOp, Threads
from klc.lang.elements import Elem
from klc.lang.ir import ops
from klc.lang.ir.arithmetic import Array, evaluate, storage
from klc.lang.ir.values import Value, constant

_WORDS = UNIT_BYTES // 4


class _Copy(NamedTuple):
    threads: Array
    memory: lane.Memory
    offsets: Array
    words: Array


class _Product(NamedTuple):
    threads: Array
    op: matrices.StartProduct
    shares: list[list[Array]]
    """For each operand and instruction, the offset that each thread named, or its words."""


class MatrixThreads(Threads):
    def __init__(
        self,
        launch: lane.Launch,
        blocks: range,
        captures: Mapping[Value, Array],
        scratch_around: Callable[[int], range | None],
    ) -> None:
        super().__init__(launch, blocks, captures, scratch_around)
        self._copies: deque[list[_Copy]] = deque([[]])
        """In batches, of which the last is open."""
        self.is_on_its_way = np.zeros((len(blocks), launch.dynamic_bytes // UNIT_BYTES), bool)
        """For each block and each unit of its dynamic memory, whether a copy has it in hand."""
        self._products: deque[_Product] = deque()

    def run(self) -> None:
        super().run()
        if any(self._copies) or self._products:
            raise FaultError("a block ends while a copy or a product is under way")

    def statement(self, op: ops.Op) -> None:
        match op:
            case matrices.CopyAsync():
                self._start_copy(op)
            case matrices.AwaitCopies():
                self._await_copies(op.pending)
            case matrices.FenceShared():
                pass
            case matrices.ReadMatrices():
                self.values[op.result] = self._read_matrices(op)
            case matrices.WarpProduct():
                self.values[op.result] = self._warp_product(op)
            case matrices.StartProduct():
                self.require_whole(WARPGROUP)
                shares = [self._shares(op.left), self._shares(op.right)]
                self._products.append(_Product(self.active, op, shares))
                # The hardware may read the operands at once, so they must be ready already.
                self._operands(self._products[-1])
            case matrices.AwaitProducts():
                self.require_whole(WARPGROUP)
                while len(self._products) > op.pending:
                    self._finish_product(self._products.popleft())
            case lane.Read() | lane.Write() if any(
                each.op.totals is op.place.memory for each in self._products
            ):
                raise FaultError("a thread touches totals before it has awaited their product")
            case _:
                super().statement(op)

    def locate(
        self, op: MemoryOp, kind: Kind, lanes: int = 1, mask: Value | None = None
    ) -> tuple[Array, Array]:
        is_on, addresses = super().locate(op, kind, lanes, mask)
        if isinstance(op.place.memory, lane.Shared) and op.place.memory.is_dynamic:
            threads = is_on.nonzero()[0]
            offsets = addresses - self.base(op)[0][0, threads]
            if self.is_on_its_way[self.block_of[threads], offsets // UNIT_BYTES].any():
                raise FaultError("a thread touches shared memory before its copy has been awaited")
        return is_on, addresses

    # Copies

    def _start_copy(self, op: matrices.CopyAsync) -> None:
        wanted = self._temporary(np.arange(UNIT_BYTES)[:, None] < self.spread(op.size), Elem.BOOL)
        data = Value(Elem.U8, lanes=UNIT_BYTES)
        source = replace(op.source, stride=constant(Elem.I64, 1), unordered=True)
        super().statement(lane.Read(data, source, wanted))
        words = np.ascontiguousarray(self.values.pop(data).T).view(np.uint32).T
        copy = _Copy(self.active, op.place.memory, self.spread(op.place.offset)[0], words)
        self._write_units(copy._replace(words=np.full_like(words, 0xFFFFFFFF)))
        self._mark(copy, True)
        self._copies[-1].append(copy)

    def _await_copies(self, pending: int) -> None:
        self.require_whole(WARP)
        while len(self._copies) > pending:
            for copy in self._copies.popleft():
                self._mark(copy, False)
                self._write_units(copy)
        self._copies.append([])

    def _mark(self, copy: _Copy, is_on_its_way: bool) -> None:
        units = self.block_of[copy.threads], copy.offsets[copy.threads] // UNIT_BYTES
        self.is_on_its_way[units] = is_on_its_way

    def _write_units(self, copy: _Copy) -> None:
        before, self.active = self.active, copy.threads
        words = self._temporary(copy.words, Elem.U32)
        super().statement(lane.Write(self._units(copy.memory, copy.offsets), words, _WORDS))
        self.active = before

    def _read_units(self, space: lane.Memory, offsets: Array) -> Array:
        """The bytes of the unit at each thread's offset, a row for each thread."""
        words = Value(Elem.U32, lanes=_WORDS)
        super().statement(lane.Read(words, self._units(space, offsets)))
        return np.ascontiguousarray(self.values.pop(words).T).view(np.uint8)

    def _units(self, space: lane.Memory, offsets: Array) -> lane.Location:
        offset = self._temporary(offsets[None], Elem.I64)
        return lane.Location(space, offset, constant(Elem.I64, 4), UNIT_BYTES)

    def _temporary(self, array: Array, elem: Elem) -> Value:
        value = Value(elem, lanes=len(array))
        self.values[value] = array
        return value

    # A warp's products

    def _read_matrices(self, op: matrices.ReadMatrices) -> Array:
        self.require_whole(WARP)
        rows = self._read_units(op.place.memory, self.spread(op.place.offset)[0])
        found = rows.view(np.uint16).reshape(-1, 4, 8, 8)
        found = np.ascontiguousarray(found.swapaxes(2, 3)) if op.by_columns else found
        return found.view(np.uint32).reshape(-1, 4, WARP).swapaxes(0, 1).reshape(4, -1)

    def _warp_product(self, op: matrices.WarpProduct) -> Array:
        self.require_whole(WARP)
        found = _multiply(
            op.instruction, *(_rows(self.spread(each)) for each in (op.left, op.right))
        )
        return _add(op.instruction.total, self.spread(op.totals, 4), _as_fragments(found))

    # A warpgroup's products

    def _shares(self, side: matrices.PanelOperand | tuple[Value, ...]) -> list[Array]:
        if isinstance(side, tuple):
            return [self.spread(words) for words in side]
        return [self.spread(side.start.offset)[0] + each for each in side.shares]

    def _operands(self, product: _Product) -> tuple[Array, Array]:
        """For each warpgroup, the bytes of the left operand's rows and the right one's columns."""
        op = product.op

        def read(
            side: matrices.PanelOperand | tuple[Value, ...], share: Array, count: int
        ) -> Array:
            if isinstance(side, tuple):
                return _rows(share[:, self.active]).reshape(-1, count, DEPTH_BYTES)
            return self._panels(side, share, count)

        left, right = (
            np.concatenate([read(side, share, count) for share in shares], axis=2)
            for side, shares, count in zip(
                (op.left, op.right), product.shares, (64, op.columns), strict=True
            )
        )
        return left, right

    def _panels(self, side: matrices.PanelOperand, starts: Array, count: int) -> Array:
        """One instruction's share of the depth. A warpgroup's threads read a unit each in turn."""
        starts = starts[self.active]
        by_group = starts.reshape(-1, WARPGROUP)
        if (by_group != by_group[:, :1]).any() or (starts % (8 * PANEL_BYTES) >= PANEL_BYTES).any():
            raise FaultError("a warpgroup's threads name different or misplaced operands")
        units = np.arange(count * DEPTH_BYTES // UNIT_BYTES)
        if side.panel_stride is None:
            row, unit = np.divmod(units, DEPTH_BYTES // UNIT_BYTES)
            offsets = row * PANEL_BYTES + unit * UNIT_BYTES
        else:
            row, unit = np.divmod(units, count // 8)
            offsets = unit // 8 * side.panel_stride + row * PANEL_BYTES + unit % 8 * UNIT_BYTES
        parts = []
        for part in offsets.reshape(-1, WARPGROUP):
            plain = np.zeros(self.workers, np.int64)
            plain[self.active] = (by_group + part).ravel()
            found = self._read_units(side.start.memory, swizzled(plain))
            parts.append(found[self.active].reshape(len(by_group), -1))
        data = np.concatenate(parts, axis=1)
        if side.panel_stride is not None:
            columns = data.view(np.uint16).reshape(len(data), -1, count).swapaxes(1, 2)
            data = np.ascontiguousarray(columns).view(np.uint8)
        return data.reshape(len(data), count, DEPTH_BYTES)

    def _finish_product(self, product: _Product) -> None:
        op, elem = product.op, product.op.instruction.total
        # Blocks run side by side, and some that started it may have left their loop since.
        before, self.active = self.active, product.threads
        found = _multiply(op.instruction, *self._operands(product)).reshape(-1, 16, op.columns)
        start = lane.Location(op.totals, constant(Elem.I64, 0), constant(Elem.I64, elem.size), 4)
        count = op.totals.size // elem.size
        addresses = self.locate(lane.Read(Value(elem, lanes=count), start), "read", count)[1]
        totals = _as_fragments(found)
        if op.adds:
            totals = _add(elem, memory.load(addresses, elem).reshape(-1, count).T, totals)
        memory.store(addresses, totals.T.ravel(), elem)
        self.active = before


def swizzled(offsets: Array) -> Array:
    """Where the hardware keeps the bytes at `offsets` in a panel."""
    return np.asarray(offsets ^ (offsets // PANEL_BYTES % 8 * UNIT_BYTES))


def _rows(words: Array) -> Array:
    """For each warp, the bytes of the rows of an operand in registers."""
    if words.dtype == np.float64:
        lines = words.reshape(len(words), -1, 8, 4).swapaxes(0, 1)
        return np.ascontiguousarray(lines).view(np.uint8).reshape(-1, 8 * len(words), DEPTH_BYTES)
    across = len(words) // 2
    parts = words.reshape(2, across, -1, 8, 4).transpose(2, 1, 3, 0, 4)
    return np.ascontiguousarray(parts).view(np.uint8).reshape(-1, 8 * across, DEPTH_BYTES)


def _multiply(instruction: matrices.MatrixInstruction, rows: Array, columns: Array) -> Array:
    """The products of each of `rows` with each of `columns`, which are bytes."""
    elem, total = instruction.operand, instruction.total
    left, right = (
        evaluate(ops.Opcode.CAST, [each.view(storage(elem))], elem, total)
        for each in (rows, columns)
    )
    with np.errstate(all="ignore"):
        return np.asarray(np.einsum("wrk,wck->wrc", left, right))


def _as_fragments(totals: Array) -> Array:
    """From 16 rows for each warp, to the registers of each thread."""
    warps, _, columns = totals.shape
    return (
        totals.reshape(warps, 2, 8, columns // 8, 4, 2)
        .transpose(3, 1, 5, 0, 2, 4)
        .reshape(columns // 2, -1)
    )


def _add(elem: Elem, left: Array, right: Array) -> Array:
    return evaluate(ops.Opcode.ADD, [left, right], elem, elem)
