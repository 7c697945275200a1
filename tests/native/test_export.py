"""Exported functions, called through ctypes as C would call them."""

import ctypes
import subprocess

import ml_dtypes
import numpy as np
import pytest
from native.calling import tensor

from klc.compiler.export import export
from klc.compiler.export.status import CStatus, StatusCode
from klc.lang.elements import Elem
from klc.lang.imports import search_path, source_from_text
from klc.lang.program import Program
from klc.runtime.call.ahead import generic_choices
from klc.runtime.host import host_arch

SOURCE = """
kernel affine(a: f32, x: f32[*B, N], y: f32[*B, N]) -> (z: f32[*B, N]) { z = a * x + y }
kernel odd(x: i32[2 * D + 1], k: i8) -> (y: i32[(D - k) // 2]) requires k >= -1, D % 3 == 0 {
    y = x[0] + k
}
kernel bump(mut x: f32[*S], by: f32[*S]) { x += by }
kernel pick(x: f32[N], k: i64) -> (y: f32) {
    assert k != 2, "100% {bad} %s"
    y = x[k]
}
kernel echo[T: f8e4m3 | f8e5m2 | f16 | bf16 | f32 | f64](a: T) -> (y: T) { y = a }
kernel options(x: f32[N], add: f32[N] = None, scale: f32[N] = None) -> (y: f32[N]) {
    y = (x if add is None else x + add) * (1 if scale is None else scale)
}
kernel turn(x: c64[N], by: c128) -> (y: c128[N]) { y = x * by }
kernel positive(a: f16, n: u64, on: bool) -> (y: bool) requires a > 0, n > 1 { y = on }
"""


@pytest.fixture(scope="module")
def path(cc, tmp_path_factory):
    program = Program(source_from_text(SOURCE, "kernels.kl"), search_path([]))
    path, arch = tmp_path_factory.mktemp("export") / "libk.so", host_arch()
    kernels = {name: generic_choices(each, {}) for name, each in program.signatures.items()}
    path.write_bytes(export(program, kernels, arch, arch, path, shared=True).code)
    return path


@pytest.fixture(scope="module")
def call(path):
    """Gives the code and the message. Python floats are passed as `float`."""
    library = ctypes.CDLL(str(path))
    converters = {np.ndarray: tensor, float: ctypes.c_float, int: ctypes.c_int64}

    def call(name, *arguments):
        function = library[f"k_{name}"]
        function.restype = CStatus
        status = function(*(converters.get(type(a), lambda a: a)(a) for a in arguments))
        return status.code, status.message.decode()

    return call


OK = (StatusCode.OK, "")


def randn(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (randn(7), randn(7)),
        (randn(300, 1001), randn(300, 1001)),
        (randn(2, 3, 1, 4, 1, 2, 5), randn(2, 3, 1, 4, 1, 2, 5)),
        (randn(4, 1, 5), randn(3, 5)),
        (randn(5), randn(2, 3, 5)),
        (randn(5, 4, 3, 2, 3).T, randn(3, 2, 3, 4, 5)),
        (randn(6, 20)[::-2, 1::2], randn(3, 11)[:, 1:]),
        (randn(0, 3, 5), randn(3, 5)),
        (randn(3, 0), randn(0)),
        (randn(3, 1), randn(1, 1)),
    ],
)
@pytest.mark.parametrize("order", "CF")
def test_any_layout_and_broadcast(call, x, y, order):
    expected = 2 * x + y
    z = np.full(expected.shape, np.nan, np.float32, order)
    assert call("affine", 2.0, x, y, z) == OK
    assert (z == expected).all()


def test_a_contiguous_batch_may_have_many_axes(call):
    x = randn(2, 3, 2, 2, 2, 2, 5)
    z = np.zeros_like(x)
    assert call("affine", 1.0, x, x, z) == OK
    assert (z == 2 * x).all()


def test_null_strides_and_a_byte_offset(call):
    x, z = randn(4, 5), np.zeros((3, 5), np.float32)
    shifted = tensor(x[:3], strides=0, byte_offset=20)
    assert call("affine", 1.0, shifted, x[0], tensor(z, strides=0)) == OK
    assert (z == x[1:] + x[0]).all()


def test_bad_tensors_are_refused_and_nothing_is_written(call):
    x, memory = randn(2, 3), np.zeros((3, 3), np.float32)
    z, tangled = memory[:2], randn(2, 2, 2, 2, 2, 3).transpose(4, 3, 2, 1, 0, 5)
    huge = np.broadcast_to(np.float32(0), (2**48, 3))
    for arguments, message in [
        ((None, x, z), "`x` is a null pointer"),
        ((tensor(x, device_type=2), x, z), "`x` must be on kDLCPU, but has device type 2"),
        (
            (x, x.astype(np.float64), z),
            "`y` must hold f32, the dtype {2, 32, 1}, but has {2, 64, 1}",
        ),
        ((tensor(x, lanes=4), x, z), "but has {2, 32, 4}"),
        ((tensor(x, ndim=-1), x, z), "`x` has -1 axes"),
        ((tensor(x, shape=0), x, z), "`x` has a null shape"),
        ((tensor(x, data=0), x, z), "`x` has null data"),
        ((huge, x, z), "overflowing extent"),
        ((huge[: 2**30, None], huge[: 2**30], z), "the length of `*B` overflows"),
        ((x[0, 0, ...], x, z), "`x` must have shape [*B, N], but has shape []"),
        ((x, randn(2, 4), z), "`y` must have shape [*B, N] with N = 3, but has shape [2, 4]"),
        ((x, randn(3, 3), z), "`y` must broadcast"),
        ((x, x, memory), "its shape must start with [2] for `*B`, but has shape [3, 3]"),
        ((x, x, z[None]), "its shape must start with [2]"),
        ((memory[1:], x, z), "`z` is written, but overlaps `x`"),
        ((x, x, np.broadcast_to(memory[0], (2, 3))), "may share their memory"),
        ((tangled, tangled, tangled.copy()), "more than 4 axes"),
    ]:
        code, said = call("affine", 1.0, *arguments)
        assert (code, message in said) == (StatusCode.ARGUMENT_ERROR, True), said
    assert not memory.any()


