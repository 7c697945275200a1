"""Any strides, any alignment, broadcasting, and what may overlap an output."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import klc
from klc.runtime.arrays.numpy import NUMPY
from klc.runtime.arrays.view import HOST
from klc.runtime.call.overlap import find_aliases
from klc.runtime.errors import Misfit


def f32(*shape):
    return np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


def at_odd_address():
    view = np.zeros(4 * 37 + 1, np.uint8)[1:].view(np.float32)
    view[:] = f32(37)
    return view


def field_of_packed_records():
    records = np.zeros(37, [("tag", "u1"), ("value", "f4")])
    records["value"] = f32(37)
    return records["value"]


LAYOUTS = {
    "empty": lambda: f32(0),
    "no rows": lambda: f32(0, 5),
    "no axes": f32,
    "reversed": lambda: f32(4)[::-1],
    "from element 1": lambda: f32(70)[1:],
    "row pitch of 1185": lambda: f32(3, 1185)[:, :40],
    "transposed": lambda: f32(5, 7).T,
    "three axes that do not merge": lambda: f32(4, 6, 10)[::2, ::-2, 1:8],
    "odd address": at_odd_address,
    "odd stride": field_of_packed_records,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_view_is_read_and_written(ops, device, layout):
    x, out = LAYOUTS[layout](), LAYOUTS[layout]()
    assert_array_equal(ops.plus_one(x, device=device), x + 1, strict=True)
    assert ops.plus_one(x, out=out, device=device) is out
    assert_array_equal(out, x + 1)


def test_the_gaps_of_an_output_are_left_alone(ops, device):
    whole = np.full(9, -1, np.float32)
    ops.plus_one(f32(4), out=whole[1::2], device=device)
    assert whole.tolist() == [-1, 1, -1, 2, -1, 3, -1, 4, -1]


def test_an_output_starts_as_zeros(ops, device):
    assert ops.first_only([7, 8, 9], out=f32(3), device=device).tolist() == [7, 0, 0]


def test_a_batch_is_counted_in_row_major_order_whatever_the_strides(ops, device):
    out = np.zeros((3, 2), np.int32).T
    ops.position(f32(3, 2).T, out=out, device=device)
    assert out.tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    ("left", "right"), [((3, 1), (4,)), ((2, 1, 4), (3, 1)), ((), (5,)), ((0, 1), (1, 3))]
)
def test_batches_broadcast_as_numpy_does(ops, device, left, right):
    a, b = f32(*left), f32(*right)
    assert_array_equal(ops.add(a, b, device=device), a + b, strict=True)


def test_a_number_stands_for_a_batch(ops, device):
    assert ops.add(0.5, f32(2, 2), device=device).tolist() == [[0.5, 1.5], [2.5, 3.5]]


def test_an_output_may_be_the_very_same_view_as_an_input(ops, device):
    x = np.array([3, 5], np.float32)
    ops.square_plus(x, out=x, device=device)
    assert x.tolist() == [12, 30]
    ops.add(x, x[:], out=x, device=device)
    assert x.tolist() == [24, 60]


def test_in_place_is_refused_where_it_would_change_the_answer(ops, device):
    x = f32(100)
    with pytest.raises(klc.ArgumentError, match="`y` is `x` itself"):
        ops.mirrored(x, out=x, device=device)
    assert_array_equal(x, f32(100))


def test_interleaved_views_do_not_overlap(ops, device):
    x = f32(6)
    ops.plus_one(x[::2], out=x[1::2], device=device)
    assert x.tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "call",
    [
        lambda ops, x: ops.add(x, x.T, out=x),
        lambda ops, x: ops.plus_one(x[1:], out=x[:-1]),
        lambda ops, x: ops.accumulate(x, x),
        lambda ops, x: ops.halves(f32(6), out=(x[0], x[0])),
        lambda ops, x: ops.plus_one(f32(2, 2), out=as_strided(x, (2, 2), (4, 4))),
    ],
)
def test_any_other_overlap_is_refused_before_a_write(ops, call):
    x = f32(3, 3)
    with pytest.raises(klc.ArgumentError, match=r"overlaps|share their memory"):
        call(ops, x)
    assert_array_equal(x, f32(3, 3))


def test_a_read_only_array_is_an_input_only(ops, device):
    x = f32(3)
    x.flags.writeable = False
    assert ops.plus_one(x, device=device).tolist() == [1, 2, 3]
    with pytest.raises(klc.ArgumentError, match="read-only"):
        ops.plus_one(f32(3), out=x, device=device)
    with pytest.raises(klc.ArgumentError, match="read-only"):
        ops.scale(x, device=device)


def test_repeated_calls_are_checked_like_the_first(ops):
    x, memory = f32(16), f32(64)
    for _ in range(4):
        ops.plus_one(memory[:16], out=memory[32:48])
        ops.plus_one(x, out=x)
    assert_array_equal(x, f32(16) + 4)
    for _ in range(4):
        ops.plus_one(f32(32), out=memory[16:48])
    with pytest.raises(klc.ArgumentError, match="overlaps"):
        ops.plus_one(memory[:32], out=memory[16:48])


def test_overlap_agrees_with_counting_bytes():
    rng, memory = np.random.default_rng(0), np.zeros(400, np.uint8)

    def random_view():
        shape, strides = rng.integers(0, 4, 2), rng.integers(-9, 10, 2)
        start = int(rng.integers(190, 210))
        places = [
            start + int(np.dot(index, strides)) + byte
            for index in itertools.product(*map(range, shape))
            for byte in range(2)
        ]
        return NUMPY.view(np.ndarray(shape, np.int16, memory, start, strides), HOST), places

    for _ in range(1000):
        (written, written_bytes), (read, read_bytes) = random_view(), random_view()
        collides = len(set(written_bytes)) < len(written_bytes) or {*written_bytes} & {*read_bytes}
        try:
            find_aliases({"written": written, "read": read}, mutable=["written"], outs=[])
        except Misfit:
            assert collides
        else:
            assert not collides
