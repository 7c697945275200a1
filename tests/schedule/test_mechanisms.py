"""Each mechanism that makes a kernel fast shows in its choices or its plan. Nothing is timed."""

import numpy as np
import pytest
from schedule.examples import (
    AVX2,
    AVX512,
    GPU,
    SUITE,
    chosen,
    example,
    packed_slots,
    planned,
    preferring,
    scheduled,
    spaces,
)

import klc
from klc.compiler import pipeline
from klc.compiler.lane import ops as lane
from klc.compiler.schedule.policy import Policy
from klc.lang.elements import Elem
from klc.lang.formula import evaluate
from klc.lang.ir.ops import Compute, For, If, Opcode
from klc.lang.ir.traverse import find, walk


def accesses(launch, kind, name):
    ops = find(launch.body, kind)
    return [
        op
        for op in ops
        if isinstance(op.place.memory, lane.Global) and op.place.memory.name == name
    ]


@pytest.mark.parametrize(("arch", "lanes"), [(GPU, 4), (AVX2, 16), (AVX512, 32)])
def test_a_map_is_one_launch_of_wide_accesses(arch, lanes):
    plan = planned("saxpy", arch, S=1 << 20)
    [launch] = plan.launches
    interior = accesses(launch, lane.Read, "x")[0]
    assert (interior.result.lanes, interior.mask) == (lanes, None)
    assert interior.place.stride.constant == 4
    assert arch != GPU or interior.place.align == 16
    assert not find(plan.body, lane.Reserve)


@pytest.mark.parametrize(("length", "threads"), [(64, 4), (4096, 128), (131072, 2048)])
def test_a_gpu_reads_a_row_once_and_takes_each_exponential_once(length, threads):
    plan = planned("softmax", GPU, Elem.BF16, B=4096, N=length)
    [launch] = plan.launches
    reads, writes = accesses(launch, lane.Read, "x"), accesses(launch, lane.Write, "y")
    assert len(reads) == len(writes) == length // threads // 8
    assert not find(launch.body, For)
    assert spaces(scheduled("softmax", GPU, Elem.BF16, B=4096, N=length))["kept"] == "registers"
    assert (launch.cluster > 1) == (length > 4096)


def test_short_rows_share_a_warp_or_a_vector():
    assert chosen(scheduled("softmax", GPU, Elem.BF16, B=4096, N=64), "groups") == [32]
    assert chosen(scheduled("softmax", AVX2, B=4096, N=3), "mapping") == ["lanes"]


def test_a_cpu_takes_a_short_row_in_a_straight_line():
    [launch] = planned("softmax", AVX512, B=4096, N=64).launches
    assert [loop.index.name for loop in find(launch.body, For)] == ["group"]


def test_odd_rows_peel_to_alignment():
    [launch] = planned("softmax", GPU, Elem.BF16, B=4096, N=4099).launches
    assert {read.place.align for read in accesses(launch, lane.Read, "x")} == {16}


def test_rows_of_any_length_stream():
    assert not spaces(scheduled("softmax", "sm_80", B=4096, N=1 << 20))
    assert not find(planned("softmax", "sm_80", B=4096, N=1 << 20).body, lane.Reserve)


def test_a_row_that_a_cluster_cannot_hold_takes_turns_in_one_block():
    [layout] = scheduled("softmax", GPU, Elem.F64, B=4096, N=200_000).layouts.values()
    assert layout.workers.cluster == 1
    assert layout.workers.scratch_bytes is not None


def test_each_gpu_runs_as_many_turns_at_once_as_it_has_room_for():
    def constants(arch):
        ops = find(planned("softmax", arch, Elem.F64, B=4096, N=40_000).body, Compute)
        return [arg.constant for op in ops for arg in op.args]

    assert constants("sm_80") != constants("sm_86")


def test_a_few_long_columns_are_not_left_to_a_few_lanes():
    source = """kernel k(x: f32[N, K]) -> (y: f32[N, K]) {
        parallel k in K { y[:, k] = x[:, k] - max(x[:, k]) - min(x[:, k]) }
    }"""
    launch = planned(source, GPU, N=100_000, K=6).launches[-1]
    assert launch.threads * launch.cluster > 1024


