"""The function that each thread of a GPU launch runs. Its parameters are the captures."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from klc.compiler.lane import ops as lane
from klc.compiler.lane.engine import TradeRegisters
from klc.compiler.llvm import engine, gpu_memory, printing, representation, vectors
from klc.compiler.llvm.clusters import Mailboxes
from klc.compiler.llvm.packed_floats import compute_packed
from klc.compiler.llvm.products import ProductWorker
from klc.compiler.llvm.transfer import Transfer
from klc.compiler.llvm.writer import (
    I32,
    I64,
    POINTER,
    VOID,
    LLVMModule,
    Reg,
    listed,
    literal,
    quoted,
)
from klc.lang.ir import ops
from klc.lang.ir.ops import PLANE, Opcode
from klc.lang.ir.traverse import contains, operands, walk
from klc.lang.ir.values import Dimension, Value
from klc.lang.signature import EXTENT_LIMIT

_MAX_BLOCKS = (1 << 31) - 1
_MAX_PRINTED = 32
"""`vprintf` takes no more arguments than this."""


def write_kernel(module: LLVMModule, launch: lane.Launch) -> None:
    attributes = ["convergent", f'"nvvm.reqntid"="{launch.threads}"']
    # Registers can be traded only if the assembler is told how many there are.
    if launch.resident > 1 or contains(launch.body, TradeRegisters):
        attributes.append(f'"nvvm.minctasm"="{launch.resident}"')
    if launch.cluster > 1:
        attributes.append(f'"nvvm.cluster_dim"="{launch.cluster},1,1"')
    thread = _Thread(module, launch)
    parameters = [
        f"i64 range(i64 0, {EXTENT_LIMIT}) {word.text}" if isinstance(value, Dimension) else word
        for value, word in zip(launch.captures, thread.parameters, strict=True)
    ]
    size, align = engine.MAP_BYTES, engine.MAP_ALIGNMENT
    for position, value in enumerate(launch.tensor_maps):
        parameters.append(
            f'ptr byval([{size} x i8]) align {align} "nvvm.grid_constant" %map{position}'
        )
        thread.values[value] = thread.code.convert(
            "ptrtoint", Reg(POINTER, f"%map{position}"), "i64"
        )
    signature = f"@{quoted(launch.symbol.encode())}({listed(parameters)})"
    if contains(launch.body, lane.Receive):
        thread.mailboxes.open(thread.values[launch.worker])
    thread.write_function(f"ptx_kernel void {signature} {' '.join(attributes)}", launch.body)


class _Thread(ProductWorker):
    pointer = "ptr addrspace(1)"

    def __init__(self, module: LLVMModule, launch: lane.Launch) -> None:
        super().__init__(module)
        self._launch = launch
        self.mailboxes = Mailboxes(self.code, launch.body)
        self.parameters = [Reg(I64, f"%capture{k}") for k in range(len(launch.captures))]
        for value, word in zip(launch.captures, self.parameters, strict=True):
            self.values[value] = representation.from_word(self.code, word, value.elem)
        self.values[launch.number] = self._position("ctaid", _MAX_BLOCKS)
        self.values[launch.worker] = self._position("tid", launch.threads)

    def _position(self, register: str, limit: int) -> Reg:
        """The range lets LLVM do index arithmetic in 32 bits."""
        callee = f"@llvm.nvvm.read.ptx.sreg.{register}.x"
        self.code.module.add(f"declare i32 {callee}()")
        return self.code.resize(
            self.code.let(I32, f"call range(i32 0, {limit}) i32 {callee}()"), 64
        )

    def failure_record(self) -> Reg:
        return self.code.convert("inttoptr", self.parameters[0], self.pointer)

    def leave(self, has_failed: bool) -> None:
        # A thread that only returned might first wait for its warp, which may be at a barrier.
        if has_failed:
            self.code.intrinsic("nvvm.exit", VOID)
        self.code.do("ret void")

    def load(self, transfer: Transfer) -> Reg:
        return gpu_memory.read(self.code, self._plainest(transfer))

    def store(self, transfer: Transfer, value: Reg) -> None:
        gpu_memory.write(self.code, self._plainest(transfer), value)

    def _plainest(self, transfer: Transfer) -> Transfer:
        """Masks on a rare path are seldom full, so a wide access is not worth the test for it."""
        is_ragged = self.is_cold and transfer.mask and transfer.mask.type.lanes > 1
        return replace(transfer, align=transfer.lane_align) if is_ragged else transfer

    def statement(self, op: ops.Op) -> None:
        code = self.code
        match op:
            case ops.Compute() if packed := compute_packed(code, op, self.operand):
                self.values[op.result] = packed
            case lane.Update(kind="add", place=lane.Location(memory=lane.Global())) if (
                op.result not in self._used
            ):
                self._add_blindly(op.place, op.args[0])
            case lane.Opaque():
                value = self.operand(op.value)
                self.values[op.result] = code.asm(I32, "", "=r,0", value, pure=False)
            case lane.Shuffle():
                self.values[op.result] = self._shuffle(op)
            case lane.Ballot():
                members, condition = self.operand(op.members), self.operand(op.condition)
                votes = code.intrinsic("nvvm.vote.ballot.sync", I32, members, condition)
                # Another part of the warp may be voting at the same time.
                self.values[op.result] = code.op("and", votes, members)
            case lane.Barrier():
                self._barrier(op)
            case lane.Send():
                args = self.address(op.place), self.operand(op.value), self.operand(op.peer)
                self.mailboxes.send(op.place.memory, *args)
            case lane.Receive():
                self.mailboxes.receive(op.memory)
            case lane.AwaitPeers():
                self.mailboxes.await_peers()
            case ops.Print():
                self._print(op.parts)
            case _:
                super().statement(op)

    @cached_property
    def _used(self) -> set[Value]:
        return {value for op in walk(self._launch.body) for value in operands(op)}

    def _add_blindly(self, place: lane.Location, value: Value) -> None:
        """`red` waits for no answer. Neither LLVM nor `ptxas` is sure to choose it."""
        amount = self.operand(value)
        kind = f"{'f' if amount.type.is_float else 'u'}{amount.type.bits}"
        text, constraints = f"red.global.add.{kind} [$0], $1;", f"l,{amount.type.ptx_register}"
        self.code.asm(VOID, text, constraints, self.address(place), amount, pure=False)

    def _shuffle(self, op: lane.Shuffle) -> Reg:
        code, elem = self.code, op.value.elem
        mode, source = "idx", op.lane
        if (flipped := _other_operand(op.lane, Opcode.XOR, self._is_own_lane)) is not None:
            mode, source = "bfly", flipped
        members, last = self.operand(op.members), literal(I32, PLANE - 1)
        bits = representation.to_word(code, self.operand(op.value), max(32, 8 * elem.size))
        words = [
            code.intrinsic(
                f"nvvm.shfl.sync.{mode}.i32", I32, members, word, self.operand(source), last
            )
            for word in vectors.unpack(code, code.bitcast(bits, I32.by(bits.type.size // 4)))
        ]
        return representation.from_word(
            code, code.bitcast(vectors.pack(code, words), bits.type), elem
        )

    def _is_own_lane(self, value: Value) -> bool:
        cast = value.definition
        if cast is None or cast.opcode is not Opcode.CAST:
            return False
        kept = _other_operand(cast.args[0], Opcode.AND, lambda arg: arg is self._launch.worker)
        return kept is not None and kept.constant == PLANE - 1

    def _barrier(self, op: lane.Barrier) -> None:
        code = self.code
        match op.scope:
            case "warp":
                members = literal(I32, -1) if op.members is None else self.operand(op.members)
                code.intrinsic("nvvm.bar.warp.sync", VOID, members)
            case "block":
                code.intrinsic("nvvm.barrier.cta.sync.aligned.all", VOID, literal(I32, 0))
            case "cluster":
                code.intrinsic("nvvm.barrier.cluster.arrive", VOID)
                code.intrinsic("nvvm.barrier.cluster.wait", VOID)

    def _print(self, parts: Sequence[str | Value]) -> None:
        code = self.code
        values = [(k, part) for k, part in enumerate(parts) if isinstance(part, Value)]
        end = values[_MAX_PRINTED][0] if len(values) > _MAX_PRINTED else len(parts)
        args = [printing.argument(code, self.operand(v), v.elem) for _, v in values[:_MAX_PRINTED]]
        template = printing.string(code, printing.template(parts[:end]))
        code.module.add("declare i32 @vprintf(ptr, ptr)")
        code.call(I32, "@vprintf", template, self.words(args))
        if parts[end:]:
            self._print(parts[end:])


def _other_operand(value: Value, opcode: Opcode, is_first: Callable[[Value], bool]) -> Value | None:
    """`b`, if `value` is `opcode(a, b)` for an `a` that passes the test."""
    op = value.definition
    return op.args[1] if op and op.opcode is opcode and is_first(op.args[0]) else None
