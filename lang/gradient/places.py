"""Where gradient code is being written, which decides what storage it may ask for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from klc.lang.ir.ops import Construct, Index
from klc.lang.ir.values import ages


@dataclass(frozen=True)
class Surroundings:
    scope: Literal["device", "group", "lane"] = "device"
    launched: int | None = None
    """The age of the outermost parallel loop. Older values are known before it starts."""

    def inside(self, construct: Construct | None) -> Surroundings:
        is_group = self.scope == "device" and construct == "parallel"
        return Surroundings(
            "group" if is_group else "lane", next(ages) if self.launched is None else self.launched
        )

    def has_room(self, shape: Index) -> bool:
        """Whether a buffer of this shape can be set aside before the launch."""
        values = (value for extent in shape for value in extent.values())
        return self.launched is None or all(value.age < self.launched for value in values)


LANE = Surroundings("lane", 0)
"""For code that does not know where it will run."""
