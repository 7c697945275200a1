"""Random loops whose rows share their keys. All values are small integers, so results are exact.

`python -m fuzz.rows FIRST_SEED COUNT DEVICES` runs many.
"""

import random
from types import SimpleNamespace

import ml_dtypes
import numpy as np
from schedule.examples import at_random, compiled_with, preferring

from fuzz.seeds import check_seeds

TYPES = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "f32": np.float32, "f64": np.float64}

# Each table has a piece of KL, and the same in NumPy for one row `r`.
BOUNDS = {
    "(0, N)": lambda r: (0, r.n),
    "(0, min(i + 1, N))": lambda r: (0, min(r.i + 1, r.n)),
    "(min(i, N), N)": lambda r: (min(r.i, r.n), r.n),
    "(min(max(i - 20, 0), N), min(i + 3, N))": lambda r: (
        min(max(r.i - 20, 0), r.n),
        min(r.i + 3, r.n),
    ),
    "(min(i // 7 * 5, N), min(i // 7 * 5 + 9, N))": lambda r: np.minimum(
        r.i // 7 * 5 + np.array([0, 9]), r.n
    ),
    "(0, max(N - 2 * i, 0))": lambda r: (0, max(r.n - 2 * r.i, 0)),
    "(ends[i, 0], ends[i, 1])": lambda r: r.ends[r.i],
    "(ends[b, 0], ends[b, 1])": lambda r: r.ends[r.b],
}
SCORES = {
    "k[b, first:end] @ q[b, i]": lambda r: r.k @ r.q,
    "q[b, i] @ transpose(k[b, first:end])": lambda r: r.k @ r.q,
    "k[b, first:end] @ T(q[b, i] * sign(sum(q[b, i])))": lambda r: r.k @ r.q * np.sign(r.q.sum()),
    "T(-k[b, first:end]) @ q[b, M - 1 - i]": lambda r: -r.k @ r.queries[-1 - r.i],
    "k[b, first:end] @ q[b, i] - v[b, first:end] @ v[b, i % N]": lambda r: (
        r.k @ r.q - r.v @ r.values[r.i % r.n]
    ),
    "bias[i, first:end] * 2": lambda r: r.bias * 2,
}
CHANGES = {
    "s": lambda r, s: s,
    "abs(s) - f32(i % 3)": lambda r, s: abs(s) - r.i % 3,
    "where((arange(end - first) + i) % 3 == 0, s, 1)": lambda r, s: np.where(
        (np.arange(len(s)) + r.i) % 3 == 0, s, 1
    ),
    "s + bias[i, first:end]": lambda r, s: s + r.bias,
    "where(s == max(s), 1, s * 0)": lambda r, s: (s == s.max(initial=-np.inf)) * 1.0,
    "clamp(s, -2, 2) * sign(sum(s))": lambda r, s: s.clip(-2, 2) * np.sign(s.sum()),
    "s + f32(arange(end - first) % 4)": lambda r, s: s + np.arange(len(s)) % 4,
}
SCALARS = {
    "sum(t)": lambda r, t: t.sum(),
    "max(max(t), -99) - min(min(t), 99)": lambda r, t: t.max(initial=-99) - t.min(initial=99),
    "wide(T)(argmax(t))": lambda r, t: t.argmax() if len(t) else -1,
    "t[(end - first) // 2] if first < end else 7": lambda r, t: t[len(t) // 2] if len(t) else 7,
    "3": lambda r, t: 3,
}
MIXTURES = {
    "T(clamp(t, -9, 9)) @ v[b, first:end]": lambda r, t: t.clip(-9, 9) @ r.v,
    "(T(sign(t)) @ v[b, first:end]) * f32(i % 2 + 1) + T(t > 0) @ v[b, first:end]": lambda r, t: (
        np.sign(t) @ r.v * (r.i % 2 + 1) + (t > 0) @ r.v
    ),
    "transpose(v[b, first:end]) @ t - sum(sign(t))": lambda r, t: t @ r.v - np.sign(t).sum(),
    "0": lambda r, t: 0,
}
SOURCE = """{fast}
kernel k[T: float](q: T[B, M, D], k: T[B, N, D], v: T[B, N, E], bias: f32[M, N], ends: i64[P, 2])
    -> (x: wide(T)[B, M], y: wide(T)[B, M, E], z: wide(T)[B, M, N]) requires N > 0 {{
    parallel (b, i) in (B, M) {{
        let (first, end) = {}
        let s = wide(T)({})
        let t = {}
        x[b, i] = {}
        y[b, i] = {}
        {store}
    }}
}}"""


def check(seed, device):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    tables = BOUNDS, SCORES, CHANGES, SCALARS, MIXTURES
    texts = [rng.choice(list(table)) for table in tables]
    bounds, score, change, scalar, mixture = (
        table[each] for table, each in zip(tables, texts, strict=True)
    )
    stores = rng.random() < 0.2
    source = SOURCE.format(
        *texts, fast=rng.choice(["", "@fast"]), store="z[b, i, first:end] = t" * stores
    )
    batch, (m, n) = rng.choice([1, 2]), rng.choices([1, 5, 16, 33, 64, 129, 200], k=2)
    (d, e), dtype = rng.choices([3, 8, 24, 64, 72], k=2), TYPES[rng.choice([*TYPES, "bf16"])]

    def drawn(*shape, dtype=dtype):
        values = numbers.integers(-1, 2, shape).astype(dtype)
        return values.swapaxes(-1, -2).copy().swapaxes(-1, -2) if rng.random() < 0.15 else values

    q, k, v, bias = (
        drawn(batch, m, d),
        drawn(batch, n, d),
        drawn(batch, n, e),
        drawn(m, n, dtype="f4"),
    )
    ends = np.sort(numbers.integers(0, n + 1, (m + batch, 2)))
    expected = x, y, z = np.zeros((batch, m)), np.zeros((batch, m, e)), np.zeros((batch, m, n))
    for b, i in np.ndindex(batch, m):
        row = SimpleNamespace(
            b=b, i=i, n=n, ends=ends, queries=q[b].astype("f8"), values=v[b].astype("f8")
        )
        own = slice(*bounds(row))
        row.q, row.k, row.v, row.bias = (
            row.queries[i],
            k[b, own].astype("f8"),
            row.values[own],
            bias[i, own],
        )
        t = change(row, score(row))
        x[b, i], y[b, i], z[b, i, own] = scalar(row, t), mixture(row, t), t * stores

    forced, steer = preferring(block_keys=True, tiles=True), at_random(seed)

    def choose(choice):
        is_steered = seed % 2 and choice.site.name != "block_keys"
        return steer(choice) if is_steered else forced(choice)

    with compiled_with(choose, source) as module:
        found = module.k(q, k, v, bias, ends, device=device)
    for got, each in zip(found, expected, strict=True):
        np.testing.assert_array_equal(got, each, err_msg=f"{source}\n{dtype} {q.shape} {v.shape}")


if __name__ == "__main__":
    check_seeds(check)
