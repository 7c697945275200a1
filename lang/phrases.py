"""Counts and lists, as every message words them."""

from __future__ import annotations

from collections.abc import Iterable


def counted(count: int, singular: str, plural: str = "") -> str:
    return f"{count} {singular if count == 1 else plural or singular + 's'}"


def listed(names: Iterable[object], conjunction: str = "and") -> str:
    *others, last = [f"`{name}`" for name in names] or ["none"]
    return f"{', '.join(others)} {conjunction} {last}" if others else last
