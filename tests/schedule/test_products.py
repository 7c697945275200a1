"""Matrix products are right on every unit, whatever their sizes, strides and addresses.

Operands are small integers, so any order of adding gives the same bits as NumPy's `float64`.
"""

import itertools

import ml_dtypes
import numpy as np
import pytest
from backend.rig import assemble
from schedule.examples import (
    AVX2,
    GPU,
    at_random,
    chosen,
    compiled_with,
    example,
    preferring,
    request_for,
    scheduled,
)
from schedule.units import BF16, PRODUCTS, UNITS, integers, select

import klc
from klc.compiler import pipeline
from klc.compiler.abi.targets import TARGETS
from klc.compiler.schedule.ops import TileGather, TileProduct
from klc.lang.elements import Elem
from klc.lang.ir.ops import Check, For
from klc.lang.ir.traverse import find

pytestmark = pytest.mark.devices_in_turn

MATMUL = "kernel k[T: float](a: T[M, K], b: T[K, N]) -> (c: T[M, N]) { c = a @ b }"


@pytest.fixture(params=UNITS)
def device(request, monkeypatch):
    return select(request.param, monkeypatch)


@pytest.fixture(scope="module")
def kernels():
    return klc.compile(PRODUCTS)


def widest(choice):
    return max(choice.options) if choice.site.name.startswith("block_") else choice.default


