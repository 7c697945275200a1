"""The rules of the language that are checked on tensor IR, where indices are polynomials."""

from __future__ import annotations

from klc.lang.analysis.overflow import guarded
from klc.lang.analysis.ownership import Ownership
from klc.lang.analysis.uniformity import divergent_plane_operations
from klc.lang.diagnostics import Diagnostic
from klc.lang.ir.ops import KernelIR
from klc.lang.source import Span


def enforce(kernel: KernelIR) -> tuple[KernelIR, list[Diagnostic], set[Span]]:
    """A freshly elaborated kernel with the checks that its proofs rest on.

    Also its violations, and the stores that take part in a race.
    """
    ownership = Ownership(kernel.body)
    violations = ownership.races + divergent_plane_operations(kernel.body)
    return guarded(kernel, ownership.guards), violations, ownership.racing_writes
