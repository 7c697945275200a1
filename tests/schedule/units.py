"""What the tests of products share: a device for each unit that multiplies."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

PRODUCTS = (Path(__file__).parents[2] / "benchmarks" / "products.kl").read_text()
BF16 = ml_dtypes.bfloat16
UNITS = [
    "cpu",
    "sim:sm_90a",
    "sim:sm_80",
    pytest.param("cuda", marks=pytest.mark.gpu),
    pytest.param("cuda:sm_80", marks=pytest.mark.gpu),
]


def select(unit, monkeypatch):
    """Gives the device, which from now on compiles for that unit."""
    device, _, arch = unit.partition(":")
    if device == "cuda":
        from klc.runtime.devices import cuda

        monkeypatch.setattr(cuda.gpu(0), "arch", arch or cuda.gpu(0).arch)
    elif arch:
        monkeypatch.setenv("KLC_CUDA_ARCH", arch)
    return device


def integers(shape, dtype=BF16):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)
