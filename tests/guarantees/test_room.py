"""Temporary tensors of any size either work or get a clear error. None overflows a stack."""

import numpy as np
import pytest

import klc


def with_tiles(count, simd):
    tiles = "".join(f"var t{k} = zeros(i64, 2000); t{k}[x[i]] = 1\n" for k in range(count))
    total = " + ".join(f"t{k}[x[i] + {k}]" for k in range(count))
    loop = f"elementwise i in N {simd} {{ {tiles} y[i] = {total} }}"
    return klc.compile(f"kernel k(x: i64[N]) -> (y: i64[N]) {{ {loop} }}").k


def test_a_lanes_tiles_are_limited_only_on_a_gpu(device):
    x = np.arange(3)
    assert with_tiles(1, "simd 8")(x, device=device).tolist() == [1, 1, 1]
    assert with_tiles(12, "simd 64")(x, device=device).tolist() == [1, 1, 1]
    if device == "cpu":
        assert with_tiles(20, "simd 64")(x, device=device).tolist() == [1, 1, 1]
    else:
        with pytest.raises(klc.CompileError, match="the tiles of one thread"):
            with_tiles(20, "simd 64")(x, device=device)


def test_shared_memory_is_limited():
    steps = "s += sum(x[i] * s + 1)\n" * 60
    loop = f"parallel i in M {{ var s: f64 = 0\n{steps}y[i] = s }}"
    kernel = klc.compile(f"kernel k(x: f64[M, N]) -> (y: f64[M]) {{ {loop} }}").k
    with pytest.raises(klc.CompileError, match="48 KiB of shared memory"):
        kernel(np.ones((3, 20_000)), device="sim")


@pytest.mark.parametrize("scope", ["for i in 1", "parallel i in 3"])
def test_a_tile_larger_than_memory(device, scope):
    body = "var t = zeros(f32, (n, n, n)); t[0, 0, 0] = 1; t += t[::-1]; y[i] = sum(t)"
    kernel = klc.compile(f"kernel k(n: i64) -> (y: f32[3]) {{ {scope} {{ {body} }} }}").k
    with pytest.raises(klc.DeviceError, match="out of memory"):
        kernel(1 << 40, device=device)
    assert kernel(5, device=device)[0] == 2


def test_a_tile_whose_length_is_data(device):
    body = "var t = arange(x[i]); t += t[::-1]; y[i] = sum(t)"
    kernel = klc.compile(f"kernel k(x: i64[N]) -> (y: i64[N]) {{ parallel i in N {{ {body} }} }}").k
    assert kernel([3, 4096], device=device).tolist() == [6, 4096 * 4095]
    with pytest.raises(klc.KernelError, match="room for only 4098"):
        kernel([3, 1 << 45], device=device)
        klc.synchronize()
