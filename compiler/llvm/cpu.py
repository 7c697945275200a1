"""The functions that a CPU runs: a plan's entry, and its tasks. `abi.entry` types them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from klc.compiler.abi.entry import ContextField, Status
from klc.compiler.lane import ops as lane
from klc.compiler.lane.engine import MapTensor
from klc.compiler.llvm import cpu_memory, engine, masks, printing, representation
from klc.compiler.llvm.transfer import Transfer
from klc.compiler.llvm.worker import Worker
from klc.compiler.llvm.writer import (
    I32,
    I64,
    INVARIANT,
    POINTER,
    VOID,
    LLVMModule,
    Reg,
    Type,
    literal,
    quoted,
)
from klc.lang.ir import ops
from klc.lang.ir.values import Dimension, Value
from klc.lang.signature import EXTENT_LIMIT

_CONTEXT = Reg(POINTER, "%context")
_FIELDS = Reg(POINTER, "%fields")
_STANDARD_OUTPUT = literal(I32, 1)
_NO_WORKER = 1 << 30
"""No worker has this number, but LLVM cannot know that."""

_ATTRIBUTES = (
    '"min-legal-vector-width"="512" '
    # A frame that outgrows its stack meets the guard page, rather than leap over it.
    '"probe-stack"="inline-asm" '
    # Refining an estimate gives NaN at zero and infinity, which even `fast` code may not.
    '"reciprocal-estimates"="none"'
)


def write_task(module: LLVMModule, launch: lane.Launch) -> Reg:
    """Gives the task's address."""
    address = Reg(POINTER, "@" + quoted(f"task.{launch.symbol}".encode()))
    task = _Task(module, launch.captures, launch.ordered)
    for value, name in (launch.number, "%number"), (launch.worker, "%worker"):
        task.values[value] = Reg(I64, name)
    if module.target.has_mask_registers:
        with task.code.when(task.code.compare("eq", task.values[launch.worker], _NO_WORKER), True):
            masks.use_every_register(task.code)
    count = f"i64 range(i64 0, {1 << 62})"
    parameters = f"{_CONTEXT}, {_FIELDS}, {count} %number, {count} %worker"
    task.write_function(f"internal void {address.text}({parameters}) {_ATTRIBUTES}", launch.body)
    return address


def write_entry(
    module: LLVMModule, plan: lane.Plan, name: str, tasks: Mapping[lane.Launch, Reg]
) -> None:
    """A launch with no task is a GPU's."""
    entry = _HostEntry(module, plan, tasks)
    header = f"i32 @{quoted(name.encode())}({_CONTEXT}, {_FIELDS}) {_ATTRIBUTES}"
    entry.write_function(header, plan.body)


class _CpuWorker(Worker):
    def __init__(self, module: LLVMModule, fields: Sequence[Value]) -> None:
        super().__init__(module)
        self._has_streamed = False
        self._blends: set[Reg] = set()
        """The values that may be selects, once cells have become registers."""
        if module.target.family == "x86_64":
            # To save `rbx`, the prologue must come first. A later one's probes overwrite `r11`.
            self.code.asm(VOID, "", "~{rbx}", pure=False)
        for position, value in enumerate(fields):
            tag = f"!range !{{i64 0, i64 {EXTENT_LIMIT}}}" * isinstance(value, Dimension)
            word = self.code.load(I64, self.code.advance(_FIELDS, 8 * position), tag=tag)
            self.values[value] = representation.from_word(self.code, word, value.elem)

    def context(self, field: ContextField, type: Type = POINTER) -> Reg:
        return self.code.load(type, self.code.advance(_CONTEXT, 8 * field), tag=INVARIANT)

    def failure_record(self) -> Reg:
        return self.context(ContextField.FAILURE)

    def load(self, transfer: Transfer) -> Reg:
        return cpu_memory.read(self.code, transfer)

    def store(self, transfer: Transfer, value: Reg) -> None:
        self._has_streamed |= cpu_memory.is_streamed(self.code, transfer)
        if value in self._blends:
            value = cpu_memory.kept_whole(self.code, transfer, value)
        cpu_memory.write(self.code, transfer, value)

    def publish_writes(self) -> None:
        """On x86, no ordinary synchronisation orders a non-temporal store."""
        if self._has_streamed and self.code.target.family == "x86_64":
            self.code.intrinsic("x86.sse.sfence", VOID)

    def statement(self, op: ops.Op) -> None:
        code = self.code
        match op:
            case ops.Compute(opcode=ops.Opcode.SELECT) | ops.Get():
                super().statement(op)
                self._blends.add(self.values[op.result])
            case lane.Prefetch():
                for_reading, second_level, of_data = (literal(I32, flag) for flag in (0, 2, 1))
                address = self.address(op.place)
                code.intrinsic("prefetch.p0", VOID, address, for_reading, second_level, of_data)
            case ops.Print():
                values = [part for part in op.parts if isinstance(part, Value)]
                args = [printing.argument(code, self.operand(v), v.elem) for v in values]
                template = printing.string(code, printing.template(op.parts))
                callee = f"(i32, ptr, ...) {self.context(ContextField.PRINT).text}"
                code.call(I32, callee, _STANDARD_OUTPUT, template, *args)
            case _:
                super().statement(op)


