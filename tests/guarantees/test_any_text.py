"""A damaged program gets diagnostics or becomes native code, and never an internal error."""

import random

import pytest
from fuzz.mutants import Mutant


@pytest.mark.parametrize(("target", "seeds"), [("cpu", range(25)), ("cuda", range(25, 50))])
def test_mutants_are_refused_or_compiled(target, seeds):
    outcomes = {seed: Mutant.draw(random.Random(seed)).run(target) for seed in seeds}
    assert not {seed: outcome for seed, outcome in outcomes.items() if outcome.is_failure}
    assert {outcome.kind for outcome in outcomes.values()} == {"compiled", "refused"}