def exact(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def assert_product(result, a, b):
    np.testing.assert_array_equal(
        result.astype("f8"), exact(a, b).astype(result.dtype).astype("f8")
    )


@pytest.mark.parametrize(
    ("rows", "columns", "depth"),
    [
        (33, 40, 0),
        (33, 40, 1),
        (33, 40, 7),
        (33, 40, 1001),
        (1, 136, 72),
        (136, 1, 72),
        (129, 257, 24),
    ],
)
def test_any_size(kernels, device, rows, columns, depth):
    a, b = integers((rows, depth)), integers((depth, columns))
    assert_product(kernels.matmul(a, b, device=device), a, b)


def inside_nans(x):
    """`x` as an aligned view with NaN on every side, which a product must never let in."""
    around = np.full((x.shape[0] + 16, x.shape[1] + 16), np.nan, x.dtype)
    around[8:-8, 8:-8] = x
    return around[8:-8, 8:-8]


VIEWS = {
    "transposed": lambda x: np.ascontiguousarray(x.T).T,
    "padded": inside_nans,
    "misaligned": lambda x: np.pad(x, ((0, 0), (1, 7)), constant_values=np.nan)[:, 1:-7],
    "odd pitch": lambda x: np.pad(x, ((0, 0), (0, 3)), constant_values=np.nan)[:, :-3],
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(kernels, device, view):
    a, b = VIEWS[view](integers((72, 88))), VIEWS[view](integers((88, 40)))
    assert_product(kernels.matmul(a, b, device=device), a, b)


@pytest.mark.parametrize("step", [1, 2])
def test_a_result_in_a_view_leaves_its_surroundings_alone(kernels, device, step):
    a, b = integers((70, 48)), integers((48, 56))
    around = np.full((80, 128), 7, BF16)
    inside = np.s_[2:72, 8 : 8 + 56 * step : step]
    kernels.matmul(a, b, out=around[inside], device=device)
    assert_product(around[inside], a, b)
    around[inside] = 7
    assert (around == 7).all()


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_each_type_in_a_batch(kernels, device, dtype):
    a, b = integers((3, 41, 72), dtype), integers((3, 72, 56), dtype)
    assert_product(kernels.matmul(a, b, device=device), a, b)


def test_f32_keeps_every_bit_of_its_operands(kernels, device):
    a = np.random.default_rng(0).standard_normal((40, 40)).astype(np.float32)
    np.testing.assert_array_equal(kernels.matmul(a, np.eye(40, dtype="f4"), device=device), a)


def test_integers_are_exact(kernels, device):
    x, w = (np.random.default_rng(n).integers(-128, 128, (n, 144), np.int8) for n in (70, 40))
    assert_product(kernels.integer(x, w, device=device), x, w.T)


@pytest.mark.huge
def test_operands_and_results_of_over_two_billion_elements(kernels, device):
    if device == "sim":
        pytest.skip("the simulator would take hours")
    x, w = np.zeros(((1 << 21) + 3, 1040), np.int8), integers((24, 1040), np.int8)
    x[-200:] = integers((200, 1040), np.int8)
    y = kernels.integer(x, w, device=device)
    assert_product(y[-200:], x[-200:], w.T)
    assert not y[:-200].any()

    a, b = integers((46400, 16)), integers((16, 46408))
    assert_product(kernels.matmul(a, b, device=device)[-200:], a[-200:], b)


def test_eight_bit_floats_with_scales(kernels, device):
    x, w = (integers((n, 48), ml_dtypes.float8_e4m3fn) for n in (70, 40))
    row, column = integers(70, "f4"), integers(40, "f4")
    y = kernels.scaled_f8(x, w, row, column, device=device)
    assert_product(y, x.astype("f4") * row[:, None], w.T.astype("f4") * column)


@pytest.mark.parametrize("attribute", ["", "@fast"])
def test_eight_bit_floats_in_a_wide_block(device, attribute):
    source = "kernel k(x: f8e4m3[M, K], w: f8e4m3[N, K]) -> (y: f32[M, N]) { y = x @ w.T }"
    source = f"{attribute}\n{source}"
    x, w = (integers((rows, 272), ml_dtypes.float8_e4m3fn) for rows in (128, 256))
    with compiled_with(widest, source) as kernels:
        assert_product(kernels.k(x, w, device=device), x, w.T)
    schedule = scheduled(source, "sm_90a", M=4096, N=4096, K=4096)
    [product] = find(schedule.kernel.body, TileProduct)
    assert product.promotes == (not attribute)


def test_two_products_share_an_epilogue(kernels, device):
    x, up, gate = integers((70, 48)), integers((40, 48)), integers((41, 48))[1:]
    gates = exact(x, gate.T)
    expected = gates / (1 + np.exp(-gates)) * exact(x, up.T)
    y = kernels.gated(x, up, gate, device=device).astype("f8")
    np.testing.assert_allclose(y, expected, rtol=2**-8, atol=1e-30)


@pytest.mark.parametrize(("rows", "columns"), [(1, 200), (20, 24), (32, 129), (70, 40)])
def test_an_operand_that_is_unpacked(kernels, device, rows, columns):
    x, scale = integers((rows, 256)), integers((columns, 2))
    packed = np.random.default_rng(0).integers(0, 256, (columns, 128), np.uint8)
    nibbles = np.stack([packed & 15, packed >> 4], -1).reshape(columns, 256).astype("f8")
    weights = (nibbles - 8) * np.repeat(scale.astype("f8"), 128, axis=1)
    assert_product(kernels.linear_i4(x, packed, scale, device=device), x, weights.T)


@pytest.mark.parametrize(("elem", "depth"), [("bf16", 77), ("f16", 40), ("i8", 200)])
def test_few_rows_by_an_operand_that_threads_compute(device, elem, depth):
    source = f"""kernel k(x: {elem}[M, K], w: i8[N, K]) -> (y: f32[M, N]) {{
        y = x @ transpose({elem}(w - 1))
    }}"""
    dtype = {"bf16": BF16, "f16": np.float16, "i8": np.int8}[elem]
    x, w = integers((9, depth), dtype), integers((70, depth), np.int8)
    assert_product(klc.compile(source).k(x, w, device=device), x, w.T - 1)
    assert chosen(scheduled(source, GPU, M=9, N=70, K=depth), "hold_operand") == [True]


@pytest.mark.parametrize(
    "shape", [(2, 5, 7, 8), (2, 5, 7, 32), (2, 8, 24, 64), (1, 48, 8, 128), (32, 2, 6, 64)]
)
def test_an_operand_of_patches(device, shape):
    x, w = integers(shape), integers((40, 3, 3, shape[-1]))
    padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))
    patches = patches.transpose(0, 1, 2, 4, 5, 3).reshape(*shape[:3], -1)
    with compiled_with(widest, PRODUCTS) as module:
        assert_product(module.convolve(x, w, device=device), patches, w.reshape(40, -1).T)