class _Task(_CpuWorker):
    def __init__(self, module: LLVMModule, captures: Sequence[Value], may_wait: bool) -> None:
        super().__init__(module, captures)
        self._may_wait = may_wait

    def leave(self, has_failed: bool) -> None:
        self.publish_writes()
        self.code.do("ret void")

    def before_repeating(self, loop: ops.While) -> None:
        is_watching = any(isinstance(op, lane.Update) and op.kind == "load" for op in loop.head)
        if self._may_wait and is_watching:
            if self.code.target.family == "x86_64":
                self.code.intrinsic("x86.sse2.pause", VOID)
            else:
                self.code.intrinsic("aarch64.isb", VOID, literal(I32, 15))


class _HostEntry(_CpuWorker):
    # What one launch only reads, another may have written.
    trusts_read_only = False

    def __init__(
        self, module: LLVMModule, plan: lane.Plan, tasks: Mapping[lane.Launch, Reg]
    ) -> None:
        super().__init__(module, tuple(plan.inputs))
        self._launches, self._tasks = plan.launches, tasks
        self.values[plan.workers] = self.context(ContextField.WORKERS, I64)
        self.values[plan.failure] = self.context(ContextField.FAILURE, I64)

    def leave(self, has_failed: bool) -> None:
        self.publish_writes()
        self.code.do(f"ret i32 {Status.FAILED if has_failed else Status.OK:d}")

    def statement(self, op: ops.Op) -> None:
        code = self.code
        match op:
            case lane.Run():
                self.publish_writes()
                captures = [representation.to_word(code, self.operand(arg)) for arg in op.args]
                self._request(
                    ContextField.LAUNCH,
                    literal(I64, self._launches.index(op.launch)),
                    self._tasks.get(op.launch, Reg(POINTER, "null")),
                    self.operand(op.count),
                    self.words(captures),
                    literal(I64, len(captures)),
                    literal(I64, int(op.launch.ascending)),
                )
            case MapTensor():
                extents, strides = ([*map(self.operand, each)] for each in (op.extents, op.strides))
                encode, address = self.context(ContextField.MAP_TENSOR), self.operand(op.address)
                self.values[op.result], result = engine.map_tensor(
                    code, encode, op, address, extents, strides
                )
                self._return_if(
                    code.compare("ne", result, 0), code.op("add", result, Status.DRIVER)
                )
            case lane.Reserve():
                address = self._service(I64, ContextField.ALLOCATE, self.operand(op.size))
                self._return_if(code.compare("eq", address, 0), literal(I32, Status.OUT_OF_MEMORY))
                self.values[op.result] = address
            case lane.Release():
                self._service(VOID, ContextField.RELEASE)
            case lane.Fetch():
                elem, word = op.result.elem, code.variable(literal(I64, 0))
                size = literal(I64, elem.size)
                self._request(ContextField.FETCH, word, self.operand(op.address), size)
                self.values[op.result] = representation.from_word(code, code.load(I64, word), elem)
            case _:
                super().statement(op)

    def _service(self, result: Type, field: ContextField, *args: Reg) -> Reg:
        return self.code.call(result, self.context(field).text, _CONTEXT, *args)

    def _request(self, field: ContextField, *args: Reg) -> None:
        """Calls a service whose status, unless it is OK, ends the entry."""
        status = self._service(I32, field, *args)
        self._return_if(self.code.compare("ne", status, Status.OK), status)

    def _return_if(self, condition: Reg, status: Reg) -> None:
        with self.code.when(condition, rare=True):
            self.code.do(f"ret {status}")
            self.code.start(self.code.label())
