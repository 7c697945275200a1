"""Writes the function that one worker runs: the operations that every kind of worker shares."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from klc.compiler.abi.entry import FailureField
from klc.compiler.lane import ops as lane
from klc.compiler.llvm import atomics, masks, representation, vectors
from klc.compiler.llvm.compute import compute
from klc.compiler.llvm.narrow_integers import NarrowIntegers
from klc.compiler.llvm.transfer import Transfer
from klc.compiler.llvm.writer import I64, SHARED_SPACE, Code, LLVMModule, Reg, literal
from klc.lang.errors import InternalError
from klc.lang.ir import ops
from klc.lang.ir.arithmetic import encode
from klc.lang.ir.traverse import defined_in
from klc.lang.ir.values import TRUE, Cell, Value


class Worker(ABC):
    pointer = "ptr"
    """The type of an address in global memory."""
    trusts_read_only = True

    def __init__(self, module: LLVMModule) -> None:
        self.code = Code(module)
        self.values: dict[Value, Reg] = {}
        self.is_cold = False
        """Whether the code being written is seldom run."""
        self._narrow = NarrowIntegers(self.code)
        self._cells: dict[Cell, Reg] = {}
        self._assigned: dict[ops.Set, Reg] = {}
        self._memories: dict[lane.Memory, Reg] = {}
        # All failures share one block, and hand it their site and values in these variables.
        self._report: list[Reg] = []
        self._failing, self._stopping = self.code.label(), self.code.label()

    @abstractmethod
    def failure_record(self) -> Reg: ...

    @abstractmethod
    def leave(self, has_failed: bool) -> None:
        """Ends the current block, and the worker."""

    @abstractmethod
    def load(self, transfer: Transfer) -> Reg: ...

    @abstractmethod
    def store(self, transfer: Transfer, value: Reg) -> None: ...

    def write_function(self, header: str, body: ops.Block) -> None:
        code = self.code
        self.block(body)
        self.leave(has_failed=False)
        code.start(self._failing)
        if self._report:
            self._record_failure()
        code.jump(self._stopping, self._stopping)
        self.leave(has_failed=True)
        # Without "no-builtins", LLVM turns loops into calls to `memset` and `memcpy`.
        code.define(f'{header} nounwind "no-builtins" "no-jump-tables"="true"')

    def operand(self, value: Value, lanes: int = 1) -> Reg:
        """The register of `value`, spread over `lanes` if it is a scalar."""
        lanes = max(lanes, value.lanes)
        if value.constant is not None:
            return representation.constant(value.elem, value.constant, lanes)
        if value not in self.values:
            raise InternalError(f"lane IR uses {value!r} where it is not defined")
        return vectors.splat(self.code, self.values[value], lanes)

    def words(self, items: Sequence[Reg]) -> Reg:
        """The address of an array of 8-byte items."""
        array = self.code.allocate(f"[{len(items)} x i64]")
        for position, item in enumerate(items):
            self.code.store(item, self.code.advance(array, 8 * position))
        return array

    def block(self, block: ops.Block) -> None:
        for op in block:
            self.statement(op)

    def statement(self, op: ops.Op) -> None:
        code = self.code
        match op:
            case ops.Compute():
                args = [self.operand(arg, op.result.lanes) for arg in op.args]
                self.values[op.result] = self._narrow.compute(op, args) or compute(code, op, args)
            case ops.Declare():
                self._set(op.cell, op.initial)
            case ops.Set():
                self._assigned[op] = self._set(op.cell, op.value)
            case ops.Get():
                self.values[op.result] = self._get(op.cell)
            case ops.If():
                self._if(op)
            case ops.For():
                self._for(op)
            case ops.While():
                self._while(op)
            case lane.Read():
                self.values[op.result] = self._read(op)
            case lane.Write():
                self._write(op)
            case lane.Update():
                args = [self.operand(arg) for arg in op.args]
                elem = (*op.args, op.result)[0].elem
                pointer = self.address(op.place)
                self.values[op.result] = atomics.update(code, op.kind, elem, pointer, args)
            case lane.Permute():
                sources = [self.operand(source) for source in op.sources]
                self.values[op.result] = vectors.permute(code, sources, op.pattern)
            case lane.Pick():
                picked = vectors.pick(code, self.operand(op.vector), self.operand(op.lane))
                self.values[op.result] = vectors.splat(code, picked, op.result.lanes)
            case lane.Vote():
                self.values[op.result] = self._vote(op)
            case lane.Fail():
                self._fail([literal(I64, op.site.key), *map(self.operand, op.values)])
            case lane.Poll():
                with code.when(self._is_claimed(), rare=True):
                    code.jump(self._stopping, code.label())
            case _:
                raise InternalError(f"{type(self).__name__} cannot run {type(op).__name__}")

    # Cells and control

    def _set(self, cell: Cell, value: Value) -> Reg:
        held = masks.to_held(self.code, self.operand(value, cell.lanes))
        if cell not in self._cells:
            self._cells[cell] = self.code.allocate(held.type)
        self.code.store(held, self._cells[cell])
        return held

    def _get(self, cell: Cell) -> Reg:
        type = representation.type_of(cell.elem, cell.lanes)
        held = self.code.load(masks.held_type(self.code, type), self._cells[cell])
        return masks.from_held(self.code, held, type)

    def _if(self, op: ops.If) -> None:
        code, condition = self.code, self.operand(op.condition)
        then, otherwise = op.then, op.otherwise
        if op.expected or _fails(otherwise):
            condition, then, otherwise = code.op("xor", condition, True), otherwise, then
        second, end, was_cold = code.label(), code.label(), self.is_cold
        is_rare = op.expected is not None or _fails(then)
        code.branch(condition, code.label(), second, is_rare)
        self.is_cold |= is_rare
        self.block(then)
        self.is_cold = was_cold
        code.jump(end, second)
        self.block(otherwise)
        code.jump(end, end)

    def _for(self, op: ops.For) -> None:
        code, count = self.code, self.operand(op.count)
        counter = code.variable(literal(I64, 0))
        with code.loop() as only_while:
            index = self.values[op.index] = code.load(I64, counter)
            only_while(code.compare("slt", index, count))
            if op.running is not None:
                only_while(self._get(op.running))
            self.block(op.body)
            code.store(code.op("add nuw nsw", index, 1), counter)

    def _while(self, op: ops.While) -> None:
        code = self.code
        with code.loop() as only_while:
            self.block(op.head)
            only_while(self.operand(op.condition))
            # The head will move to the loop's end, so its masks cross blocks as variables do.
            for value, held in self._masks_set_in(op.head):
                self.values[value] = masks.from_held(code, held, self.values[value].type)
            self.block(op.body)
            self.before_repeating(op)

    def _masks_set_in(self, block: ops.Block) -> list[tuple[Value, Reg]]:
        """The vectors that a block both defines and assigns, each as its variable holds it."""
        defined = defined_in(block)
        sets = [op for op in block if isinstance(op, ops.Set) and op.value in defined]
        return [(op.value, self._assigned[op]) for op in sets if op.value.lanes > 1]

    def before_repeating(self, loop: ops.While) -> None:  # noqa: B027
        """A hook at the end of each iteration."""

    def _vote(self, op: lane.Vote) -> Reg:
        mask = self.operand(op.mask)
        if op.kind == "bits":
            return self.code.resize(vectors.mask_bits(self.code, mask), 64)
        merge, test = ("or", vectors.any_lane) if op.kind == "any" else ("and", vectors.all_lanes)
        return test(self.code, masks.merge_registers(self.code, merge, op.mask, mask))

    # Memory

    def address(self, place: lane.Location) -> Reg:
        """Of a scalar."""
        return self.code.advance(self.base(place.memory), self.operand(place.offset))

    def base(self, memory: lane.Memory) -> Reg:
        code = self.code
        if isinstance(memory, lane.Global):
            return code.convert("inttoptr", self.operand(memory.address), self.pointer)
        if memory not in self._memories:
            match memory:
                case lane.Table():
                    # LLVM may widen a load of the last elements, as far as alignment allows.
                    data = encode(memory.contents, memory.elem).tobytes()
                    base = code.module.data(data + bytes(-len(data) % 64))
                case lane.Private():
                    base = code.allocate_bytes(memory.size, 16 if code.target.is_gpu else 64)
                case lane.Shared(is_dynamic=True):
                    base = code.module.dynamic_shared()
                case lane.Shared():
                    definition = f"global [{memory.size} x i8] undef, align 16"
                    base = code.module.variable(definition, SHARED_SPACE)
            self._memories[memory] = base
        return self._memories[memory]

    def _transfer(self, op: lane.Read | lane.Write, value: Value, lanes: int) -> Transfer:
        place, memory = op.place, op.place.memory
        if place.offset.lanes == 1:
            start, step = self.address(place), self.operand(place.stride)
        else:
            start, step = self.base(memory), self.operand(place.offset)
        is_read_only = place.is_read_only_global and self.trusts_read_only
        return Transfer(
            memory,
            start,
            step,
            representation.stored_type(value.elem, lanes),
            place.align,
            mask=None if op.mask is None or op.mask is TRUE else self.operand(op.mask),
            cache=op.cache if isinstance(memory, lane.Global) else None,
            is_invariant=isinstance(memory, lane.Table) or is_read_only,
        )

    def _read(self, op: lane.Read) -> Reg:
        code, lanes = self.code, op.result.lanes
        transfer = self._transfer(op, op.result, lanes)
        type, mask = transfer.type, transfer.mask
        if transfer.is_backward:
            stored = vectors.reverse(code, self.load(transfer.forward(code)))
        elif transfer.stride == 0 and lanes > 1:
            one = replace(transfer, type=type.by(1), mask=mask and vectors.any_lane(code, mask))
            stored = vectors.splat(code, self.load(one), lanes)
            stored = code.select(mask, stored, literal(type, 0)) if mask else stored
        else:
            stored = self.load(transfer)
        return representation.from_stored(code, stored, op.result.elem)

    def _write(self, op: lane.Write) -> None:
        code, transfer = self.code, self._transfer(op, op.value, op.lanes)
        stored = representation.to_stored(code, self.operand(op.value, op.lanes))
        if transfer.is_backward:
            transfer, stored = transfer.forward(code), vectors.reverse(code, stored)
        self.store(transfer, stored)

    # Failure

    def _fail(self, report: Sequence[Reg]) -> None:
        code = self.code
        self._report += [code.allocate(I64) for _ in report[len(self._report) :]]
        for item, variable in zip(report, self._report, strict=False):
            code.store(item, variable)
        code.jump(self._failing, code.label())

    def _is_claimed(self) -> Reg:
        claimed = self.code.advance(self.failure_record(), 8 * FailureField.CLAIMED)
        flag = self.code.let(I64, f"load atomic i64, {claimed} monotonic, align 8")
        return self.code.compare("ne", flag, 0)

    def _record_failure(self) -> None:
        code, record = self.code, self.failure_record()
        site, *values = (code.load(I64, variable) for variable in self._report)
        # A look comes first: a million GPU threads may fail, and the record is across the bus.
        with code.when(code.op("xor", self._is_claimed(), True)):
            claimed = code.advance(record, 8 * FailureField.CLAIMED)
            free, taken = literal(I64, 0), literal(I64, 1)
            with code.when(atomics.exchange_if(code, claimed, free, taken)[1]):
                for field, value in enumerate(values, FailureField.VALUES):
                    code.store(value, code.advance(record, 8 * field))
                code.do("fence seq_cst")
                where = code.advance(record, 8 * FailureField.SITE)
                code.do(f"store atomic {site}, {where} monotonic, align 8")


def _fails(block: ops.Block) -> bool:
    return bool(block) and isinstance(block[-1], lane.Fail)