def test_a_padded_operand_may_be_empty(device):
    source = """kernel k(x: bf16[M, K], w: bf16[128, 128]) -> (y: bf16[256, 128]) {
        y = padded(x)[0:256, 0:128] @ w
    }"""
    kernel, x, w = klc.compile(source).k, integers((8, 64)), integers((128, 128))
    for rows in 8, 0:
        padded = np.pad(x[:rows], ((0, 256 - rows), (0, 64)))
        assert_product(kernel(x[:rows], w, device=device), padded, w)


def test_runs_of_rows_that_data_bounds(kernels, device):
    x, w, start = integers((300, 72)), integers((4, 40, 72)), np.array([2, 2, 150, 151, 290])
    x[[0, 1, 290]] = np.nan
    expected = np.zeros((300, 40), BF16)
    for each, (first, last) in enumerate(itertools.pairwise(start)):
        expected[first:last] = exact(x[first:last], w[each].T)
    np.testing.assert_array_equal(kernels.experts(x, w, start, device=device), expected)
    with pytest.raises(klc.Error, match="outside"):
        kernels.experts(x, w, start + 11, device=device)


def test_whole_blocks_of_such_rows_leave_by_the_copy_engine(kernels, device):
    x, w, start = integers((330, 64)), integers((2, 128, 64)), np.array([3, 140, 329])
    expected = np.zeros((330, 128))
    expected[3:140], expected[140:329] = exact(x[3:140], w[0].T), exact(x[140:329], w[1].T)
    np.testing.assert_array_equal(kernels.experts(x, w, start, device=device), expected)
    call = request_for(PRODUCTS, "experts", "sm_90a", Elem.BF16, M=330, K=64, E=2, N=128)
    assert chosen(pipeline.schedule(*call), "stage_output") == [True]


def test_rows_that_data_picks(device):
    source = (
        "kernel k(x: bf16[R, K], at: i64[M], w: bf16[K, N]) -> (y: bf16[M, N]) { y = x[at] @ w }"
    )
    x, at, w = integers((50, 88)), np.arange(70) * 7 % 50, integers((88, 40))
    kernel = klc.compile(source).k
    assert_product(kernel(x, at, w, device=device), x[at], w)
    with pytest.raises(klc.Error, match="outside"):
        kernel(x, at + 1, w, device=device)


PICKED = {
    "rows": "y = x[at] @ w[0]",
    "padded rows": "y = padded(x[at])[:, 1 : K + 1] @ w[0]",
    "runs of rows": """parallel e in E {
        let (first, last) = (e * M // E, (e + 1) * M // E + min(at[0], 0))
        unordered(y)[first:last] = x[at[first:last]] @ w[e]
    }""",
}


def picking(body):
    head = "kernel k(x: bf16[R, K], at: i64[M], w: bf16[E, K, N]) -> (y: bf16[M, N])"
    return f"{head} requires E > 0 and M > 0 {{\n{body}\n}}"


@pytest.mark.parametrize("form", PICKED)
def test_no_thread_fails_while_tensor_cores_need_it(form):
    schedule = scheduled(picking(PICKED[form]), "sm_90a", R=50, K=256, M=700, E=2, N=128)
    [steps] = [op for op in find(schedule.kernel.body, For) if find(op.body, TileProduct)][-1:]
    assert not find(steps.body, Check)


@pytest.mark.parametrize("form", PICKED)
def test_the_checks_of_an_operand_are_made_all_the_same(device, form):
    x, at, w = integers((50, 72)), np.arange(70) * 7 % 50, integers((1, 72, 40))
    kernel = klc.compile(picking(PICKED[form])).k
    left = np.pad(x[at, 1:], ((0, 0), (0, 1))) if form == "padded rows" else x[at]
    assert_product(kernel(x, at, w, device=device), left, w[0])
    at[69] = 1 << 40
    with pytest.raises(klc.Error, match=str(at[69])):
        kernel(x, at, w, device=device)


PICKED_IN_TILES = """parallel i in 0..M step 32 {
    var totals = zeros(f32, (32, 32))
    for j in 0..64 step 32 {
        totals += x[padded(at)[i : i + 32], j : j + 32] @ w[0, j : j + 32, :32]
    }
    padded(y)[i : i + 32, :32] = totals
}"""


