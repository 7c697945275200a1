"""Derives every polynomial and split constant of the library, and writes them as KL.

    python scripts/fit_coefficients.py > stdlib/_coefficients.kl

A polynomial is a weighted minimax fit by Lawson's iteration. Its coefficients are rounded to the
working type one at a time, lowest first, and the others refitted to make up for each rounding.
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import mpmath as mp
import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from numpy.typing import NDArray

PRECISION = {"f32": 24, "f64": 53}
GRID_POINTS = 400
LAWSON_STEPS = 150
INVERSE_PI_WORDS = 40
ERFC_PIVOT = 3

RealFunction = Callable[[mp.mpf], mp.mpf]


@dataclass(frozen=True)
class Fit:
    """`weight` turns an error in the polynomial into the error of the function that uses it."""

    name: str
    formula: str
    target: RealFunction
    weight: RealFunction
    interval: tuple[float, float]
    degrees: dict[str, int]


def of_square(function: RealFunction) -> RealFunction:
    """`function` of x, as a function of x * x."""
    return lambda z: function(mp.sqrt(z))


def odd_tail(function: RealFunction, name: str, end: float, degrees: dict[str, int]) -> Fit:
    """The fit of p in function(x) = x + x^3 p(x^2), for |x| <= end."""
    return Fit(
        f"{name}_tail",
        f"({name}(x) - x) / x^3 at t = x^2",
        of_square(lambda x: (function(x) - x) / x**3),
        of_square(lambda x: x**3 / function(x)),
        (0, end * end),
        degrees,
    )


def scaled_erfc(q: mp.mpf) -> mp.mpf:
    x = ERFC_PIVOT * (1 + q) / (1 - q)
    return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x) - 1


def erfinv_fit(name: str, variable: str, shift: float, reach: float, **degrees: int) -> Fit:
    """The fit of erfinv(x) / x around `shift`, in w = -log(1 - x^2) or in s = sqrt(w)."""

    def slope(t: mp.mpf) -> mp.mpf:
        x = mp.sqrt(-mp.expm1(-((t + shift) ** (1 if variable == "w" else 2))))
        return mp.erfinv(x) / x

    argument = "-log(1 - x^2)" if variable == "w" else "sqrt(-log(1 - x^2))"
    formula = f"erfinv(x) / x at t = {argument} - {shift}"
    return Fit(f"erfinv_{name}", formula, slope, lambda t: 1 / slope(t), (-reach, reach), degrees)


def stirling_remainder(x: mp.mpf) -> mp.mpf:
    return mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2


# Weighted for the absolute error of gelu, with a floor that keeps three digits in its tail.
NORMAL_TAIL = Fit(
    "normal_tail_exponent",
    "log2(erfc(t / sqrt(2))) / t",
    lambda t: mp.log(2 * mp.ncdf(-t), 2) / t,
    lambda t: t * mp.log(2) * max(mp.ncdf(-t) * max(1, t), 1e-4),
    (0, 6),
    {"f32": 7},
)

FITS = (
    Fit(
        "exp_tail",
        "(exp(t) - 1 - t) / t^2",
        lambda t: (mp.expm1(t) - t) / t**2,
        lambda t: t * t / abs(mp.expm1(t)),
        (-0.3467, 0.3467),
        {"f32": 4, "f64": 10},
    ),
    Fit(
        "exp2_slope",
        "(2^t - 1) / t",
        lambda t: (2**t - 1) / t,
        lambda t: abs(t) / 2**t,
        (-0.5, 0.5),
        {"f32": 5, "f64": 10},
    ),
    Fit(
        "log1p_tail",
        "(log(1 + t) - t) / t^2",
        lambda t: (mp.log1p(t) - t) / t**2,
        lambda t: t * t / abs(mp.log1p(t)),
        (-0.293, 0.4143),
        {"f32": 7},
    ),
    Fit(
        "log_ratio_tail",
        "(log((1 + s) / (1 - s)) - 2 s - 2/3 s^3) / s^5 at t = s^2",
        of_square(lambda s: 2 * (mp.atanh(s) - s - s**3 / 3) / s**5),
        lambda t: t * t / 2,
        (0, 0.02944),
        {"f32": 2, "f64": 6},
    ),
    odd_tail(mp.sin, "sin", 0.79, {"f32": 2, "f64": 5}),
    Fit(
        "cos_tail",
        "(cos(x) - 1) / x^2 at t = x^2",
        of_square(lambda x: (mp.cos(x) - 1) / x**2),
        of_square(lambda x: x**2 / mp.cos(x)),
        (0, 0.79**2),
        {"f32": 3, "f64": 6},
    ),
    odd_tail(mp.tan, "tan", 0.79, {"f32": 5, "f64": 13}),
    odd_tail(mp.asin, "asin", 0.5, {"f32": 4, "f64": 11}),
    odd_tail(mp.atan, "atan", 1, {"f32": 7, "f64": 19}),
    Fit(
        "erf_slope",
        "erf(x) / x at t = x^2",
        of_square(lambda x: mp.erf(x) / x),
        of_square(lambda x: x / mp.erf(x)),
        (0, 1),
        {"f64": 11},
    ),
    Fit(
        "erfc_exponent",
        "log2(erfc(t)) / t",
        lambda t: mp.log(mp.erfc(t), 2) / t,
        lambda t: t * mp.log(2) * mp.erfc(t) / mp.erf(t),
        (0, 4),
        {"f32": 8},
    ),
    Fit(
        "erfc_scaled",
        f"(1 + 2 x) exp(x^2) erfc(x) - 1 at t = (x - {ERFC_PIVOT}) / (x + {ERFC_PIVOT})",
        scaled_erfc,
        lambda t: 1,
        (-1, 0.81),
        {"f32": 10, "f64": 22},
    ),
    erfinv_fit("centre", "w", 3, 3, f32=9, f64=23),
    erfinv_fit("tail", "s", 3.25, 0.81, f32=8, f64=20),
    erfinv_fit("far_tail", "s", 5, 1.01, f64=17),
    Fit(
        "lgamma_slope",
        "lgamma(2 + t) / t",
        lambda t: mp.loggamma(2 + t) / t,
        lambda t: t / mp.loggamma(2 + t),
        (-0.5, 0.5),
        {"f32": 8, "f64": 18},
    ),
    Fit(
        "stirling_tail",
        "x (lgamma(x) - (x - 1/2) log(x) + x - log(2 pi) / 2) at t = 1 / x^2",
        of_square(lambda r: stirling_remainder(1 / r) / r),
        of_square(lambda r: r / mp.loggamma(1 / r)),
        (0, 1 / 64),
        {"f32": 1, "f64": 5},
    ),
    Fit(
        "short_exp_slope",
        "(exp(t) - 1) / t",
        lambda t: mp.expm1(t) / t,
        lambda t: abs(t) / mp.exp(t),
        (-0.3467, 0.3467),
        {"f32": 4},
    ),
    Fit(
        "short_exp2_slope",
        "(2^t - 1) / t",
        lambda t: (2**t - 1) / t,
        lambda t: abs(t) / 2**t,
        (-0.5, 0.5),
        {"f32": 4},
    ),
    NORMAL_TAIL,
)


def rounded(value: mp.mpf, kind: str, rounding: str = "n") -> mp.mpf:
    return mp.fadd(value, 0, prec=PRECISION[kind], rounding=rounding)


def lawson(basis: NDArray[np.float64], values: NDArray[np.float64]) -> NDArray[np.float64]:
    """The combination of the columns of `basis` whose largest miss of `values` is least."""
    emphasis = np.ones(len(values))
    for _ in range(LAWSON_STEPS):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(basis * root[:, None], values * root)[0]
        emphasis *= np.abs(basis @ solution - values)
        emphasis = emphasis / emphasis.max() + 1e-12
    return solution


def minimax(fit: Fit, kind: str) -> tuple[list[mp.mpf], float]:
    """The coefficients, lowest first, and their largest weighted error."""
    low, high = fit.interval
    nodes = (low + high + (high - low) * np.polynomial.chebyshev.chebpts1(GRID_POINTS)) / 2
    points = [mp.mpf(node) for node in nodes]
    targets = [fit.target(point) for point in points]
    weights = np.array([float(fit.weight(point)) for point in points])
    coefficients = [mp.mpf(0)] * (fit.degrees[kind] + 1)

    def misses() -> NDArray[np.float64]:
        values = (mp.polyval(coefficients[::-1], point) for point in points)
        return weights * [float(t - value) for t, value in zip(targets, values, strict=True)]

    # Each step solves for a small correction, so double precision is enough. The first runs
    # thrice, to come down from a correction as large as the function.
    for first in (0, 0, *range(len(coefficients))):
        free = [Chebyshev.basis(k, fit.interval) for k in range(len(coefficients) - first)]
        basis = np.stack([weights * nodes**first * term(nodes) for term in free], axis=1)
        correction = Chebyshev(lawson(basis, misses()), fit.interval).convert(kind=Polynomial)
        for power, change in enumerate(correction.coef, first):
            coefficients[power] += change
        coefficients[first] = rounded(coefficients[first], kind)
    return coefficients, float(np.abs(misses()).max())


def split(value: mp.mpf, kind: str, count: int, rounding: str = "n") -> list[mp.mpf]:
    """`count` floats whose sum is `value`, largest first."""
    parts: list[mp.mpf] = []
    for _ in range(count):
        parts.append(rounded(value - sum(parts), kind, rounding))
    return parts


def ln2_factors(kind: str) -> list[mp.mpf]:
    """A 16-bit integer and a float whose product is log(2), to about 14 bits more than a float."""
    ln2 = mp.log(2)
    whole = min(range(1, 1 << 16, 2), key=lambda k: abs(k * rounded(ln2 / k, kind) - ln2))
    return [mp.mpf(whole), rounded(ln2 / whole, kind)]


def literal(value: mp.mpf) -> str:
    digits, exponent = float(value).hex().split("p")
    return f"{digits.rstrip('0').rstrip('.')}p{int(exponent)}"


def listed(items: Iterable[str]) -> str:
    """A KL list, narrow enough to be indented twice."""
    rows = textwrap.wrap(", ".join(items) + ",", 88, break_on_hyphens=False)
    return "\n    ".join(["[", *rows]) + "\n]"


def block(opening: str, body: str) -> str:
    return f"{opening} {{\n{textwrap.indent(body, '    ')}\n}}"


def function_source(header: str, results: dict[str, str]) -> str:
    """A KL function that returns the result for its type."""
    returns = [f"return {result}" for result in results.values()]
    if len(returns) == 1:
        return block(header, returns[0])
    for_f32, for_f64 = returns
    return block(header, f"{block('if T == f64', for_f64)}\n{for_f32}")


def polynomial_source(fit: Fit) -> str:
    fitted = {kind: minimax(fit, kind) for kind in fit.degrees}
    errors = ", ".join(f"{error:.1e} in {kind}" for kind, (_, error) in fitted.items())
    only, *others = fitted
    signature = "[T: float](t: T) -> T" if others else f"(t: {only}) -> {only}"
    calls = {kind: f"horner(t, {listed(map(literal, c))})" for kind, (c, _) in fitted.items()}
    return (
        f"# {fit.formula}, for t in [{fit.interval[0]:.4g}, {fit.interval[1]:.4g}].\n"
        f"# Weighted error: {errors}.\n"
    ) + function_source(f"fn {fit.name}{signature}", calls)


def constant_source(name: str, meaning: str, parts: Callable[[str], list[mp.mpf]]) -> str:
    values = {kind: parts(kind) for kind in PRECISION}
    result = ", ".join("T" * len(values["f32"]))
    tuples = {kind: f"({', '.join(map(literal, v))})" for kind, v in values.items()}
    return f"# {meaning}\n" + function_source(f"fn {name}[T: float]() -> ({result})", tuples)


def inverse_pi_source() -> str:
    with mp.workprec(32 * INVERSE_PI_WORDS):
        bits = int(mp.floor(mp.ldexp(1 / mp.pi, 32 * (INVERSE_PI_WORDS - 2))))
    words = (f"0x{bits >> 32 * k & 0xFFFFFFFF:08X}" for k in reversed(range(INVERSE_PI_WORDS)))
    return (
        "# The bits of 1 / pi, most significant first. The binary point follows the second word.\n"
        f"const INVERSE_PI: u32[{INVERSE_PI_WORDS}] = {listed(words)}"
    )


def normal_tail_end_source() -> str:
    coefficients, _ = minimax(NORMAL_TAIL, "f32")
    end = mp.findroot(lambda t: t * mp.polyval(coefficients[::-1], t) + 126, 10)
    return (
        "# Past its interval t * normal_tail_exponent(t) keeps falling, and here it reaches -126.\n"
        f"const NORMAL_TAIL_END = {float(end):.3f}"
    )


def module_source() -> str:
    sums = {
        "ln2": ("log(2)", mp.log(2)),
        "log2_e": ("log2(e)", 1 / mp.log(2)),
        "log10_e": ("log10(e)", 1 / mp.log(10)),
        "log10_2": ("log10(2)", mp.log10(2)),
        "two_thirds": ("2/3", mp.mpf(2) / 3),
        "pi": ("pi", +mp.pi),
    }
    declarations = [
        "# Written by scripts/fit_coefficients.py: change that, not this.\n\n"
        "from _floats import horner",
        *(
            constant_source(f"{name}_pair", f"{text} as a sum.", partial(split, v, count=2))
            for name, (text, v) in sums.items()
        ),
        constant_source(
            "half_pi_triple",
            "pi / 2 as a sum of positive terms.",
            partial(split, mp.pi / 2, count=3, rounding="d"),
        ),
        constant_source("ln2_factors", "log(2) as a 16-bit integer times a float.", ln2_factors),
        inverse_pi_source(),
        f"const ERFC_PIVOT = {ERFC_PIVOT}",
        *map(polynomial_source, FITS),
        normal_tail_end_source(),
    ]
    return "\n\n".join(declarations)


if __name__ == "__main__":
    with mp.workprec(256):
        print(module_source())
