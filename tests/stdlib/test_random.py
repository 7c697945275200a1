"""`random` gives Philox4x32-10's published answers, and the streams that the manual describes."""

import numpy as np
import pytest

import klc

SOURCE = """
from random import bits, normal, philox, uniform

kernel block(c: u32[4], k: u32[2]) -> (y: u32[4]) {
    (y[0], y[1], y[2], y[3]) = philox((c[0], c[1], c[2], c[3]), (k[0], k[1]))
}

kernel streams(seed: u64, i: i64[N]) -> (b: u32[N], u: f32[N], n: f32[N]) {
    b = bits(seed, i)
    u = uniform(seed, i)
    n = normal(seed, i)
}
"""

# Counter, key and result, from the known-answer vectors of Random123.
KNOWN_ANSWERS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


@pytest.fixture(scope="module")
def kernels():
    return klc.compile(SOURCE)


@pytest.mark.parametrize(("counter", "key", "expected"), KNOWN_ANSWERS)
def test_known_answers(kernels, counter, key, expected, device):
    assert kernels.block(counter, key, device=device).tolist() == expected


@pytest.mark.parametrize("seed", [0, 0xFEDCBA9876543210])
def test_seed_and_index_select_the_documented_words(kernels, seed, device):
    def halves(value):
        return [value & 0xFFFFFFFF, (value >> 32) & 0xFFFFFFFF]

    indices = [0, 1, 2, 2**32 + 5, -1]
    words = np.array([kernels.block([*halves(i), 0, 0], halves(seed)) for i in indices]).T
    bits, uniform, normal = kernels.streams(seed, indices, device=device)
    np.testing.assert_array_equal(bits, words[0])
    np.testing.assert_array_equal(uniform, (words[0] >> 8) / 2**24)
    radius = np.sqrt(-2 * np.log(((words[2] >> 1) + 0.5) / 2**31))
    expected = radius * np.cos(2 * np.pi * (words[3] >> 8) / 2**24)
    np.testing.assert_allclose(normal, expected, atol=3e-6)


def test_distributions(kernels):
    count = 1_000_000
    _, uniform, normal = kernels.streams(1, np.arange(count))
    assert 0 <= uniform.min() < uniform.max() < 1
    np.testing.assert_allclose(np.histogram(uniform, 10, (0, 1))[0], count / 10, rtol=0.015)
    moments = [np.mean(normal.astype(np.float64) ** k) for k in (1, 2, 3, 4)]
    np.testing.assert_allclose(moments, [0, 1, 0, 3], atol=0.04)
    assert abs(np.corrcoef(uniform, normal)[0, 1]) < 0.005
