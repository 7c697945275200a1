"""The passes over a launch's lane IR, in order. What they give is both emitted and simulated."""

from __future__ import annotations

from klc.compiler.abi.targets import Target
from klc.compiler.lane.early_reads import read_early
from klc.compiler.lane.handshake import await_peers_late
from klc.compiler.lane.ops import Receive, Send
from klc.compiler.lane.records import merge_records
from klc.compiler.lane.split_loops import split_loops
from klc.compiler.lane.write_backs import skip_idle_write_backs
from klc.lang.ir.facts import Facts
from klc.lang.ir.ops import Block
from klc.lang.ir.traverse import contains


def finish_body(body: Block, target: Target, facts: Facts, early_bytes: int = 0) -> Block:
    """`early_bytes` is how much each GPU thread may read ahead of its arithmetic."""
    body = merge_records(body, target, facts)
    if not target.is_gpu:
        if not target.has_mask_registers:
            body = skip_idle_write_backs(body)
        return split_loops(body, target.vector_bytes)
    if early_bytes:
        body = read_early(body, early_bytes)
    return await_peers_late(body) if contains(body, Send, Receive) else body
