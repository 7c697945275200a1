"""A `for` becomes parallel, or keeps its elements in cells, only where nothing can tell."""

import numpy as np
import pytest
from passes.lowering import lowered, nest

import klc
from klc.lang.ir.ops import For, Store
from klc.lang.ir.traverse import find


def writing(body):
    return lowered(f"kernel f(x: i64[M, N], mut y: i64[M, N]) requires N > 1 {{\n{body}\n}}")


@pytest.mark.parametrize(
    ("body", "loops"),
    [
        ("for i in M { for j in N { y[i, j] += x[i, j] } }", "M(N)"),
        ("for i in M { y[i] = x[i] - max(x[i]) }", "M(N N)"),
        ("elementwise i in M { for j in N { y[i, N - 1 - j] = x[i, j] } }", "M(N)"),
        ("for i in M { for j in N - 1 { y[i, j + 1] += y[i, j] } }", "M"),
        ("for j in N { for i in M { y[i, 0] = 2 * y[i, 0] + x[i, j] } }", "M"),
        ("elementwise i in M { for j in N - 1 { y[i, j] = y[i, j + 1] } }", "M"),
        ("elementwise i in M { var s = 0; for j in N { s += 1; y[i, j] = s } }", "M"),
        ("elementwise i in M { for j in N { if x[i, j] > 3 { break }; y[i, j] = 1 } }", "M"),
        ("elementwise i in M { for j in N { y[i, j] = x[i, x[i, j] // 2] } }", "M"),
    ],
)
def test_which_loops_become_parallel(body, loops):
    assert nest(writing(body).body) == loops


@pytest.mark.parametrize(
    ("body", "stores"),
    [
        ("for j in N { y[i, 0] = 3 * y[i, 0] + x[i, j] }", 0),
        ("for j in N { if x[i, j] > 2 { y[i, 0] += y[i, 1]; y[i, 1] = j } }", 0),
        ("for k in M { for j in N { y[i, 0] += j }; y[i, 0] *= 2 }", 0),
        ("for j in N { y[i, 0] += y[i, j] }", 1),
        ("for j in N { y[i, 0] += 1; y[i, N - 2] *= 2 }", 2),
        ("for j in N { y[i, 0] += sum(y[i]) }", 1),
    ],
)
def test_which_elements_stay_in_cells(body, stores):
    kernel = writing(f"elementwise i in M {{ {body} }}")
    assert len({op for loop in find(kernel.body, For) for op in find(loop.body, Store)}) == stores


def test_an_element_that_another_iteration_may_own_stays_in_memory():
    kernel = writing(
        "elementwise i in N { for j in M { if i % 2 == 0 { y[j * 0, i // 2 * 2] += x[j, i] } } }"
    )
    assert find(find(kernel.body, For)[0].body, Store)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "for i in N - 1 { y[i] = x[i + 1] }\ny[N - 1] = 0",
            lambda x: np.vstack([x[1:], 0 * x[0]]),
        ),
        ("s = sum(x, axis = 0)\ny = x + s[:, None]", lambda x: x + x.sum(0)[:, None]),
    ],
)
def test_a_call_in_place_keeps_the_order_that_it_needs(device, body, expected):
    header = "kernel k(x: i64[N, N]) -> (y: i64[N, N], s: i64[N]) requires N > 0"
    x = np.arange(37 * 37).reshape(37, 37)
    wanted = expected(x)
    klc.compile(f"{header} {{\n{body}\n}}").k(x, out=(x, np.zeros(37, np.int64)), device=device)
    np.testing.assert_equal(x, wanted)


@pytest.mark.parametrize(
    ("body", "loops"),
    [
        ("y[1:-1, 2:] = x[2:, 2:] - x[:-2, :-2]", "M,N"),
        ("y = x\nelementwise (i, j) in (1..M - 1, 1..N) { y[i, j] = x[i + 1, j - 1] }", "M,N"),
        ("y = x\ny[1:, 1:] += 1", "M,N M - 1,N - 1"),
        (
            "y = x\nelementwise (i, j) in (1..M, N) { if x[i, j] > 1 { y[i, j] = 9 } }",
            "M,N M - 1,N",
        ),
        ("y = z\nelementwise (i, j) in (1..M, N) { y[i, j] = 9; z[i - 1, j] = 7 }", "M,N M - 1,N"),
    ],
)
@pytest.mark.parametrize("rows", [2, 5])
def test_a_fill_merges_with_the_loop_over_its_interior(body, loops, rows):
    header = "kernel f(x: i64[M, N], mut z: i64[M, N]) -> (y: i64[M, N]) requires M > 1, N > 1"
    assert nest(lowered(f"{header} {{\n{body}\n}}", {"M": rows, "N": 4}).body) == loops


def test_a_row_is_cleared_just_before_it_is_added_to():
    body = "parallel i in M { for k in M { y[i] += k * x[k] } }"
    assert nest(lowered(f"kernel f(x: i64[M, N]) -> (y: i64[M, N]) {{ {body} }}").body) == "M(N N)"
