"""Stores leave their branches, and borders that are written by hand become range tests."""

import pytest
from passes.lowering import lowered

from klc.lang.ir.ops import Compute, Forall, If, Load, Opcode, Store
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import find


def over_rows(body, result="N"):
    return lowered(
        f"kernel f(x: i64[N]) -> (y: i64[{result}]) {{\nelementwise i in N {{\n{body}\n}}\n}}"
    )


def conditional_stores(kernel):
    return set(find(tuple(find(kernel.body, If)), Store))


@pytest.mark.parametrize(
    ("body", "result"),
    [
        ("if x[i] > 1 { y[i] = 7 } else { y[i] = x[i] }", "N"),
        ("if x[i] > 3 { y[i] = 7 } else if x[i] > 1 { y[i] = i } else { y[i] = 1 }", "N"),
        ("if x[i] > 1 { y[i] = 7 }", "N"),
        ("y[i] = x[i]\nif x[i] > 1 { y[i] += 7 }\nif y[i] > 9 { y[i] = 9 }", "N"),
        ("if x[i] > 1 { y[i, 0] = 1; y[i, 1] = 2 } else { y[i, 0] = 3; y[i, 1] = i }", "N, 2"),
        ("if x[i] > 1 { y[i] = x[i] } else { y[i] = arange(3) }", "N, 3"),
    ],
)
def test_an_element_that_every_path_writes_is_stored_once(body, result):
    assert not conditional_stores(over_rows(body, result))


@pytest.mark.parametrize(
    "body",
    [
        "if x[i] > 1 { y[i, 0] = 1 } else { y[i, 1] = 2 }",
        "if x[i] > 1 { y[i, 0] = 1; y[i, x[i] % 2] += 5 } else { y[i, 0] = 2 }",
        "y[i, 0] = 3\nif x[i] > 1 { y[i, 0] = 4 }\ny[i, 1] = y[i, x[i] % 2]",
    ],
)
def test_a_store_stays_before_what_may_read_it(body):
    assert conditional_stores(over_rows(body, "N, 2"))


def test_small_rows_are_cleared_in_the_loop_that_writes_some_of_them():
    kernel = over_rows("y[i, 0] = 1\ny[i, 2] = x[i]", "N, 3")
    assert sum(isinstance(op, Forall) for op in kernel.body) == 1


def comparisons(kernel):
    is_index = (op for op in find(kernel.body, Compute) if op.args[0].elem.is_int)
    return {op.opcode for op in is_index} & {Opcode.LT, Opcode.LE, Opcode.EQ, Opcode.NE}


@pytest.mark.parametrize(
    "condition", ["i > 0", "i == 0", "i != N - 1", "i + 2 >= N", "1 <= i < N - 1", "2 > i"]
)
def test_a_test_for_a_border_is_a_range_test(condition):
    assert not comparisons(over_rows(f"y[i] = x[i] if {condition} else 7"))


@pytest.mark.parametrize(
    "body",
    [
        "if 0 <= i + N // 3 < N { y[i] = x[i + N // 3] }",
        "for k in N // 2 { if i - k >= 0 { y[i] += x[i - k] } }",
        "if i >= N // 3 { y[i] = x[i - N // 3] }",
    ],
)
def test_a_guard_of_a_subscript_is_a_range_test(body):
    assert not comparisons(over_rows(body))


@pytest.mark.parametrize("condition", ["i == 2", "i < N // 2", "i > 100", "i < x[i]"])
def test_other_comparisons_stay(condition):
    assert comparisons(over_rows(f"y[i] = x[i] if {condition} else 7"))


@pytest.mark.parametrize(
    ("subscript", "shift"),
    [
        ("max(i - 1, 0)", -1),
        ("min(i + 2, N - 1)", 2),
        ("i - 1 + N if i < 1 else i - 1", -1),
        ("abs(i - 1)", -1),
        ("i + 1 if i + 1 < N else 0", 1),
    ],
)
def test_a_clamped_subscript_has_an_interior(subscript, shift):
    kernel = over_rows(f"y[i] = x[{subscript}]")
    [load], [loop] = find(kernel.body, Load), find(kernel.body, Forall)
    test, near, _ = load.index[0].atom.definition.args
    assert test.definition.opcode is Opcode.IN_RANGE
    assert (Poly.of(near) - Poly.of(loop.indices[0])).constant == shift


def test_a_clamp_short_of_the_end_has_none():
    [load] = find(over_rows("y[i] = x[min(i + 1, N // 2)]").body, Load)
    assert load.index[0].atom.definition.opcode is Opcode.MIN


def test_a_chain_of_choices_is_followed_once():
    steps = "\n".join(f"k = k if k > x[{n} % N] else x[{n} % N]" for n in range(40))
    kernel = over_rows(f"var k = i\n{steps}\ny[i] = x[min(max(k, 0), i)]")
    assert find(kernel.body, Load)[-1].index[0].atom.definition.opcode is Opcode.MIN
