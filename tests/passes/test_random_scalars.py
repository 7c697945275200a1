"""Random scalar programs fail just when a failed read reaches a store.

The reference is the same program in Python, where a failed read gives NaN, which spreads.
"""

import itertools
import math

from ir.chance import randomized
from passes.lowering import elaborated, optimised, outcome, scattered

# Each has its KL and its Python. None folds to a value that ignores one of its operands.
VALUES = [
    ("x[{a}]", "read({a})"),
    ("x[{a} + 1]", "read({a} + 1)"),
    ("(x + 1)[{a}]", "read({a}) + 1"),
    ("{a} + {b}", "{a} + {b}"),
    ("{a} if {b} > 2 else 7 + 3 * {c}", "pick({b}, {a}, 7 + 3 * {c})"),
    ("where({b} > 2, x[{a}], {c})", "pick({b}, read({a}), {c})"),
    ("[{a}, {c}][i % 2]", "[{a}, {c}][i % 2]"),
    ("sum(x[arange(K) + {a}])", "sum(read(k + {a}) for k in range(K))"),
    ("sum(x[arange(M) * 2]) % 5", "sum(read(k * 2) for k in range(M)) % 5"),
]
STATEMENTS = [
    ("y[i] += {a}", "y[i] += needed({a})"),
    ("if {b} > 3 {{ y[i] += {a} }}", "if needed({b}) > 3: y[i] += needed({a})"),
    ("if i == 1 {{ y[i] += {a} }}", "if i == 1: y[i] += needed({a})"),
    ("for _ in K {{ y[i] += {a} }}", "for _ in range(K): y[i] += needed({a})"),
    ("for _ in M {{ y[i] += {a} }}", "for _ in range(M): y[i] += needed({a})"),
    ("for _ in i {{ y[i] += {a} }}", "for _ in range(i): y[i] += needed({a})"),
]


def programs(rng):
    """The lines of one loop body, in KL and in Python."""
    names, lines = ["i", "s"], []

    def add(forms, kl_prefix="", python_prefix=""):
        kl, python = rng.choice(forms)
        operands = {"a": rng.choice(names[-3:]), "b": rng.choice(names), "c": rng.choice(names)}
        lines.append((kl_prefix + kl.format(**operands), python_prefix + python.format(**operands)))

    for number in range(rng.randint(2, 5)):
        add(VALUES, f"let v{number} = ", f"v{number} = ")
        names.append(f"v{number}")
    for _ in range(rng.randint(1, 3)):
        add(STATEMENTS)
    return ["\n".join(each) for each in zip(*lines, strict=True)]


def needed(value):
    if math.isnan(value):
        raise IndexError
    return value


def expected(python, sizes):
    y = [0, 0]
    scope = sizes | {
        "y": y,
        "s": scattered("s", ()),
        "needed": needed,
        "read": lambda at: scattered("x", (at,)) if 0 <= at < sizes["N"] else math.nan,
        "pick": lambda test, a, b: test if math.isnan(test) else a if test > 2 else b,
    }
    try:
        for i in range(2):
            exec(python, scope | {"i": i})
    except IndexError:
        return "a check failed"
    return repr({"y": [((i,), value) for i, value in enumerate(y)]})


@randomized(30)
def test_a_read_fails_just_when_its_value_is_needed(rng):
    kl, python = programs(rng)
    loop = rng.choice(["elementwise", "parallel"])
    source = (
        "kernel f(x: i64[N], e: i64[M, K], s: i64) -> (y: i64[2]) {\n"
        f"{loop} i in 2 {{\n{kl}\n}}\n}}"
    )
    kernel = optimised(elaborated(source))
    for n, m, k in itertools.product((2, 5), (0, 2), (0, 2)):
        sizes = {"N": n, "M": m, "K": k}
        assert outcome(kernel, sizes) == expected(python, sizes), (source, sizes)
