"""Seeded random tests. Set KLC_EXAMPLES_FACTOR to run that many times more examples."""

import os

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

FACTOR = int(os.environ.get("KLC_EXAMPLES_FACTOR", "1"))


def randomized(examples):
    """Passes a test `rng`, a `random.Random` whose seed Hypothesis chooses and reports."""
    profile = settings(
        max_examples=examples * FACTOR,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: profile(given(rng=st.randoms(use_true_random=True))(test))
