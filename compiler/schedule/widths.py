"""How many neighbouring iterations of a lane loop one vector or one GPU thread takes."""

from __future__ import annotations

from klc.compiler.passes.cost import cost
from klc.compiler.schedule.context import Context
from klc.compiler.schedule.loops import (
    Touch,
    is_bulky,
    is_ordered,
    reductions,
    tiles_in,
    touches,
    uses_planes,
)
from klc.lang.analysis.uniformity import varying
from klc.lang.elements import Elem
from klc.lang.ir.ops import PLANE, Allocate, Atomic, Compute, For, Forall, Load, Print, While
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.traverse import contains, find

WARP = 32
BLOCK_THREADS = 256
"""The usual size of a GPU block."""
CACHE_LINE = 64
_QUICK = 40
"""A costlier body has long chains of operations, and needs more vectors to fill their gaps."""
_MOSTLY_ATOMIC = 16
"""Atomics go lane by lane, so a shorter body around one gains nothing from vectors."""
_STRIDED_WIDTH = 8
_PRIVATE_BYTES = 128 * 1024


def adjacent_accesses(loop: Forall, context: Context) -> list[Touch]:
    """Those of a lane loop that one vector instruction can make."""
    own = tiles_in(loop.body)
    return [
        access
        for access in touches(loop.body)
        if access.buffer not in own
        and not isinstance(access, Atomic)
        and context.geometry.is_adjacent(access, loop.indices[-1])
    ]


def shares_rows(loop: Forall, context: Context) -> bool:
    """Whether neighbouring rows of `loop` read the same data, as a stencil's do."""
    if len(loop.indices) < 2:
        return False
    row, offset = loop.indices[-2], context.geometry.offset
    loads = {(op.buffer, offset(op)) for op in find(loop.body, Load) if offset(op).mentions(row)}
    return any((buffer, at.at({row: Poly.of(row) + 1})) in loads for buffer, at in loads)


def lane_width(loop: Forall, context: Context) -> int:
    if uses_planes(loop):
        return 1 if context.target.is_gpu else PLANE
    if loop.simd is not None:
        return loop.simd
    width = _thread_width(loop, context) if context.target.is_gpu else _vector_width(loop, context)
    private = sum(
        context.assumptions.facts.interval(product(tile.shape))[1] * tile.elem.size
        for tile in tiles_in(loop.body)
    )
    while width > 1 and (
        width * private > _PRIVATE_BYTES
        or context.assumptions.facts.interval(loop.extents[-1])[1] <= width // 2
    ):
        width //= 2
    return width


def _thread_width(loop: Forall, context: Context) -> int:
    """Enough for 16 bytes of the narrowest tensor, where threads would not do better alone."""
    accesses = adjacent_accesses(loop, context)
    inner = find(loop.body, For)
    differing = varying(loop.body, loop.indices[-1:]) if inner else set()
    is_uneven = any(each.count in differing for each in inner)
    if is_uneven or is_bulky(loop) or contains(loop.body, While, Allocate, Print):
        return 1
    serial = [access for each in inner for access in touches(each.body)]
    if not accesses or (inner and not any(access in serial for access in accesses)):
        # There is nothing to widen, but more loads can be in flight.
        is_strided = any(
            context.geometry.step(op, loop.indices[-1]) != 0 for op in serial or touches(loop.body)
        )
        return _STRIDED_WIDTH if is_strided and not contains(loop.body, Atomic) else 1
    sizes = [access.buffer.elem.size for access in accesses]
    widest = context.target.vector_bytes * (2 if shares_rows(loop, context) else 1)
    return min(widest // min(sizes), 4 * widest // max(sizes))


def _vector_width(loop: Forall, context: Context) -> int:
    """One register's worth, or several where independent chains hide each other's latency."""
    if contains(loop.body, Print) or (
        contains(loop.body, Atomic) and len(loop.body) < _MOSTLY_ATOMIC
    ):
        return 1
    # An `i64` is most often a subscript, which takes no vector register.
    computed = [op.result.elem for op in find(loop.body, Compute) if op.result.elem is not Elem.I64]
    stored = [access.buffer.elem for access in adjacent_accesses(loop, context)]
    size = max([4, *(elem.size for elem in computed + stored)])
    register = context.target.vector_bytes // size
    assumptions, length = context.assumptions, loop.extents[-1]
    if is_bulky(loop) or assumptions.follows_data(length) or assumptions.at_most(length, register):
        return register
    # Lanes wait for the slowest in a `while`, and for each other in a scan.
    is_coupled = is_ordered(loop) or contains(loop.body, While)
    is_quick = not reductions(loop) and cost(loop.body) <= _QUICK
    if is_coupled or is_quick or assumptions.at_most(length, 16 * register):
        return 2 * register
    return 4 * register