def test_one_long_row_takes_the_whole_device():
    for arch in GPU, AVX2:
        assert len(planned("softmax", arch, B=1, N=1 << 26).launches) > 3


@pytest.mark.parametrize("arch", [GPU, AVX2])
def test_a_transposition_goes_through_a_tile(arch):
    [launch] = planned("transposed", arch, M=4096, N=4096).launches
    touched = accesses(launch, lane.Read, "x") + accesses(launch, lane.Write, "y")
    assert {op.place.stride.constant for op in touched} == {4}


@pytest.mark.parametrize("arch", [GPU, AVX2])
def test_columns_are_summed_with_vectors_along_the_rows(arch):
    plan = planned("column_sum", arch, M=32768, N=4096)
    reads = [read for launch in plan.launches for read in accesses(launch, lane.Read, "x")]
    assert reads
    assert all(read.result.lanes > 1 and read.place.stride.constant == 4 for read in reads)


def test_a_histogram_is_counted_in_private_copies():
    counting = planned("histogram", GPU, N=1 << 28).launches[-1]
    assert any(isinstance(op.place.memory, lane.Shared) for op in find(counting.body, lane.Update))
    assert len(find(planned("histogram", AVX2, N=1 << 28).launches[-1].body, lane.Update)) == 1


@pytest.mark.parametrize("arch", [GPU, AVX2])
def test_a_long_scan_is_one_pass(arch):
    launches = planned("running_sum", arch, N=1 << 27).launches
    assert [launch.ordered for launch in launches if accesses(launch, lane.Read, "x")] == [True]


def test_large_cpu_outputs_bypass_the_caches():
    for size, hint in (1 << 24, "streaming"), (1 << 16, None):
        [launch] = planned("saxpy", AVX2, S=size).launches
        assert accesses(launch, lane.Write, "z")[0].cache == hint


def test_an_output_that_the_kernel_reads_again_stays_in_cache_for_longer():
    source = "kernel k(x: f32[N]) -> (y: f32[N], z: f32[N]) { y = x + 1; z = flip(y) }"
    for size, streams in (1 << 23, [False, True]), (1 << 25, [True, True]):
        assert chosen(scheduled(source, AVX2, N=size), "stream") == streams


def test_a_cpu_keeps_costly_values_and_prefetches_the_next_row():
    schedule = scheduled("softmax", AVX2, B=4096, N=4096)
    assert chosen(schedule, "keep_rows") == chosen(schedule, "prefetch") == [True]
    assert find(planned("softmax", AVX2, B=4096, N=4096).launches[0].body, lane.Prefetch)


def test_a_block_takes_several_rows_of_a_stencil():
    [layout] = scheduled("stencil", GPU, M=8192, N=8192).layouts.values()
    assert [loop.patch.shape[0] * loop.turns for loop in layout.loops.values()] == [8]


def test_a_gpu_compares_narrow_floats_without_widening_them():
    [launch] = planned("cross_entropy", GPU, Elem.BF16, B=4096, V=50257).launches
    maxima = [op for op in find(launch.body, Compute) if op.opcode is Opcode.MAX]
    running = [op for op in maxima if all(arg.lanes == 8 for arg in op.args)]
    assert {op.result.elem for op in running} == {Elem.BF16}


@pytest.mark.parametrize("arch", [GPU, AVX2])
def test_a_shared_divisor_is_not_divided_by_in_each_lane(arch):
    source = "kernel k(x: f32[N], d: f32) -> (y: f32[N]) requires N % 64 == 0 { y = x / d }"
    [launch] = planned(source, arch, N=1 << 20).launches
    rare = [
        op for branch in find(launch.body, If) if branch.expected is False for op in branch.then
    ]
    divisions = [op for op in find(launch.body, Compute) if op.opcode is Opcode.DIV]
    assert [op.result.lanes for op in divisions if op not in rare] == [1]


