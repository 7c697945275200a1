"""`klc tune`. A made-up clock says which candidate is fastest, so nothing here is timed."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from klc.cli.tuning import trials
from klc.cli.tuning.statements import levers
from klc.compiler import pipeline
from klc.lang.errors import InternalError

SOURCE = """\
# Adds in place.
kernel add[const K = 1, const UNUSED = 1](mut x: f32[N]) {
\t# Every element.
\tx += K  # at once
}
"""
TUNE = "tune add.kl x=randn(999)"
HEADING = r'\t@schedule\(target = "[\w-]+", when = K == 1 and UNUSED == 1 and 512 < N <= 1024'


@pytest.fixture
def file(monkeypatch):
    monkeypatch.setattr("klc.cli.tuning.search._FARTHEST", 1)
    monkeypatch.setattr("klc.cli.tuning.search._HOPELESS", np.inf)
    Path("add.kl").write_text(SOURCE)
    return Path("add.kl")


@pytest.fixture
def clock(monkeypatch):
    """Makes code twice as fast if it has this option, and tries only choices of that name."""

    def favour(name, option, also=lambda trial: 1):
        def seconds(rig, trial):
            is_favoured = any(c.site.name == name and o == option for c, o in trial.choices.items())
            return also(trial) * (1 if is_favoured else 2)

        def only(*arguments):
            return {key: state for key, state in levers(*arguments).items() if key.name == name}

        monkeypatch.setattr(trials.Rig, "seconds", seconds)
        monkeypatch.setattr("klc.cli.tuning.search.levers", only)

    return favour


def test_a_real_search_ends_and_changes_no_file(klc, file):
    np.save("x.npy", np.ones(999, "f4"))
    shown = klc("tune add.kl x=x.npy --seconds 0.01").stdout
    assert all(word in shown for word in ("1 candidate;", "before", "after", "gain"))
    assert file.read_text() == SOURCE and (np.load("x.npy") == 1).all()


def test_writing_keeps_the_rest_of_the_file_and_replaces_its_own_lines(klc, file, clock):
    saved = ("\ufeff" + SOURCE.replace("\n", "\r\n")).encode()
    file.write_bytes(saved)
    file.chmod(0o640)
    clock("unroll", 2)
    result = klc(f"{TUNE} --write")
    assert "2.00x" in result.stdout and "above line 4" in result.stdout
    assert "left out" not in result.stderr
    lines = file.read_bytes().split(b"\r\n")
    assert re.fullmatch(HEADING + r", unroll = 2\)", written := lines.pop(3).decode())
    assert b"\r\n".join(lines) == saved and written.strip() in result.stdout
    assert file.stat().st_mode & 0o777 == 0o640
    assert not klc("check add.kl").stderr

    file.write_bytes(first := file.read_bytes().replace(b"= 2)", b"= 2)  # mine"))
    assert "unchanged" in klc(f"{TUNE} --write").stderr
    clock("unroll", 4)
    klc(f"{TUNE} --write")
    assert file.read_bytes() == first.replace(b"unroll = 2", b"unroll = 4")


def test_a_line_goes_before_the_users_own_and_within_a_one_line_body(klc, file, clock):
    file.write_text("kernel add(mut x: f32[N]) { @schedule(width = 4); x += 1 }")
    clock("width", 2)
    klc(f"{TUNE} --write")
    assert re.search(r"{ @schedule\(.*, width = 2\); @schedule\(width = 4\); x", file.read_text())
    clock("width", 4)
    klc(f"{TUNE} --write")
    assert file.read_text() == "kernel add(mut x: f32[N]) { @schedule(width = 4); x += 1 }"


def test_consts_are_searched_and_one_that_changes_the_results_is_left_out(klc, file, clock):
    clock("none", None, also=lambda trial: 1 / (trial.consts["K"] * trial.consts["UNUSED"]))
    result = klc(f"{TUNE} -D K=1,2 -D UNUSED=1,3")
    assert "call it with -D K=1 -D UNUSED=3" in result.stdout and "3.00x" in result.stdout
    assert "left out -D K=2 -D UNUSED=1: its `x` differs" in result.stderr


@pytest.mark.parametrize(("fault", "status"), [(InternalError("no"), 0), (KeyboardInterrupt, 130)])
def test_a_failure_or_an_interruption_changes_no_file(klc, file, clock, monkeypatch, fault, status):
    clock("unroll", 2)
    compiled, calls = pipeline.compiled, []

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) > (1 if status == 0 else 2):
            raise fault
        return compiled(*arguments)

    monkeypatch.setattr(pipeline, "compiled", failing)
    result = klc(f"{TUNE} --write", status)
    assert ("interrupted" if status else "left out line 4: unroll = 2: no") in result.stderr
    assert file.read_text() == SOURCE


def test_a_file_that_is_edited_meanwhile_is_left_alone(klc, file, clock):
    clock("unroll", 2, also=lambda trial: file.write_text(SOURCE + "# newer") and 1)
    result = klc(f"{TUNE} --write", 1)
    assert "unroll = 2" in result.stdout and "has changed" in result.stderr
    assert file.read_text() == SOURCE + "# newer"


def test_wrong_usage(klc, file):
    klc.refuses(f"{TUNE} --seconds 0", "--seconds", 2)
    klc.refuses(f"{TUNE} -D K=1,many", "must be a number", 2)
    klc.refuses("tune ops.kl same x=[1] -D T=f32,f64", "only a `const`", 2)
    klc.refuses("tune ops.klm", "compiled module", 2)
    klc.refuses("tune ops.kl pick x=ones(2) at=[5]", "is outside `x`")


@pytest.mark.parametrize("dtype", ["f8", "f4", "c8", ml_dtypes.bfloat16])
def test_results_may_differ_only_by_rounding(dtype):
    expected = np.array([1, 0, np.nan, np.inf], dtype)
    eps = float(ml_dtypes.finfo(dtype).eps)
    assert trials.agrees(np.array([1 + eps, eps / 2, np.nan, np.inf], dtype), expected)
    for wrong in ([1.1, 0, np.nan, np.inf], [1, 0, 0, np.inf], [1, np.nan, np.nan, np.inf]):
        assert not trials.agrees(np.array(wrong, dtype), expected)