def test_dimensions_are_solved_and_conditions_checked(call):
    def odd(length, k, result):
        y = np.zeros(result, np.int32)
        return call("odd", np.full(length, 5, np.int32), k, y)[1] or y.tolist()

    assert odd(7, -1, 2) == [4, 4]
    assert odd(13, 1, 2) == [6, 6]
    assert "`x` must have shape [2 * D + 1]" in odd(8, 0, 1)
    assert "`x` must have shape [2 * D + 1]" in odd(0, 0, 0)
    assert odd(7, -2, 2) == "requires `k >= -1`, which is false with k = -2"
    assert odd(5, 0, 1) == "requires `D % 3 == 0`, which is false with D = 2"
    assert "`y` must have shape [(D - k) // 2]" in odd(7, 4, 0)


def test_conditions_see_scalars_as_the_kernel_does(call):
    y = np.zeros((), bool)
    assert call("positive", 1e-7, 2, True, y) == OK
    assert y
    for a in (1e-9, -1.0, float("nan")):
        assert "requires `a > 0`" in call("positive", a, 2, True, y)[1]
    assert "overflows" in call("positive", 1.0, -1, True, y)[1]


def test_a_mut_argument_is_written_and_never_stretches(call):
    x = np.zeros((2, 3), np.float32)
    assert call("bump", x, np.array(2, np.float32)) == OK
    assert (x == 2).all()
    assert call("bump", x[0], randn(2, 3))[0] == StatusCode.ARGUMENT_ERROR


def test_failed_checks_name_their_place(call):
    x, y = randn(4), np.zeros((), np.float32)
    code, message = call("pick", x, 99, y)
    assert code == StatusCode.KERNEL_ERROR
    assert message.startswith("kernels.kl:9:") and "99" in message
    assert call("pick", x, 2, y)[1].endswith("100% {bad} %s")
    assert call("pick", x, 3, y) == OK and y == x[3]


@pytest.mark.parametrize("elem", [elem for elem in Elem if elem.is_float], ids=str)
def test_scalars_of_each_float_type(call, elem):
    limits, y = ml_dtypes.finfo(elem.dtype), np.zeros((), elem.dtype)
    tiny, ulp, largest = float(limits.smallest_subnormal), float(limits.eps), float(limits.max)
    edges = [1 + ulp / 2, 1 + 3 * ulp / 2, tiny / 2, 3 * tiny / 2, largest, largest * (1 + ulp / 2)]
    for value in [0.25, -0.0, 0.1, -3e38, np.inf, np.nan, *edges]:
        passed = (ctypes.c_double if elem is Elem.F64 else ctypes.c_float)(value)
        assert call(f"echo_{elem}", passed, y) == OK
        assert repr(float(y)) == repr(elem.constant(passed.value))


def test_a_null_pointer_leaves_out_an_optional_tensor(call):
    x, y = np.arange(5, dtype=np.float32), np.zeros(5, np.float32)
    cases = [(None, None, x), (x, None, 2 * x), (None, x, x * x), (x, x, 2 * x * x)]
    for add, scale, expected in cases:
        assert call("options", x, add, scale, y) == OK
        np.testing.assert_array_equal(y, expected)
    assert "`scale` must have shape" in call("options", x, None, x[1:], y)[1]
    assert call("options", None, x, x, y)[1] == "`x` is a null pointer"


def test_complex_tensors_cross_whole_and_scalars_in_parts(call):
    x, y = (np.arange(10) * (1 - 2j)).astype(np.complex64)[::2], np.zeros(5, np.complex128)
    assert call("turn", x, ctypes.c_double(0.5), ctypes.c_double(-3), y) == OK
    np.testing.assert_array_equal(y, x * (0.5 - 3j))
    assert "must hold c64, the dtype {5, 64, 1}" in call("turn", x.real, 0.0, 0.0, y)[1]


def test_the_thread_count_is_checked(call):
    assert call("set_num_threads", 3) == OK
    assert call("set_num_threads", 0)[0] == StatusCode.ARGUMENT_ERROR


def test_the_library_needs_only_libc_and_shows_only_its_functions(path):
    dynamic = subprocess.check_output(["readelf", "-d", path], text=True).splitlines()
    needed = {line.split("[")[1].partition(".")[0] for line in dynamic if "NEEDED" in line}
    assert needed <= {"libc", "libdl", "libpthread"}
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", "-j", path], text=True)
    assert all(name.startswith("k_") for name in symbols.split())