def test_padding_costs_nothing_in_the_interior():
    source = """kernel k(x: f32[N]) -> (y: f32[N]) {
        elementwise i in N { y[i] = clamped(x)[i - 1] + padded(x)[i + 1] }
    }"""
    [launch] = planned(source, AVX2, N=1 << 20).launches
    for read in accesses(launch, lane.Read, "x")[:2]:
        assert (read.mask, read.place.stride.constant) == (None, 4)


def test_only_control_flow_waits_for_a_gpu():
    header = "kernel k(x: f32[N]) -> (y: f32[N]) "
    assert not find(planned(header + "{ y = x - max(x) }", GPU, N=1 << 20).body, lane.Fetch)
    assert find(planned(header + "{ if x[0] > 0 { y += x } }", GPU, N=1 << 20).body, lane.Fetch)


def test_a_block_finds_its_row_without_dividing():
    [launch] = planned("stencil", GPU, M=8192, N=8192).launches
    divisors = [
        op.args[1]
        for op in find(launch.body, Compute)
        if op.opcode in (Opcode.FLOORDIV, Opcode.MOD)
    ]
    assert all(divisor.constant is not None for divisor in divisors)


@pytest.mark.parametrize("arch", [GPU, AVX2])
@pytest.mark.parametrize("width", [1, 2, 64])
def test_simd_is_honoured(arch, width):
    source = f"""kernel k(x: f32[N]) -> (y: f32[N]) {{
        elementwise i in N simd {width} {{ y[i] = x[i] }}
    }}"""
    [launch] = planned(source, arch, N=1000).launches
    assert {read.result.lanes for read in accesses(launch, lane.Read, "x")} == {width}


@pytest.mark.parametrize("arch", [GPU, AVX2])
def test_simd_on_a_long_body_does_not_multiply_its_code(arch, monkeypatch):
    monkeypatch.setattr(Policy, "simd_operations", 2048, raising=False)

    def size(simd):
        terms = "".join(f"s += x[(i * {k}) % N]\n" for k in range(2, 40))
        loop = f"elementwise i in N simd {simd} {{ var s = 0.0\n{terms}y[i] = s }}"
        [launch] = planned(f"kernel k(x: f32[N]) -> (y: f32[N]) {{ {loop} }}", arch, N=999).launches
        return sum(op.result.lanes for op in walk(launch.body) if isinstance(op, lane.Read))

    assert size(64) == size(16)


def test_only_long_work_polls():
    def polls(kernel, **extents):
        return any(find(each.body, lane.Poll) for each in planned(kernel, AVX2, **extents).launches)

    assert not polls("softmax", B=1 << 30, N=4096)
    nest = """kernel k(x: f32[N]) -> (y: f32[N]) {
        elementwise i in N { for j in N { for k in N { y[i] = y[i] * x[j] + x[k] } } }
    }"""
    assert not polls(nest, N=16)
    assert polls(nest, N=1 << 20)


def test_guards_hold_a_class_of_sizes():
    plan = planned("softmax", GPU, Elem.BF16, B=4096, N=4096)
    for rows, length, fits in (999, 3504, True), (4096, 8192, False), (4096, 4095, False):
        slots = packed_slots(SUITE.signatures["softmax"], Elem.BF16, {"B": rows, "N": length})
        assert all(evaluate(guard, slots) for guard in plan.needs + plan.prefers) == fits


def test_a_gpu_scan_looks_across_the_bus_only_if_a_total_may_never_come():
    header = "kernel k(x: i32[N], mut y: i64[N]) "
    scatters = "{ let at = cumsum(x)\n elementwise i in N { unordered(y)[at[i]] = i } }"
    assert not find(planned(header + scatters, GPU, N=1 << 24).launches[-1].body, lane.Poll)
    gathers = planned(header + "{ y = cumsum(x[x]) }", GPU, N=1 << 24).launches[-1]
    assert find(gathers.body, lane.Poll)


def test_a_scan_whose_terms_may_fail(device):
    kernel = klc.compile("kernel k(x: i32[N]) -> (y: i64[N]) { y = cumsum(x[x]) }").k
    x = np.random.default_rng(0).permutation(70_001).astype(np.int32)
    np.testing.assert_equal(kernel(x, device=device), x[x].cumsum())
    x[3] = -1
    with pytest.raises(klc.KernelError):
        kernel(x, device=device)


