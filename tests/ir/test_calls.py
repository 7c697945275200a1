"""Calls and products can be recognised in tensor IR until the passes that need them have run."""

from dataclasses import replace

import numpy as np
import pytest
from passes.lowering import elaborated, lowered, optimised, program

import klc
from klc.compiler.passes.sequence import PASSES
from klc.lang.check.model.modules import library
from klc.lang.elements import Elem
from klc.lang.ir.ops import Accumulate, Call, Get, KernelCall, Load, Opcode, QualifiedName
from klc.lang.ir.printer import show
from klc.lang.ir.traverse import contains, find
from klc.lang.ir.values import Lazy, Role
from klc.lang.ir.verifier import InvalidIRError, verify


def mapping(expression, header=""):
    return f"{header}\nkernel k(x: f32[N], s: f32) -> (y: f32[N]) {{ y = {expression} }}"


def callees(block):
    return [f"{op.function.name.module}.{op.function.name.name}" for op in find(block, Call)]


def through(last, kernel):
    names = [name for name, _ in PASSES]
    for _, run in PASSES[: names.index(last) + 1]:
        kernel = run(kernel)
    return kernel


def test_every_function_of_math_from_floats_to_a_float_is_a_call_or_an_opcode():
    others = {"isnan", "isinf", "isfinite", "popcount", "clz", "ctz", "conj"}
    others |= set(library("_tensors").exported())
    arity = {"atan2": 2, "logaddexp": 2, "hypot": 2, "pow": 2, "copysign": 2, "clamp": 3}
    for name in set(library("math").exported()) - others:
        text = mapping(f"{name}({', '.join('xss'[: arity.get(name, 1)])})")
        is_opcode = name in {opcode.value for opcode in Opcode}
        assert callees(elaborated(text).body) == [f"math.{name}"] * (not is_opcode)


def test_a_function_is_elaborated_once_for_each_type_and_mode():
    header = "@fast\nfn quick(v: f32) -> f32 { return exp(v) }"
    kernel = elaborated(mapping("exp(x) + exp(x + 1) + f32(exp(f64(x))) + quick(x)", header))
    first, second, wide, fast = (op.function for op in find(kernel.body, Call))
    assert first is second and len({first, wide, fast}) == 3
    assert {each.name for each in (first, wide, fast)} == {QualifiedName("math", "exp")}


def test_calls_nest_and_equal_ones_are_one():
    kernel = elaborated(mapping("x * (cbrt(s) + cbrt(s))"))
    [call] = find(kernel.body, Call)
    assert callees(call.function.body) == ["math.log2", "math.exp2"]


def test_the_users_own_exp_is_not_the_librarys():
    kernel = elaborated(mapping("exp(x)", "fn exp(v: f32) -> f32 { return v * v + 1 }"))
    assert not contains(kernel.body, Call)


def test_constant_arguments_fold():
    kernel = elaborated(mapping("x + zeros(f32, N + i64(clamp(f32(-3), 0, 1)))"))
    assert not contains(kernel.body, Call)


def test_a_float_call_gives_one_extent_however_often_it_is_written():
    extent = "i64(clamp(s, 0, 9))"
    assert not program(mapping(f"x + sum(zeros(f32, {extent}) + arange({extent}))")).check()


def test_a_call_on_what_a_loop_does_not_change_is_the_same_in_every_iteration():
    assert not program("""
kernel k(x: f32[N], s: f32) -> (y: f32[2 * N]) {
    elementwise i in N { y[i + i32(clamp(s, 0, 9))] = x[i] }
}""").check()


def test_exp_is_whole_after_fusion_and_gone_after_the_passes():
    text = mapping("exp(x - max(x)) / sum(exp(x - max(x)))")
    fused = through("speculate", elaborated(text))
    for call in find(fused.body, Call):
        difference = call.args[0].definition
        assert difference.opcode is Opcode.SUB
        assert difference.args[0] in {load.result for load in find(fused.body, Load)}
    assert callees(fused.body) == ["math.exp"] * 2
    assert not contains(lowered(text).body, Call)


def test_a_call_passes_a_failure_on_only_where_it_is_needed(device):
    module = klc.compile("""
kernel k(x: f32[N]) -> (y: f32[N]) {
    elementwise i in N {
        let next = exp(x[i + 1])
        if i + 1 < N { y[i] = next }
    }
}""")
    assert module.k(np.zeros(3, np.float32), device=device).tolist() == [1, 1, 0]


