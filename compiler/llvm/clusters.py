"""`Send` and `Receive` between the blocks of a GPU cluster, with no fence on the way.

Each memory that is received has an `mbarrier`, which counts its bytes as they land. A cluster
barrier would do too, but its release waits for every access that the thread has in flight.
"""

from __future__ import annotations

from klc.compiler.lane.ops import Memory, Receive
from klc.compiler.llvm import ptx
from klc.compiler.llvm.writer import I32, SHARED_SPACE, VOID, Code, Reg
from klc.lang.ir.ops import Block
from klc.lang.ir.traverse import find

_COUNTER = "global i64 undef, align 8"


class Mailboxes:
    def __init__(self, code: Code, body: Block) -> None:
        self._code = code
        self._sizes = {op.memory: op.memory.size for op in find(body, Receive)}
        self._counters: dict[Memory, Reg] = {
            memory: ptx.shared_address(code, code.module.variable(_COUNTER, SHARED_SPACE))
            for memory in self._sizes
        }

    def open(self, thread: Reg) -> None:
        """The start of the kernel."""
        code = self._code
        is_first = code.compare("eq", thread, 0)
        with code.when(is_first):
            for counter in self._counters.values():
                ptx.do(code, "mbarrier.init.shared::cta.b64 [$0], 1;", counter)
        # The whole warp issues that instruction, so racecheck wants this before the next.
        ptx.do(code, "bar.warp.sync 0xffffffff;")
        with code.when(is_first):
            for memory, size in self._sizes.items():
                counter = self._counters[memory]
                ptx.do(code, f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size};", counter)
            ptx.do(code, "fence.mbarrier_init.release.cluster;")
        code.intrinsic("nvvm.barrier.cluster.arrive.relaxed", VOID)

    def await_peers(self) -> None:
        self._code.intrinsic("nvvm.barrier.cluster.wait", VOID)

    def send(self, memory: Memory, pointer: Reg, value: Reg, peer: Reg) -> None:
        code = self._code
        there, counter = (
            code.asm(I32, "mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r", here, peer)
            for here in (ptx.shared_address(code, pointer), self._counters[memory])
        )
        name = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b{value.type.bits}"
        ptx.do(code, f"{name} [$0], $1, [$2];", there, code.as_integer(value), counter)

    def receive(self, memory: Memory) -> None:
        # The bytes come from other blocks, so the default scope, the block, would not order them.
        text = "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 $0, [$1], 0;"
        ptx.repeat_until(self._code, text, self._counters[memory])
