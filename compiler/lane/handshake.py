"""Makes the blocks of a cluster wait for each other before their first exchange."""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.lane.ops import AwaitPeers, Barrier, Receive, Send
from klc.lang.ir.ops import Block, If, Op
from klc.lang.ir.traverse import contains, walk


def await_peers_late(block: Block) -> Block:
    """Puts one `AwaitPeers` on every path, behind as many of the first loads as it can."""
    for position, op in enumerate(block):
        if any(map(needs_peers, walk((op,)))):
            here: Block = (AwaitPeers(), op)
            if isinstance(op, If) and contains((op,), Receive):
                sides = await_peers_late(op.then), await_peers_late(op.otherwise)
                here = (replace(op, then=sides[0], otherwise=sides[1]),)
            return (*block[:position], *here, *block[position + 1 :])
    return (*block, AwaitPeers())


def needs_peers(op: Op) -> bool:
    return isinstance(op, Send | Receive) or (isinstance(op, Barrier) and op.scope == "cluster")
