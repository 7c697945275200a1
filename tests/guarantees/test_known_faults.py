"""Kinds of fault that other kernel compilers have shipped, each with KL's answer.

Those of caches, `fork`, streams, graphs and C are in `tests/runtime` and `tests/native`.
"""

import itertools
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from fuzz.arrays import guarded
from numpy.testing import assert_array_equal

import klc
from klc.stdlib import nn

NAN, INF = np.nan, np.inf
I32 = np.iinfo(np.int32)


def f32(values):
    return np.array(values, np.float32)


@pytest.mark.huge
def test_an_index_past_32_bits(edges, device):
    y = edges.plus_one(np.zeros(2**31 + 8, np.uint8), device=device)
    assert (y.size, y.min(), y.max()) == (2**31 + 8, 1, 1)


@pytest.mark.huge
def test_row_times_stride_past_32_bits(edges, device):
    rows = (np.arange(65537) % 251).astype(np.uint8)
    y = edges.row_maxima(np.repeat(rows[:, None], 32768, axis=1), device=device)
    assert y[-1] == 25
    assert_array_equal(y, rows)


@pytest.mark.parametrize("shape", sorted(set(itertools.permutations((70000, 2, 2)))))
def test_an_axis_longer_than_a_grid(edges, device, shape):
    for x in np.ones(shape, np.float32), np.ones(shape, np.float32, order="F"):
        assert_array_equal(edges.doubled(x, device=device), np.full(shape, 2))


def test_empty_inputs(edges, device):
    for shape in (0,), (0, 5):
        assert edges.plus_one(np.zeros(shape, np.float32), device=device).shape == shape
    assert edges.row_sums(np.zeros((3, 0), np.float32), device=device).tolist() == [0, 0, 0]


def test_a_transposed_output(edges, device):
    x, out = f32([[0, 1, 2], [3, 4, 5]]), np.zeros((3, 2), np.float32).T
    edges.plus_one(x, out=out, device=device)
    assert_array_equal(out, x + 1)


def test_a_negative_stride(edges, device):
    assert edges.plus_one(f32([0, 1, 2, 3])[::-1], device=device).tolist() == [4, 3, 2, 1]


def test_alignment_is_not_assumed(edges, device):
    rows = np.arange(40 * 1185, dtype=np.float32).reshape(40, 1185) % 1000
    for x in rows[:, :1024].copy(), rows[:, :1024], rows[:, 1:1025], rows.reshape(1, -1)[:, 1:4097]:
        assert_array_equal(edges.plus_one(x, device=device), x + 1)
        assert_array_equal(edges.row_sums(x, device=device), x.sum(1))


def test_an_output_is_not_used_as_scratch(edges, device):
    x = f32([3, 5])
    edges.square_plus(x, out=x, device=device)
    assert x.tolist() == [12, 30]


def test_overlap_with_other_strides_is_refused(edges, device):
    x = f32([[1, 2], [3, 4]])
    with pytest.raises(klc.ArgumentError):
        edges.add(x, x.T, out=x, device=device)
    with pytest.raises(klc.ArgumentError):
        edges.plus_transposed(x, out=x, device=device)
    assert x.tolist() == [[1, 2], [3, 4]]


def test_a_read_only_array(edges, device):
    frozen = f32([1, 2])
    frozen.flags.writeable = False
    with pytest.raises(klc.ArgumentError):
        edges.plus_one(f32([5, 6]), out=frozen, device=device)
    assert edges.plus_one(frozen, device=device).tolist() == [2, 3]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_division_floors_and_never_traps(edges, device, dtype):
    least = np.iinfo(dtype).min
    a, b = np.array([[-7, 7, least, 5, 9], [2, -2, -1, 0, 4]], dtype)
    quotient, rest = edges.divide(a, b, device=device)
    assert quotient.tolist() == [-4, -4, least, 0, 2]
    assert rest.tolist() == [1, -1, 0, 0, 1]
    assert edges.divide_where(a, b, a == 9, device=device).tolist() == [0, 0, 0, 0, 3]


def test_folding_gives_the_same_values(edges, device):
    assert edges.folded(device=device).tolist() == [-4, 1, -1, I32.min, 0, 0, 0, 0, -1]


def test_a_shift_count_does_not_wrap(edges, device):
    assert edges.shift(np.int64([1000]), np.int64([64]), device=device).right.tolist() == [0]
    left, right = edges.shift(np.int32([1, -8]), np.int32([32, 40]), device=device)
    assert (left.tolist(), right.tolist()) == ([0, 0], [0, -1])


