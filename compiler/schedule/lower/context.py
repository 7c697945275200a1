"""What all of a kernel's lowering shares: its schedule, and what is noted on the way."""

from __future__ import annotations

import hashlib

from klc.compiler.abi.variant import Site
from klc.compiler.lane.ops import Note
from klc.compiler.schedule.layout.layouts import Schedule
from klc.lang.ir.ops import Check
from klc.lang.source import Span


class Lowering:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.target, self.geometry = schedule.target, schedule.geometry
        self.notes = dict.fromkeys(schedule.notes)
        self.sites: dict[Site, None] = {}

    def note(self, span: Span, text: str) -> None:
        self.notes[Note(span, text)] = None

    def site(self, check: Check) -> Site:
        """Registers a check that stays in the code."""
        span = check.span
        text = span.source.text.split("\n")[span.line - 1]
        width = min(span.end - span.start, len(text) - span.column + 1)
        fields = check.message, span.source.path, span.line, span.column, width, text
        digest = hashlib.blake2b(ascii(fields).encode(), digest_size=7).digest()
        site = Site(1 + int.from_bytes(digest), *fields)
        self.sites[site] = None
        self.note(span, "checked at run time")
        return site
