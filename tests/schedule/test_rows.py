"""Blocked rows, and programs on tiles, agree with their definitions on every unit."""

from pathlib import Path

import numpy as np
import pytest
from backend.rig import assemble
from schedule.examples import chosen, compiled_with, preferring, request_for, scheduled, spaces
from schedule.units import BF16, PRODUCTS, UNITS, integers, select

import klc
from klc.compiler import pipeline
from klc.compiler.schedule.ops import TileProduct
from klc.lang.elements import Elem
from klc.lang.ir.ops import Allocate, Check
from klc.lang.ir.traverse import find

pytestmark = pytest.mark.devices_in_turn

ROWS = Path(__file__).with_name("rows.kl").read_text()
HALF_A_UNIT = {BF16: 2.0**-8, np.float16: 2.0**-11, np.float32: 2.0**-19, np.float64: 2.0**-48}
"""Of a weight that is rounded to this type. For the wide ones, of a few dozen roundings."""


@pytest.fixture(scope="module")
def rows():
    return klc.compile(ROWS)


@pytest.fixture(params=UNITS)
def device(request, monkeypatch):
    return select(request.param, monkeypatch)


@pytest.fixture(scope="module")
def kernels():
    return klc.compile(PRODUCTS)


def normal(*shapes, dtype=BF16):
    rng = np.random.default_rng(len(shapes))
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def scores_of(q, k):
    return q.astype("f8") @ k.astype("f8").swapaxes(-1, -2)


def softmax(scores, is_seen=True):
    with np.errstate(invalid="ignore"):
        scores = np.where(is_seen, scores, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)


def assert_mixture(found, weights, v):
    """Each weight is rounded once, and then the result."""
    bound = 2 * HALF_A_UNIT[v.dtype.type] * (np.abs(weights) @ np.abs(v.astype("f8"))) + 1e-30
    expected = weights @ v.astype("f8")
    np.testing.assert_array_equal(np.isnan(found.astype("f8")), np.isnan(expected))
    assert not (np.abs(found.astype("f8") - expected) > 1.05 * bound).any()


def causal(m, n):
    return np.arange(n) <= np.arange(m)[:, None]


@pytest.mark.parametrize(
    ("length", "depth", "dtype", "is_causal"),
    [(257, 64, BF16, True), (130, 72, np.float16, False), (37, 20, np.float32, True)],
)
def test_attention(kernels, device, length, depth, dtype, is_causal):
    q, k, v = normal(*[(2, length, depth)] * 3, dtype=dtype)
    weights = softmax(scores_of(q, k) / np.sqrt(depth), causal(length, length) | (not is_causal))
    assert_mixture(kernels.attention(q, k, v, CAUSAL=is_causal, device=device), weights, v)


def test_attention_in_tiles(kernels, device):
    q, k, v = normal(*[(2, 200, 64)] * 3)
    assert_mixture(kernels.tiled_attention(q, k, v, device=device), softmax(scores_of(q, k) / 8), v)


@pytest.mark.huge("sim:sm_80")
def test_a_window_with_shared_keys(kernels, device):
    q, k, v = normal((1, 2, 300, 64), (1, 300, 64), (1, 300, 64))
    slope, distance = np.float32([[0.01, 0.1]]), np.arange(300) - np.arange(300)[:, None]
    scores = 30 * np.tanh(scores_of(q, k) / 8 / 30) + slope[..., None, None] * distance
    weights = softmax(scores, (distance <= 0) & (distance > -70))
    found = kernels.local_attention(q, k, v, slope, 70, device=device)
    # A GPU's `tanh` under `@fast` is good to 11 bits, and the cap multiplies its error.
    np.testing.assert_allclose(found.astype("f8"), weights @ v.astype("f8"), atol=0.02)


def test_what_a_row_does_not_have_never_reaches_it(rows, device):
    q, k, v = normal((70, 64), (150, 64), (150, 64))
    first = np.repeat([0, 40, 90, 100, 101], 14)
    end = np.repeat([30, 85, 90, 101, 148], 14)
    is_seen = (np.arange(150) >= first[:, None]) & (np.arange(150) < end[:, None])
    weights = softmax(scores_of(q, k), is_seen)
    dirty_k, dirty_v = k.copy(), v.copy()
    dirty_k[[30, 99]], dirty_v[[39, 149]], dirty_v[87, 5] = np.nan, np.nan, np.inf
    y, total = rows.packed(q, dirty_k, dirty_v, first, end, device=device)
    assert_mixture(y, weights, v)
    assert (total[first == end] == 0).all() and (total[first < end] >= 0.999).all()


@pytest.mark.huge("sim:sm_80")
def test_a_slice_out_of_range_is_reported(rows, device):
    q, k, v = normal((70, 64), (150, 64), (150, 64))
    end = np.where(np.arange(70) == 66, 151, 150)
    with pytest.raises(klc.Error, match=r"index \[150, \d+\] is outside"):
        rows.packed(q, k, v, 0 * end, end, device=device)


