"""The exact functions of `math`, and the operators that the library supplies, against NumPy."""

import functools

import accuracy
import numpy as np
import pytest

import klc

FLOAT_FORMS = {
    "abs(a)": lambda a, b: np.abs(a),
    "sign(a)": lambda a, b: np.sign(a),
    "copysign(a, a * -1)": lambda a, b: -a,
    "clamp(a, -1, 2)": lambda a, b: np.clip(a, -1, 2),
    "floor(a)": lambda a, b: np.floor(a),
    "ceil(a)": lambda a, b: np.ceil(a),
    "trunc(a)": lambda a, b: np.trunc(a),
    "round(a)": lambda a, b: np.round(a),
    "isnan(a)": lambda a, b: np.isnan(a),
    "isinf(a)": lambda a, b: np.isinf(a),
    "isfinite(a)": lambda a, b: np.isfinite(a),
    "a % b": np.mod,
    "a // b": np.floor_divide,
}


def unsigned(a):
    return [int(value) % (1 << 8 * a.itemsize) for value in a]


def wrapped_power(a, b):
    def power(base, exponent):
        return pow(base, abs(exponent), 1 << 64) if exponent >= 0 or abs(base) == 1 else 0

    return np.array(list(map(power, a.tolist(), b.tolist())), np.uint64)


INTEGER_FORMS = {
    "abs(a)": lambda a, b: np.abs(a),
    "sign(a)": lambda a, b: np.sign(a),
    "clamp(a, 1, 5)": lambda a, b: np.clip(a, 1, 5),
    "round(a)": lambda a, b: a,
    "popcount(a)": lambda a, b: [v.bit_count() for v in unsigned(a)],
    "clz(a)": lambda a, b: [8 * a.itemsize - v.bit_length() for v in unsigned(a)],
    "ctz(a)": lambda a, b: [
        (v & -v).bit_length() - 1 if v else 8 * a.itemsize for v in unsigned(a)
    ],
    "a ** b": wrapped_power,
}


@functools.cache
def tabulate(forms, kind):
    rows = "\n".join(f"y[{k}, i] = T({form})" for k, form in enumerate(forms))
    return klc.compile(
        f"kernel table[T: {kind}](p: T[N], q: T[N]) -> (y: T[{len(forms)}, N]) {{\n"
        f"elementwise i in N {{ let (a, b) = (p[i], q[i])\n{rows} }} }}"
    ).table


@np.errstate(all="ignore")
def check(forms, a, b, device):
    table = tabulate(tuple(forms), "float" if a.dtype.kind == "f" else "int")(a, b, device=device)
    for got, (form, reference) in zip(table, forms.items(), strict=True):
        expected = np.array(reference(a, b)).astype(a.dtype)
        np.testing.assert_array_equal(got, expected, err_msg=form)
        assert (np.signbit(got) == np.signbit(expected))[expected == 0].all(), form


@pytest.mark.parametrize("kind", accuracy.DTYPES)
def test_floats(kind, device):
    check(
        FLOAT_FORMS, *accuracy.sample(accuracy.LibraryFunction("mod", arity=2), kind, 200), device
    )


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint32])
def test_integers(dtype, device):
    info = np.iinfo(dtype)
    values = [v for v in (-7, -2, -1, 0, 1, 2, 3, 40, 96, info.min, info.max) if v >= info.min]
    a, b = (grid.ravel() for grid in np.meshgrid(*[np.array(values, dtype)] * 2))
    check(INTEGER_FORMS, a, b, device)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_constant_powers_keep_the_bound_and_the_special_values_of_pow(dtype):
    info, powers = np.finfo(dtype), (-4, -3, -2.5, -2, -1.5, -0.5, 1.5, 2.5)
    exponents = np.random.default_rng(0).uniform(info.minexp - info.nmant, info.maxexp, 20_000)
    a = np.concatenate([np.exp2(exponents), [0, 1, np.inf, np.nan]]).astype(dtype)
    a = np.concatenate([a, -a])
    table = tabulate(tuple(f"a ** {power}" for power in powers), "float")(a, a)
    for got, power in zip(table, powers, strict=True):
        exact = np.power(a.astype(np.longdouble), np.full(a.shape, power, np.longdouble))
        rounded = exact.astype(dtype)
        is_plain = np.isfinite(rounded) & np.isfinite(a) & (a != 0)
        assert (abs(got - exact) <= 4 * np.spacing(abs(rounded)))[is_plain].all(), power
        np.testing.assert_array_equal(got[~is_plain], rounded[~is_plain])
        assert (np.signbit(got) == np.signbit(rounded))[~np.isnan(rounded)].all(), power