def test_a_block_takes_no_more_groups_than_have_room_for_their_tiles():
    source = """kernel k(x: f32[B, 32]) -> (y: f32[B, 32]) {
        parallel b in B {
            var tile = zeros(f32, 4096)
            elementwise i in 32 { for k in 128 { tile[32 * k + i] = exp(x[b, i] * f32(k)) } }
            elementwise i in 32 { for k in 128 { y[b, i] += tile[128 * i + k] } }
        }
    }"""
    with_warps = pipeline.schedule(*example(source, GPU, B=100_000), preferring(threads=32))
    assert spaces(with_warps) == {"tile": "shared"}


@pytest.mark.parametrize(("channels", "threads"), [(256, 1024), (4096, 256)])
def test_few_groups_grow_to_fill_a_gpu(channels, threads):
    source = "kernel k(x: f32[B, C, N]) -> (y: f32[C]) { y = sum(x, axis = (0, 2)) }"
    assert chosen(scheduled(source, GPU, B=128, C=channels, N=3136), "threads") == [threads]


@pytest.mark.parametrize(("height", "width"), [(601, 37), (20011, 5)])
@pytest.mark.devices_in_turn
def test_a_scan_down_few_columns_runs_in_pieces(device, height, width):
    source = """@associative(identity = 0)
    fn later(a: i64, b: i64) -> i64 { return a if b == 0 else b }
    kernel k(x: i64[H, W]) -> (y: i64[H, W], z: i64[H, W]) {
        y = cumsum(x, axis = 0, exclusive = true)
        z = scan(later, x, axis = 0)
    }"""
    x = np.random.default_rng(0).integers(-40, 3, (height, width)).clip(0)
    latest = np.maximum.accumulate(np.where(x != 0, np.arange(height)[:, None], 0))
    y, z = klc.compile(source).k(x, device=device)
    np.testing.assert_equal((y, z), (x.cumsum(0) - x, np.take_along_axis(x, latest, 0)))
    assert chosen(scheduled(source, GPU, H=8192, W=8192), "pieces") == [64, 1] * 2
    assert chosen(scheduled(source, GPU, H=1 << 19, W=8), "pieces")[:3] == [1 << 14, 1 << 10, 64]


def test_few_long_lanes_spread_over_the_multiprocessors():
    source = """kernel k(x: f32[N, B]) -> (y: f32[B]) {
        elementwise b in B { for n in N { y[b] = y[b] * y[b] + x[n, b] } }
    }"""
    assert chosen(scheduled(source, GPU, N=4096, B=8192), "chunk")[-1] == 64


@pytest.mark.parametrize(("length", "width", "threads"), [(50, 2, 8), (197, 1, 16), (777, 1, 32)])
def test_odd_short_rows_take_narrow_vectors_of_whole_sectors(length, width, threads):
    schedule = scheduled("softmax", GPU, Elem.BF16, B=1 << 16, N=length)
    assert (chosen(schedule, "width"), chosen(schedule, "threads")) == ([width], [threads])


LABELLED = """kernel k(x: f32[B, N], label: i64[B]) -> (y: f32[B, N]) {
    parallel b in B {
        let (row, own) = (x[b], label[b])
        assert own != -2
        let top = max(row)
        elementwise i in N { y[b, i] = row[i] - top + f32(i == own) }
    }
}"""


def test_a_check_before_the_first_pass_leaves_a_row_to_a_cluster(device):
    [layout] = scheduled(LABELLED, GPU, B=4096, N=8195).layouts.values()
    assert layout.workers.cluster > 1
    x, kernel = np.zeros((5, 8195), np.float32), klc.compile(LABELLED).k
    labels = np.array([0, 8194, 77, 2**32 + 3, -(2**63)])
    np.testing.assert_array_equal(kernel(x, labels, device=device), labels[:, None] == range(8195))
    with pytest.raises(klc.KernelError):
        kernel(x, labels - 2, device=device)
        klc.synchronize()


