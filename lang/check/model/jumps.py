"""`break`, `continue` and `return`, for an IR that has no jumps.

A jump leaves one or more *regions*: bodies of loops, and of the function. Where nothing follows
it in a region it needs no code at all. Elsewhere it clears a flag that guards the rest.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from klc.lang.check.model.context import Context
from klc.lang.ir.builder import Bookmark
from klc.lang.ir.values import FALSE, TRUE, Cell
from klc.lang.syntax import ast

Jump = ast.Break | ast.Continue | ast.Return
_WORDS = {ast.Break: "break", ast.Continue: "continue", ast.Return: "return"}


@dataclass
class JumpRegion:
    """The body of a loop or a declaration, which a jump can leave."""

    owner: ast.Node
    """The loop or the declaration whose body this is."""
    start: Bookmark
    running: Cell | None
    """A loop goes round again while this holds."""
    going: Cell | None = None
    """Holds until a jump is taken. It is declared only once it is needed."""
    flagged_jumps: int = 0
    is_broken: bool = False
    at_tail: bool = True
    """Whether nothing in the region follows the statement being checked."""


@contextmanager
def region(cx: Context, owner: ast.Node, running: Cell | None = None) -> Iterator[JumpRegion]:
    """Makes what is checked inside the body of `owner`."""
    regions = cx.frame.regions
    regions.append(JumpRegion(owner, cx.builder.bookmark(), running))
    try:
        yield regions[-1]
    finally:
        regions.pop()


def take(cx: Context, node: Jump) -> None:
    """Writes a jump: clears the flags of the regions that it leaves."""
    builder, span = cx.builder, cx.site(node)
    for left in regions_left(cx, node):
        if left.running and not isinstance(node, ast.Continue):
            builder.set(left.running, FALSE, span)
            left.is_broken |= isinstance(node, ast.Break)
        if not left.at_tail:
            if left.going is None:
                left.going = builder.declare_at(left.start, TRUE, "going")
            builder.set(left.going, FALSE, span)
            left.flagged_jumps += 1


def regions_left(cx: Context, node: Jump) -> list[JumpRegion]:
    """The regions that a jump leaves. Refuses one that is misplaced."""
    regions, word = cx.frame.regions, _WORDS[type(node)]
    if not isinstance(node, ast.Return) and len(regions) == 1:
        raise cx.error("misplaced-jump", f"`{word}` is not inside a loop", node)
    left = regions if isinstance(node, ast.Return) else regions[-1:]
    for each in left:
        if isinstance(each.owner, ast.ParallelLoop) and not isinstance(node, ast.Continue):
            raise cx.error(
                "misplaced-jump",
                f"`{word}` cannot leave `{each.owner.kind}`, whose iterations are independent",
                node,
                hint="write `continue` to end this iteration",
            )
    return left


def running_flag(cx: Context, body: ast.Block) -> Cell | None:
    """The `running` of a loop, unless no jump in its body can end it."""
    return cx.builder.declare(TRUE, "running") if _can_end_loop(body) else None


def _can_end_loop(body: ast.Node, is_own: bool = True) -> bool:
    """Whether the text of a loop's body holds a `return`, or a `break` of that loop."""
    match body:
        case ast.Return():
            return True
        case ast.Break():
            return is_own
        case ast.For() | ast.While():
            return _can_end_loop(body.body, is_own=False)
        case ast.Block() | ast.If() | ast.Attributed():
            return any(_can_end_loop(child, is_own) for child in body.children())
    return False


def always_jumps(node: ast.Node | None) -> bool:
    """Whether every path through a statement or a block ends in a jump."""
    match node:
        case ast.Block(statements):
            return any(map(always_jumps, statements))
        case ast.If():
            return always_jumps(node.then) and always_jumps(node.otherwise)
    return isinstance(node, Jump)
