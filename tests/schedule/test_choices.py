"""Every legal option is right, and a choice says truly whether it can change the bits."""

from pathlib import Path

import numpy as np
import pytest
from schedule import examples
from schedule.examples import AVX2, GPU, at_random, chosen, compiled_with, example, preferring
from schedule.test_shapes import REFERENCES, integers

from klc.compiler import pipeline
from klc.lang.errors import InternalError

pytestmark = pytest.mark.devices_in_turn

SHAPES = Path(__file__).with_name("shapes.kl").read_text()
SUITE = examples.SUITE.root.text


@pytest.mark.parametrize(("seed", "name"), list(enumerate(REFERENCES)))
def test_random_choices_give_the_same_integers(device, name, seed):
    x = integers((37, 301))
    with compiled_with(at_random(seed), SHAPES) as kernels:
        np.testing.assert_equal(getattr(kernels, name)(x, device=device), REFERENCES[name](x))


@pytest.mark.parametrize("name", ["softmax", "column_sum"])
def test_choices_that_keep_the_bits_do(device, name):
    x = np.random.default_rng(0).normal(size=(70, 1500)).astype(np.float32)
    results = []
    for seed in range(3):
        with compiled_with(at_random(seed, lambda each: not each.changes_bits), SUITE) as kernels:
            results.append(getattr(kernels, name)(x, device=device).tobytes())
    assert len(set(results)) == 1


def test_only_a_sum_that_rounds_makes_a_layout_matter():
    def risky(kernel, **extents):
        choices = pipeline.schedule(*example(kernel, GPU, **extents)).choices
        return {choice.site.name for choice in choices if choice.changes_bits}

    assert not risky("saxpy", S=1 << 20)
    assert not risky("histogram", N=1 << 28)
    assert {"threads", "width"} <= risky("total", S=1 << 20)


def test_a_choice_is_obeyed():
    call = example("softmax", GPU, B=4096, N=4096)
    [launch] = pipeline.plan(*call, preferring(threads=512, cluster=2)).launches
    assert (launch.threads, launch.cluster) == (256, 2)


@pytest.mark.parametrize("arch", [GPU, AVX2])
def test_a_site_names_one_choice_whatever_the_sizes(arch):
    def sites(length):
        schedule = pipeline.schedule(*example("softmax", arch, B=4096, N=length))
        assert chosen(schedule, "mapping") == ["groups"]
        return [choice.site for choice in schedule.choices]

    first, second = sites(2048), sites(4096)
    assert first == second
    assert len(set(first)) == len(first)
    lines = examples.SUITE.root.text.split("\n")
    assert lines[first[0].line - 1].strip().startswith("parallel")


def test_an_illegal_option_is_never_taken():
    with pytest.raises(InternalError):
        pipeline.plan(*example("saxpy", GPU, S=1 << 20), lambda choice: 3)
