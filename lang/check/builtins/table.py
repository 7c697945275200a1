"""Every built-in function, by name."""

from collections.abc import Mapping

from klc.lang.check.builtins import (  # noqa: F401 (importing a family registers it)
    arrangements,
    atomics,
    modes,
    planes,
    printing,
    reductions,
    scalars,
    scans,
    shapes,
    sorting,
)
from klc.lang.check.model.builtin import Builtin, registered

BUILTINS: Mapping[str, Builtin] = registered
