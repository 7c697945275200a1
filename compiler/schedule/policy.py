"""The numbers behind the scheduler's default choices. They bear on speed, never on meaning."""

from __future__ import annotations

from dataclasses import dataclass

from klc.compiler.abi.targets import Target


@dataclass(frozen=True)
class _PerDevice:
    """An entry of the policy that reads as one number on a CPU, and as another on a GPU."""

    cpu: int
    gpu: int

    def __get__(self, policy: Policy, owner: type[Policy]) -> int:
        return self.gpu if policy.target.is_gpu else self.cpu


@dataclass(frozen=True)
class Policy:
    """Costs are in the units of `passes.cost`, and lengths in iterations."""

    target: Target

    # Who runs a loop

    short_loop = 8
    """A loop no longer than this is not worth spreading over lanes."""
    short_loop_in_group = _PerDevice(cpu=8, gpu=256)
    """Nor is this inside a group, whose threads would wait for each other after each one."""
    tiny_axis = 3
    """A last axis this short would waste most of a vector."""
    few_iterations = _PerDevice(cpu=64, gpu=64 * 1024)
    """Too few to keep a device's lanes busy."""
    few_iterations_in_group = 64
    """The same for a group's lanes."""
    group_tile = 256
    """A loop with a larger tile goes to groups: one for each lane would not stay in cache."""
    gather_cost = 2
    scatter_cost = 3
    """The prices by which an axis is chosen for lanes. A shuffle costs 1."""
    tuple_combining_cost = 3
    """Of combining a short row's tuples across lanes, as `argmax` must."""
    cheap_prelude = 8
    """Scalars up to this cost are computed in each iteration, so that a nest can be one loop."""
    few_lanes = _PerDevice(cpu=8, gpu=512)
    long_inner_loop = 4096
    """`few_lanes`, each with a longer loop than this, would leave the device idle."""
    few_rows = 8
    long_row = _PerDevice(cpu=1 << 18, gpu=1 << 21)
    """`few_rows` this long are better taken in turn by the whole device."""
    few_long_lanes = 1 << 16
    """So few long iterations need a thread each to fill a GPU."""

    # Chunks

    task_cost = 1 << 18
    """The work of one CPU task: enough to hide handing it out."""
    task_parts = 8
    """A task shrinks by up to so many times, if some threads would otherwise have none."""
    largest_cpu_chunk = 1 << 15
    """However cheap the body, so that a long loop still has tasks for every thread."""
    chunk_parts = 4
    """Chunks that leave no partial results are so many times smaller, and a task takes several."""
    short_row = 512
    """A CPU takes such rows whole, and would notice a division or a slow edge in each."""
    block_threads = 256
    """The usual size of a GPU block."""
    reduction_steps = 16
    """How many vectors of a reduction a GPU thread takes."""
    halo_rows = 8
    """A block takes this many rows of a stencil, so that its first-level cache serves them."""
    uneven_columns = 8
    """A warp waits for its slowest thread, and those of a compact chunk tend to agree."""
    slanted_columns = 32
    """Lanes that cross the rows of what they read, as in a rotation, share lines in a square."""
    uneven_steps = 2
    """A thread takes several iterations of a column, and works out what they share just once."""
    gpu_scan_bytes = 16 * 1024
    """A block holds its chunk of a scan while it waits for the earlier totals."""
    scan_radix = _PerDevice(cpu=32, gpu=128)
    """How many chunks of a scan form a band."""
    scan_lag = 3
    """The latest bands are read chunk by chunk, since their own totals come a round trip later."""

    tries_between_polls = 256
    """A group that waits for a total asks so often before it asks whether its sender failed."""

    # Small tensors in a lane

    fixed_extent = 32
    """A dimension up to this, which bounds an inner loop, is compiled as a constant."""
    fixed_last_axis = 4
    """So is one up to this that is the long loop's own last axis, as channels are."""
    many_iterations = 4096
    """With more of them around it, code for just one size repays its compilation."""
    many_trips = 1 << 18
    """It does so too with more trips of a serial loop, over all those iterations."""
    small_tensor = 64
    """The most elements of one tensor that a lane keeps in registers."""
    selected_elements = 8
    """A subscript that data picks among so few elements becomes a chain of selects."""
    straight_operations = 3000
    """The most that a lane's body may grow to, for its subscripts to become constants."""
    shuffled_stride = 4
    """Lanes up to so many elements apart are shuffled, which is cheaper than a gather."""
    thread_bytes = 64
    """The most that a GPU thread loads, if it takes several iterations that are not adjacent."""
    record_bytes = _PerDevice(cpu=64, gpu=32)
    longest_record = 16
    """How much a lane takes at once, in bytes and in elements, as it walks a long row."""
    unrolled_walk = 768
    """The most that the body of such a walk may cost, once it is unrolled."""
    many_gathers = 4
    """With so many, a CPU's registers are full of addresses, and a wider vector would spill."""
    work_per_gather = 10
    """With less in a loop of uneven length, a CPU does better one iteration at a time."""
    short_gathered_row = 16
    """So it does in rows of up to this length, unless it has mask registers for their tails."""

    # Reuse in all-pairs work

    jammed_axis = 8
    """The most iterations that run side by side, if they share the work of an inner loop."""
    least_common_work = 8
    """They do if what they share is at least one part in so many of the rest."""
    jammed_operations = 512
    """The most in one trip of that loop."""
    fewest_jammed_iterations = _PerDevice(cpu=256, gpu=1 << 13)
    """So many must be left, to keep the device busy."""
    thread_total_bytes = 128
    """What a GPU thread carries through an inner loop. A long sum needs three times as much."""
    wide_columns = 24
    """A longer last axis is all the columns of a convolution's product. The rest are its batch."""
    transposed_reuse = 15
    shortest_transposed_row = 31
    """An operand is stored transposed if it is read more often, and gives longer rows of lanes."""
    transposed_bytes = 1 << 30
    """A larger copy might take memory that the caller needs."""

    # Reductions down columns, and into tensors

    column_splits = 3
    """How often the partial results may be split again."""
    short_column = 64
    """A reduction this short is not split, and a row this short is not read in bands."""
    busy_lanes = _PerDevice(cpu=1 << 12, gpu=1 << 19)
    """How many lanes keep the device busy."""
    cached_column = 512
    """A lane makes several passes down a column this short, since the cache then holds it."""
    reused_pieces = 4
    """All-pairs work takes so many times more pieces, since a thread will run several at once."""
    shortest_piece = 16
    """Of a split reduction or scan. Each leaves a partial result, to be written and read back."""
    short_scan = 128
    """A scan down columns no longer than this does not repay a second pass."""
    scan_pieces = _PerDevice(cpu=16, gpu=1 << 14)
    """A longer scan down few columns is cut into at most so many."""
    band_rows = 8
    """How many rows a CPU reads side by side: few enough streams for its prefetcher."""
    short_band = 32
    """Rows up to this length are a few vectors, so a walk down their columns is in order anyway."""
    longest_band = 2048
    """The most lanes in a band. What each carries from band to band should stay in cache."""
    banded_groups = 32
    """Bands are shorter than the longest if there would be fewer groups than this."""
    tensor_copies = _PerDevice(cpu=64, gpu=512)
    """How many private copies of a large tensor keep the device busy."""
    copied_elements = _PerDevice(cpu=1 << 12, gpu=1 << 19)
    """A small tensor gets more copies, up to this many elements in all."""

    # Private copies of atomic tensors

    atomic_copy_bytes = 32 * 1024
    """Of all a group's copies together, so that they fit shared memory or the nearest cache."""
    updates_per_element = 64
    """A copy must be cleared and folded back, so it pays only if it is updated this often."""
    atomic_ways = _PerDevice(cpu=4, gpu=1)
    """On a CPU neighbouring iterations use different copies, so equal ones need not queue."""
    atomic_chunks = 16
    """A group with a copy takes at least this many of the usual chunks."""

    # Staging a transposition

    staged_bytes = 32 * 1024
    """Of all the tiles. One takes at most half."""
    small_transposition = _PerDevice(cpu=0, gpu=512)
    """A matrix no larger would leave most of a block idle, and its gathers hit the cache."""
    staged_loads = 4
    """The most that get a tile each."""

    # Staging the terms of a serial loop

    staged_terms = 4
    """The most values that a trip may pass from its terms to its chain."""
    terms_over_chain = _PerDevice(cpu=6, gpu=1)
    """How much more they must cost than it. A core hides cheap terms in the chain's latency."""
    starved_lanes = 4096
    """So few lanes cannot have enough loads in flight, so even cheap terms are staged."""
    staged_trips = 512
    """In each stretch of a group's own loop."""
    staged_rows = 32
    staged_term_bytes = 32 * 1024
    """A GPU's group takes so many iterations, and as many trips as fit this much shared memory."""

    # Widths and unrolling

    quick_body = 40
    """A costlier body has long chains of operations, and needs more vectors to fill their gaps."""
    many_streams = 10
    """A body that moves more vectors than this has no registers for four copies of itself."""
    mostly_atomic = 16
    """Atomics go lane by lane, so a body of fewer operations around one is not vectorised."""
    strided_width = 8
    """The loads in flight for a GPU thread that has none to widen."""
    many_rows = 16
    """A GPU thread that touches more rows has enough in flight with one word of each."""
    narrow_store = 2
    """Elements up to this size are stored in whole vectors, even if few have changed."""
    edge_width = 4
    """Where taps wrap, a GPU thread gathers so many at a time. More would cost it registers."""
    many_tests = 4
    """A CPU would branch around so many taps, and spill all of them before it used the first."""
    widest_edge = 64
    """A subscript that leaves its row by more has a seam, and no side that lanes usually take."""
    seam_spacing = 2
    """If quotients change within so many vectors, most vectors straddle a seam."""
    many_fields = 32
    """A GPU thread that moves more fields of records has no registers for the widest vectors."""
    lane_tile_bytes = 128 * 1024
    """Of all the lanes of one vector."""
    bulky_body = 1500
    """With more operations than this, each further copy of a body would slow compiling badly."""
    simd_operations = _PerDevice(cpu=16384, gpu=2048)
    """Operations times lanes. Past this, `simd` takes its neighbours in several vectors."""
    cheap_serial_body = 24
    """The most that one trip of a lane's own loop may cost, for it to count as cheap."""
    serial_unroll = 8
    """A cheap serial reduction is unrolled, so that several loads are in flight at once."""
    fixed_serial_unroll = _PerDevice(cpu=8, gpu=32)
    """The same, if no iterations will be left over."""
    cheap_step = _PerDevice(cpu=8, gpu=96)
    step_unroll = _PerDevice(cpu=8, gpu=4)
    """A CPU would spend half its time counting cheap steps, and a GPU would wait for each load."""
    straight_steps = _PerDevice(cpu=4, gpu=10)
    """A row of up to so many steps runs in a straight line. A GPU's only does to hold tiles."""
    straight_rows = 4
    """So do up to this many turns of a GPU's group over its rows."""

    # Rows on a CPU

    costly_value = 8
    """A value is kept between passes over a row if this long a chain of operations leads to it."""
    cached_row = 1 << 18
    """A longer row would leave the cache, so it is neither kept nor prefetched."""
    prefetched_elements = 1024
    """How far ahead short rows are asked for."""
    prefetched_groups = 16
    """A task takes up to so many rows, since it can only prefetch its own."""
    prefetched_rows = 16
    """How far down an operand its packing looks ahead."""
    tasks_per_thread = 4
    """Prefetching wants long tasks, but sharing out the work wants several for each thread."""
    streamed_bytes = 24 << 20
    """A larger output will have left the caches before anyone reads it, so it bypasses them."""
    streamed_bytes_if_reread = 96 << 20
    """The kernel itself reads it sooner, and a server's last cache may well hold it until then."""
    peeled_bytes = 1024
    """A longer row is worth peeling to alignment."""
    stack_bytes = 64 * 1024
    """The tiles that a task keeps on its stack, which may be the caller's, and small."""

    # Rows on a GPU

    held_bytes = 160
    held_bytes_in_cluster = 256
    """How much of its rows a thread holds in registers. A cluster's exchanges are slow."""
    held_bytes_if_busy = 512
    """With less of several rows, it would spend its time on `many_reductions`."""
    carried_bytes = 320
    """And in a block that reduces row after row, where more threads would mean longer waits."""
    cluster_block_threads = 128
    """Small blocks let many rows, in different phases, run together."""
    shared_block_threads = 128
    """The size of a block whose groups are no larger than a warp."""
    least_registers = 64
    """What each thread is left, however many blocks share a multiprocessor."""
    many_reductions = 3
    least_registers_if_busy = 80
    """With so many a thread needs more registers, and a block is not split unless it must be."""
    many_phases = 5
    """A block with so many loops in each trip of another gets only the least."""
    many_carried_registers = 32
    least_registers_if_carrying = 128
    """Beside so many totals, a loop over rows that never waits keeps several steps in flight."""
    heavy_stream = 150
    """A costlier loop that only streams is held to the least registers. `ptxas` would take more."""
    working_registers = 16
    roomy_registers = 28
    """What a thread needs beside its tiles, and what it would like."""
    few_groups = 64
    """So few groups cannot fill the device unless each is as large as it can be."""
    cluster_row = 1 << 19
    """A block would take so long over a row of this length that the last ones would run alone."""
    slight_share = 8
    """A loop with so many times less work than another has no say in the number of threads."""
    busy_threads = 1 << 18
    """Groups that stream through long rows grow until so many threads are under way."""
    uneven_share = 4
    """The iterations for each thread, in a typical row whose length follows data."""
    local_copy = 8192
    """The longest private copy of a tensor that a group keeps in registers."""
    edge_vectors = 128
    """In a padded row of no more, so many warps meet an edge that an interior gains nothing."""
    narrow_row = 1024
    """An unaligned row up to this long is held in the vectors that are aligned, however narrow."""
    sector_bytes = 32
    """The least that a GPU reads from memory at once."""
    least_share = 3
    """A group grows until it reads whole sectors, if each thread keeps more elements than this."""
    peeled_vectors = 64
    """A row of more vectors than this is worth peeling to alignment."""
    exchange_bytes = 8 * 1024
    """The shared memory that tiles leave for reductions."""
    early_bytes = 64
    """What a thread reads ahead. More would cost registers, and memory is busy enough by then."""
    scratch_bytes = 1 << 28
    """Fewer groups run at once rather than take more than this for their tiles."""
    unmeasured_bytes = _PerDevice(cpu=1 << 24, gpu=1 << 28)
    """If data could make a tile larger, it is measured first. The host waits for a GPU's answer."""

    # Matrix products

    smallest_product = 128
    shallowest_product = 7
    """With no more totals than the first, or depth than the second, a product is not blocked."""
    thinnest_product = 3
    """Nor is one with so few rows or columns, unless it goes to tensor cores."""
    fused_side = 15
    """One with a side this short stays in the loop over its rows, which has other work."""
    busy_blocks = _PerDevice(cpu=32, gpu=128)
    """With fewer blocks of totals, a product takes smaller ones, and then splits its depth."""
    shallowest_piece = 512
    """Of that depth. Each piece's totals go through scratch."""
    computing_blocks = 4
    """Threads that compute an operand wait for its loads, so a multiprocessor wants more blocks."""
    ragged_groups = 4096
    """Share products whose sizes come from data. Each costs a load, even if it gets no block."""
    cpu_block = (768, 256)
    """The most rows and columns. Only the left operand's packing hides behind the products."""
    least_cpu_block = 96
    least_part = (48, 64)
    """The same for a block that shrinks to keep threads busy, and for a part of the last ones."""
    crosswise_strip = 4
    """The patches in a strip of a left operand that lies along its rows: enough for whole lines."""
    cpu_depth_bytes = 1024
    """So that a strip of the left operand stays in the first-level cache."""
    cpu_patch_rows = 12
    """The most, however many vector registers there are."""
    cpu_few_rows = 64
    """So few rows do not repay transposing the right operand, so the sides are swapped."""
    gpu_block_side = 128
    """The usual rows and columns of a block."""
    total_bytes = 512
    """The registers that a GPU thread spends on totals."""
    unpacked_blocks = 2
    """An operand that cannot be copied is stored first if the other spans more blocks than this."""
    block_band = 16
    """Blocks go down a band of so many rows of blocks, so that both operands stay in cache."""
    most_stages = 6
    """The copies of each operand in flight, for a block that only multiplies."""
    product_spare_bytes = 2048
    """The shared memory that operands leave, for barriers and an epilogue's reductions."""
    epilogue_per_step = 2
    """With a costlier one for each step of the depth, two small blocks hide each other's."""
    bulky_epilogue = 100
    """With more operations, it runs in a launch of its own rather than once for each register."""

    straight_fill_rows = 16
    """A thread that computes more rows of an operand than this takes them in a loop."""
    overlapped_columns = 384
    """A warpgroup has registers for so many columns of totals."""
    narrow_tile = 160
    """With no more columns in all its products, a warp has registers for twice the rows."""
    smallest_tile_product = 2047
    """A product in a group is left to loops unless it has more multiplications than this."""

    # Blocks of rows

    cpu_row_block = (192, 128)
    """Rows and keys. A step's tiles fit the second-level cache, and many rows share its packing."""
    streamed_keys = 32
    """A step of a block with a single warp, so that several such fit in shared memory."""
    least_steps = 4
    """Of a piece of the keys."""
    paired_steps = 16
    """Blocks of rows with no more steps than this go in pairs, an early one with a late one."""

    # Interruption

    brief_work = 1 << 24
    """A nest of loops with at most this many iterations ends soon enough by itself."""
