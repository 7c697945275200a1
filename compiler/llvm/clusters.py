"""`Send` and `Receive` between the blocks of a GPU cluster, with no fence on the way.

Each memory that is received has an `mbarrier`, which counts its bytes as they land. A cluster
barrier would do too, but its release waits for every access that the thread has in flight.
"""

from __future__ import annotations

from klc.compiler.lane.ops import Memory, Receive
from klc.compiler.llvm.writer import I1, I32, SHARED_SPACE, VOID, Code, Reg
from klc.lang.ir.ops import Block
from klc.lang.ir.traverse import find


class Mailboxes:
    def __init__(self, code: Code, body: Block) -> None:
        self._code = code
        self._sizes = {op.memory: op.memory.size for op in find(body, Receive)}
        self._counters: dict[Memory, Reg] = {
            memory: self._address(code.module.variable("global i64 undef, align 8", SHARED_SPACE))
            for memory in self._sizes
        }

    def open(self, thread: Reg) -> None:
        """The start of the kernel."""
        is_first = self._code.compare("eq", thread, 0)
        with self._code.when(is_first):
            for counter in self._counters.values():
                self._do("mbarrier.init.shared::cta.b64 [$0], 1;", counter)
        # The whole warp issues that instruction, so racecheck wants this before the next.
        self._do("bar.warp.sync 0xffffffff;")
        with self._code.when(is_first):
            for memory, size in self._sizes.items():
                counter = self._counters[memory]
                self._do(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size};", counter)
            self._do("fence.mbarrier_init.release.cluster;")
        self._code.intrinsic("nvvm.barrier.cluster.arrive.relaxed", VOID)

    def await_peers(self) -> None:
        self._code.intrinsic("nvvm.barrier.cluster.wait", VOID)

    def send(self, memory: Memory, pointer: Reg, value: Reg, peer: Reg) -> None:
        code = self._code
        there, counter = (
            code.asm(I32, "mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r", here, peer)
            for here in (self._address(pointer), self._counters[memory])
        )
        name = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b{value.type.bits}"
        self._do(f"{name} [$0], $1, [$2];", there, code.as_integer(value), counter)

    def receive(self, memory: Memory) -> None:
        # The bytes come from other blocks, so the default scope, the block, would not order them.
        text = "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 $0, [$1], 0;"
        code = self._code
        with code.loop() as only_while:
            is_full = code.asm(I1, text, "=b,r", self._counters[memory], pure=False)
            only_while(code.op("xor", is_full, True))

    def _address(self, pointer: Reg) -> Reg:
        return self._code.convert("ptrtoint", pointer, "i32")

    def _do(self, text: str, *args: Reg) -> None:
        constraints = ",".join(arg.type.ptx_register for arg in args)
        self._code.asm(VOID, text, constraints, *args, pure=False)
