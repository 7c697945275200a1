"""The fuzzer notices what it is there to notice, and reports it."""

import os
import random
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fuzz.comparison import difference
from fuzz.generator.programs import draw_case
from fuzz.outcome import Outcome
from fuzz.shrink import shrink
from fuzz.tree.expressions import LEAD, Frame, Name, constant
from fuzz.tree.program import nodes
from fuzz.tree.statements import Parallel
from fuzz.tree.sums import PAIRWISE_DEPTH, RoundedSum
from fuzz.trial import Trial
from fuzz.worker import Worker


def test_one_wrong_bit_is_noticed():
    trial = Trial.draw(random.Random(1), 150, ["anything"])
    assert trial.run("cpu").kind == "agreed"
    after = next(after for each, after in trial.calls[0].expected.items() if each.role != "in")
    after.reshape(-1).view("u1")[0] ^= 1
    assert trial.run("cpu").kind == "wrong"


def test_the_error_bound_tells_a_pairwise_sum_from_one_that_drifts():
    terms = np.full(8192, 0.1, np.float32)
    x, y = Name("f32", (constant(terms.size),), "x"), Name("f32", (), "y")
    frame = Frame({"x": np.expand_dims(terms, tuple(range(LEAD)))})
    RoundedSum("", y, (x,), np.sum, terms.size, PAIRWISE_DEPTH).run(frame)
    assert not difference(np.asarray(terms.sum()), frame.values["y"])
    assert difference(np.asarray(terms.cumsum()[-1]), frame.values["y"])
    assert difference(np.asarray(np.float32("nan")), frame.values["y"])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("answer", "kind", "detail"),
    [
        (lambda: Outcome("agreed"), "agreed", ""),
        (lambda: 1 // 0, "exception", "ZeroDivisionError"),
        (lambda: os._exit(os.write(2, b"last words")), "crash", "last words"),
        (lambda: signal.raise_signal(signal.SIGALRM), "hang", "in <lambda>"),
    ],
)
def test_a_worker_may_die(answer, kind, detail):
    worker = Worker(answer)
    worker.ask(60)
    outcome = worker.outcome()
    worker.stop()
    assert outcome.kind == kind
    assert detail in outcome.detail


def test_a_run_that_is_cut_short_prints_its_counts(tmp_path):
    flags = ["--programs=100000", "--seconds=1", "--length=200", "--routes=kl", "--jobs=1"]
    command = [sys.executable, "-m", "fuzz", *flags, f"--failures={tmp_path}"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"^cpu, kl.*: \d+ agreed.*^0 of \d+ programs failed", done.stdout, re.M | re.S)


def test_shrinking_keeps_only_what_matters():
    def has_loop(case):
        return any(isinstance(node, Parallel) for node in nodes(case[0].body))

    cases = (draw_case(random.Random(seed), 800, ["anything"]) for seed in range(100))
    case = next(each for each in cases if has_loop(each) and len(each[0].body) > 2)
    [loop] = shrink(case, has_loop)[0].body
    assert loop.body == ()
