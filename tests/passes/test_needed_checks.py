"""A check fails just when a result needs its access, whether tensors are stored or inlined."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from passes.lowering import elaborated, optimised

import klc
from klc.compiler.passes.recomputation import Recomputation
from klc.lang.elements import Elem
from klc.lang.ir.ops import Allocate, Check
from klc.lang.ir.traverse import contains, find

pytestmark = pytest.mark.devices_in_turn

_sources = itertools.count()


def compiled(source):
    """The kernel `f`. Each source is new to the cache, since the tests change the compiler."""
    return klc.compile(f"{source}\n# {next(_sources)}").f


def failure(kernel, *arguments, device):
    with pytest.raises(klc.KernelError) as caught:
        kernel(*arguments, device=device)
        klc.synchronize()
    return str(caught.value)


def numbers(*shape):
    return np.random.default_rng(0).integers(-4, 5, shape)


def stencils(stages, margin):
    step = "let a = [a[i - 1, j] + a[i + 1, j] + a[i, j - 1] + a[i, j + 1] for (i, j) in (M, N)]\n"
    return (
        f"kernel f(x: i64[M, N]) -> (y: i64[M - {2 * margin}, N - {2 * margin}]) {{\nlet a = x\n"
        f"{step * stages}y = a[{margin} : M - {margin}, {margin} : N - {margin}]\n}}"
    )


def test_chained_stencils_may_be_read_away_from_the_edges(device):
    stages = 6
    expected = x = numbers(21, 37)
    for _ in range(stages):
        a = expected
        expected = a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:]
    assert_array_equal(compiled(stencils(stages, stages))(x, device=device), expected)


def test_stencils_that_are_read_through_a_window_need_no_check_and_no_record():
    kernel = optimised(elaborated(stencils(12, 12)))
    assert not contains(kernel.body, Check)
    assert {op.buffer.elem for op in find(kernel.body, Allocate)} == {Elem.I64}


def test_a_stencil_that_needs_the_edge_fails_in_its_first_stage(device):
    message = failure(compiled(stencils(6, 5)), numbers(21, 37), device=device)
    assert "<source>:3:" in message
    assert "is outside `a`, whose shape is [21, 37]" in message


# In each, `t[j]` fails just where `k[j]` is out of range, with that index.
PRODUCERS = {
    "gather": ("x[k]", lambda x, k: x[k]),
    "lazy source": ("(x * 2)[k]", lambda x, k: 2 * x[k]),
    "branch": ("[x[k[j]] if k[j] != 0 else 7 for j in N]", lambda x, k: np.where(k, x[k], 7)),
    "reduction": ("sum(x[k][:, None] * x, axis = 1)", lambda x, k: x[k] * x.sum()),
    "short reduction": ("[max(x[k[j] + 0 * arange(3)]) for j in N]", lambda x, k: x[k]),
    "loops": ("[looped(x, k[j]) for j in N]", lambda x, k: 6 * x[k]),
    "scan": ("[cumsum(x[k[j] + zeros(i64, 3)])[2] for j in N]", lambda x, k: 3 * x[k]),
    "view": ("[padded(x)[0:M][k[j]] for j in N]", lambda x, k: x[k]),
}
# Each needs the even elements of `u`, which is `t + 1`, and no others.
CONSUMERS = {
    "stride": "y[::2] = u[::2]",
    "gather": "y[::2] = u[arange((N + 1) // 2) * two]",
    "where": "y = where(arange(N) % two == 0, u, 0)",
    "if": "elementwise j in N { if j % two == 0 { y[j] = u[j] } }",
    "let": "elementwise j in N { let v = u[j]; if j % two == 0 { y[j] = v } }",
    "short loop": "elementwise j in N { let v = u[j]; for _ in 1 - j % two { y[j] = v } }",
}
LOOPED = """fn looped(x: i64[M], at: i64) -> i64 {
    var (total, n) = (0, 0)
    while n < 2 { for _ in n + 2 { total += x[at] }; n += 1 }
    return total + x[at]
}"""
PAIRS = [(producer, "where") for producer in PRODUCERS]
PAIRS += [("gather", consumer) for consumer in CONSUMERS if consumer != "where"]


@pytest.mark.parametrize(("producer", "consumer"), PAIRS)
def test_storing_changes_no_value_and_no_message(producer, consumer, device, monkeypatch):
    text, reference = PRODUCERS[producer]
    source = (
        f"{LOOPED}\nkernel f(x: i64[M], k: i64[N], two: i64) -> (y: i64[N]) {{\n"
        f"let t = {text}\nlet u = t + 1\n{CONSUMERS[consumer]}\n}}"
    )
    x, k = numbers(11), np.arange(37) % 11
    expected = np.where(np.arange(37) % 2, 0, reference(x, k) + 1)
    k[1::2] = 2**62, -1, 11, *range(100, 115)
    bad = np.where(np.arange(37) == 30, 77, k)
    messages = set()
    for stores in False, True:
        monkeypatch.setattr(
            Recomputation,
            "is_worse",
            lambda self, op, s=stores: s and self._has_room(op),
        )
        kernel = compiled(source)
        assert_array_equal(kernel(x, k, 2, device=device), expected)
        messages.add(failure(kernel, x, bad, 2, device=device))
    [message] = messages
    assert "index [77] is outside" in message and "whose shape is [11]" in message


def test_an_unneeded_element_does_no_harm_when_it_is_stored(device, monkeypatch):
    monkeypatch.setattr(Recomputation, "is_worse", lambda self, op: len(op.indices) == 1)
    kernel = compiled("""
