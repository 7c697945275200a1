"""Each rule that is checked on IR, with programs that it refuses and near misses."""

import pytest
from passes.lowering import program

HEADER = """kernel f(
    mut y: i64[K], mut z: i64[M, N], mut n: atomic[i64][N], x: i64[N], s: i64, D: i64
) requires D >= N {
var total = 0
"""


def errors(body):
    return [d for d in program(f"{HEADER}{body}\n}}").check() if d.severity == "error"]


@pytest.mark.parametrize(
    ("refused", "accepted"),
    [
        ("elementwise i in N { y[0] += y[1] + y[0] }", "elementwise i in N { y[0] += 1 }"),
        ("elementwise i in N { y[x[i]] += 1 }", "elementwise i in N { n[x[i]] += 1 }"),
        ("elementwise i in N { y[0] = i }", "elementwise i in N { if i == 0 { y[0] = i } }"),
        (
            "elementwise i in 1..N { y[i] = y[i - 1] }",
            "elementwise i in N { y[2 * i] = y[2 * i + 3] }",
        ),
        ("elementwise i in N { y[x[i]] = 1 }", "elementwise i in N { unordered(y)[x[i]] = 1 }"),
        ("elementwise i in N { y[i // 2] = 1 }", "elementwise i in M * N { z[i // N, i % N] = 1 }"),
        ("elementwise i in N { y[i * s] = 1 }", "elementwise i in N { y[i + s] = 1 }"),
        (
            "elementwise i in N { y[i + x[i]] = 1 }",
            "elementwise i in N { y[i + x[0]] = y[i + x[0]] }",
        ),
        (
            "elementwise (i, j) in (M, N) { z[i, 0] = j }",
            "elementwise (j, i) in (N, M) { z[i, j] = j }",
        ),
        (
            "elementwise (i, j) in (M, N) { y[i * M + j] = 1 }",
            "elementwise (i, j) in (M, N) { y[i * N + j] = 1 }",
        ),
        (
            "elementwise (i, j) in (M, N) { y[i * (N - 1) + j] = 1 }",
            "elementwise (i, j) in (M, N) { y[i * (N + 1) + j] = 1 }",
        ),
        (
            "elementwise (i, j) in (M, D) { y[i * N + j] = 1 }",
            "elementwise (i, j) in (M, N) { y[i * D + j] = 1 }",
        ),
        (
            "elementwise i in N { y[4 * i : 4 * i + 5] = 1 }",
            "elementwise i in N { y[4 * i : 4 * i + 4] = 1 }",
        ),
        (
            "elementwise d in N { y[d] = 1; y[d + N - 1] = 2 }",
            "elementwise d in N { let e = d + N; y[d] = 1; y[e] = 2 }",
        ),
        (
            "elementwise i in N { for k in M { y[k + i] = 1 } }",
            "elementwise i in N { for k in M { y[k * N + i] = 1 } }",
        ),
        (
            "elementwise i in N { (y[i], y[N - 1 - i]) = (y[N - 1 - i], y[i]) }",
            "elementwise i in N // 2 { (y[i], y[N - 1 - i]) = (y[N - 1 - i], y[i]) }",
        ),
        (
            "elementwise (i, j) in (M, M) { z[i, j] = z[j, i] }",
            "elementwise (i, j) in (M, M) { if j < i { z[i, j] = z[j, i] } }",
        ),
        (
            "parallel i in M { let all = z * 2; z[i, :] = all[0, :] }",
            "parallel i in M { let all = z * 2; z[i, :] = all[i, :] }",
        ),
        (
            "let old = z\nparallel i in M { let both = old + z; z[i, :] = both[0, :] }",
            "let old = z\nparallel i in M { let both = old + old; z[i, :] = both[0, :] }",
        ),
        (
            "parallel i in M { var t = x; sweep j in t { t[0] = j }; z[i, :] = t }",
            "parallel i in M { var t = x; sweep j in t { t[j] = j }; z[i, :] = t }",
        ),
        (
            "parallel a in 0..N step 8 { y[a : min(a + 9, N)] = 1 }",
            "parallel a in 0..N step 8 { y[a : min(a + 8, N)] = 1 }",
        ),
        (
            "var h = s\nwhile h > 0 { sweep i in h + 1 { y[i] += y[i + h] }; h >>= 1 }",
            "var h = s\nwhile h > 0 { sweep i in h { y[i] += y[i + h] }; h >>= 1 }",
        ),
        (
            "elementwise i in N { if plane_elect() { y[i // 64] = 1 } }",
            "elementwise i in N { if plane_elect() { y[i // 32] = 1 } }",
        ),
        (
            "elementwise i in N // s { y[s * i + s] += y[s * i] }",
            "elementwise i in N // (2 * s) { y[2 * s * i + s] += y[2 * s * i] }",
        ),
        (
            "elementwise i in 0..N step s { y[i] += y[i + s] }",
            "elementwise i in 0..N step 2 * s { y[i] += y[i + s] }",
        ),
        (
            "elementwise i in N { let w = x[i]; for j in w { y[i * w + j] = 1 } }",
            "elementwise i in N { let w = x[0]; for j in w { y[i * w + j] = 1 } }",
        ),
        (
            "assert N * N > 0\nelementwise (a, b, c) in (2, N, N) { y[(a + b) * N + c] = 1 }",
            "assert N * N > 0\nelementwise (a, b, c) in (2, N, N) { y[(a * N + b) * N + c] = 1 }",
        ),
        ("elementwise i in N { y[i >> 1] = 1 }", "elementwise i in N { y[i << 1] = 1 }"),
        ("elementwise i in N { total = x[i] }", "elementwise i in N { total += x[i] }"),
        (
            "elementwise i in N { total += 1; y[i] = total }",
            "elementwise i in N { total += 1 }\nelementwise i in N { y[i] = total }",
        ),
        (
            "elementwise i in N { total += 1; total *= 2 }",
            "elementwise i in N { total += 1; total -= 2 }",
        ),
        (
            "var w = x\nparallel i in M { w += z[i]; z[i] = w }",
            "var w = x\nparallel i in M { w += z[i] }\nz[0] = w",
        ),
        (
            "var w = x\nparallel i in M { w += z[i]; w *= z[i] }",
            "var w = x\nparallel i in M { w += z[i]; w += x }",
        ),
    ],
)
def test_ownership(refused, accepted):
    assert [error.code for error in errors(refused)] == ["data-race"]
    assert errors(accepted) == []


