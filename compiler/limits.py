"""Refuses a plan that would take too long to compile, or that a machine has no room to run."""

from __future__ import annotations

from collections.abc import Iterator

from klc.compiler.abi.targets import PerDevice
from klc.compiler.lane.ops import Plan, Private, Read, Send, Shared, Update, Write
from klc.lang.diagnostics import Diagnostic, Label
from klc.lang.errors import CompileError
from klc.lang.ir.ops import Block
from klc.lang.ir.traverse import walk
from klc.lang.source import Span

MAX_OPERATIONS = 300_000
"""Of lane IR, in one kernel."""
_PRIVATE_BYTES = PerDevice(cpu=2 << 20, gpu=256 << 10)
"""Of one worker. On a CPU they lie on the stack, which may be the caller's."""
_SHARED_BYTES = 48 << 10


def check_limits(plan: Plan, span: Span) -> None:
    for message, hint in _excesses(plan):
        raise CompileError([Diagnostic("program-limit", message, (Label(span),), hint)])


def _excesses(plan: Plan) -> Iterator[tuple[str, str]]:
    bodies = plan.body, *(launch.body for launch in plan.launches)
    if sum(1 for body in bodies for _ in walk(body)) > MAX_OPERATIONS:
        yield (
            f"this kernel comes to more than {MAX_OPERATIONS:,} machine operations",
            "use loops in place of repeated code, or split it into several kernels",
        )
    private = _PRIVATE_BYTES.on(plan.target)
    if any(_bytes_of(Private, body) > private for body in bodies):
        yield (
            f"the tiles of one thread come to more than {private >> 10:,} KiB",
            "use fewer or smaller tiles in `elementwise`, or a narrower `simd`",
        )
    if any(_bytes_of(Shared, body) > _SHARED_BYTES for body in bodies):
        yield (
            f"one `parallel` body needs more than {_SHARED_BYTES >> 10} KiB of shared memory",
            "use a loop in place of repeated reductions, or split the body",
        )


def _bytes_of(kind: type[Private | Shared], body: Block) -> int:
    accesses = (op for op in walk(body) if isinstance(op, Read | Write | Update | Send))
    memories = {op.place.memory for op in accesses}
    return sum(memory.size for memory in memories if isinstance(memory, kind))
