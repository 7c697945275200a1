"""Which tensors are stored, and which loops are left. `lowered` also checks the values."""

import pytest
from passes.lowering import elaborated, lowered, nest, optimised, outcome, temporaries

from klc.lang.ir.ops import Check, Compute, Load, Opcode, Prefix, Store
from klc.lang.ir.traverse import find, walk


def in_place(body):
    return f"kernel f(mut x: i64[M, N], v: i64[N]) requires M >= 2, N >= 2 {{\n{body}\n}}"


def mapping(body, result="M, N"):
    return f"kernel f(x: i64[M, N], v: i64[N]) -> (y: i64[{result}]) {{\n{body}\n}}"


@pytest.mark.parametrize(
    "body",
    [
        "x = x * 2",
        "x = x * x + v",
        "x[1, :] += x[0, :]",
        "x[:, :N // 2] = x[:, N - N // 2:]",
        "parallel i in M { x[i, :] += x[i, :] * sum(x[i, :]) }",
        "for i in 1..M { x[i, :] += x[i - 1, :] }",
        "let old = x[0, :]\nx[1, :] = v\nx[1, :] += old",
        "let old = x\nfor i in M { x[i, :] = old[i, :] + 1 }",
        "x = x - sum(x, axis = 1)[:, None]",
        "x = cumsum(x)",
        "(x[0, :], x[1, :]) = (x[1, :], x[0, :])",
        "let m = 3 * x[0, :] + v\nx[0, :] = m\nx[1, :] -= m",
        "var t = x * 2\nt += 1\nx = t * t",
    ],
)
def test_writes_that_clobber_no_read_need_no_copy(body):
    assert temporaries(lowered(in_place(body))) == []


@pytest.mark.parametrize(
    ("body", "copies"),
    [
        ("x = x[::-1, :]", ["M, N"]),
        ("x[:, 1:] = x[:, :N - 1]", ["M, N - 1"]),
        ("x[1:M - 1, :] = x[:M - 2, :] + x[2:, :]", ["M - 2, N"]),
        ("x = x - x[0, :]", ["N"]),
        ("let old = x[0, :]\nx[0, :] = v\nlet both = old + x[0, :]\nx[1, ::-1] = both", ["N"]),
        ("let old = x * 2\nx += 1\nx[0, :] = old[1, :]", ["N"]),
        ("x = min(x, x[:, 1][:, None] + x[1, :])", ["M", "N"]),
        ("x = x - sum(x, axis = 0)", ["N"]),
        ("let old = x[0, :]\nx[0, :] = v\nx[1, :] = old[::-1]", ["N"]),
        ("let old = x[0, :]\nfor k in M { x[0, :] += old }", ["N"]),
        ("let old = x[0, :]\nvar k = 0\nwhile k < M { x[0, :] += old; k += 1 }", ["N"]),
        ("let old = x\nelementwise (i, j) in (M, 1..N) { x[i, j] = old[i, j - 1] }", ["M, N"]),
        ("parallel i in M { x[i, :] = x[i, ::-1] }", ["N"]),
    ],
)
def test_a_clobbered_read_is_copied_once_and_no_larger_than_needed(body, copies):
    assert temporaries(lowered(in_place(body))) == copies


@pytest.mark.parametrize(
    ("body", "loops", "stores"),
    [
        ("y += x\ny *= x\nelementwise (i, j) in (M, N) { y[i, j] -= i }", "M,N", 1),
        ("y = x + 1\ny[0, 0] = sum(y)", "M,N", 2),
        ("y = x\nelementwise (i, j) in (M, N) { if i > j { y[i, j] = 0 } }\ny += 1", "M,N", 3),
        ("var t = x + 1\ny = t[::-1]", "M,N M,N", 2),
    ],
)
def test_statements_over_the_same_elements_share_a_loop(body, loops, stores):
    kernel = lowered(mapping(body))
    assert (nest(kernel.body), len(find(kernel.body, Store))) == (loops, stores)


def test_a_tensor_keeps_the_value_that_a_variable_had():
    body = "var s = 1\nfor k in M { s += x[k, 0] }\nlet t = [s + v[j] for j in N]\ns = 0\ny = t + s"
    assert temporaries(lowered(mapping(body, "N"))) == []


@pytest.mark.parametrize(
    ("body", "loops", "stored"),
    [
        ("y = x - sum(x, axis = 1)[:, None]", "M(N N)", []),
        (
            "let e = x - max(x, axis = 1)[:, None]\ny = e * sum(e * e, axis = 1)[:, None]",
            "M(N N N)",
            [],
        ),
        ("y = x * sum(x, axis = 1)[:, None] + max(x, axis = 1)[:, None]", "M(N N N)", []),
        ("y = x - sum(x, axis = 0)", "N(M) M,N", ["N"]),
        ("y = x - sum(x, axis = 1)[::-1, None]", "M(N) M,N", ["M"]),
        ("y = x - sum(x)", "M,N M,N", []),
        ("let s = sum(x, axis = 1)\nparallel i in M { y[i, :] = x[i, :] * s[i] }", "M(N N)", []),
    ],
)
def test_a_reduction_that_is_broadcast_runs_once(body, loops, stored):
    kernel = lowered(mapping(body))
    assert (nest(kernel.body), temporaries(kernel)) == (loops, stored)


