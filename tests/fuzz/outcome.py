"""What came of running one program in one way."""

from typing import NamedTuple

_HARMLESS = ("agreed", "passed", "stopped", "compiled", "refused")
_SKIPPED = ("uncovered", "unwieldy", "timed out", "rough")
"""A module has no code for the calls; random choices made too much code; the simulator was slow;
the results have a kink or are too large, so that differences tell nothing of their gradient."""


class Outcome(NamedTuple):
    kind: str
    detail: str = ""
    is_steered: bool = False

    @property
    def is_failure(self):
        return self.kind not in _HARMLESS + _SKIPPED
