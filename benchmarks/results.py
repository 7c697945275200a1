"""What a run measured, as data that goes to JSON and back.

Every section gives lines of one form: KL's cost beside its rivals' costs, and the least ratio of
the best rival's to KL's that meets the target.
"""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Literal

KL = "kl"


@dataclass(frozen=True)
class Measurement:
    cost: float | None = None
    """In the line's unit. Less is better."""
    error: float | None = None
    """The distance from the float64 reference."""
    first_call: float | None = None
    """Seconds, compilation included."""
    failure: str = ""
    """Why this side does not count."""


def failure_of(error: float, tolerance: float) -> str:
    """A measurement's `failure`: empty if the error is within the tolerance, as NaN never is."""
    return "" if error <= tolerance else f"wrong: the error is {error:.2g}, over {tolerance:.2g}"


@dataclass(frozen=True)
class ResultLine:
    name: str
    sides: dict[str, Measurement]
    target: float
    unit: Literal["seconds", "bytes"] = "seconds"
    moved: int = 0
    """Bytes of the inputs and outputs, where a bandwidth makes sense."""
    operations: int = 0
    """Multiplications and additions, where their rate does."""
    is_ranked: bool = False
    """Its table is in seconds, with the worst ratio first, and has no chart."""

    @property
    def costs(self) -> dict[str, float]:
        """The costs of the sides that ran and were right."""
        return {
            name: side.cost
            for name, side in self.sides.items()
            if side.cost is not None and not side.failure
        }

    @property
    def best_rival(self) -> str | None:
        rivals = self.costs.keys() - {KL}
        return min(rivals, key=self.costs.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """How many times better than its best rival KL is."""
        if KL not in self.costs or self.best_rival is None:
            return None
        return self.costs[self.best_rival] / self.costs[KL] if self.costs[KL] else math.inf

    def bandwidth(self, side: str | None) -> float | None:
        """In GB/s."""
        return self.moved / self.costs[side] / 1e9 if self.moved and side in self.costs else None


@dataclass
class Results:
    command: str
    device: str
    machine: dict[str, str]
    copy: float | None = None
    """The bandwidth of a large copy, in GB/s."""
    sections: dict[str, list[ResultLine]] = field(default_factory=dict)

    def share_of_copy(self, line: ResultLine, side: str | None = KL) -> float | None:
        bandwidth = line.bandwidth(side)
        return bandwidth / self.copy if bandwidth and self.copy else None

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1) + "\n"

    @classmethod
    def from_json(cls, text: str) -> Results:
        results = json.loads(text)
        for lines in results["sections"].values():
            for index, line in enumerate(lines):
                sides = {name: Measurement(**side) for name, side in line["sides"].items()}
                lines[index] = ResultLine(**line | {"sides": sides})
        return cls(**results)