fn prefix(x: i64[M], n: i64) -> i64 {
    var total = 0
    assert n <= M
    for i in n { total += i }
    return total
}
kernel f(x: i64[M], k: i64[N]) -> (y: i64[N]) {
    let far = unchecked(x)[k]
    let long = [prefix(x, k[j]) for j in N]
    y = where(k < M, far + long, -1)
}""")
    x, k = numbers(5), np.array([4, 2**40, 3, 2**59])
    assert kernel(x, k, device=device).tolist() == [x[4] + 6, -1, x[3] + 3, -1]


@pytest.mark.parametrize(
    ("value", "reference"),
    [
        ("x[3]", lambda x: x[3]),
        ("x[x[3] % 2] * 2 + 1", lambda x: x[x[3] % 2] * 2 + 1),
        ("(x + 1)[3]", lambda x: x[3] + 1),
        ("x[3] if M != 9 else 0", lambda x: x[3]),
        ("sum(x[arange(100) % 2 * 3])", lambda x: 50 * (x[0] + x[3])),
        (
            "sum(x[arange(100) % 2 * 3][:, None] + zeros(i64, (100, 2)), axis = 1)[1]",
            lambda x: 2 * x[3],
        ),
    ],
)
@pytest.mark.parametrize("use", ["y = w + s", "y = where(w > 0, w + s, w)"])
def test_a_scalar_that_no_element_uses_is_not_checked(value, reference, use, device):
    kernel = compiled(
        f"kernel f(w: i64[N], x: i64[M]) -> (y: i64[N]) {{\nlet s = {value}\n{use} }}"
    )
    w, x = np.arange(1, 20), numbers(4)
    assert_array_equal(kernel(w, x, device=device), w + reference(x))
    unused = -w if "where" in use else w[:0]
    assert_array_equal(kernel(unused, x[:3], device=device), unused)
    message = failure(kernel, w, x[:3], device=device)
    assert "<source>:2:" in message and "index [3]" in message and "shape is [3]" in message


def test_the_first_element_of_nothing_may_be_added_to_nothing(device):
    kernel = compiled("kernel f(w: f32[N], x: f32[N]) -> (y: f32[N]) { y = w + x[0] }")
    for length in 0, 3:
        w = np.arange(1, length + 1, dtype=np.float32)
        assert_array_equal(kernel(w, w, device=device), w + w[:1])


@pytest.mark.parametrize("scope", ["elementwise i in 1", "parallel i in 1", "for i in 1"])
def test_a_scalar_is_checked_in_any_number_of_branches_after_any_write(scope, device):
    branches = "\n".join(f"if on == {n} {{ y[i] = old + {n} }}" for n in range(12))
    kernel = compiled(
        "kernel f(mut x: i64[1, M], at: i64, on: i64) -> (y: i64[1]) {\n"
        f"{scope} {{ let old = x[i, at]\nx[i, 0] = 50\n{branches} }} }}"
    )
    assert kernel(np.array([[7, 8]]), 0, 11, device=device).tolist() == [18]
    assert kernel(np.array([[7, 8]]), 2, 12, device=device).tolist() == [0]
    message = failure(kernel, np.array([[7, 8]]), 2, 11, device=device)
    assert "<source>:2:" in message and "index [0, 2] is outside `x`" in message


@pytest.mark.parametrize("also", ["", "if M > 4 { z = s[0] }"])
def test_a_stored_tensor_that_only_empty_loops_read_is_not_checked(also, device):
    kernel = compiled(f"""
kernel f(x: i64[M, K], k: i64[R], w: i64[N]) -> (y: i64[R, N], z: i64) {{
    let s = sum(x[k], axis = 1)
    y = s[:, None] * w
    {also}
}}""")
    x, w, good, bad = numbers(5, 7), numbers(3), np.array([4, 0]), np.array([4, 5])
    assert_array_equal(kernel(x, good, w, device=device).y, x[good].sum(1)[:, None] * w)
    assert kernel(x, bad, w[:0], device=device).z == (x[4].sum() if also else 0)
    assert "index [5, " in failure(kernel, x, bad, w, device=device)
