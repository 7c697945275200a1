"""The passes, in order.

After them a kernel has no `KernelCall`, `Generate`, `Element`, `Clear` or `Bounds`, and no `Call`
but those that `calls` leaves to the scheduler.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from klc.compiler.passes.borders import merge_borders
from klc.compiler.passes.bounds import check_bounds
from klc.compiler.passes.calls import drop_kernel_calls, inline_calls
from klc.compiler.passes.copies import elide_copies
from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.passes.fuse import fuse
from klc.compiler.passes.interiors import open_interiors
from klc.compiler.passes.narrow_storage import narrow_temporaries
from klc.compiler.passes.nests import merge_nests
from klc.compiler.passes.parallel_loops import parallelise_loops
from klc.compiler.passes.periodic import open_periods
from klc.compiler.passes.promotion import promote_elements
from klc.compiler.passes.rows import nest_rows
from klc.compiler.passes.scans import fuse_scans
from klc.compiler.passes.selects import convert_branches
from klc.compiler.passes.sink_stores import sink_stores
from klc.compiler.passes.speculate import speculate
from klc.compiler.passes.statements import merge_statements
from klc.compiler.passes.swaps import rename_swaps
from klc.compiler.passes.unroll import unroll_loops
from klc.compiler.passes.zero_fill import fill_with_zeros
from klc.lang.ir.ops import KernelIR
from klc.lang.ir.traverse import split_preamble


def _remove_dead_code(kernel: KernelIR) -> KernelIR:
    preamble, rest = split_preamble(kernel)
    return replace(kernel, body=preamble + remove_dead_code(rest))


PASSES: list[tuple[str, Callable[[KernelIR], KernelIR]]] = [
    ("kernel calls", drop_kernel_calls),
    # Before fusion, which copies code, and must not mistake a polynomial's loop for a reduction.
    ("unroll", unroll_loops),
    ("find needed elements", _remove_dead_code),
    ("fuse", fuse),
    ("speculate", speculate),
    # After fusion, which then copies one operation for each call and leaves it in its loop.
    ("inline", inline_calls),
    # Before bounds, since the prover can read `a & b` but not a branch that sets a flag.
    ("selects", convert_branches),
    ("find needed loads", _remove_dead_code),
    ("bounds", check_bounds),
    ("zero fill", fill_with_zeros),
    # After the zero fill, which may give a branch its other side.
    ("sink stores", sink_stores),
    ("parallel loops", parallelise_loops),
    ("scans", fuse_scans),
    ("copies", elide_copies),
    ("statements", merge_statements),
    ("rows", nest_rows),
    ("nests", merge_nests),
    ("borders", merge_borders),
    ("promotion", promote_elements),
    # After the proofs, which can read a remainder but not a select.
    ("periods", open_periods),
    ("interiors", open_interiors),
    ("dead code", _remove_dead_code),
    # After merging has made one loop of a swap, and its temporary is gone.
    ("swaps", rename_swaps),
    ("narrow storage", narrow_temporaries),
]

REORDERING = parallelise_loops, merge_borders, merge_nests, nest_rows, merge_statements
"""These give up an order that a call in place may need. It does without as few as it can."""