def test_a_warp_whose_thread_fails_keeps_off_the_tensor_cores(device):
    layouts = scheduled(picking(PICKED_IN_TILES), GPU, R=50, K=64, M=70, E=1, N=32).layouts
    assert any(each.loses_threads for each in layouts.values())
    x, at, w = integers((50, 64)), np.arange(70) * 7 % 50, integers((1, 64, 32))
    kernel = klc.compile(picking(PICKED_IN_TILES)).k
    assert_product(kernel(x, at, w, device=device), x[at], w[0])
    at[37] = 50
    with pytest.raises(klc.Error, match="outside `x`"):
        kernel(x, at, w, device=device)


def test_a_product_of_which_some_elements_may_be_unneeded_is_blocked(device):
    source = """kernel k(x: bf16[M, K], w: bf16[K, N]) -> (y: bf16[M, 32]) {
        parallel i in 0..M step 32 { padded(y)[i : i + 32] = x[i : i + 32, :64] @ w[:64, :32] }
    }"""
    kernel, x, w = klc.compile(source).k, integers((70, 72)), integers((72, 40))
    assert_product(kernel(x, w, device=device), x[:, :64], w[:64, :32])
    with pytest.raises(klc.Error, match="outside `w`"):
        kernel(x, w[:, :31], device=device)
    assert chosen(scheduled(source, GPU, M=7000, K=72, N=40), "unit") == ["mma"]


def test_a_product_after_a_stored_one_is_blocked_too(device):
    source = """
    kernel k(x: bf16[M, K], a: bf16[K, N], b: bf16[K, N]) -> (y: f32[M, N], z: f32[M, N]) {
        y = x @ a
        z = x @ b
    }"""
    assert len(find(scheduled(source, "sm_90a", M=512, N=512, K=512).kernel.body, TileProduct)) == 2
    x, (a, b) = integers((70, 72)), integers((2, 72, 40))
    for found, right in zip(klc.compile(source).k(x, a, b, device=device), (a, b), strict=True):
        np.testing.assert_array_equal(found, exact(x, right))


def test_a_product_under_a_condition_is_still_blocked():
    source = MATMUL.replace("a @ b", "where(arange(N) < 9, a @ b, 0)")
    assert chosen(scheduled(source, "sm_90a", Elem.BF16, M=512, N=512, K=512), "unit") == ["wgmma"]


def test_patches_are_gathered_in_whole_units():
    call = request_for(PRODUCTS, "convolve", "sm_90a", Elem.BF16, B=8, H=56, W=56, C=64, F=128)
    assert len(find(pipeline.schedule(*call).kernel.body, TileGather)) == 1


@pytest.mark.parametrize(("width", "is_boxed"), [(56, True), (57, False)])
def test_the_copy_engine_loads_patches_if_a_block_is_a_box_of_pixels(width, is_boxed):
    call = request_for(PRODUCTS, "convolve", "sm_90a", Elem.BF16, B=8, H=56, W=width, C=64, F=128)
    [layout] = pipeline.schedule(*call).layouts.values()
    assert {view.box for view in layout.views.values()} == (
        {(8, 8, 2), (128,)} if is_boxed else set()
    )


def test_a_split_depth_gives_the_same_bits_each_time(device):
    a, b = np.random.default_rng(0).standard_normal((2, 24, 1100)).astype(BF16)
    with compiled_with(preferring(split_depth=True), MATMUL) as split:
        first, second = (split.k(a, b.T, device=device) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first.astype("f8"), exact(a, b.T), rtol=2**-8, atol=1e-3)


def test_an_address_changes_no_bit(kernels, device):
    a, b = np.random.default_rng(0).standard_normal((2, 72, 88)).astype(BF16)
    moved = (np.append(BF16(0), x)[1:].reshape(x.shape) for x in (a, b))
    first, second = (kernels.matmul(x, w.T, device=device) for x, w in ((a, b), moved))
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("seed", range(2))
def test_any_legal_choices(device, seed):
    a, b = integers((72, 200)), integers((200, 72))
    with compiled_with(at_random(seed), MATMUL) as steered:
        assert_product(steered.k(a, b, device=device), a, b)


@pytest.mark.parametrize(
    ("arch", "elem", "unit"),
    [("sm_90a", Elem.BF16, "wgmma"), ("sm_90", Elem.F16, "mma"), ("sm_80", Elem.BF16, "mma")],
)
def test_narrow_operands_take_the_tensor_cores(arch, elem, unit):
    assert chosen(scheduled(MATMUL, arch, elem, M=4096, N=4096, K=4096), "unit") == [unit]


