"""The samples and the suite, with `f64` for every float, against central differences."""

import re
from pathlib import Path

import numpy as np
import pytest
from gradient.differences import check_gradient, example

import klc

ROOT = Path(__file__).parents[2]
KERNELS = {
    "benchmarks/suite": "saxpy bias_gelu swiglu black_scholes stencil transposed softmax rmsnorm "
    "layernorm cross_entropy total column_sum running_sum",
    "samples/attention": "attention",
    "samples/dropout": "dropout",
    "samples/heat": "settle",
    "samples/lattice_boltzmann": "flow",
    "samples/nbody": "acceleration",
    "samples/operators": "extent moving_average",
    "samples/rmsnorm": "add_rmsnorm",
    "samples/spmv": "spmv spmv_unsorted",
    "samples/throw": "misfit",
}
SIZES = {"M": 7, "N": 70, "V": 70, "D": 5, "R": 3, "Z": 6, "C": 4}
SIZES |= {"rows": 3, "steps": 3, "limit": 5, "seed": 1}


@pytest.mark.huge
@pytest.mark.parametrize(
    ("file", "name"), [(file, name) for file, names in KERNELS.items() for name in names.split()]
)
def test_a_gradient_is_the_slope(file, name, device):
    source = re.sub(r"\bf32\b", "f64", (ROOT / f"{file}.kl").read_text()).replace(
        "T: float", "T: f64"
    )
    kernel = getattr(klc.compile(source), name)
    arguments = example(kernel, SIZES)
    for key, each in arguments.items():
        if isinstance(each, np.ndarray) and each.dtype.kind == "f":
            arguments[key] = 0.1 + 0.1 * abs(each)
    if name == "spmv":
        arguments["start"] = np.int32([0, 2, 2, 6])
    check_gradient(kernel, arguments, run=lambda each, given: each(**given, device=device))