def test_scores_that_are_not_finite(rows, device):
    q, k, v, bias = *normal((20, 16), (300, 16), (300, 24)), np.zeros((20, 300), np.float32)
    bias[0], bias[1, :260], bias[2, 7], bias[3, 290] = -np.inf, -np.inf, np.inf, np.nan
    bias[4], bias[5, :200] = np.finfo(np.float32).min, -1e30
    scores = scores_of(q, k) + bias
    assert_mixture(
        rows.biased(q, k, v, bias, device=device), softmax(scores, np.arange(300) % 5 != 1), v
    )


@pytest.mark.huge("sim:sm_80")
def test_several_passes_without_fast(rows, device):
    q, k, v = normal((140, 64), (131, 64), (131, 64))
    assert_mixture(
        rows.exact(q, k, v, device=device), softmax(scores_of(q, k), causal(140, 131)), v
    )
    found = rows.probabilities(q[:40], k[:35], device=device)
    np.testing.assert_allclose(found, softmax(scores_of(q[:40], k[:35]), causal(40, 35)), rtol=1e-4)


def test_a_query_that_each_row_works_out(rows, device):
    q, k, v = normal((33, 32), (50, 32), (50, 16), dtype=np.float32)
    unit = q / np.linalg.norm(q.astype("f8"), axis=1, keepdims=True)
    assert_mixture(rows.cosine(q, k, v, device=device), softmax(scores_of(unit, k)), v)


def test_other_functions_of_the_scores(rows, device):
    q, k, v = integers((70, 64)), integers((333, 64)), normal((333, 40))[0]
    assert_mixture(rows.gates(q, k, v, device=device), 1 / (1 + np.exp(-scores_of(q, k))), v)
    np.testing.assert_array_equal(rows.nearest(q, k, device=device), scores_of(q, k).argmax(1))


@pytest.mark.huge("sim:sm_80")
def test_a_loss_over_deep_products(rows, device):
    (q, k), label = normal((70, 320), (600, 320)), np.arange(70) * 7
    expected = -np.log(softmax(scores_of(q, k))[np.arange(70), label]).sum()
    np.testing.assert_allclose(rows.loss(q, k, label, device=device), expected, rtol=1e-5)


def test_pages_of_keys(rows, device):
    q, k, v = normal((3, 4, 32), (60, 16, 32), (60, 16, 32))
    table, length = np.random.default_rng(0).permutation(60).reshape(3, 20), np.array([300, 1, 47])
    keys, values = (each[table].reshape(3, 320, 32) for each in (k, v))
    weights = softmax(scores_of(q, keys), np.arange(320) < length[:, None, None])
    table[1, 1:] = -1
    assert_mixture(rows.paged(q, k, v, table, length, device=device), weights, values)
    table[0, 17] = 1 << 40
    with pytest.raises(klc.Error, match="outside"):
        rows.paged(q, k, v, table, length, device=device)


def test_products_of_tiles(rows, device):
    a, b = integers((70, 200)), integers((200, 136))
    expected = scores_of(a, b.T).astype(BF16)
    np.testing.assert_array_equal(rows.tiled_product(a, b, device=device), expected)
    a, b, c = (integers((3, 16, 16)) * sign for sign in (1, -1, 1))
    expected = a.astype("f8") @ b.astype("f8") @ c.astype("f8")
    np.testing.assert_array_equal(rows.chain(a, b, c, device=device), expected)


def test_a_state_that_products_update_and_read(rows, device):
    q, k, v = np.random.default_rng(0).integers(-1, 2, (3, 2, 150, 64)).astype(BF16)
    expected = np.tril(scores_of(q, k)) @ v.astype("f8")
    np.testing.assert_array_equal(rows.linear_attention(q, k, v, device=device), expected)


def test_split_keys_give_the_same_bits_each_time(device):
    q, k, v = normal((5, 16), (700, 16), (700, 16))
    with compiled_with(preferring(split_keys=True), ROWS) as rows:
        first, second = (rows.cosine(q, k, v, device=device) for _ in range(2))
    np.testing.assert_array_equal(first, second)


def attention_for(arch, name="attention", length=4096, **generics):
    return request_for(PRODUCTS, name, arch, Elem.BF16, generics, B=64, N=length, D=128)


@pytest.mark.parametrize(
    ("name", "generics"), [("attention", {"CAUSAL": True}), ("tiled_attention", {"D": 128})]
)
def test_attention_keeps_all_but_its_inputs_in_registers(name, generics):
    schedule = pipeline.schedule(*attention_for("sm_90a", name, **generics))
    [layout] = schedule.layouts.values()
    products = find(schedule.kernel.body, TileProduct)
    assert [(op.unit, op.runs_on) for op in products] == [("wgmma", n in (1, 2)) for n in range(4)]
    assert {view.buffer.name for view in layout.views.values()} == {"q", "k", "v"}
    assert sum(tile.space != "registers" for tile in layout.tiles.values()) == 3
    assert not any(isinstance(op, Allocate) for op in schedule.kernel.body)


