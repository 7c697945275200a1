"""Python's general path, the fast entry and C bind calls alike, and as a reference does."""

import ctypes
import random
from collections import Counter

import numpy as np
import pytest
from native.calling import exported, python_frames, tensor
from native.signatures import RandomSignature

import klc
from klc.compiler.export.status import StatusCode

SIGNATURES, CALLS = 6, 30


def from_python(kernel, arrays, numbers):
    try:
        seen, y = kernel(*arrays, numbers["k"], numbers["s"], K=numbers["K"])
    except klc.ArgumentError:
        return None
    assert (y == 7).all()
    return seen.tolist(), y.shape


def from_c(function, arrays, numbers, count, shape):
    seen, y = np.zeros(count, np.int64), np.zeros(shape, np.int32)
    scalars = numbers["k"], ctypes.c_float(numbers["s"])
    status = function(*map(tensor, arrays), *scalars, tensor(seen), tensor(y))
    if status.code:
        assert status.code == StatusCode.ARGUMENT_ERROR and b"`" in status.message
        assert not seen.any() and not y.any()
        return None
    assert (y == 7).all()
    return seen.tolist(), shape


def test_random_signatures_and_shapes(cc, tmp_path):
    chance, tally = random.Random(12), Counter()
    signatures = {f"g{number}": RandomSignature.draw(chance) for number in range(SIGNATURES)}
    source = "".join(signature.source(name) for name, signature in signatures.items())
    kernels, library = klc.compile(source), exported(source, tmp_path, {"K": 2})
    for name, signature in signatures.items():
        kernel, function = getattr(kernels, name), library[name]
        count, last_shape = len(signature.dimensions) + bool(signature.batched), ()
        for _ in range(CALLS):
            shapes, numbers = signature.draw_call(chance)
            case = signature.source(name), shapes, numbers
            arrays = [np.zeros(shape, np.int32) for shape in shapes.values()]

            # The fast entry goes first, so that it meets shapes that Python has not.
            outcome = from_python(kernel, arrays, numbers)
            assert outcome in signature.outcomes(shapes, numbers), case
            assert from_python(kernel.__call__, arrays, numbers) == outcome, case
            if outcome:
                last_shape = outcome[1]
                call = *arrays, numbers["k"], numbers["s"]
                assert not python_frames(kernel, *call, K=2)[1], case
            assert from_c(function, arrays, numbers, count, last_shape) == outcome, case
            tally[outcome is None] += 1
    assert min(tally[True], tally[False]) > SIGNATURES * CALLS // 4


SOLVED = """
kernel solves(a: f32[M + N], b: f32[2 * N]) -> (y: f32[M]) { y = a[:M] }
kernel either(j: i64, k: i64, a: f32[j * M], b: f32[k * N], c: f32[M + N]) -> (y: f32[M]) {
    y = c[:M]
}
"""


@pytest.mark.parametrize("route", ["python", "c"])
def test_dimensions_are_solved_in_whatever_order_the_call_allows(cc, tmp_path, route):
    kernels = klc.compile(SOLVED) if route == "python" else exported(SOLVED, tmp_path)
    ramp = np.arange(9, dtype=np.float32)
    calls = [
        ("solves", [], [5, 4], 3),
        ("either", [1, 0], [2, 0, 5], 2),
        ("either", [0, 2], [0, 4, 5], 3),
        ("either", [0, 0], [0, 0, 5], 0),
    ]
    for name, scalars, lengths, length in calls * 3:
        arrays, y = [ramp[:each] for each in lengths], np.zeros(length, np.float32)
        if route == "python":
            getattr(kernels, name)(*scalars, *arrays, out=y)
        else:
            status = kernels[name](*map(ctypes.c_int64, scalars), *map(tensor, [*arrays, y]))
            assert (status.code, status.message) == (StatusCode.OK, b"")
        assert y.tolist() == list(range(length))
