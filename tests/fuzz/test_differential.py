"""The quick, seeded part of differential testing. `python -m fuzz` is the long part."""

import random
import shutil

import hypothesis
import pytest
from hypothesis import strategies

from fuzz import branches, rows, statements
from fuzz.trial import RecklessTrial, Trial


def check_programs(kind, theme, count, seed, *how):
    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategies.randoms(use_true_random=True))
    def holds(chance):
        trial = kind.draw(chance, 600, [theme])
        outcome = trial.run(*how)
        assert not outcome.is_failure, f"{outcome.detail}\n{trial}"

    holds()


@pytest.mark.parametrize(
    ("theme", "count"),
    [("anything", 10), ("tiles", 6), ("operators", 5), ("stencils", 2), ("sums", 6)],
)
def test_random_programs(device, theme, count):
    check_programs(Trial, theme, count, 0, device)


def test_reckless_programs(device):
    check_programs(RecklessTrial, "anything", 10, 2, device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("route", ["klm", "c"])
@pytest.mark.parametrize("theme", ["anything", "sums"])
def test_other_routes(device, route, theme):
    if route == "c" and not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    trial = Trial.draw(random.Random(1), 400, [theme])
    outcome = trial.run(device, route)
    assert outcome.kind == "agreed", f"{outcome.detail}\n{trial}"


# In 627 a tile's extent holds a quotient of the row's index.
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.huge), 2, 627, 1006])
def test_random_loops_whose_rows_share_their_keys(device, seed):
    rows.check(seed, device)


@pytest.mark.parametrize("seed", [0, 1, 2, 3])
def test_random_statements_over_the_same_elements(device, seed):
    statements.check(seed, device)


@pytest.mark.parametrize("seed", [0, 1, 2, 3])
def test_random_loops_with_borders_and_branches(device, seed):
    branches.check(seed, device)