@pytest.mark.parametrize(
    "body",
    [
        "y = cumsum(x)",
        "y = cumsum(x, axis = 0)",
        "y = cumsum(x, reverse = true) + x",
        "y = cumsum(x, exclusive = true)[:, ::-1]",
        "parallel i in M { y[i, :] = cumsum(x[i, :]) * 2 }",
        "y = cumsum(x) * sum(x, axis = 1)[:, None]",
        "parallel i in M { y[i, :] = scan(compose, (x[i, :], v)).1 }",
    ],
)
def test_a_scan_writes_straight_to_its_consumer(body):
    compose = """
@associative(identity = (1, 0))
fn compose(p: (i64, i64), q: (i64, i64)) -> (i64, i64) { return (p.0 * q.0, q.0 * p.1 + q.1) }
"""
    kernel = lowered(compose + mapping(body))
    assert temporaries(kernel) == []
    assert len(find(kernel.body, Prefix)) == len(find(kernel.body, Store)) == 1


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        ("exp(a) @ b", ["M, K"]),
        ("(a + 1) @ b", []),
        ("a @ b * exp(b[0, :] * 2)", ["N"]),
        ("a @ b * exp(a[:, 0])[:, None]", []),
    ],
)
def test_costly_arithmetic_is_stored_where_it_would_repeat(value, stored):
    source = f"kernel f(a: f32[M, K], b: f32[K, N]) -> (y: f32[M, N]) {{ y = {value} }}"
    assert temporaries(lowered(source)) == stored


@pytest.mark.parametrize(
    ("inner", "stored"), [("tanh(filtered(x, w))", ["H - 4, W - 4"]), ("2 * x[4:, 4:]", [])]
)
def test_a_costly_tensor_is_not_computed_again_for_each_tap(inner, stored):
    source = f"""
fn filtered(x: f32[H, W], w: f32[5, 5]) {{
    return [sum(x[i : i + 5, j : j + 5] * w) for (i, j) in (H - 4, W - 4)]
}}
kernel f(x: f32[H, W], w: f32[5, 5]) -> (y: f32[H - 8, W - 8]) {{ y = filtered({inner}, w) }}"""
    assert temporaries(optimised(elaborated(source))) == stored


def test_a_scan_that_is_read_at_a_shift_stays_in_memory():
    kernel = lowered(mapping("let c = cumsum(v)\ny = [c[j] + c[j // 2] for j in N]", "N"))
    assert temporaries(kernel) == ["N"]


TWICE = "kernel twice(a: i64[M, N]) -> (b: i64[M, N]) { b = 2 * a[::-1, :] }\n"


def test_a_called_kernel_writes_its_result_in_place():
    kernel = lowered(TWICE + mapping("y = twice(x)"))
    assert (nest(kernel.body), temporaries(kernel)) == ("M,N", [])


def test_a_called_kernel_does_not_overwrite_its_argument():
    assert temporaries(lowered(TWICE + in_place("x = twice(x)"))) == ["M, N"]


def chain(step, length):
    lets = (f"let t{k + 1} = " + step.replace("t", f"t{k}") for k in range(length))
    return mapping("\n".join(["let t0 = v", *lets, f"y = t{length}"]), "N")


def test_a_long_chain_of_diamonds_is_one_loop():
    kernel = optimised(elaborated(chain("(t + 1) ^ (t >> 1)", 400)))
    assert nest(kernel.body) == "N"
    assert len(find(kernel.body, Load)) == 1
    assert sum(op.opcode is Opcode.XOR for op in find(kernel.body, Compute)) == 400


@pytest.mark.parametrize("step", ["where(v > 1, t, 0) + t", "where(v > 1, t * 3, t + 1)"])
def test_nested_choices_do_not_multiply_the_code_without_end(step):
    assert len(list(walk(lowered(chain(step, 24)).body))) < 10_000


@pytest.mark.parametrize(
    "body",
    [
        "let g = v[v + 9]\nx[0, :] = where(v > 9, g, 1)",
        "let g = x[0, v + 9]\nx[0, :] = v\nx[1, :] = where(v > 9, g, 1)",
        "let s = sum(x[:, v + 9], axis = 1)\nx = where(x > 9, s[:, None], 1)",
        "x = where(x > 9, x[M, :], x - x[0, :])",
    ],
)
def test_only_needed_elements_are_checked(body):
    assert outcome(lowered(in_place(body))) != "a check failed"


@pytest.mark.parametrize(
    ("use", "checks"),
    [
        ("y[j] = where(j + 1 < N, next, 0)", 0),
        ("if j + 1 >= N { continue }\ny[j] = next", 0),
        ("if j + 1 < N { y[j] = next }\nif j + 2 < N { y[j] += next }", 0),
        ("if j + 1 < N { y[j] = next }\ny[j] += next", 1),
    ],
)
def test_a_scalar_is_checked_only_where_it_is_needed(use, checks):
    body = f"elementwise j in N {{\nlet next = 2 * v[j + 1]\n{use}\n}}"
    assert len(find(optimised(elaborated(mapping(body, "N"))).body, Check)) == checks


def test_a_read_does_not_move_past_a_write():
    kernel = lowered(in_place("let old = x[2, 2]\nx = 7\nif M > 2 { x[0, 0] = old }"))
    assert isinstance(next(op for op in walk(kernel.body) if isinstance(op, Load | Store)), Load)


def test_a_needed_element_is_checked_in_the_users_terms():
    kernel = lowered(mapping("y = [x[v[j] + 9, j] for j in N]", "N"))
    [check] = find(kernel.body, Check)
    assert check.message == "index [{}, {}] is outside `x`, whose shape is [{}, {}]"
    assert outcome(kernel) == "a check failed"


def test_a_small_table_is_computed_once_and_not_at_each_lookup():
    source = """kernel f(x: i64[M, N], v: i64[N]) -> (y: i64[M, N]) {
        let table = arange(16) * 1000 // (M + 1)
        y = table[x & 15]
    }"""
    assert len(temporaries(lowered(source))) == 1
