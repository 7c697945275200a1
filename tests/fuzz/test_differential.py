"""The quick, seeded part of differential testing. `python -m fuzz` is the long part."""

import os
import random
import signal

import hypothesis
import pytest
from hypothesis import strategies

from fuzz.__main__ import Worker
from fuzz.draw import draw_case
from fuzz.program import nodes
from fuzz.shrink import shrink
from fuzz.statements import Parallel
from fuzz.trial import Outcome, RecklessTrial, Trial


@pytest.mark.parametrize(("kind", "seed"), [(Trial, 0), (Trial, 1), (RecklessTrial, 2)])
def test_random_programs(device, kind, seed):
    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=10,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategies.randoms(use_true_random=True))
    def holds(chance):
        trial = kind.draw(chance, 600)
        outcome = trial.run(device)
        assert not outcome.is_failure, f"{outcome.detail}\n{trial}"

    holds()


def test_one_wrong_bit_is_noticed():
    trial = Trial.draw(random.Random(1), 150)
    assert trial.run("cpu").kind == "agreed"
    after = next(after for each, after in trial.calls[0].expected.items() if each.role != "in")
    after.reshape(-1).view("u1")[0] ^= 1
    assert trial.run("cpu").kind == "wrong"


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        (lambda: Outcome("agreed"), "agreed"),
        (lambda: 1 // 0, "exception"),
        (lambda: os._exit(1), "crash"),
        (lambda: signal.raise_signal(signal.SIGALRM), "hang"),
    ],
)
def test_a_worker_may_die(answer, kind):
    worker = Worker(answer, patience=60)
    worker.connection.send(())
    assert worker.outcome().kind == kind
    worker.stop()


def test_shrinking_keeps_only_what_matters():
    def has_loop(case):
        return any(isinstance(node, Parallel) for node in nodes(case[0].body))

    cases = (draw_case(random.Random(seed), 800) for seed in range(100))
    case = next(each for each in cases if has_loop(each) and len(each[0].body) > 2)
    [loop] = shrink(case, has_loop)[0].body
    assert loop.body == ()
