"""Every function stays within its bound on a seeded sample, with the same bits on every target."""

import accuracy
import numpy as np
import pytest

every_function = pytest.mark.parametrize("function", accuracy.FUNCTIONS, ids=lambda f: f.name)
both_types = pytest.mark.parametrize("kind", accuracy.DTYPES)
BY_NAME = {function.name: function for function in accuracy.FUNCTIONS}
APPROXIMATED = ["rsqrt", "exp", "exp2", "log", "log2", "log10", "pow", "sin", "cos", "tan", "tanh"]
APPROXIMATED += ["sigmoid", "silu", "gelu"]


def canonical_bytes(array):
    return np.where(np.isnan(array), np.nan, array).tobytes()


@every_function
@both_types
@pytest.mark.devices_in_turn
def test_within_bound_with_the_bits_of_the_cpu(function, kind, device):
    worst = accuracy.measure_sample(function, kind, False, device)
    assert worst.ulps <= function.exact.ulps, worst
    arguments = accuracy.sample(function, kind, accuracy.QUICK_SAMPLES)
    apply = accuracy.kernel(function, False)
    assert canonical_bytes(apply(*arguments, device=device)) == canonical_bytes(apply(*arguments))


@pytest.mark.parametrize("name", APPROXIMATED)
def test_within_fast_bound(name, device):
    worst = accuracy.measure_sample(BY_NAME[name], "f32", True, device)
    assert worst.ulps <= BY_NAME[name].fast.ulps, worst


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("exp", [[0, -np.inf, np.nan, 1e10, -1e10]], [1, 0, np.nan, np.inf, 0]),
        ("exp2", [np.arange(-149, 128)], 2.0 ** np.arange(-149, 128)),
        ("log2", [2.0 ** np.arange(-149, 128)], np.arange(-149, 128)),
        ("log10", [10.0 ** np.arange(11)], np.arange(11)),
        ("cbrt", [np.arange(-255, 256) ** 3], np.arange(-255, 256)),
        (
            "pow",
            [[2, 3, 10, -7, 49, 2], [10, 15, 7, 3, 0.5, -3]],
            [1024, 3**15, 1e7, -343, 7, 1 / 8],
        ),
        ("hypot", [[3, 5], [4, 12]], [5, 13]),
        ("sin", [[-0.0, np.pi / 2]], [-0.0, 1]),
        ("cos", [[0, 1e-9, np.pi]], [1, 1, -1]),
        ("tanh", [[100, -100]], [1, -1]),
        ("erf", [[6, -6]], [1, -1]),
        ("erfc", [[0, -6]], [1, 2]),
        ("erfinv", [[-0.0, 1, -1, 2]], [-0.0, np.inf, -np.inf, np.nan]),
        ("lgamma", [[1, 2, 0, -3, -np.inf]], [0, 0, np.inf, np.inf, np.inf]),
        ("logaddexp", [[-np.inf, np.inf, 1e30], [-np.inf, np.inf, 0]], [-np.inf, np.inf, 1e30]),
        ("sigmoid", [[-np.inf, -1000, 0, 50, np.inf]], [0, 0, 0.5, 1, 1]),
        ("silu", [[-np.inf, -1e30, 50, np.inf]], [-0.0, -0.0, 50, np.inf]),
    ],
)
@both_types
def test_familiar_values_are_exact(name, arguments, expected, kind):
    dtype = accuracy.DTYPES[kind]
    got = accuracy.kernel(BY_NAME[name], False)(*(np.array(a, dtype) for a in arguments))
    assert canonical_bytes(got) == canonical_bytes(np.array(expected, dtype))


def test_sine_of_a_billion(device):
    got = accuracy.kernel(BY_NAME["sin"], False)(np.float32([1e9]), device=device)
    assert got[0] == np.float32(0.5458434)


def test_gelu_keeps_three_digits_in_its_tail_and_then_fades():
    gelu = accuracy.kernel(BY_NAME["gelu"], False)
    x = np.linspace(-6, 0, 2001, dtype=np.float32)
    np.testing.assert_allclose(gelu(x), accuracy.gelu(np, x.astype(np.float64)), rtol=1e-3)
    fading = gelu(np.linspace(-6, -14, 2001, dtype=np.float32))
    assert (np.diff(fading) >= 0).all()
    assert fading[-1] == 0


@pytest.mark.parametrize(
    ("got", "reference", "ulps"),
    [
        (1 + 2**-22, 1, 2),
        (1, 1 - 2**-25, 0.5),
        (3 * 2**-149, 0, 3),
        (np.inf, 1e39, 0),
        (np.inf, float(np.finfo(np.float32).max), 1),
        (np.nan, np.nan, 0),
        (np.nan, 1, np.inf),
        (1, np.nan, np.inf),
        (0.0, -0.0, np.inf),
    ],
)
def test_the_measure_itself(got, reference, ulps):
    assert accuracy.ulp_errors(np, np.float64([got]), np.float64([reference]), "f32", 0) == ulps


def test_exhaustive_mode_prints_a_table(capsys):
    pytest.importorskip("torch")
    assert accuracy.main(["--exhaustive", "--stride", "65537", "exp"]) == 0
    row = capsys.readouterr().out.splitlines()[2].split(" | ")
    assert row[:2] == ["| `exp`", "2"]
    assert 0.5 < float(row[2]) <= 2
