"""Every kernel of the corpus agrees with its peer, at a small size. Nothing is timed.

The other spellings of each would add half as much again, so they run only with `--huge`.
"""

import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
KERNELS = [
    pytest.param(file.stem, kernel, marks=[pytest.mark.huge] * ("_as_" in kernel))
    for file in sorted(ROOT.glob("benchmarks/corpus/*.kl"))
    for kernel in re.findall(r"^kernel (\w+)", file.read_text(), re.MULTILINE)
]


@pytest.fixture
def probe(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("benchmarks.probes.corpus")


def small_work(probe, name, kernel, device="cpu"):
    assert name in probe.SETS
    [row] = (row for row in probe.rows((name,)) if kernel in row.spellings)
    return probe.CorpusWork(row, device, "small")


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("name", "kernel"), KERNELS)
def test_a_kernel_agrees_with_its_peer(probe, name, kernel, target):
    work = small_work(probe, name, kernel, target)
    assert not work.failure(work.call(kernel)(), is_peer=False)


def test_each_numba_peer_is_in_the_module_of_its_set(probe):
    pytest.importorskip("numba")
    for row in probe.rows():
        if "numba" in row.peers:
            assert callable(probe.CorpusWork(row, "cpu", "small").call("numba"))


@pytest.mark.parametrize("output", [0, 1])
@pytest.mark.parametrize("change", [0.1, float("nan")])
def test_one_wrong_element_is_noticed(probe, output, change):
    work = small_work(probe, "everyday", "rmsnorm_bwd")
    results = work.call("eager")()
    assert not work.failure(results, is_peer=False)
    results[output].view(-1)[5] += change
    assert f"1 of the {results[output].numel()} elements" in work.failure(results, is_peer=False)


def test_the_report_ranks_the_rows_and_keeps_the_held_out_ones_apart(probe):
    results, report = (importlib.import_module(f"benchmarks.{n}") for n in ("results", "report"))
    costs = {"a/x": 1, "a/x_as_parallel": 2, "b/y": 16, "held_out/z": 8}
    lines = [
        results.ResultLine(
            name,
            {"kl": results.Measurement(cost), "eager": results.Measurement(4)},
            0.8,
            is_ranked=True,
        )
        for name, cost in costs.items()
    ]
    text = report.markdown(results.Results("command", "cpu", {}, None, {"corpus": lines}))
    assert re.findall(r"\| (\w+/\w+)", text) == ["b/y", "held_out/z", "a/x_as_parallel", "a/x"]
    assert "corpus, over 2 kernels: a geometric mean of 1.00" in text
    assert "50% at 0.8 or more (target 95%); 1 under 0.5" in text
    assert "held_out, over 1 kernels: a geometric mean of 0.50" in text
    assert (
        "the spellings of 0 of 1 kernels are within 1.3 times of each other. Not a/x 2.0." in text
    )