def test_one_query_splits_its_keys():
    program, request = request_for(ROWS, "gates", "sm_90a", Elem.BF16, M=1, N=32768, D=128, E=128)
    schedule = pipeline.schedule(program, request)
    assert chosen(schedule, "split_keys") == [True] and "scratch" not in spaces(schedule).values()


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_120"])
def test_the_ptx_assembles(arch):
    assemble(pipeline.emit(*attention_for(arch, CAUSAL=True), "ptx"), arch)


@pytest.mark.huge("sim:sm_80")
def test_blocks_in_pairs(device):
    q, k, v = normal(*[(2, 300, 64)] * 3)
    with compiled_with(
        preferring(pair_blocks=True, block_rows=128, split_keys=False), PRODUCTS
    ) as kernels:
        y = kernels.attention(q, k, v, CAUSAL=True, device=device)
    assert_mixture(y, softmax(scores_of(q, k) / 8, causal(300, 300)), v)


@pytest.mark.parametrize("scale", [-0.3, 0, 1e-30, 3e4, 1e8, 1e30])
def test_a_scale_of_any_sign_or_size(device, scale):
    source = """
    @fast
    kernel k(q: f16[M, D], k: f16[N, D], v: f16[N, D], scale: f32) -> (y: f16[M, D]) {
        parallel i in M {
            let scores = (k @ q[i]) * scale
            let weights = exp(scores - max(scores))
            y[i] = (f16(weights) @ v) / sum(weights)
        }
    }
    """
    q, k, v = (integers((length, 16), np.float16) for length in (16, 70, 70))
    found = klc.compile(source).k(q, k, v, scale, device=device).astype("f8")
    expected = softmax(scores_of(q, k) * scale) @ v.astype("f8")
    np.testing.assert_allclose(found, expected, atol=2**-7)


def test_two_warpgroups_take_turns_only_with_work_between_their_products():
    def alternates(kernel, **extents):
        call = request_for(PRODUCTS, kernel, "sm_90a", Elem.BF16, **extents)
        return chosen(pipeline.schedule(*call), "alternate")

    assert alternates("attention", B=64, N=4096, D=128) == [True]
    assert alternates("matmul", B=1, M=4096, N=4096, K=4096) == [False]


def test_scores_far_below_the_greatest_without_fast(rows, device):
    """Some rows need the rare path of `exp`, which makes subnormal weights, and some do not."""
    q, k = integers((24, 16)), integers((40, 16))
    q[::3] *= 4
    expected = softmax(scores_of(q, k), causal(24, 40))
    assert ((expected > 1e-44) & (expected < 1e-39)).any()
    found = rows.probabilities(q, k, device=device)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=2e-45)


@pytest.mark.parametrize("kernel", ["attention", "tiled_attention"])
def test_a_cpu_multiplies_scores_and_weights_where_they_lie(kernel):
    call = request_for(PRODUCTS, kernel, "x86-64-v4", Elem.F32, {"D": 128}, B=8, N=4096, D=128)
    scores, mixture = find(pipeline.schedule(*call).kernel.body, TileProduct)
    assert {"totals", "left"}.isdisjoint(
        t.name for t in (scores.totals, mixture.totals, mixture.left)
    )


@pytest.mark.parametrize("rows", [1, 19, 48])
def test_a_product_into_part_of_a_tile_keeps_the_rest(device, rows):
    source = """
    kernel k(a: f32[B, M, 64], b: f32[64, 64]) -> (y: f32[B, 48, 64]) requires M <= 48 {
        parallel i in B {
            var tile = broadcast(f32(7), (48, 64))
            tile[:M] = a[i] @ b
            y[i] = tile @ b
        }
    }
    """
    a, b = integers((3, rows, 64), np.float32), integers((64, 64), np.float32)
    tile = np.full((3, 48, 64), 7, np.float32)
    tile[:, :rows] = a @ b
    np.testing.assert_array_equal(klc.compile(source).k(a, b, device=device), tile @ b)


def test_the_launch_that_folds_pieces_relies_on_no_earlier_check():
    """A GPU makes it even after a failure."""
    source = """kernel k(x: f32[M, K], w: f32[V, K], label: i64[M]) -> (y: f32[M]) {
        parallel i in M {
            let logits = w @ x[i]
            y[i] = max(logits) - logits[label[i]]
        }
    }"""
    schedule = scheduled(source, "sm_90a", M=18, K=24, V=3000)
    assert chosen(schedule, "split_keys") == [True]
    assert [bool(find(grid.body, Check)) for grid in schedule.layouts] == [True, True]
