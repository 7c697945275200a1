"""What every step of scheduling shares."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field

from klc.compiler.abi.targets import Target
from klc.compiler.abi.variant import Site
from klc.compiler.lane.ops import Note
from klc.compiler.schedule.assumptions import Assumptions
from klc.compiler.schedule.geometry import Geometry
from klc.lang.ir.ops import Check
from klc.lang.source import Span


@dataclass(frozen=True)
class Context:
    target: Target
    assumptions: Assumptions
    geometry: Geometry
    notes: dict[Note, None] = field(default_factory=dict)
    sites: dict[Site, None] = field(default_factory=dict)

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