def test_a_tail_stays_on_its_page(edges, device):
    out = guarded(f32([0, 0, 0]))
    edges.plus_one(guarded(f32([1, 2, 3])), out=out, device=device)
    assert out.tolist() == [2, 3, 4]


def test_a_vote_leaves_out_absent_lanes(edges, device):
    assert edges.vote(np.ones(5, np.float32), device=device).tolist() == [True] * 5


def test_each_lane_breaks_on_its_own(edges, device):
    limit = np.random.default_rng(0).permutation(np.arange(77, dtype=np.int32))
    assert_array_equal(edges.count_up(limit, device=device), limit)


@pytest.mark.parametrize("at", [0, 17, 38])
def test_a_masked_narrow_store_spares_its_neighbours(edges, device, at):
    x = guarded(np.arange(39, dtype=np.float16))
    edges.pick_one(x, at, device=device)
    assert x.tolist() == [-1 if i == at else i for i in range(39)]


def test_nan_is_not_dropped(edges, device):
    assert np.isnan(edges.greatest(f32([1, NAN, 3]), device=device).value)
    assert edges.greatest(f32([INF, NAN]), device=device).at == 1


@pytest.mark.parametrize(
    ("elem", "values", "converted"),
    [
        ("bf16", [259, 257, 511], [260, 256, 512]),
        ("f8e5m2", [1.125, 1.375], [1, 1.5]),
        ("i32", [NAN, INF, -INF, 3e9], [0, I32.max, I32.min, I32.max]),
        ("u8", [-1.5], [0]),
    ],
)
def test_casts_round_and_saturate(edges, device, elem, values, converted):
    assert edges.convert(f32(values), B=elem, device=device).astype(float).tolist() == converted


def test_an_f64_constant_keeps_its_precision(edges, device):
    x = np.array([1, 3, 1e45, -1e60])
    tenth, far = edges.constants(x, device=device)
    assert (tenth.tolist(), far.tolist()) == ((x * 0.1).tolist(), (x + 1e60).tolist())


@pytest.mark.parametrize(
    "dtype",
    [
        ml_dtypes.float8_e4m3fn,
        ml_dtypes.float8_e5m2,
        ml_dtypes.bfloat16,
        np.float16,
        np.float32,
        np.float64,
    ],
)
def test_a_scalar_arrives_at_its_own_width(edges, device, dtype):
    # Later calls take the native entry.
    assert [edges.scalar(0.25, T=dtype, device=device) for _ in range(4)] == [0.25] * 4


def test_range_reduction_does_not_give_up(edges, device):
    far, zero = edges.sine(f32([1e9, -0.0]), device=device)
    assert far == np.float32(0.5458434)
    assert zero == 0 and np.signbit(zero)


def test_nothing_overflows_inside_a_function(edges, device):
    y = edges.exponential(f32([-INF, NAN, 1e10, -1e10]), device=device)
    assert_array_equal(y, [0, NAN, INF, 0])
    assert edges.squashed(f32([100]), device=device).tolist() == [1]


def test_a_chunk_of_minus_infinity_does_not_poison_softmax(device):
    y = nn.softmax(f32([-INF] * 4096 + [0, 0]), device=device)
    assert y.tolist() == [0] * 4096 + [0.5, 0.5]


def test_a_sum_does_not_drift(edges, device):
    assert edges.total(np.ones(2**25, np.float32), device=device) == 33554432


def test_an_odd_width_drops_no_lane(edges, device):
    assert edges.total(np.arange(1, 97, dtype=np.float32), device=device) == 4656


def test_a_scan_keeps_its_operands_in_order(device):
    tour = klc.load(Path(__file__).parents[1] / "language" / "tour.kl")
    for length in 3, 33, 1000, 8193, 100_000:
        random = np.random.default_rng(length)
        a, b = f32(random.choice([-1, 1], length)), f32(random.integers(-3, 4, length))
        steps = zip(a.tolist(), b.tolist(), strict=True)
        serial = list(itertools.accumulate(steps, lambda h, step: step[0] * h + step[1], initial=0))
        assert tour.recurrence(a, b, device=device).tolist() == serial[1:]


@pytest.mark.parametrize("update", ["y[at[i]] += 1", "let old = y[0]; y[0] = old + 1"])
def test_a_lost_update_does_not_compile(update):
    with pytest.raises(klc.CompileError) as caught:
        klc.compile(f"kernel k(mut y: f32[N], at: i64[N]) {{ elementwise i in N {{ {update} }} }}")
    assert [each.code for each in caught.value.diagnostics] == ["data-race"]