@pytest.mark.huge
def test_a_bulky_branch_on_a_size_is_left_out_where_it_is_not_taken():
    source = "kernel k(x: f32[M, N]) -> (y: f32[M, N]) { y = sort(x) }"
    short, long = (scheduled(source, GPU, M=100, N=length) for length in (1000, 10_000))
    assert len(short.layouts) == 2
    assert "tile" not in spaces(long)


def test_the_table_of_a_rare_branch_does_not_narrow_the_vector():
    source = "kernel k(x: f32[N]) -> (y: f32[N]) { y = sin(x) }"
    assert chosen(scheduled(source, AVX2, N=1 << 20), "width") == [16]


@pytest.mark.parametrize(
    ("arch", "length", "peels"),
    [(AVX512, 1 << 16, True), (AVX512, 200, False), (AVX2, 1 << 16, False)],
)
def test_avx512_aligns_the_stores_of_a_long_quick_loop(arch, length, peels):
    source = "kernel k(x: f32[M, N], mut y: f32[M, N]) { y[:, 1:] = x[:, :-1] }"
    assert chosen(scheduled(source, arch, M=16, N=length), "peel") == [peels]


TRIANGLE = """kernel k(x: f32[N, N]) -> (y: f32[N, N]) {
    parallel i in N { y[i, : i + 1] = x[i, : i + 1] - max(x[i, : i + 1]) }
}"""


def test_a_triangular_row_stays_in_registers(device):
    assert spaces(scheduled(TRIANGLE, GPU, N=1024)) == {"x": "registers"}
    x = np.random.default_rng(0).standard_normal((131, 131)).astype("f4")
    tops = np.where(np.tri(131, dtype=bool), x, -np.inf).max(1, keepdims=True)
    np.testing.assert_array_equal(klc.compile(TRIANGLE).k(x, device=device), np.tril(x - tops))


def test_the_host_waits_once_for_extents_that_follow_from_one_value():
    source = """kernel k(shift: i64[S], mut x: f32[N]) {
        for s in S { x[shift[s] :] += x[: N - shift[s]] }
    }"""
    fetches = find(planned(source, GPU, S=9, N=1 << 20).body, lane.Fetch)
    assert len(fetches) == 1


@pytest.mark.parametrize("sign", [1, -1])
def test_division_by_data_on_either_side_of_32_bits(device, sign):
    source = """kernel k(a: i64[N], b: i64[N]) -> (q: i64[N], r: i64[N]) {
        elementwise i in N simd 1 { (q[i], r[i]) = (a[i] // b[i], a[i] % b[i]) }
    }"""
    edges = [1, 7, 2**31 - 1, 2**31, 2**32 + 5, 2**62]
    a, b = (each.ravel() for each in np.meshgrid(sign * np.array([0, *edges]), [-3, *edges]))
    np.testing.assert_array_equal(klc.compile(source).k(a, b, device=device), np.divmod(a, b))


SERIAL_SUMS = """kernel k(a: f32[M, N], x: f32[N]) -> (y: f32[M], at: i64[M]) requires N > 0 {
    elementwise i in M {
        let scale = f32(i % 3)
        var (total, best, place) = (a[i, 0], 0.0, -1)
        for j in N {
            let term = a[i, j] * x[j] * scale + a[i, j] * a[i, j] * (x[j] + 2) * (x[j] - 3)
            total += term
            if term > best { (best, place) = (term, j) }
        }
        (y[i], at[i]) = (total * scale, place)
    }
}"""


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_few_long_serial_sums_keep_their_order(device, order):
    rng = np.random.default_rng(0)
    a, x = rng.standard_normal((37, 531), "f4").copy(order), rng.standard_normal(531, "f4")
    scale = (np.arange(37) % 3).astype("f4")
    terms = a * x * scale[:, None] + a * a * (x + 2) * (x - 3)
    totals = np.cumsum(np.column_stack([a[:, 0], terms]), axis=1)[:, -1]
    y, at = klc.compile(SERIAL_SUMS).k(a, x, device=device)
    np.testing.assert_array_equal(y, totals * scale)
    np.testing.assert_array_equal(at, terms.argmax(1))


