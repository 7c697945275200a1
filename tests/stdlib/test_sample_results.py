"""The samples' kernels on awkward sizes that are known only at the call, against NumPy."""

import functools
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import klc


@functools.cache
def sample(name):
    return klc.load(Path(__file__).parents[2] / "samples" / f"{name}.kl")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def pixels(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def test_rmsnorm_backward(device):
    (dy, dh, h), weight = normal(3, 11, 37), normal(37)
    scale = 1 / np.sqrt(np.mean(h * h, axis=1))
    dx, dweight = sample("rmsnorm").add_rmsnorm_backward(dy, dh, h, scale, weight, device=device)
    s = scale[:, None, None]
    jacobian = s * np.eye(37) - s**3 * h[:, :, None] * h[:, None, :] / 37
    assert_allclose(dx, np.einsum("bij,bj->bi", jacobian, dy * weight) + dh, atol=1e-5)
    assert_allclose(dweight, np.sum(dy * h * scale[:, None], axis=0), atol=1e-5)


def test_attention(device):
    q, k, v = normal(3, 2, 19, 5)
    weights = np.tril(np.exp(q @ k.mT / np.sqrt(5)))
    expected = weights @ v / weights.sum(axis=-1, keepdims=True)
    assert_allclose(sample("attention").attention(q, k, v, device=device), expected, atol=1e-5)


def test_packed_attention(device):
    (q, k, v), start = normal(3, 2, 40, 8), np.repeat([0, 13, 14], [13, 1, 26])
    fading, sink = np.float32([0, 0.1]), np.float32([-1, 2])
    distance = np.arange(40)[:, None] - np.arange(40)
    weights = np.exp(q @ k.mT / np.sqrt(8) - fading[:, None, None] * distance)
    weights *= (distance >= 0) & (np.arange(40) >= start[:, None])
    expected = weights @ v / (weights.sum(-1, keepdims=True) + np.exp(sink)[:, None, None])
    found = sample("attention").packed_attention(q, k, v, start, fading, sink, device=device)
    assert_allclose(found, expected, atol=1e-5)


def test_quantise(device):
    x = normal(131)
    q, scale = sample("quantise").quantise8(x, device=device)
    assert_array_equal(scale, np.maximum.reduceat(abs(x), np.arange(0, 131, 32)) / 127)
    assert_array_equal(q, np.round(x / scale.repeat(32)[:131]))
    packed, scale = sample("quantise").quantise4(x[:96], device=device)
    codes = np.round(x[:96] / scale.repeat(32)) + 8
    assert_array_equal(packed, codes[::2] + 16 * codes[1::2])


def test_nbody(device):
    position, mass = normal(37, 3), abs(normal(37))
    offset = np.float64(position[None] - position[:, None])
    pull = mass / (np.sum(offset**2, axis=-1) + 1e-6) ** 1.5
    got = sample("nbody").acceleration(position, mass, device=device)
    assert_allclose(got, np.einsum("ij,ijk->ik", pull, offset), rtol=1e-4, atol=1e-5)


def test_heat(device):
    plate = normal(7, 35)
    got, steps = sample("heat").settle(plate, limit=3, device=device)
    for _ in range(3):
        around = plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:]
        plate[1:-1, 1:-1] = 0.25 * around
    assert steps == 3
    assert_array_equal(got, plate)


def test_spmv(device):
    dense = np.tril(normal(45, 41), -2)
    (row, column), x = np.int32(dense.nonzero()), normal(41)
    start = np.searchsorted(row, np.arange(46)).astype(np.int32)
    got = sample("spmv").spmv(start, column, dense[row, column], x, device=device)
    assert_allclose(got, dense @ x, atol=1e-5)


def test_blur_and_edges(device):
    image = pixels(7, 19, 3)
    bell = np.exp(-0.5 * np.arange(-2, 3) ** 2)
    windows = sliding_window_view(np.pad(image, [(2, 2), (2, 2), (0, 0)], "edge"), (5, 5), (0, 1))
    expected = windows @ bell @ bell / bell.sum() ** 2
    assert_allclose(sample("blur").blur(image, device=device), expected, atol=0.501)

    patches = sliding_window_view(image, (3, 3), (0, 1))
    slope = np.hypot(patches @ [-1, 0, 1] @ [1, 2, 1], patches @ [1, 2, 1] @ [-1, 0, 1])
    expected = np.pad(np.minimum(slope.max(axis=-1) // 4, 255), 1)
    assert_array_equal(sample("blur").edges(image, device=device), expected)


def test_dither(device):
    grey = pixels(3, 36)
    dots = sample("dither").halftone(grey, device=device)
    white = grey.repeat(2, 0).repeat(2, 1) >= np.tile([[32, 160], [224, 96]], grey.shape)
    assert_array_equal(dots, 255 * white)
    assert_array_equal(sample("dither").pack(dots, device=device), np.packbits(white, axis=1))


def test_compact(device):
    x = normal(1001)
    kept, count = sample("compact").keep_above(x, 0.5, device=device)
    assert_array_equal(np.sort(kept[:count]), np.sort(x[x > 0.5]))
    assert not kept[count:].any()


@pytest.mark.huge("sim")
def test_a_transform_of_two_stages(device):
    x = normal(3, 512).view(np.complex64)
    assert_allclose(sample("fft").fft(x, device=device), np.fft.fft(x), atol=1e-4)