def test_a_race_shows_both_accesses():
    [error] = errors("elementwise i in 1..N { y[i] = y[i - 1] }")
    assert [label.span.text for label in error.labels] == ["y[i]", "y[i - 1]"]
    assert "let before = y" in error.hint


@pytest.mark.parametrize(
    ("subscript", "advice"),
    [("i * s", "the stride `s`"), ("i32(i) * 4", "32-bit"), ("0", "to reduce")],
)
def test_a_race_says_what_stopped_the_proof(subscript, advice):
    [error] = errors(f"elementwise i in N {{ y[{subscript}] <<= 1 }}")
    assert advice in error.hint


def test_too_many_pairs_of_accesses_are_refused():
    writes = "\n".join(f"y[i + {k} * D] = 1" for k in range(100))
    assert [e.code for e in errors(f"elementwise i in N {{ {writes} }}")] == ["program-limit"]


def plane_errors(body):
    return errors(f"elementwise (i, j) in (M, N) {{\n{body}\n}}")


@pytest.mark.parametrize(
    ("body", "divergent", "uniform"),
    [
        ("if ? { z[i, j] = plane_sum(j) }", "j > 3", "i > 3"),
        ("if ? { z[i, j] = plane_sum(j) }", "x[j] > 0", "x[i] > s"),
        ("if ? { z[i, j] = plane_sum(j) }", "plane_shuffle(j, 1) > 0", "plane_broadcast(j, 1) > 0"),
        ("if ? { z[i, j] = plane_sum(j) }", "plane_inclusive_sum(i) > 0", "plane_max(j) > 0"),
        ("if ? { z[i, j] = plane_sum(j) }", "plane_elect()", "plane_any(j > 3)"),
        ("if ? { z[i, j] = plane_sum(j) }", "atomic_add(n[0], 1) > 0", "s > 0"),
        ("if ? { continue }\nz[i, j] = plane_sum(j)", "j > 3", "i > 3"),
        ("for k in ? { z[i, j] += plane_sum(k) }", "j", "i"),
        ("for k in N { z[i, j] += plane_sum(k); if ? { break } }", "k > j", "k > i"),
        ("var k = 0\nwhile ? { k += plane_sum(1) }", "k < j", "plane_any(k < j)"),
    ],
)
def test_uniformity(body, divergent, uniform):
    [error] = plane_errors(body.replace("?", divergent))
    assert (error.code, error.span.text) == ("divergent-plane-op", divergent)
    assert plane_errors(body.replace("?", uniform)) == []


def test_lanes_meet_again_after_a_branch():
    assert plane_errors("var v = 0\nif j > 3 { v = 1 }\nz[i, j] = plane_sum(v)") == []
    [error] = plane_errors("var v = 0\nif j > 3 { v = 1 }\nif v > 0 { z[i, j] = plane_sum(v) }")
    assert error.span.text == "v > 0"
