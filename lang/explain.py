"""The index of diagnostics: for each code its cause, an example that fails, and the cure."""

from __future__ import annotations

from pathlib import Path

_FOLDER = Path(__file__).with_name("explanations")


def codes() -> list[str]:
    """Every diagnostic code, in order."""
    return sorted(entry.stem for entry in _FOLDER.glob("*.md"))


def explanation(code: str) -> str | None:
    """The entry for `code` as Markdown, or None if there is no such code."""
    return (_FOLDER / f"{code}.md").read_text("utf-8") if code in codes() else None