def test_calls_in_an_operator_are_inlined_too():
    kernel = optimised(
        elaborated("""
@associative(identity = -inf)
fn log_add(p: f32, q: f32) -> f32 { return log(exp(p) + exp(q)) }
kernel k(x: f32[N]) -> (y: f32) { y = reduce(log_add, x) }""")
    )
    [update] = find(kernel.body, Accumulate)
    assert not contains(update.operator.body, Call, Load)


def test_a_load_in_the_library_points_at_its_own_call():
    kernel = optimised(elaborated(mapping("(sin(x) +\n sin(2 * x))")))
    loads = [op for op in find(kernel.body, Load) if op.buffer.role is Role.TABLE]
    assert {op.access.span.text for op in loads} == {"sin(x)", "sin(2 * x)"}


def test_the_verifier_wants_a_function_closed_and_its_arguments_typed():
    kernel = elaborated("kernel k(s: f32, d: f64) -> (y: f32) { y = exp(s) }")
    [call], (s, d) = find(kernel.body, Call), kernel.parameters
    broken = {
        "is not visible": replace(call, function=replace(call.function, result=s)),
        "types differ": replace(call, args=(d,)),
    }
    for rule, op in broken.items():
        with pytest.raises(InvalidIRError, match=rule):
            verify(
                replace(kernel, body=tuple(op if each is call else each for each in kernel.body))
            )


SCALED = """
kernel scaled[T: float, const BY = 2](x: T[*B, N], s: f32) -> (y: T[*B, N], total: f32, n: i64) {
    assert N > 2
    (y, total, n) = (x * s * BY, s, N)
}
kernel k(x: f32[K, M, N], s: f32) -> (z: f32[K, M, N]) {
    let (y, total, n) = scaled(x[:, :, ::-1], s)
    z = y + total + zeros(f32, n) + x[0, 0, 2]
}"""


def test_a_kernel_call_names_its_callee_arguments_and_results():
    kernel = elaborated(SCALED)
    [call] = find(kernel.body, KernelCall)
    (x, s), (y, total, n) = call.args, call.results
    assert (call.callee.name, call.generics) == ("scaled", (Elem.F32, 2))
    assert isinstance(x, Lazy) and x.shape == y.shape and len(x.shape) == 2
    assert s is kernel.parameters[1]
    after = kernel.body[kernel.body.index(call) :]
    assert [op.cell for op in find(after, Get)] == [total] and n.elem is Elem.I64
    assert not contains(lowered(SCALED).body, KernelCall)


def test_what_a_called_kernel_asserts_still_serves_the_callers_proofs():
    assert not program("""
kernel checked(x: f32[N], stride: i64) -> (y: f32[N]) { assert stride >= 4; y = x }
kernel k(x: f32[N], stride: i64) -> (y: f32[N]) {
    let same = checked(x, stride)
    elementwise (i, j) in (N, 4) { y[i * stride + j] = same[i] }
}""").check()


@pytest.mark.parametrize(
    ("left", "elem"),
    [("a", Elem.BF16), ("(a * 2)", Elem.F32), ("bf16(a * 2)", Elem.BF16), ("f32(a)", Elem.F32)],
)
def test_a_product_keeps_its_operands_own_types_through_the_passes(left, elem):
    text = f"kernel k(a: bf16[M, K], b: bf16[K, N]) -> (c: f32[M, N]) {{ c = {left} @ b }}"
    kernel = lowered(text)
    [update] = find(kernel.body, Accumulate)
    assert [each.elem for each in update.factors] == [elem, Elem.BF16]
    [of_b] = [op.result for op in find(kernel.body, Load) if op.buffer.name == "b"]
    assert update.factors[1] is of_b


def test_a_sum_written_by_hand_is_no_product():
    [update] = find(lowered(mapping("sum(x * x)")).body, Accumulate)
    assert update.factors is None


def test_all_three_are_printed():
    text = show(elaborated(SCALED.replace("x * s * BY", "cbrt(x) * (x[0] @ x[0])")))
    assert " = call math.cbrt(%" in text and " product of (%" in text
    assert ".scaled[f32, 2](@" in text
    assert "\nfn math.cbrt(%x" in text and "\nfn math.log2(%x" in text
