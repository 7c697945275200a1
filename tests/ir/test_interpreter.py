"""The interpreter of tensor IR gives what a run gives, for every operation."""

import functools
import inspect
from pathlib import Path

import numpy as np
import pytest
from ir.recording import Recorder

import klc
from klc.lang.imports import read_source, search_path, source_from_text
from klc.lang.ir import ops
from klc.lang.ir.interpreter import Evaluator, UndefinedAccessError
from klc.lang.ir.traverse import walk
from klc.lang.machine import Machine
from klc.lang.program import Program

FILES = sorted((Path(__file__).parents[1] / "language" / "run").glob("*.kl"))
TOO_LONG = 'test "a long sum does not drift"'


@functools.cache
def blocks_of(path):
    program = Program(read_source(path), search_path())
    names = program.tests.keys() - {TOO_LONG}
    return [program.instantiate(name, {}, Machine()) for name in sorted(names)]


def checked(text):
    return Program(source_from_text(text), search_path())


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_the_assertions_of_the_languages_own_tests_hold(path):
    for kernel in blocks_of(path):
        Evaluator(max_steps=200_000).run(kernel.body)


def test_those_tests_use_every_operation_but_two():
    used = {type(op) for path in FILES for kernel in blocks_of(path) for op in walk(kernel.body)}
    every = {
        kind for _, kind in inspect.getmembers(ops, inspect.isclass) if ops.Op in kind.__bases__
    }
    assert every - used <= {ops.Assume, ops.Print}


def test_it_keeps_what_is_printed():
    evaluator = Evaluator()
    text = 'kernel k(x: f32) { print("a", 2) }'
    evaluator.run(checked(text).instantiate("k", {}, Machine()).body)
    assert "".join(map(str, evaluator.printed)) == "a 2\n"


def test_an_unchecked_read_out_of_range_is_found():
    text = "kernel k(x: f32[N]) -> (y: f32) { y = unchecked(x)[N] }"
    with pytest.raises(UndefinedAccessError, match=r"\[3\] is out of range"):
        Recorder().call(checked(text).instantiate("k", {}, Machine()), {"N": 3}, lambda *_: 0)


CONSTANTS = {
    "a reduction into a tensor": (
        "var t = zeros(f32, 3); parallel i in 4 { t += f32([1, 2, 3]) }",
        [4, 8, 12],
    ),
    "which rounds once in each loop": (
        "var t = bf16([256, 256]); for _ in 2 { parallel i in 3 { t += bf16([1, 0.25]) } }",
        [264, 256],
    ),
    "atomics": (
        """var t: atomic[i32][4] = 0
        elementwise i in 6 {
            t[0] += 2; atomic_max(t[1], i32(i)); atomic_cas(t[2], 0, 7); atomic_store(t[3], 9)
        }""",
        [12, 5, 7, 9],
    ),
    "planes": (
        "var t = zeros(i64, 34); elementwise i in 34 { t[i] = plane_sum(i) }",
        [496] * 32 + [65] * 2,
    ),
}


@pytest.mark.parametrize(("body", "expected"), CONSTANTS.values(), ids=CONSTANTS)
def test_a_constant_may_use_any_construct(body, expected):
    module = klc.compile(f"""
fn made() {{ {body}; return t }}
const C = made()
kernel k(x: f32) -> (known: f32[{len(expected)}], run: f32[{len(expected)}]) {{
    (known, run) = (C, made())
}}""")
    known, run = module.k(0)
    assert known.tolist() == run.tolist() == expected


def test_a_long_constant_sum_does_not_drift():
    text = "const C = sum(broadcast(f32(0.1), (20000,)))\nkernel k(x: f32) -> (y: f32) { y = C }"
    assert klc.compile(text).k(0) == pytest.approx(2000, rel=2e-6)


def test_float_planes_combine_in_the_order_of_a_run():
    module = klc.compile("""
fn made() {
    var t = zeros(f32, (2, 45))
    elementwise i in 45 { t[:, i] = [plane_sum(1.0 / (i + 3)), plane_exclusive_sum(1.0 / (i + 3))] }
    return t
}
const C = made()
kernel k(x: f32) -> (known: f32[2, 45], run: f32[2, 45]) { (known, run) = (C, made()) }""")
    np.testing.assert_array_equal(*module.k(0))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('print("a"); return 1', "a `const` cannot print"),
        ("var t = [1, 2]; return unchecked(t)[t[1]]", "[2] is out of range for `t`"),
    ],
)
def test_a_constant_without_a_value_says_why(body, message):
    [fault] = checked(f"fn f() {{ {body} }}\nconst C = f()").check()
    assert fault.code == "not-constant" and message in fault.message
