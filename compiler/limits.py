"""Refuses a plan that would take too long to compile, or that a machine has no room to run."""

from __future__ import annotations

from collections.abc import Iterator

from klc.compiler.lane.ops import Plan, Private, Read, Send, Shared, Update, Write
from klc.lang.diagnostics import Diagnostic, Label
from klc.lang.errors import CompileError
from klc.lang.ir.ops import Block
from klc.lang.ir.traverse import walk
from klc.lang.source import Span

MAX_OPERATIONS = 300_000
"""Of lane IR, in one kernel."""
_LOCAL_BYTES = 256 << 10
"""Of one GPU thread. A CPU keeps in scratch what would overfill its stack."""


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
    if not plan.target.is_gpu:
        return
    if any(_bytes_of(Private, body) > _LOCAL_BYTES for body in bodies):
        yield (
            f"the tiles of one thread come to more than {_LOCAL_BYTES >> 10:,} KiB",
            "use fewer or smaller tiles in `elementwise`, or a narrower `simd`",
        )
    shared = plan.target.shared_bytes
    if any(_bytes_of(Shared, body) > shared for body in bodies):
        yield (
            f"one `parallel` body needs more than {shared >> 10} KiB of shared memory",
            "use a loop in place of repeated reductions, or split the body",
        )


def _bytes_of(kind: type[Private | Shared], body: Block) -> int:
    accesses = (op for op in walk(body) if isinstance(op, Read | Write | Update | Send))
    memories = {op.place.memory for op in accesses}
    return sum(
        memory.size for memory in memories if isinstance(memory, kind) and not _is_dynamic(memory)
    )


def _is_dynamic(memory: Private | Shared) -> bool:
    return isinstance(memory, Shared) and memory.is_dynamic
