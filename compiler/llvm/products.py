"""The part of a GPU thread that runs the operations of tensor cores and of the copy engine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from klc.compiler.lane import engine as engine_ops
from klc.compiler.lane import matrices as matrix_ops
from klc.compiler.lane import ops as lane
from klc.compiler.llvm import engine, matrices, representation, vectors
from klc.compiler.llvm.worker import Worker
from klc.compiler.llvm.writer import Reg
from klc.lang.elements import Elem
from klc.lang.ir.ops import Op
from klc.lang.ir.values import Value


class ProductWorker(Worker):
    def statement(self, op: Op) -> None:
        code = self.code
        match op:
            case matrix_ops.CopyAsync():
                addresses = self.address(op.place), self.address(op.source)
                matrices.copy_async(code, *addresses, self.operand(op.size))
            case matrix_ops.AwaitCopies():
                matrices.await_copies(code, op.pending)
            case matrix_ops.FenceShared():
                matrices.fence_shared(code)
            case matrix_ops.ReadMatrices():
                row = self.address(op.place)
                self.values[op.result] = matrices.read_matrices(code, row, op.by_columns)
            case matrix_ops.WarpProduct():
                left, right = self.operand(op.left), self.operand(op.right)
                totals = self.operand(op.totals, op.result.lanes)
                self.values[op.result] = matrices.warp_product(
                    code, op.instruction, left, right, totals
                )
            case matrix_ops.StartProduct():
                lefts, rights = self._shares(op.left), self._shares(op.right)
                start = partial(matrices.start_product, code, op, lefts, rights)
                self._update_registers([op.totals], op.instruction.total, start)
            case matrix_ops.AwaitProducts():
                wait = partial(matrices.await_products, code, op.pending)
                self._update_registers(op.totals, op.elem, wait)
            case engine_ops.LoadBox():
                box, corner = self.address(op.place), [*map(self.operand, op.corner)]
                engine.load_box(
                    code, box, self.operand(op.tensor_map), corner, self.address(op.barrier)
                )
            case engine_ops.StoreBox():
                box, corner = self.address(op.place), [*map(self.operand, op.corner)]
                engine.store_box(code, box, self.operand(op.tensor_map), corner)
            case engine_ops.AwaitStores():
                engine.await_stores(code)
            case engine_ops.InitBarrier():
                engine.init_barrier(code, self.address(op.barrier), op.arrivals)
            case engine_ops.Arrive():
                engine.arrive(code, self.address(op.barrier), op.announced)
            case engine_ops.AwaitPhase():
                engine.await_phase(code, self.address(op.barrier), self.operand(op.parity))
            case engine_ops.Baton():
                engine.baton(code, op.action, self.operand(op.warpgroup))
            case engine_ops.TradeRegisters():
                engine.trade_registers(code, op.count, op.gains)
            case _:
                super().statement(op)

    def _shares(self, side: matrix_ops.PanelOperand | tuple[Value, ...]) -> list[list[Reg]]:
        """What each instruction of a warpgroup's product takes for one operand."""
        if isinstance(side, tuple):
            return [vectors.unpack(self.code, self.operand(words)) for words in side]
        first = matrices.descriptor(self.code, self.address(side.start), side.panel_stride)
        return [[self.code.op("add", first, each // matrix_ops.UNIT_BYTES)] for each in side.shares]

    def _update_registers(
        self, memories: Sequence[lane.Private], elem: Elem, update: Callable[[list[Reg]], list[Reg]]
    ) -> None:
        """Passes each element of `memories` through `update`. LLVM keeps them in registers."""
        code, type = self.code, representation.type_of(elem, 1)
        addresses = [
            code.advance(self.base(memory), offset)
            for memory in memories
            for offset in range(0, memory.size, elem.size)
        ]
        values = update([code.load(type, address, elem.size) for address in addresses])
        for address, value in zip(addresses, values, strict=True):
            code.store(value, address, elem.size)
