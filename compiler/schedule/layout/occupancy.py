"""How many blocks of a grid should fit on a multiprocessor, which limits their registers."""

from __future__ import annotations

from klc.compiler.abi.targets import WARP
from klc.compiler.passes.cost import cost
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.layout.families import Family
from klc.compiler.schedule.layout.layouts import Blocks, LoopLayout
from klc.compiler.schedule.loops import accesses_in, combines
from klc.compiler.schedule.ops import Grid, LaneLoop
from klc.compiler.schedule.widths import adjacent_accesses, is_bulky, shares_rows
from klc.lang.ir.ops import For, While
from klc.lang.ir.poly import product
from klc.lang.ir.traverse import contains, find


def choose_resident(
    grid: Grid,
    layouts: dict[Family, LoopLayout],
    blocks: Blocks,
    is_busy: bool,
    context: Scheduling,
) -> int:
    """`is_busy` says that the grid has many reductions."""
    target, policy = context.target, context.policy
    needed = _registers(grid, layouts, blocks, is_busy, context)
    fitting = max(target.registers // (blocks.block_threads * needed), 1) if needed else 1
    # Registers need not be spared for blocks that the grid does not have.
    few, groups = policy.computing_blocks, product(grid.extents) * blocks.cluster
    is_crowded = fitting > few and blocks.threads > WARP
    if is_crowded and context.assumptions.at_most(groups, few * policy.busy_blocks):
        fitting = few
    most = target.registers // (max(blocks.block_threads, WARP) * policy.least_registers)
    return context.choose("resident", grid.span, range(1, max(most, fitting) + 1), fitting, False)


def _registers(
    grid: Grid,
    layouts: dict[Family, LoopLayout],
    blocks: Blocks,
    is_busy: bool,
    context: Scheduling,
) -> int | None:
    """How many each thread should make do with. None leaves that to the assembler."""
    policy, loops = context.policy, find(grid.body, LaneLoop)
    held = sum(family.registers_held(layout) for family, layout in layouts.items())
    if not held:
        # Only other blocks can hide the barriers between a trip's loops.
        phases = max((len(find(each.body, LaneLoop)) for each in find(grid.body, For)), default=0)
        waits = phases >= policy.many_phases and blocks.threads >= policy.block_threads
        is_heavy = any(_is_heavy_stream(loop, context) for loop in loops)
        return policy.least_registers if waits or is_heavy else None
    # Small blocks lose little to a few more registers, and then do not spill.
    is_roomy = blocks.cluster > 1 and blocks.block_threads == policy.cluster_block_threads
    carries = any(family.carries for family in layouts)
    spare = policy.roomy_registers if is_roomy or is_busy else policy.working_registers
    least = policy.least_registers
    if is_busy and not carries:
        least = policy.least_registers_if_busy
    if carries and held >= policy.many_carried_registers and not any(map(combines, loops)):
        least = policy.least_registers_if_carrying
    return max(least, held + spare)


def _is_heavy_stream(loop: LaneLoop, context: Scheduling) -> bool:
    """Whether it does much arithmetic between a few plain loads and stores."""
    accesses, policy = accesses_in(loop.body), context.policy
    return (
        cost(loop.body) > policy.heavy_stream
        and len(adjacent_accesses(loop, context)) == len(accesses) <= policy.many_streams
        and not (contains(loop.body, For, While) or combines(loop))
        and not (is_bulky(loop, context) or shares_rows(loop, context))
    )
