"""Gradients against central differences. `--huge` compiles every case, for every device."""

import re
from pathlib import Path

import numpy as np
import pytest
from gradient.differences import check_gradient, example
from gradient.interpreted import interpret

import klc

SOURCE = Path(__file__).with_name("cases.kl")
NAMES = re.findall(r"\n\nkernel (\w+)", SOURCE.read_text())


@pytest.fixture(scope="module")
def cases():
    return klc.load(SOURCE)


def first_gradient(kernel):
    floats = [name for name, each in example(kernel).items() if np.asarray(each).dtype.kind == "f"]
    return kernel.gradient(floats)


def unless_huge(quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.huge) for name in NAMES]


@pytest.mark.parametrize("name", unless_huge(set(NAMES) - {"jumps", "products", "planes", "walks"}))
def test_a_gradient_is_the_slope(cases, name):
    kernel = getattr(cases, name)
    check_gradient(kernel, example(kernel), run=interpret)


@pytest.mark.parametrize("name", ["rows", "branches"])
def test_so_is_a_gradient_of_a_gradient(cases, name):
    kernel = first_gradient(getattr(cases, name))
    check_gradient(kernel, example(kernel), run=interpret)


@pytest.mark.parametrize("name", unless_huge({"rows"}))
def test_compiled(cases, name, device):
    kernel = getattr(cases, name)
    check_gradient(kernel, example(kernel), run=lambda each, given: each(**given, device=device))


@pytest.mark.huge
@pytest.mark.parametrize("name", NAMES)
def test_second_order_compiled(cases, name):
    kernel = first_gradient(getattr(cases, name))
    check_gradient(kernel, example(kernel))


@pytest.mark.huge
@pytest.mark.parametrize(
    "name", ["by_element", "rows", "views", "windows", "causal", "gathers", "branches"]
)
def test_large_enough_to_be_split(cases, name, device):
    kernel, rows = getattr(cases, name), 40 if device == "sim" else 300
    arguments = example(kernel, {"L": 3, "M": rows, "N": 1031})
    check_gradient(
        kernel,
        arguments,
        run=lambda each, given: each(**given, device=device),
        step=1e-8,
        rtol=1e-4,
    )
