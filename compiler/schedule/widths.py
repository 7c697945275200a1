"""How many neighbouring iterations of a lane loop one vector or one GPU thread takes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from klc.compiler.abi.targets import WARP
from klc.compiler.passes.cost import cost
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.extents import powers_of_two, round_up_to_power_of_two
from klc.compiler.schedule.loops import (
    accesses_in,
    is_ordered,
    operation_count,
    reductions,
    tiles_in,
    uses_planes,
)
from klc.compiler.schedule.runs import quotients_in
from klc.lang.analysis.effects import effects
from klc.lang.analysis.places import axes
from klc.lang.analysis.uniformity import varying
from klc.lang.elements import Elem
from klc.lang.ir.ops import (
    PLANE,
    Accessor,
    Allocate,
    Atomic,
    Check,
    Compute,
    For,
    Forall,
    If,
    Load,
    Opcode,
    Print,
    Store,
    While,
)
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.traverse import contains, defined_in, find, walk
from klc.lang.ir.values import Cell, Role

_WIDEST = 64
"""The most lanes that a vector of lane IR has."""


def adjacent_accesses(loop: Forall, context: Scheduling) -> list[Accessor]:
    """Those of a lane loop that one vector instruction can make."""
    own = tiles_in(loop.body)
    return [
        access
        for access in accesses_in(loop.body)
        if access.buffer not in own
        and not isinstance(access, Atomic)
        and context.geometry.is_adjacent(access, loop.indices[-1])
    ]


def record_accesses(loop: Forall, context: Scheduling) -> dict[Accessor, int]:
    """Those of a lane loop that vector instructions make together, each with its stride."""
    own = tiles_in(loop.body)
    shared = [access for access in accesses_in(loop.body) if access.buffer not in own]
    return context.geometry.packed_records(shared, loop.indices[-1])


def row_accesses(loop: Forall, context: Scheduling) -> list[Accessor]:
    """Those whose next element the same iteration accesses too, so that one vector may do both."""
    followed = _followed(accesses_in(loop.body), context)
    return [op for op in followed if not context.geometry.is_adjacent(op, loop.indices[-1])]


def _followed(accesses: Sequence[Accessor], context: Scheduling) -> list[Accessor]:
    """Those whose next element another of them accesses."""
    offset = context.geometry.offset
    places = {(op.buffer, offset(op)) for op in accesses}
    return [op for op in accesses if (op.buffer, offset(op) + op.buffer.elem.size) in places]


def shares_rows(loop: Forall, context: Scheduling) -> bool:
    """Whether neighbouring rows of `loop` read the same data, as a stencil's do."""
    if len(loop.indices) < 2:
        return False
    row, offset = loop.indices[-2], context.geometry.offset
    loads = {(op.buffer, offset(op)) for op in find(loop.body, Load) if offset(op).mentions(row)}
    return any((buffer, at.at({row: Poly.of(row) + 1})) in loads for buffer, at in loads)


def typical_length(loop: Forall, grid: Forall, context: Scheduling) -> int | None:
    """For a loop with short rows whose length follows data, a power of two above their likely mean.

    Groups that each walk a stretch of one tensor, as a sparse matrix's rows do, most often share
    that tensor out among them.
    """
    assumptions, length = context.assumptions, loop.extents[-1]
    if not assumptions.follows_data(length):
        return None
    ranges = {i: extent for op in walk(grid.body) for i, extent in axes(op).items()}
    by_data = defined_in(grid.body) - set(ranges)
    walked = (
        extent
        for op in accesses_in(grid.body)
        for at, extent in zip(op.index, op.buffer.shape, strict=True)
        if not by_data.isdisjoint(at.values())
        and any(ranges.get(value) == length and at.slope(value) == 1 for value in at.values())
    )
    if (whole := next(walked, None)) is None:
        return None
    groups, lengths = product(grid.extents), powers_of_two(2, context.policy.block_threads)
    return next((n for n in lengths if assumptions.at_most(whole - groups * n, 0)), None)


