"""Zero fill, bounds, unrolling, selects, dead code and sharing memory, by the shape of the IR."""

from pathlib import Path

import pytest
from passes.lowering import elaborated, lowered, nest, optimised, outcome, program, temporaries

from klc.compiler.abi.variant import AliasRefusedError
from klc.compiler.passes.in_place import merge_aliases
from klc.lang.elements import Elem
from klc.lang.ir.ops import Check, Declare, For, If, Load, Store
from klc.lang.ir.printer import show
from klc.lang.ir.traverse import contains, find
from klc.lang.ir.verifier import verify

SUITE = (Path(__file__).parents[2] / "benchmarks" / "suite.kl").read_text()


def from_suite(name):
    is_generic = program(SUITE).signatures[name].generics
    return optimised(elaborated(SUITE, name, {"T": Elem.BF16} if is_generic else {}))


def fills(kernel):
    """The buffers that are filled with zeros."""
    zeroings = (store for store in find(kernel.body, Store) if store.value.constant == 0)
    return [store.buffer.name for store in zeroings]


@pytest.mark.parametrize("name", program(SUITE).signatures)
def test_the_suite_has_no_needless_check_fill_or_temporary(name):
    kernel = from_suite(name)
    assert len(find(kernel.body, Check)) == (name == "cross_entropy")
    assert fills(kernel) == (["counts"] if name == "histogram" else [])
    assert temporaries(kernel) == []
    assert not contains(kernel.body, For)


def writing(shape, body):
    return f"kernel f(x: i64[M, N]) -> (y: i64[{shape}]) requires N % 2 == 0, N > 0 {{\n{body}\n}}"


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        ("2 * N", "elementwise i in N { y[2 * i] = 1; y[2 * i + 1] = 2 }"),
        ("2 * N", "elementwise d in N { y[d] = 1; y[d + N] = 2 }"),
        ("2 * N", "y[::2] = 1\ny[1::2] = 2"),
        ("N", "elementwise i in N // 2 { y[2 * i : 2 * i + 2] = 1 }"),
        ("N", "elementwise i in N { if x[0, i] > 1 { y[i] = 1 } else { y[i] = 2 } }"),
        ("N", "elementwise i in N { y[N - 1 - i] = i }"),
        ("N", "y[0] = 1\nfor i in 1..N { y[i] = 2 }"),
        ("N", "y[0] = 1\nfor i in 1..N { y[i] = y[i - 1] * 2 }"),
        ("N", "elementwise j in N { y[j] = 1; for i in M { y[j] += x[i, j] } }"),
        ("M * N", "elementwise (i, j) in (M, N) { y[j * M + i] = 1 }"),
        ("M * N", "parallel i in M { y[i * N : i * N + N] = x[i, :] }"),
        ("N, M", "elementwise (i, j) in (M, N) { y[j, i] = x[i, j] }"),
        ("M, N", "parallel i in M { y[i, :] = x[i, :]; y[i, :] *= sum(y[i, :]) }"),
        ("M, N", "elementwise k in M * N { y[k // N, k % N] = k }"),
        ("N", "parallel g in (N + 2) // 3 { padded(y)[3 * g : 3 * g + 3] = 1 }"),
        ("N", "var t = zeros(i64, N)\nelementwise i in N { t[i] = i }\ny = t[::-1]"),
        ("M, 3", "elementwise i in M { y[i, 0] = 1; y[i, 2] = 2; y[i, 1] = 3 }"),
    ],
)
def test_a_result_that_is_wholly_written_is_not_filled(shape, body):
    assert fills(lowered(writing(shape, body))) == []


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        ("2 * N", "elementwise i in N { y[2 * i] = 1 }"),
        ("2 * N + 1", "elementwise d in N { y[d] = 1; y[d + N + 1] = 2 }"),
        ("N", "elementwise i in N // 2 { if x[0, i] > 1 { y[i] = 1 } }"),
        ("N", "elementwise i in N { y[N - 1 - i] += 1 }"),
        ("N", "for i in N { y[i] = 1; if x[0, i] > 1 { break } }"),
        ("N", "for k in M { y = x[k, :] }"),
        ("N", "for i in N { y[i] = y[N - 1 - i] + 1 }"),
        ("N", "if M > 1 { return }\ny = 1"),
        ("N", "parallel g in N // 3 { padded(y)[3 * g : 3 * g + 3] = 1 }"),
        ("N, N", "elementwise i in N { y[i, i] = 1 }"),
    ],
)
def test_zeros_that_can_be_seen_are_written(shape, body):
    assert fills(lowered(writing(shape, body))) == ["y"]


def test_a_loop_whose_extent_may_wrap_covers_nothing():
    source = writing("N", "for i in N * N * N { padded(y)[i] = 1 }")
    assert fills(lowered(source)) == ["y"]


