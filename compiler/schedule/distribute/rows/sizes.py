"""Chooses which axis a loop's rows lie along, and how many rows and keys go together."""

from __future__ import annotations

from typing import NamedTuple

from klc.compiler.lane.matrices import FRAGMENT_ROWS
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.products.blocks import tensor_core_operand
from klc.compiler.schedule.distribute.rows.nesting import with_product_apart
from klc.compiler.schedule.distribute.rows.programs import RowProgram, row_programs
from klc.compiler.schedule.extents import greater, lesser, powers_of_two
from klc.compiler.schedule.ops import LONGEST_SIDE, side_bound
from klc.compiler.schedule.slices import depends_on
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Forall, Load
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.traverse import contains, defined_in, find


class Sizes(NamedTuple):
    rows: int
    keys: int


def choose_program(loop: Forall, is_merged: bool, context: Scheduling) -> RowProgram | None:
    """The one with the most rows, if blocking it is legal and chosen.

    `is_merged` says that `loop` stands for several, which could each have blocks of their own.
    """
    assumptions, policy = context.assumptions, context.policy
    programs = [each for each in row_programs(loop, assumptions) if _fits(each, context)]
    if not programs:
        return None
    classes = powers_of_two(1, LONGEST_SIDE // 2)

    def rank(each: RowProgram) -> tuple[int, int]:
        return assumptions.magnitude(_rows(each), classes) or LONGEST_SIDE, each.axis

    program = max(programs[:-1] or programs, key=rank)
    # Tensor cores keep up with memory even on a single row.
    is_thin = not _is_narrow(program, context) and assumptions.at_most(
        _rows(program), policy.thinnest_product
    )
    is_small = any(
        assumptions.at_most(each, policy.shallowest_product)
        for each in (*program.product_sides, _most_keys(program, context))
    )
    # A lone product with the same keys in every row is better off in blocks of its own.
    [*others, last] = program.body
    is_only_loop = isinstance(last, Forall) and not contains(tuple(others), Forall)
    is_lone = is_only_loop and not program.has_own_keys
    # So is a deep one, whose rows' vectors would be computed again for each step of its keys.
    is_deep = not all(assumptions.at_most(each, LONGEST_SIDE) for each in program.product_sides)
    is_lone = is_lone or (is_deep and with_product_apart(loop) is not None)
    is_better_apart = (is_lone and len(program.shared_sides) == 1) or (is_deep and is_merged)
    pays = not (is_thin or is_small or is_better_apart)
    return program if context.choose("block_keys", program.loop.span, SWITCH, pays) else None


def choose_sizes(program: RowProgram, context: Scheduling) -> Sizes:
    assumptions, policy, span = context.assumptions, context.policy, program.loop.span
    rows, keys = _gpu_sizes(program, context) if context.target.is_gpu else policy.cpu_row_block
    heights = [rows >> halvings for halvings in (3, 2, 1, 0) if rows >> halvings >= FRAGMENT_ROWS]
    rows = assumptions.magnitude(_rows(program), heights) or rows
    while rows > heights[-1] // 2 and assumptions.at_most(
        _blocks(program, rows), policy.busy_blocks // 2
    ):
        rows //= 2
    widths = powers_of_two(FRAGMENT_ROWS, LONGEST_SIDE)
    keys = min(assumptions.magnitude(_most_keys(program, context), widths[:-1]) or keys, keys)
    if context.target.is_gpu and rows == FRAGMENT_ROWS:
        keys = min(keys, policy.streamed_keys)
    return Sizes(
        context.choose("block_rows", span, heights, rows),
        context.choose("step_keys", span, widths, keys),
    )


def pieces_of(
    builder: Builder, program: RowProgram, sizes: Sizes, context: Scheduling
) -> Poly | None:
    """How many pieces each block's keys are split into, if they are."""
    assumptions, policy, loop = context.assumptions, context.policy, program.loop
    local = {*loop.indices, *defined_in(loop.body)}
    if len(program.passes) > 1 or any(not local.isdisjoint(n.values()) for n in program.widths):
        return None
    blocks, keys = _blocks(program, sizes.rows), _most_keys(program, context)
    # A multiprocessor holds several blocks of one warp.
    busy = policy.busy_blocks * (4 if context.target.is_gpu and sizes.rows == FRAGMENT_ROWS else 1)
    least = policy.least_steps * sizes.keys
    is_idle = assumptions.at_most(blocks, busy - 1) and assumptions.exceeds(keys, 2 * least - 1)
    if not context.choose("split_keys", loop.span, SWITCH, is_idle):
        return None
    wanted = Poly.of(2 * busy) // greater(builder, blocks, 1)
    return greater(builder, lesser(builder, wanted, keys // (least if is_idle else sizes.keys)), 1)


def pairs_blocks(program: RowProgram, sizes: Sizes, context: Scheduling) -> bool:
    """If later rows have more keys, every pair has about as many, and any order is a fair one."""
    if not (context.target.is_gpu and program.has_own_keys):
        return False
    assumptions, policy = context.assumptions, context.policy
    is_many = assumptions.exceeds(_blocks(program, sizes.rows), 2 * policy.busy_blocks)
    # The start of a longer group hardly counts, and the hardware deals those out more evenly.
    is_short = assumptions.at_most(_most_keys(program, context), policy.paired_steps * sizes.keys)
    pays = is_many and is_short
    return context.choose("pair_blocks", program.loop.span, SWITCH, pays, regroups=False)


def _gpu_sizes(program: RowProgram, context: Scheduling) -> Sizes:
    """A row's totals, of all its products together, must fit its threads' registers."""
    side = context.policy.gpu_block_side
    if not _is_narrow(program, context):
        return Sizes(side // 2, side // 4)
    mixed = sum(side_bound(each, context.assumptions) or 0 for each in program.widths)
    if not context.target.has_warpgroups:
        # With fewer keys, a warp can take twice the rows.
        return Sizes(side, side // (4 if mixed == side else 2))
    room = LONGEST_SIDE - mixed
    # With one score and nothing else, the block is that of a plain product.
    fitting = [n for n in (side, 2 * side) if n * max(len(program.scores), 1) <= room]
    return Sizes(side, max(fitting, default=side // 2))


def _fits(program: RowProgram, context: Scheduling) -> bool:
    return all(side_bound(each, context.assumptions) for each in program.widths)


def _is_narrow(program: RowProgram, context: Scheduling) -> bool:
    """Whether tensor cores would take all its products, at their full speed."""
    pairs = [(each.own.value.elem, each.shared.value.elem) for each in program.scores.values()]
    pairs += [(s.mixture.elem, s.mixture.shared.value.elem) for s in program.sinks if s.mixture]
    found = (tensor_core_operand(left, right, context.target) for left, right in pairs)
    return all(elem and elem.size <= 2 for elem in found)


def _rows(program: RowProgram) -> Poly:
    return program.loop.extents[program.axis]


def _blocks(program: RowProgram, rows: int) -> Poly:
    extents = enumerate(program.loop.extents)
    return product(n.ceil_div(rows) if axis == program.axis else n for axis, n in extents)


def _most_keys(program: RowProgram, context: Scheduling) -> Poly:
    """As far as the host can tell. If rows differ, as many as a shared tensor has room for."""
    if context.assumptions.is_known(program.keys):
        return program.keys
    key, side = program.shared_sides[0]
    return product(
        extent
        for load in find(side.body, Load)[-1:]
        for extent, subscript in zip(load.buffer.shape, load.index, strict=True)
        if depends_on(side.body, subscript.values(), key)
    )