def gathers_short_rows(loop: Forall, grid: Forall, context: Scheduling) -> bool:
    """Whether it does little but gather, in rows that are mostly tails, with no mask registers."""
    if context.target.has_mask_registers:
        return False
    policy, gathers = context.policy, _scattered_accesses(loop, context)
    if cost(loop.body) > len(gathers) * policy.work_per_gather:
        return False
    typical = typical_length(loop, grid, context)
    return typical is not None and typical <= policy.short_gathered_row


def is_bulky(loop: Forall, context: Scheduling) -> bool:
    """Whether its body is so long that each further copy of it would slow compiling badly."""
    return operation_count(loop) > context.policy.bulky_body


def legal_widths(loop: Forall, context: Scheduling) -> list[int]:
    """How many lanes a vector of `loop` may have."""
    if uses_planes(loop):
        return [1 if context.target.is_gpu else PLANE]
    private = sum(
        context.assumptions.facts.interval(product(tile.shape))[1] * tile.elem.size
        for tile in tiles_in(loop.body)
    )
    widths = powers_of_two(1, loop.simd or _WIDEST)
    return [
        each for each in widths if each == 1 or each * private <= context.policy.lane_tile_bytes
    ]


def preferred_width(loop: Forall, context: Scheduling) -> int:
    """The one of `legal_widths` that should be fastest."""
    legal = legal_widths(loop, context)
    if len(legal) == 1:
        return legal[0]
    if loop.simd is not None:
        most = context.policy.simd_operations // max(operation_count(loop), 1)
        most = max(most, 1 if context.target.is_gpu else context.target.vector_bytes // 4)
    else:
        most = (_thread_width if context.target.is_gpu else _vector_width)(loop, context)
        length = context.assumptions.facts.interval(loop.extents[-1])[1]
        most = min(most, round_up_to_power_of_two(length), _room_for_totals(loop, context))
        if not context.target.is_gpu and _has_masks(loop):
            # LLVM takes a mask with more lanes than a register has bytes apart, bit by bit.
            most = min(most, context.target.vector_bytes)
    return max(width for width in legal if width <= most)


def _has_masks(loop: Forall) -> bool:
    values = (op.result for op in walk(loop.body) if isinstance(op, Compute | Load))
    return any(value.elem is Elem.BOOL for value in values)


def _room_for_totals(loop: Forall, context: Scheduling) -> int:
    """How many lanes have registers for their totals, and for what an inner loop carries."""
    carried = 0
    for inner in find(loop.body, For):
        each_trip = tuple(op for op in inner.body if not op.nested)
        cells = [each for each in effects(each_trip).writes if isinstance(each, Cell)]
        carried = max(carried, sum(max(cell.elem.size, 4) for cell in cells))
    target = context.target
    if target.is_gpu:
        carried = max(carried, sum(cell.elem.size for cells in reductions(loop) for cell in cells))
        return max(context.policy.thread_total_bytes // max(carried, 1), 1)
    room = target.vector_registers * target.vector_bytes // 2
    return max(room // max(carried, 1), target.vector_bytes // 4)


def _thread_width(loop: Forall, context: Scheduling) -> int:
    """Enough for 16 bytes of the narrowest tensor, where threads would not do better alone."""
    accesses = adjacent_accesses(loop, context)
    inner = find(loop.body, For)
    ends = [*(each.count for each in inner), *(each.condition for each in find(loop.body, While))]
    is_uneven = bool(ends) and not varying(loop.body, loop.indices[-1:]).isdisjoint(ends)
    if is_uneven or is_bulky(loop, context) or contains(loop.body, Allocate, Print):
        return 1
    if not inner and (records := record_accesses(loop, context)):
        # The fewest that fill whole vectors. More would leave gaps between the threads' accesses.
        widest = context.target.vector_bytes
        if len(records) > context.policy.many_fields:
            widest //= 2
        return max(widest // math.gcd(stride, widest) for stride in records.values())
    serial = [access for each in inner for access in accesses_in(each.body)]
    if not accesses or (inner and not any(access in serial for access in accesses)):
        # There is nothing to widen, but more loads can be in flight.
        moving = [
            op
            for op in serial or accesses_in(loop.body)
            if context.geometry.step(op, loop.indices[-1]) != 0
        ]
        # A long inner loop has loads enough in flight, and would not have the registers.
        is_long = any(cost(each.body) > context.policy.cheap_serial_body for each in inner)
        if not moving or is_long or contains(loop.body, Atomic):
            return 1
        loaded = sum(op.buffer.elem.size for op in moving if isinstance(op, Load))
        return max(
            min(context.policy.strided_width, context.policy.thread_bytes // max(loaded, 1)), 1
        )
    is_gathering = len(_scattered_accesses(loop, context)) >= context.policy.many_gathers
    if is_gathering and context.assumptions.at_most(loop.extents[-1], WARP // 2):
        return 1  # A warp then spans the fewest rows, and so the fewest lines.
    sizes = [access.buffer.elem.size for access in accesses]
    is_stencil = shares_rows(loop, context)
    streams = {(op.buffer, op.index[:-1]) for op in accesses_in(loop.body)}
    is_crowded = min(sizes) >= 4 and len(streams) > context.policy.many_rows
    if is_crowded and not (is_stencil or inner or _has_taps(loop, context)):
        return 1
    widest = context.target.vector_bytes * (2 if is_stencil else 1)
    width = min(widest // min(sizes), 4 * widest // max(sizes))
    if not is_stencil:
        # A store under a condition goes lane by lane, so a warp's should lie close together.
        masked = find(tuple(find(loop.body, If)), Store)
        return min([width, *(widest // op.buffer.elem.size for op in masked if op in accesses)])
    # Each lane is a copy of every tap, for the interior and again for the edges.
    return min(width, max(context.policy.simd_operations // (2 * operation_count(loop)), 1))


def _has_taps(loop: Forall, context: Scheduling) -> bool:
    """Whether an iteration reads what its neighbour in the row does."""
    loads = [op for op in adjacent_accesses(loop, context) if isinstance(op, Load)]
    return bool(_followed(loads, context))


def _vector_width(loop: Forall, context: Scheduling) -> int:
    """One register's worth, or several where independent chains hide each other's latency."""
    if contains(loop.body, Print) or (
        contains(loop.body, Atomic) and len(loop.body) < context.policy.mostly_atomic
    ):
        return 1
    if _chases_data(loop, context) or _stores_in_turns(loop, context):
        return 1
    # An `i64` is most often a subscript, which takes no vector register.
    computed = [op.result.elem for op in find(loop.body, Compute) if op.result.elem is not Elem.I64]
    stored = [access.buffer.elem for access in adjacent_accesses(loop, context)]
    size = max([4, *(elem.size for elem in computed + stored)])
    if stored and all(elem.is_int or elem is Elem.BOOL for elem in computed + stored):
        # Arithmetic on narrow integers mostly stays narrow.
        size = min(size, 2 * max(op.buffer.elem.size for op in accesses_in(loop.body)))
    register = context.target.vector_bytes // size
    assumptions, length = context.assumptions, loop.extents[-1]
    if _divides_in_runs(loop, 4 * register, context):
        return 4 * register
    if (
        is_bulky(loop, context)
        or _gathers_much(loop, context)
        or assumptions.follows_data(length)
        or assumptions.at_most(length, register)
        or (
            _has_costly_edges(loop, context)
            and assumptions.at_most(length, context.policy.short_row)
        )
    ):
        return register
    # Lanes wait for the slowest in a `while`, and for each other in a scan.
    is_coupled = is_ordered(loop) or contains(loop.body, While)
    is_quick = not reductions(loop) and cost(loop.body) <= context.policy.quick_body
    moving = [
        op for op in accesses_in(loop.body) if context.geometry.step(op, loop.indices[-1]) != 0
    ]
    if not is_coupled and _carries_whole_rows(loop, 4 * register, context):
        return 4 * register
    is_crowded = sum(op.buffer.elem.size for op in moving) > context.policy.many_streams * size
    if is_coupled or is_quick or is_crowded or assumptions.at_most(length, 16 * register):
        return 2 * register
    return 4 * register


def _divides_in_runs(loop: Forall, width: int, context: Scheduling) -> bool:
    """Whether it only moves data, after a real division that so many lanes can share."""
    index, accesses = loop.indices[-1], accesses_in(loop.body)
    divisors = [
        each.denominator
        for each in quotients_in(loop)
        if each.numerator.slope(index) == 1 and each.denominator.constant is None
    ]
    is_move = len(accesses) == 2 and not contains(loop.body, For)
    is_shared = (context.assumptions.is_multiple(each, width) for each in divisors)
    return is_move and bool(divisors) and all(is_shared)


def _has_costly_edges(loop: Forall, context: Scheduling) -> bool:
    """Whether its padding or its strides make the steps at the ends of a row far slower."""
    index = loop.indices[-1]
    is_padded = any(
        op.opcode is Opcode.IN_RANGE and Poly.of(op.args[0]).mentions(index)
        for op in find(loop.body, Compute)
    )
    is_masked = is_padded and not contains(loop.body, Check)
    is_strided = bool(record_accesses(loop, context))
    return (is_masked or is_strided) and not contains(loop.body, For)


def _carries_whole_rows(loop: Forall, width: int, context: Scheduling) -> bool:
    """Whether an inner loop reads whole vectors so wide, so that fewer steps repeat it."""
    serial = {op for each in find(loop.body, For) for op in accesses_in(each.body)}
    return not serial.isdisjoint(adjacent_accesses(loop, context)) and context.assumptions.at_most(
        loop.extents[-1] % width, 0
    )


def _chases_data(loop: Forall, context: Scheduling) -> bool:
    """Whether lanes would do little but gather, in loops of unequal length, as along edges."""
    serial = find(loop.body, For)
    if not serial:
        return False
    differing = varying(loop.body, loop.indices[-1:])
    by_data = varying(
        loop.body, [op.result for op in find(loop.body, Load) if op.result in differing]
    )
    ends_by_data = (each for each in serial if each.count in by_data or each.running)
    uneven = tuple(op for each in ends_by_data for op in each.body)
    gathers = set(_scattered_accesses(loop, context)) & set(accesses_in(uneven)) if uneven else ()
    return len(gathers) * context.policy.work_per_gather > cost(uneven)


def _gathers_much(loop: Forall, context: Scheduling) -> bool:
    """A table that only a branch reads, as `sin` does for huge arguments, does not count."""
    rare = {op for op in find(tuple(find(loop.body, If)), Load) if op.buffer.role is Role.TABLE}
    return len(set(_scattered_accesses(loop, context)) - rare) >= context.policy.many_gathers


def _stores_in_turns(loop: Forall, context: Scheduling) -> bool:
    """Whether a quick branch stores in only some of the lanes, by a period that a core predicts.

    Without mask registers, such a store costs more than the vector saves.
    """
    if context.target.has_mask_registers:
        return False
    remainders = (op.result for op in find(loop.body, Compute) if op.opcode is Opcode.MOD)
    differing = varying(loop.body, loop.indices[-1:])
    periodic = varying(loop.body, [each for each in remainders if each in differing])
    by_data = varying(loop.body, [op.result for op in find(loop.body, Load)])
    branches = (op for op in loop.body if isinstance(op, If) and contains((op,), Store))
    quick = (op for op in branches if cost((op,)) <= context.policy.quick_body)
    return any(op.condition in periodic - by_data for op in quick)


def _scattered_accesses(loop: Forall, context: Scheduling) -> list[Accessor]:
    """Those whose lanes lie far apart, or wherever data says."""
    index, near = loop.indices[-1], context.policy.shuffled_stride
    by_data = varying(loop.body, [index]) - {index}

    def is_scattered(op: Accessor) -> bool:
        is_near = context.geometry.step(op, index) == 0 or context.geometry.is_near(op, index, near)
        return not is_near or not by_data.isdisjoint(context.geometry.offset(op).values())

    return list(filter(is_scattered, accesses_in(loop.body)))