@pytest.mark.parametrize(
    ("subscript", "checks"),
    [
        ("x[i, j - 1] if j > 0 else 0", 0),
        ("x[i, j - 1] + x[i, j + 1] if j > 0 and j < N - 1 else 0", 0),
        ("x[i, min(j + 1, N - 1)]", 0),
        ("x[i, (j + 1) % N]", 0),
        ("clamped(x)[i - 1, j + 1]", 0),
        ("padded(x)[i - 1, j + 1]", 0),
        ("x[i, j + 1]", 1),
        ("x[i, x[i, j]] + x[i, x[i, j]]", 1),
    ],
)
def test_checks_remain_only_where_nothing_is_proved(subscript, checks):
    kernel = lowered(writing("M, N", f"elementwise (i, j) in (M, N) {{ y[i, j] = {subscript} }}"))
    assert len(find(kernel.body, Check)) == checks


def lanes(body):
    table = "const TABLE: i64[3] = [5, 6, 7]\n"
    return table + writing("N", f"elementwise j in N {{\nvar v = x[0, j]\n{body}\ny[j] = v\n}}")


def test_a_short_loop_over_a_table_folds_away():
    kernel = lowered(lanes("for k in 3 { v = v * j + TABLE[k] }"))
    assert not contains(kernel.body, For, Declare)
    assert [load.buffer.name for load in find(kernel.body, Load)] == ["x"]


def test_an_unrolled_loop_still_breaks():
    assert not contains(lowered(lanes("for k in 4 { if v > 3 { break }; v += k }")).body, For)


def test_unrolling_keeps_to_a_budget():
    body = "for a in 9 { for b in 9 { for c in 9 { v = v * v + c } } }"
    assert len(find(lowered(lanes(body)).body, For)) == 1


def test_cheap_branches_become_selects():
    body = "if v > 1 { v += 1; if v > 3 { v = 0 } } else { v = -v }"
    assert not contains(lowered(lanes(body)).body, If, Declare)


def test_a_costly_rare_case_stays_a_branch():
    assert contains(lowered(lanes("if v > 1 { v = (v // 7 + j) // (v + 9) }")).body, If)


@pytest.mark.parametrize("name", ["swiglu", "bias_gelu"])
def test_activations_are_straight_lines(name):
    assert not contains(from_suite(name).body, If, Declare)


def test_unread_work_is_removed():
    body = "var t = x * 2\nvar s = sum(t)\nfor k in M { s += x[k, k] }\ny = 1"
    kernel = optimised(elaborated(writing("N", body)))
    assert (nest(kernel.body), temporaries(kernel)) == ("N", [])
    assert not contains(kernel.body, For, Check, Declare)


@pytest.mark.parametrize(
    ("name", "result", "parameters"),
    [
        ("saxpy", "z", ("x", "y")),
        ("bias_gelu", "y", ("x",)),
        ("softmax", "y", ("x",)),
        ("rmsnorm", "y", ("x",)),
        ("layernorm", "y", ("x",)),
        ("running_sum", "y", ("x",)),
    ],
)
def test_results_that_may_overwrite_a_parameter(name, result, parameters):
    kernel = merge_aliases(from_suite(name), {result: parameters})
    verify(kernel)
    assert (kernel.results, kernel.aliases) == ((), {result: parameters})
    assert {store.buffer.name for store in find(kernel.body, Store)} == {parameters[0]}


@pytest.mark.parametrize("name", ["stencil", "transposed"])
def test_results_that_may_not(name):
    with pytest.raises(AliasRefusedError):
        merge_aliases(from_suite(name), {"y": ("x",)})


@pytest.mark.parametrize(
    "body", ["y = x\ny += x[::-1]", "y[1:] += x[1:]", "y[0, :] = x[0, :]", "y = x - x[0, :]"]
)
def test_a_parameter_that_is_read_late_is_not_overwritten(body):
    with pytest.raises(AliasRefusedError):
        merge_aliases(lowered(writing("M, N", body)), {"y": ("x",)})


def test_in_place_gives_the_fresh_result():
    fresh = lowered(writing("M, N", "y = x * x + x - sum(x, axis = 1)[:, None]"))
    assert outcome(merge_aliases(fresh, {"y": ("x",)})) == outcome(fresh).replace("'y'", "'x'")


def test_printed_ir_is_stable_and_quotes_text():
    source = 'kernel f(x: i64[N]) { elementwise i in N { assert x[i] > 0, "a } b" } }'
    text = show(optimised(elaborated(source)))
    assert text == show(optimised(elaborated(source)))
    assert "elementwise (%i) in (%N) {" in text
    assert '"' in text.split("check ")[1]


def test_a_shape_that_is_computed_survives_every_pass():
    kernel = lowered("kernel f(h: i32, x: i64[h]) -> (y: i64[h]) { y = cumsum(x[::-1] * 2) }")
    assert (fills(kernel), temporaries(kernel), find(kernel.body, Check)) == ([], [], [])