def test_a_long_depth_is_split_only_when_blocks_are_few():
    for side, is_split in ((128, True), (4096, False)):
        schedule = scheduled(MATMUL, "sm_90a", Elem.BF16, M=side, N=side, K=1 << 18)
        assert chosen(schedule, "split_depth") == [is_split]


@pytest.mark.parametrize("order", "CF")
def test_cutting_the_last_blocks_changes_no_bit(order, set_threads):
    rng, source = np.random.default_rng(0), MATMUL.replace("a @ b", "a @ b + arange(N)")
    a, b = rng.standard_normal((797, 300), "f4"), rng.standard_normal((300, 289), "f4")
    results = []
    with compiled_with(widest, source) as kernels:
        for threads in (1, 2, 16):
            set_threads(threads)
            results.append(kernels.k(a.copy(order), b))
    np.testing.assert_allclose(results[0], exact(a, b) + np.arange(289), atol=2e-4)
    np.testing.assert_array_equal(results[1:], results[:1] * 2)


def test_a_cpu_asks_for_the_next_strip_while_it_multiplies():
    schedule = scheduled(MATMUL, AVX2, M=2048, N=2048, K=2048)
    assert [chosen(schedule, name) for name in ("strip", "look_ahead", "taper")] == [
        [6],
        [True],
        [True],
    ]


def test_a_cpu_blocks_matrices_and_not_vectors():
    for rows, is_blocked in ((512, True), (1, False)):
        assert chosen(scheduled(MATMUL, AVX2, M=rows, N=512, K=512), "block") == [is_blocked]


@pytest.mark.parametrize("arch", [arch for arch, target in TARGETS.items() if target.is_gpu])
def test_the_ptx_of_an_unpacked_operand_assembles(arch):
    call = request_for(PRODUCTS, "linear_i4", arch, Elem.BF16, M=8, N=64, G=2)
    assemble(pipeline.emit(*call, "ptx"), arch)


@pytest.mark.parametrize("arch", [arch for arch, target in TARGETS.items() if target.is_gpu])
def test_the_ptx_assembles(arch):
    call = example(MATMUL, arch, Elem.BF16, M=64, N=64, K=256)
    ptx = pipeline.emit(*call, "ptx")
    assert ("wgmma" if arch == "sm_90a" else "mma.sync") in ptx
    assemble(ptx, arch)


@pytest.mark.parametrize("length", [5, 203])
def test_lanes_that_repeat_their_neighbours(device, length):
    source = """kernel k(x: f32[M], s: i8[P], n: i64) -> (y: f32[n], z: f32[n]) {
        y = [x[(i + 1) // 2] + x[i // 4] * s[i // 128] for i in n]
        z = [x[(i + 3) // 4] * x[i // 2] for i in n]
    }"""
    x, s, i = integers(length + 1, "f4"), integers(2, "i1"), np.arange(length)
    y, z = klc.compile(source).k(x, s, length, device=device)
    np.testing.assert_array_equal(y, x[(i + 1) // 2] + x[i // 4] * s[i // 128])
    np.testing.assert_array_equal(z, x[(i + 3) // 4] * x[i // 2])


CONVOLUTION = """@fast
kernel k(x: bf16[B, C, H, W], w: bf16[O, C, 3, 3]) -> (y: f32[B, O, H, W]) {
    elementwise (b, o, i, j) in y.shape {
        y[b, o, i, j] = sum(w[o] * padded(x)[b, :, i - 1 : i + 2, j - 1 : j + 2])
    }
}"""


@pytest.mark.parametrize("channels", [16, 5])
def test_a_convolution_with_channels_first(device, channels):
    x, w = integers((2, channels, 3, 27)), integers((40, channels, 3, 3))
    padded = np.pad(x.astype("f8"), ((0, 0), (0, 0), (1, 1), (1, 1)))
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(2, 3))
    expected = np.einsum("bcijrs,ocrs->boij", patches, w.astype("f8"))
    np.testing.assert_array_equal(klc.compile(CONVOLUTION).k(x, w, device=device), expected)


def test_channels_go_last_so_that_patches_are_gathered():
    schedule = scheduled(CONVOLUTION, "sm_90a", B=8, C=64, H=56, W=56, O=64)
    assert find(schedule.kernel.body, TileGather)