@pytest.mark.parametrize(("rows", "is_staged"), [(37, True), (1 << 20, False)])
def test_a_group_shares_the_terms_of_a_few_serial_loops(rows, is_staged):
    assert chosen(scheduled(SERIAL_SUMS, GPU, M=rows, N=531), "stage_terms") == [is_staged]


def test_a_slight_loop_with_planes_still_gets_its_warp():
    source = """kernel k(x: f32[M, 16]) -> (y: f32[M, 16], z: i32[M, 2]) {
        parallel i in M {
            y[i] = exp(sin(x[i]))
            elementwise j in 2 { z[i, j] = plane_sum(i32(j)) }
        }
    }"""
    assert chosen(scheduled(source, GPU, M=20000), "threads") == [32]


@pytest.mark.parametrize(
    ("body", "is_together"),
    [("y[i] = sum(x[i])", True), ("if x[i, 0] > 0 { y[i] = sum(x[i]) }", False)],
)
def test_groups_that_take_one_path_shuffle_as_a_whole_warp(body, is_together, device):
    source = f"kernel k(x: f32[M, N]) -> (y: f32[M]) {{ parallel i in M {{ {body} }} }}"
    shuffles = find(planned(source, GPU, M=999, N=40).launches[-1].body, lane.Shuffle)
    assert {op.members.constant is not None for op in shuffles} == {is_together}
    x = np.random.default_rng(0).integers(-9, 9, (37, 40)).astype("f4")
    expected = x.sum(1) * (is_together | (x[:, 0] > 0))
    np.testing.assert_array_equal(klc.compile(source).k(x, device=device), expected)


@pytest.mark.parametrize(
    "source",
    [
        """kernel k(x: f32[M, N, N]) -> (y: f32[M, 7]) {
            elementwise (b, i) in y.shape {
                let (first, last) = (i * N // 7, cdiv((i + 1) * N, 7))
                y[b, i] = mean(x[b, first:last, first:last])
            }
        }""",
        """kernel k(x: f32[M, N]) -> (y: atomic[i32][N]) {
            elementwise b in M { y[argmax(x[b])] += 1 }
        }""",
    ],
    ids=["windows of many sizes", "counts of short rows"],
)
def test_small_reductions_that_stay_in_lanes(source):
    assert chosen(scheduled(source, GPU, M=1 << 20, N=30), "mapping") == ["lanes"]


def test_a_block_takes_a_square_if_its_lanes_cross_the_rows_that_they_read():
    source = """kernel k(x: f32[M, M], slope: f32) -> (y: f32[M, M]) {
        elementwise (i, j) in y.shape { y[i, j] = padded(x)[i64(i + slope * j), j] }
    }"""
    assert chosen(scheduled(source, GPU, M=4096), "chunk_columns") == [Policy.slanted_columns]


SPARSE = """kernel k(start: i32[M + 1], column: i32[Z], x: f32[N]) -> (y: f32[M]) {
    parallel i in M { y[i] = sum(x[column[start[i] : start[i + 1]]]) }
}"""


@pytest.mark.parametrize(
    ("arch", "length", "is_scalar"), [(AVX2, 8, True), (AVX2, 64, False), (AVX512, 8, False)]
)
def test_avx2_gathers_short_rows_one_element_at_a_time(arch, length, is_scalar):
    schedule = scheduled(SPARSE, arch, M=10_000, Z=10_000 * length, N=1000)
    assert (chosen(schedule, "width") == [1]) == is_scalar
    assert chosen(schedule, "unroll") == [1]


@pytest.mark.parametrize(("steps", "is_fixed"), [(1000, True), (100, False)])
def test_a_long_serial_loop_repays_code_for_one_small_size(steps, is_fixed):
    source = """kernel k(x: f32[B, L, S]) -> (y: f32[B, S]) {
        parallel b in B { for t in L { y[b] = x[b, t] + max(y[b]) } }
    }"""
    assert chosen(scheduled(source, GPU, B=1000, L=steps, S=20), "fix_extents") == [is_fixed]
