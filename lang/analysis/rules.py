"""The rules of the language that are checked on tensor IR, where indices are polynomials."""

from __future__ import annotations

from klc.lang.analysis.ownership import data_races
from klc.lang.analysis.uniformity import divergent_plane_operations
from klc.lang.diagnostics import Diagnostic
from klc.lang.ir.ops import Kernel


def violations(kernel: Kernel) -> list[Diagnostic]:
    """The data races and divergent plane operations of a kernel that no pass has touched."""
    return data_races(kernel.body) + divergent_plane_operations(kernel.body)
