"""Matches the patterns of `let`, `var` and loops against what they take apart."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from klc.lang.check.model.context import Context
from klc.lang.check.model.items import Item, Tensor
from klc.lang.check.model.wording import described, source_text
from klc.lang.phrases import counted
from klc.lang.syntax import ast

AxisPattern = ast.Name | ast.RunPattern


def names_in(pattern: ast.Node) -> list[ast.Name]:
    return [node for node in ast.walk(pattern) if isinstance(node, ast.Name)]


def mentions(root: ast.Node, name: str) -> bool:
    return any(each.name == name for each in names_in(root))


def require_distinct(cx: Context, names: Iterable[ast.Name]) -> None:
    seen: dict[str, ast.Name] = {}
    for name in names:
        first = seen.setdefault(name.name, name)
        if first is not name and name.name != "_":
            message = f"`{name.name}` is declared twice"
            raise cx.error(
                "duplicate-name", message, name, hint="rename one", also=[(first, "first here")]
            )


def unpacked(
    cx: Context, item: Item, count: int, pattern: ast.Node, at: ast.Node
) -> tuple[Item, ...]:
    """The items of what must be a tuple of `count`."""
    if isinstance(item, tuple) and len(item) == count:
        return item
    raise cx.error(
        "bad-pattern",
        f"this takes a tuple of {count} apart, but gets {described(item)}",
        pattern,
        hint="a tensor is not a tuple: subscript it" if isinstance(item, Tensor) else "",
        also=[(at, described(item))],
    )


def item_nodes(node: ast.Node, count: int) -> Sequence[ast.Node]:
    """What a message should quote for each item of the tuple `node`: `a`, or else `pair.0`."""
    if isinstance(node, ast.Tuple) and len(node.items) == count:
        return node.items
    if isinstance(node, ast.Expr):
        return [ast.TupleItem(node, position, span=node.span) for position in range(count)]
    return [node] * count


def leaf_nodes(item: Item, node: ast.Node) -> list[ast.Node]:
    """The same for each leaf of `item`, however its tuples nest."""
    if not isinstance(item, tuple):
        return [node]
    pairs = zip(item, item_nodes(node, len(item)), strict=True)
    return [leaf for pair in pairs for leaf in leaf_nodes(*pair)]


def matched(
    cx: Context, pattern: ast.Pattern, item: Item, at: ast.Node
) -> Iterator[tuple[ast.Name, Item]]:
    """Each name in `pattern`, with the part of `item` that it takes."""
    if isinstance(pattern, ast.Name):
        yield pattern, item
        return
    assert isinstance(pattern, ast.TuplePattern)
    parts = unpacked(cx, item, len(pattern.items), pattern, at)
    for inner, part in zip(pattern.items, parts, strict=True):
        yield from matched(cx, inner, part, at)


def per_axis(cx: Context, pattern: ast.Pattern, rank: int, domain: ast.Node) -> list[AxisPattern]:
    """The part of a loop's pattern that names each axis."""
    require_distinct(cx, names_in(pattern))
    written = pattern.items if isinstance(pattern, ast.TuplePattern) else (pattern,)
    parts = [part for part in written if isinstance(part, AxisPattern)]
    if len(parts) == len(written) == rank > 0:
        return parts
    raise cx.error(
        "bad-pattern",
        f"`{source_text(domain)}` has {counted(rank, 'axis', 'axes')}, and each needs one index",
        pattern,
        hint="write `i in N` for one axis, and `(i, j) in (M, N)` for two",
        also=[(domain, counted(rank, "axis", "axes"))],
    )


def index_names(parts: Sequence[AxisPattern]) -> list[str]:
    """What the IR calls the index of each axis."""
    return [part.name if isinstance(part, ast.Name) else "run" for part in parts]
