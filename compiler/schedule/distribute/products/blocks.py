"""Chooses what multiplies a product, and the size of its blocks."""

from __future__ import annotations

from dataclasses import dataclass, replace

from klc.compiler.abi.targets import WARP, WARPGROUP, Target
from klc.compiler.lane.matrices import DEPTH_BYTES, MATRIX_INSTRUCTIONS, PANEL_BYTES
from klc.compiler.passes.cost import cost
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.products.nests import ProductNest
from klc.compiler.schedule.extents import powers_of_two
from klc.compiler.schedule.ops import LEAST_STAGES, ProductUnit, must_promote
from klc.lang.elements import Elem
from klc.lang.ir.ops import If, Load
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.traverse import contains, find
from klc.lang.source import Span

_WIDENED = {Elem.F8E4M3: Elem.F16, Elem.F8E5M2: Elem.F16}
"""Unless a whole product goes to warpgroups, these are multiplied in a type that holds them."""
_LEAST_SIDE = {"fma": 16, "mma": 16, "wgmma": 64}
_UNIT_NAMES = {"fma": "multiply-adds", "mma": "tensor cores (mma)", "wgmma": "tensor cores (wgmma)"}


@dataclass(frozen=True)
class Blocking:
    unit: ProductUnit
    operand: Elem
    """Of the tiles that are multiplied."""
    rows: int
    columns: int
    depth: int
    patch: tuple[int, int]
    """The rows and columns of totals that one `unit` holds in registers."""
    strip: int | None = None
    """If set, the left operand's tile has only so many rows, and is filled again for each strip."""

    def count(self, nest: ProductNest) -> Poly:
        """How many blocks of totals cover `nest`."""
        rows, columns, _ = nest.shape
        batch = product(nest.extents(nest.batch)) * nest.repeats
        return batch * rows.ceil_div(self.rows) * columns.ceil_div(self.columns)


def choose_blocking(
    nest: ProductNest, context: Scheduling, waits_safely: bool = True
) -> Blocking | None:
    """None if the product is better left as loops.

    `waits_safely` is false if a thread could fail while its warpgroup waits for it.
    """
    span, narrow = nest.loop.span, tensor_core_operand(*nest.contractions[0].elems, context.target)
    if not context.choose("block", span, SWITCH, _is_worth_blocking(nest, narrow, context)):
        return None
    [total] = nest.contractions[0].update.operator.elems
    if not context.target.is_gpu:
        return _for_cpu(nest, total, context)
    units: list[ProductUnit] = ["fma"]
    if narrow is not None:
        has_warpgroups = context.target.has_warpgroups and waits_safely and narrow.size < 8
        units += ["mma", "wgmma"] if has_warpgroups else ["mma"]
    least = _LEAST_SIDE["wgmma"] // 2
    is_thin = "wgmma" in units and any(
        context.assumptions.at_most(n, least) for n in nest.shape[:2]
    )
    unit = context.choose("unit", span, units, "mma" if is_thin else units[-1])
    left, right = nest.contractions[0].elems
    narrow = left if unit == "wgmma" and left is right else narrow
    return _for_gpu(nest, unit, narrow if narrow and unit != "fma" else total, context)


def oriented_for_target(nest: ProductNest, context: Scheduling) -> ProductNest:
    """A CPU transposes a right operand that lies along the depth, which only many rows repay."""
    right, across = nest.contractions[0].right, nest.loop.indices[nest.columns[-1]]
    loads = find(right.body, Load)
    if context.target.is_gpu or any(context.geometry.is_adjacent(op, across) for op in loads):
        return nest
    at_most, few = context.assumptions.at_most, context.policy.cpu_few_rows
    pays = at_most(nest.shape[0], few) and not at_most(nest.shape[1], few)
    return nest.transposed if context.choose("swap_sides", nest.loop.span, SWITCH, pays) else nest


def describe(nest: ProductNest, blocking: Blocking, span: Span, context: Scheduling) -> None:
    """Notes the unit and the blocks, for `klc inspect`."""
    size = f"{blocking.rows} x {blocking.columns} x {blocking.depth}"
    context.note(span, f"product on {_UNIT_NAMES[blocking.unit]}, in blocks of {size}")
    if context.target.is_gpu and blocking.unit == "fma":
        left, right = nest.contractions[0].elems
        reason = "tensor cores need two operands of one narrow type"
        context.note(span, f"{reason}, and these are {left} and {right}")


