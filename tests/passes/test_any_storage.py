"""Random chains of tensors that can fail have one outcome, whichever of them are stored."""

import pytest
from ir.chance import randomized
from passes.lowering import elaborated, optimised, outcome

from klc.compiler.passes.recomputation import Recomputation

STAGES = [
    "[{a}[j - 1] + {b}[j] for j in N]",
    "[{a}[j + 1] - {b}[j] for j in N]",
    "[clamped({a})[j - 1] + padded({b})[j + 1] for j in N]",
    "[{a}[2 * j] for j in N]",
    "[{a}[j + v[j] - 2] for j in N]",
    "[{a}[j - 1] if j > 0 else {b}[j + 2] for j in N]",
    "[sum({a}[j + arange(2)]) for j in N]",
    "[sum({a}[j + arange(K)] * w) for j in N]",
    "[m[j - 1 : j - 1 + K] @ w for j in N]",
    "[sum([v[j + p - q] + v[j + p] for (p, q) in (K, K)]) for j in N]",
    "where(v > 1, {a}, {b})",
    "{a}[::-1] + 1",
    "{a} * {b} % 7",
]
USES = [
    "y[3 : N - 3] += {a}[3 : N - 3]",
    "y[1 : N - 2] += {a}[2 : N - 1]",
    "y[0] += {a}[3]",
    "y += where(v > 3, {a}, 0)",
    "elementwise j in 2..N - 2 {{ y[j] += {a}[j] }}",
    "z += {a}[:, None] * w",
    "for k in K {{ y += {a} }}",
    "m = v\ny[2:4] += {a}[2:4]",
]


def program(rng):
    names = ["v", "m"]

    def filled(template):
        return template.format(a=rng.choice(names[-2:]), b=rng.choice(names))

    lines = []
    for number in range(rng.randint(2, 5)):
        lines.append(f"let t{number} = {filled(rng.choice(STAGES))}")
        names.append(f"t{number}")
    lines += [filled(each) for each in rng.sample(USES, rng.randint(1, 2))]
    header = "kernel f(v: i64[N], mut m: i64[N], w: i64[K]) -> (y: i64[N], z: i64[N, K])"
    return "\n".join([f"{header} requires N >= 6 {{", *lines, "}"])


@randomized(30)
def test_the_outcome_does_not_depend_on_what_is_stored(rng):
    source = program(rng)
    before = elaborated(source)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Recomputation, "is_worse", lambda self, op: rng.random() < 0.6)
        after = optimised(before)
    for sizes in {"N": 9, "K": 0}, {"N": 8, "K": 2}:
        assert outcome(after, sizes) == outcome(before, sizes), source
