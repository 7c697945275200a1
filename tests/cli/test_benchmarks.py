"""`python -m benchmarks` runs, catches wrong results, and reports honestly. Nothing is timed."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"benchmarks.{name}")


def benchmarks(*words):
    pytest.importorskip("matplotlib")
    command = [sys.executable, "-m", "benchmarks", *words]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_small_run(folder, target):
    pytest.importorskip("torch")
    small = "--shrink", "256", "--seconds", "0.001", "--rows", "saxpy", "--peers", "eager"
    table = benchmarks("--device", target, *small, "--out", folder)
    (line,) = json.loads(Path(f"{target}.json").read_text())["sections"]["suite"]
    assert line["moved"] == 12 * int(line["name"].split()[1])
    assert list(line["sides"]) == ["kl", "eager"]
    assert all(side["error"] < 1e-6 and side["cost"] > 0 for side in line["sides"].values())
    assert Path(f"{target}.md").read_text().strip() == table.strip()
    assert "PyTorch eager" in Path(f"{target}-suite.svg").read_text()


def test_a_small_run_of_products(folder):
    pytest.importorskip("torch")
    small = "--shrink", "128", "--seconds", "0.001", "--rows", "gated 64x", "--peers", "eager"
    assert "TFLOP/s" in benchmarks("products", *small, "--out", folder)
    (line,) = json.loads(Path("cpu.json").read_text())["sections"]["products"]
    assert line["operations"] == 4 * 64 * 112 * 32
    assert all(side["error"] < 1e-5 for side in line["sides"].values())


@pytest.mark.huge
def test_a_small_run_of_the_search(folder):
    pytest.importorskip("torch")
    small = "--shrink", "2", "--seconds", "0.001", "--rows", "discrete/knapsack"
    assert "Geometric mean of the gains" in benchmarks("tuning", *small, "--out", folder)
    (line,) = json.loads(Path("cpu.json").read_text())["sections"]["tuning"]
    assert 0 < line["sides"]["tuned"]["cost"] <= line["sides"]["kl"]["cost"]


def test_the_report_counts_only_sides_that_were_right(load):
    results = load("results")
    side, line = results.Measurement, results.ResultLine
    lines = [
        line(
            "a",
            {"kl": side(1), "eager": side(4), "numba": side(0.1, failure="wrong")},
            1,
            moved=8e9,
        ),
        line("b", {"kl": side(4), "eager": side(1)}, 0.95, moved=8e9),
        line("c", {"kl": side(failure="crashed"), "eager": side(1)}, 0.95, moved=8e9),
    ]
    saved = results.Results("command", "cpu", {}, 8.0, {"suite": lines}).to_json()
    text = load("report").markdown(results.Results.from_json(saved))
    assert "KL's share of copy, over 2 rows: 0.500" in text
    assert "KL over the best peer, over 2 rows: 1.000 (target 1.5: needs every row)" in text
    assert "1 of 3 rows meet their target" in text
    assert "0.95 MISSED" in text and "WRONG (80.0 GB/s)" in text and "c, kl: crashed" in text


def test_several_runs_make_one_page(load, folder):
    results = load("results")
    sides = {"kl": results.Measurement(1), "eager": results.Measurement(2)}
    for name in ("calls", "sorting"):
        sections = {name: [results.ResultLine("row", sides, 1)]}
        run = results.Results(f"run {name}", "cpu", {"CPU": "some"}, None, sections)
        Path(f"{name}.json").write_text(run.to_json())
    page = benchmarks("--redraw", folder / "calls.json", folder / "sorting.json")
    assert page.count("CPU: some") == 1
    assert "## calls\n\n`run calls`" in page and "## sorting\n\n`run sorting`" in page
    assert "calls" not in Path("sorting.md").read_text()


def test_one_wrong_element_is_noticed(load):
    pytest.importorskip("torch")
    work = load("probes.workload").Workload(
        load("rows").SuiteRow("softmax", (8, 100), "f32"), "cpu"
    )
    result = work.reference.float()
    assert work.error(result) <= work.tolerance(is_peer=False)
    for wrong in (result[3, 7] * 1.01, float("nan")):
        result[3, 7] = wrong
        assert not work.error(result) <= work.tolerance(is_peer=False)


def test_a_worker_reports_a_failure_or_a_timeout(load):
    module = load("worker")
    worker, hasty = module.ProbeProcess(timeout=60), module.ProbeProcess(timeout=0)
    try:
        with pytest.raises(module.ProbeError, match="TypeError"):
            worker.call("machine:describe")
        assert worker.call("machine:describe", "cpu", 3)["threads"] == "3"
    finally:
        worker.stop()
    with pytest.raises(module.ProbeError, match="no answer"):
        hasty.call("machine:describe", "cpu", 3)