def tensor_core_operand(left: Elem, right: Elem, target: Target) -> Elem | None:
    left, right = _WIDENED.get(left, left), _WIDENED.get(right, right)
    is_taken = left in MATRIX_INSTRUCTIONS and (left is not Elem.F64 or target.multiplies_f64)
    return left if target.is_gpu and left is right and is_taken else None


def cpu_patch(elem: Elem, context: Scheduling) -> tuple[int, int]:
    """It fills the vector registers, but for one row of the right operand and a spare."""
    target = context.target
    vectors = 2 if target.vector_bytes > 16 else 4
    height = min((target.vector_registers - vectors - 2) // vectors, context.policy.cpu_patch_rows)
    return height, vectors * target.vector_bytes // elem.size


def _is_worth_blocking(nest: ProductNest, narrow: Elem | None, context: Scheduling) -> bool:
    at_most, policy = context.assumptions.at_most, context.policy
    rows, columns, depth = nest.shape
    return not (
        at_most(rows * columns, policy.smallest_product)
        or at_most(depth, policy.shallowest_product)
        or (narrow is None and any(at_most(n, policy.thinnest_product) for n in (rows, columns)))
    )


def _for_cpu(nest: ProductNest, elem: Elem, context: Scheduling) -> Blocking:
    policy, span, (height, width) = context.policy, nest.loop.span, cpu_patch(elem, context)
    if context.assumptions.at_most(nest.shape[0], 16):
        height = height * 2 // 3
    if context.assumptions.at_most(nest.shape[1], width // 2):
        width //= 2
    row_sizes = [height * count for count in powers_of_two(1, policy.cpu_block[0] // height)]
    column_sizes = powers_of_two(width, policy.cpu_block[1])
    rows = context.assumptions.magnitude(nest.shape[0], row_sizes) or row_sizes[-1]
    columns = context.assumptions.magnitude(nest.shape[1], column_sizes) or column_sizes[-1]
    depth = policy.cpu_depth_bytes // elem.size
    blocking = Blocking("fma", elem, rows, columns, depth, (height, width))
    blocking = _shrunk_to_fill_device(blocking, nest, policy.least_cpu_block, context)
    rows = context.choose("block_rows", span, row_sizes, blocking.rows)
    strips = [size for size in row_sizes if size <= rows]
    return replace(
        blocking,
        rows=rows,
        columns=context.choose("block_columns", span, column_sizes, blocking.columns),
        depth=context.choose("block_depth", span, powers_of_two(8, 2 * depth), depth),
        strip=context.choose("strip", span, strips, _strip(nest, strips, context), regroups=False),
    )


def _strip(nest: ProductNest, legal: list[int], context: Scheduling) -> int:
    """A single patch, unless the left operand lies along the rows, and so needs whole lines."""
    loads, down = find(nest.contractions[0].left.body, Load), nest.loop.indices[nest.rows[-1]]
    is_across = any(context.geometry.is_adjacent(op, down) for op in loads)
    return min(legal[0] * (context.policy.crosswise_strip if is_across else 1), legal[-1])


def _gpu_sizes(
    nest: ProductNest, unit: ProductUnit, elem: Elem, context: Scheduling
) -> tuple[list[int], list[int], list[int]]:
    """The rows, columns and depths that a block may have."""
    least, side, panel = _LEAST_SIDE[unit], context.policy.gpu_block_side, PANEL_BYTES // elem.size
    rows = columns = powers_of_two(least, side)
    wide, depths = [*columns, 2 * side], powers_of_two(DEPTH_BYTES // elem.size, panel)
    if unit == "fma":
        return rows, columns, depths[:-1]
    if unit == "wgmma":
        # The widest block leaves no registers for a second set of totals.
        return rows, columns if must_promote(unit, elem, nest.is_fast) else wide, [panel]
    if not context.assumptions.at_most(nest.shape[0], side // 2):
        return rows, wide if elem.size <= 2 else columns, depths
    if nest.contractions[0].right.is_computed:
        # A thread that unpacks weights for itself can then load whole units of them.
        depths.append(2 * panel)
    return rows, columns, depths


def _for_gpu(nest: ProductNest, unit: ProductUnit, elem: Elem, context: Scheduling) -> Blocking:
    policy, span, magnitude = context.policy, nest.loop.span, context.assumptions.magnitude
    sizes = _gpu_sizes(nest, unit, elem, context)
    rows, columns, depth = (
        magnitude(extent, each[:-1]) or each[-1]
        for extent, each in zip(nest.shape, sizes, strict=True)
    )
    blocking = Blocking(unit, elem, rows, columns, depth, (0, 0))
    steps = cost(nest.epilogue) // policy.epilogue_per_step
    # A thread of a lone warpgroup would have too many units of a gathered operand to keep track of.
    is_crowded = rows < policy.gpu_block_side and any(
        contains(each.right.body, If) for each in nest.contractions
    )
    if columns > policy.gpu_block_side and (
        is_crowded or context.assumptions.at_most(nest.shape[2], steps * depth)
    ):
        blocking = replace(blocking, columns=policy.gpu_block_side)
    while not _fits_gpu(blocking, nest, context) and (half := _halved(blocking, sizes[0][0])):
        blocking = half
    blocking = _shrunk_to_fill_device(blocking, nest, policy.gpu_block_side // 2, context)
    # Warps want three stages, and if they are few, a second block beside theirs.
    stage = (blocking.rows + blocking.columns) * depth * elem.size
    blocks = 2 if blocking.rows == blocking.columns == policy.gpu_block_side else 1
    is_tight = 3 * stage * blocks > context.target.dynamic_shared_bytes
    if unit == "mma" and elem.size <= 2 and is_tight:
        depth //= 2
    # Any smaller block fits too.
    names, largest = ("rows", "columns", "depth"), (blocking.rows, blocking.columns, depth)
    rows, columns, depth = (
        context.choose(f"block_{name}", span, [size for size in legal if size <= most], most)
        for name, legal, most in zip(names, sizes, largest, strict=True)
    )
    height, width = _gpu_patch(unit, rows, columns)
    # A thread with more totals reads fewer operands for each.
    room = policy.total_bytes // (len(nest.contractions) * elem.size * height * width)
    if unit == "fma" and rows == columns == policy.gpu_block_side and room > 1:
        height *= 2
    return Blocking(unit, elem, rows, columns, depth, (height, width))


def _gpu_patch(unit: ProductUnit, rows: int, columns: int) -> tuple[int, int]:
    """Each takes as large and as square a share as leaves enough warps to hide latency."""
    if unit == "wgmma":
        return _LEAST_SIDE[unit], columns
    if unit == "fma":
        return max(rows // 16, 2), max(columns // 16, 2)
    if rows == 16 or (rows == 32 and columns >= 64):
        down = 1
    else:
        down = 2 if columns > 16 else min(rows // 16, 4)
    return rows // down, min(max(columns // (4 // down), 16), 64)


def threads_of(unit: ProductUnit, rows: int, columns: int, patch: tuple[int, int]) -> int:
    """How many threads of a GPU multiply a block."""
    each = {"fma": 1, "mma": WARP, "wgmma": WARPGROUP}[unit]
    return each * (rows // patch[0]) * (columns // patch[1])


def _fits_gpu(blocking: Blocking, nest: ProductNest, context: Scheduling) -> bool:
    unit, rows, columns = blocking.unit, blocking.rows, blocking.columns
    count = len(nest.contractions)
    [total] = nest.contractions[0].update.operator.elems
    threads = threads_of(unit, rows, columns, _gpu_patch(unit, rows, columns))
    stage = count * (rows + columns) * blocking.depth * blocking.operand.size
    room = context.target.dynamic_shared_bytes - context.policy.product_spare_bytes
    if unit == "wgmma" and must_promote(unit, blocking.operand, nest.is_fast):
        count *= 2
    has_registers = count * rows * columns * total.size <= threads * context.policy.total_bytes
    return has_registers and LEAST_STAGES[unit] * stage <= room


def _shrunk_to_fill_device(
    blocking: Blocking, nest: ProductNest, least: int, context: Scheduling
) -> Blocking:
    """A deep product keeps its blocks, since splitting its depth costs less than smaller ones."""
    at_most, policy = context.assumptions.at_most, context.policy
    if not at_most(nest.shape[2], policy.busy_blocks * policy.shallowest_piece):
        return blocking
    while (half := _halved(blocking, least)) and at_most(
        blocking.count(nest), policy.busy_blocks - 1
    ):
        blocking = half
    return blocking


def _halved(blocking: Blocking, least: int) -> Blocking | None:
    """With its longer side half as long, if that leaves at least `least`."""
    if max(blocking.rows, blocking.columns) < 2 * least:
        return None
    if blocking.columns >= blocking.rows:
        return replace(blocking, columns=blocking.columns // 2)
    return replace(blocking, rows=blocking.rows // 2)
