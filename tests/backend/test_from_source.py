"""Each operation, as KL spells it, has its meaning on every device."""

import numpy as np
import pytest
from backend.cases import COUNT, ELEMS, assert_same, expected, operands, operations

import klc
from klc.lang.elements import Elem
from klc.lang.ir.arithmetic import storage

SPELLINGS = {
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "div": "a / b",
    "floordiv": "a // b",
    "mod": "a % b",
    "shl": "a << b",
    "shr": "a >> b",
    "and": "a & b",
    "or": "a | b",
    "xor": "a ^ b",
    "eq": "a == b",
    "ne": "a != b",
    "lt": "a < b",
    "le": "a <= b",
    "in_range": "0 <= a < b",
    "neg": "-a",
    "not": "~a",
    "cast": "{result}(a)",
    "bitcast": "bitcast({result}, a)",
}


def spelled(opcode, arity, result):
    call = f"{opcode.value}({', '.join('abc'[:arity])})"
    return SPELLINGS.get(opcode.value, call).format(result=result)


@pytest.mark.parametrize("elem", ELEMS, ids=str)
def test_every_operation(device, elem):
    cases = [
        case
        for case in operations(elem)
        if case[0].value != "bitcast" or Elem.BOOL not in (elem, case[2])
    ]
    results = ", ".join(f"r{k}: {case[2]}[N]" for k, case in enumerate(cases))
    stores = "\n".join(f"r{k}[i] = {spelled(*case)}" for k, case in enumerate(cases))
    module = klc.compile(f"""
        kernel each(x: {elem}[N], y: {elem}[N], z: {elem}[N]) -> ({results}) {{
            elementwise i in N {{
                let (a, b, c) = (x[i], y[i], z[i])
                {stores}
            }}
        }}
    """)
    # The simulator's arithmetic is the reference itself, so a few numbers test its schedule.
    count = 2003 if device == "sim" else COUNT
    inputs = [array[:count] for array in operands(elem)]
    outputs = module.each(*(array.view(elem.dtype) for array in inputs), device=device)
    for (opcode, arity, result), output in zip(cases, outputs, strict=True):
        found, wanted = (
            np.asarray(output).view(storage(result)),
            expected(opcode, arity, elem, result),
        )
        assert_same(found, wanted[:count], result, spelled(opcode, arity, result), inputs[:arity])


@pytest.mark.parametrize("elem", [Elem.F32, Elem.F64], ids=str)
def test_whole_vectors_on_either_side_of_what_32_bits_hold(device, elem):
    """AVX2 converts a vector more quickly if all its lanes are small."""
    module = klc.compile(f"""
        kernel k(x: {elem}[N], n: i64[N], u: u64[N]) -> (a: i64[N], b: {elem}[N], c: {elem}[N]) {{
            (a, b, c) = (i64(x), {elem}(n), {elem}(u))
        }}
    """)
    edges = np.int64([0, 3, 2**24 + 1, 2**31 - 128, 2**31 - 1, 2**31, 2**31 + 1, 2**32 - 1, 2**32])
    n = np.concatenate([edges, -edges]).repeat(64)
    x, u = (n + np.sign(n) * 0.75).astype(elem.dtype), n.view("u8")
    wanted = x.astype("i8"), n.astype(elem.dtype), u.astype(elem.dtype)
    np.testing.assert_equal(tuple(module.k(x, n, u, device=device)), wanted)
