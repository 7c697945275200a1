"""What came of running one program in one way."""

from typing import NamedTuple

_HARMLESS = ("agreed", "passed", "stopped", "compiled", "refused", "uncovered", "timed out")


class Outcome(NamedTuple):
    kind: str
    detail: str = ""

    @property
    def is_failure(self):
        return self.kind not in _HARMLESS
