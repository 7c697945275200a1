"""Measures the worst error of each library function against a wider reference.

    python scripts/accuracy.py                              # a quick seeded sample
    python scripts/accuracy.py --samples 1000000 exp pow    # a dense one
    python scripts/accuracy.py --device cuda --exhaustive   # every f32, against PyTorch's f64

Prints a Markdown table, and exits with status 1 if a function is outside its bound. A sample holds
the hard cases as well as random values; its reference is f64 for f32, and long double for f64.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import mpmath
import numpy as np

import klc

# A NumPy array or a PyTorch tensor; and the module, `xp` below, that it belongs to.
FloatArray = Any
Namespace = Any

DTYPES: dict[str, Any] = {"f32": np.float32, "f64": np.float64}
WIDER = {"f32": np.float64, "f64": np.longdouble}
QUICK_SAMPLES = 4000
NEGLIGIBLE = 1e-27


@dataclass(frozen=True)
class ErrorBound:
    """At most `ulps` units in the last place, for a last argument no larger than `reach`.

    A result under `floor` is measured in the units of `floor`, which makes the bound absolute.
    `negative_floor` does the same for a negative argument.
    """

    ulps: float
    floor: float = 0
    reach: float = math.inf
    negative_floor: float = 0

    def __str__(self) -> str:
        floor = f", floor {self.floor:g}" if self.floor else ""
        floor += f", floor {self.negative_floor:g} below zero" if self.negative_floor else ""
        reach = f", to ±{self.reach:g}" if self.reach < math.inf else ""
        return f"{self.ulps:g}{floor}{reach}"


@dataclass(frozen=True)
class LibraryFunction:
    """`formula` is the reference, if neither NumPy nor PyTorch has one under the same name."""

    name: str
    exact: ErrorBound = ErrorBound(4)
    fast: ErrorBound = ErrorBound(8, NEGLIGIBLE)
    formula: Callable[..., FloatArray] | None = None
    arity: int = 1

    def reference(self, xp: Namespace, *arguments: FloatArray) -> FloatArray:
        if self.formula:
            return self.formula(xp, *arguments)
        return getattr(xp, self.name)(*arguments)


@dataclass(frozen=True, order=True)
class WorstError:
    ulps: float
    arguments: tuple[float, ...]


def error_function(name: str, xp: Namespace, x: FloatArray) -> FloatArray:
    """erf or erfc, which NumPy lacks."""
    if xp is not np:
        return getattr(xp, name)(x)
    y = np.vectorize(getattr(math, name))(x.astype(np.float64)).astype(x.dtype)
    if x.dtype != np.float64:
        moderate = (x != 0) & (abs(x) < 30)
        y[moderate] = precisely(getattr(mpmath, name), x[moderate])
    return y


erf = functools.partial(error_function, "erf")
erfc = functools.partial(error_function, "erfc")


def precisely(function: Callable[[mpmath.mpf], mpmath.mpf], x: FloatArray) -> FloatArray:
    with mpmath.workprec(80):
        ratios = (each.as_integer_ratio() for each in x)
        return np.array([str(function(mpmath.mpf(n) / d)) for n, d in ratios], x.dtype)


def refined_erfinv(x: mpmath.mpf) -> mpmath.mpf:
    """One Newton step from the normal quantile: mpmath's own `erfinv` is slow."""
    guess = mpmath.sign(x) * -NormalDist().inv_cdf(float(1 - abs(x)) / 2) / math.sqrt(2)
    guess = guess if abs(x) > 1e-12 else 0
    with mpmath.workprec(128):
        miss = mpmath.erf(guess) - x
    return guess - miss * mpmath.sqrt(mpmath.pi) / 2 * mpmath.exp(guess * guess)


def erfinv(xp: Namespace, x: FloatArray) -> FloatArray:
    if xp is not np:
        return xp.erfinv(x)
    y = np.where(abs(x) < 1, x, np.where(abs(x) == 1, x * np.inf, np.nan))
    inside = (x != 0) & (abs(x) < 1)
    y[inside] = precisely(refined_erfinv, x[inside])
    return y


def lgamma(xp: Namespace, x: FloatArray) -> FloatArray:
    if xp is not np:
        return xp.lgamma(x)
    y = np.where(np.isnan(x), x, np.inf)
    regular = np.isfinite(x) & ((x > 0) | (x != np.round(x)))
    y[regular] = precisely(lambda each: mpmath.loggamma(each).real, x[regular])
    return y


def cbrt(xp: Namespace, x: FloatArray) -> FloatArray:
    return np.cbrt(x) if xp is np else xp.copysign(abs(x) ** (1 / 3), x)


def sigmoid(xp: Namespace, x: FloatArray) -> FloatArray:
    return 1 / (1 + xp.exp(-x))


def gated(xp: Namespace, x: FloatArray, gate: FloatArray) -> FloatArray:
    return xp.where(gate == 0, 0, x * gate)


def silu(xp: Namespace, x: FloatArray) -> FloatArray:
    return gated(xp, x, sigmoid(xp, x))


def gelu(xp: Namespace, x: FloatArray) -> FloatArray:
    return gated(xp, x, erfc(xp, -x / xp.sqrt(xp.full_like(x, 2))) / 2)


def gelu_tanh(xp: Namespace, x: FloatArray) -> FloatArray:
    slope = xp.sqrt(2 / xp.atan(xp.ones_like(x)))
    return gated(xp, x, sigmoid(xp, slope * (x + x * x * x * 44715 / 10**6)))


def softplus(xp: Namespace, x: FloatArray) -> FloatArray:
    return xp.logaddexp(x, xp.zeros_like(x))


FUNCTIONS = (
    LibraryFunction("sqrt", ErrorBound(0.5)),
    LibraryFunction("rsqrt", formula=lambda xp, x: 1 / xp.sqrt(x)),
    LibraryFunction("cbrt", formula=cbrt),
    LibraryFunction("hypot", arity=2),
    LibraryFunction("exp", ErrorBound(2), ErrorBound(128, NEGLIGIBLE)),
    LibraryFunction("exp2", ErrorBound(2)),
    LibraryFunction("expm1", ErrorBound(2)),
    LibraryFunction("log", ErrorBound(2), ErrorBound(8, 1)),
    LibraryFunction("log2", ErrorBound(2), ErrorBound(8, 1)),
    LibraryFunction("log10", ErrorBound(2), ErrorBound(8, 1)),
    LibraryFunction("log1p", ErrorBound(2)),
    LibraryFunction("pow", fast=ErrorBound(512, NEGLIGIBLE, 8), arity=2),
    LibraryFunction("sin", fast=ErrorBound(8, 1, 6.3)),
    LibraryFunction("cos", fast=ErrorBound(8, 1, 6.3)),
    LibraryFunction("tan", fast=ErrorBound(32, 1, 1)),
    LibraryFunction("asin"),
    LibraryFunction("acos"),
    LibraryFunction("atan"),
    LibraryFunction("atan2", arity=2),
    LibraryFunction("sinh"),
    LibraryFunction("cosh"),
    LibraryFunction("tanh", fast=ErrorBound(8192, NEGLIGIBLE)),
    LibraryFunction("asinh"),
    LibraryFunction("acosh"),
    LibraryFunction("atanh"),
    LibraryFunction("erf", formula=erf),
    LibraryFunction("erfc", formula=erfc),
    LibraryFunction("erfinv", formula=erfinv),
    LibraryFunction("lgamma", ErrorBound(8, negative_floor=16), ErrorBound(16, 16), lgamma),
    LibraryFunction("logaddexp", ErrorBound(2, 1), ErrorBound(8, 1), arity=2),
    LibraryFunction("sigmoid", ErrorBound(5, NEGLIGIBLE), ErrorBound(8, 1), sigmoid),
    LibraryFunction("silu", ErrorBound(5, NEGLIGIBLE), ErrorBound(8, 1), silu),
    LibraryFunction("gelu", ErrorBound(2, 1), ErrorBound(8, 1), gelu),
    LibraryFunction("gelu_tanh", ErrorBound(3, 1), ErrorBound(8, 1), gelu_tanh),
    LibraryFunction("softplus", ErrorBound(4), ErrorBound(8, 1), softplus),
)


@functools.cache
def kernel(function: LibraryFunction, fast: bool) -> Callable[..., FloatArray]:
    names = "xy"[: function.arity]
    return klc.compile(
        "from nn import gelu, gelu_tanh, sigmoid, silu, softplus\n"
        + ("@fast\n" if fast else "")
        + f"kernel apply[T: f32 | f64]({', '.join(f'{n}: T[N]' for n in names)}) -> (z: T[N]) {{\n"
        + f"    z = {function.name}({', '.join(names)})\n}}\n"
    ).apply


def special_values(kind: str) -> FloatArray:
    """The values that C has rules for, and their neighbours."""
    info = np.finfo(DTYPES[kind])
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1 - info.epsneg, 1, 1 + info.eps, 1.5, 2]
    sizes += [3, 1 / info.eps + 1, 2 / info.eps, info.max, np.inf, np.nan]
    return np.array([sign * size for size in sizes for sign in (1, -1)], DTYPES[kind])


def near_quarter_turns(kind: str) -> Iterator[float]:
    """For each exponent, a float that is as near a multiple of pi / 2 as any, or nearly."""
    info = np.finfo(DTYPES[kind])
    with mpmath.workprec(1400):
        scaled_inverse = int(mpmath.ldexp(2 / mpmath.pi, 1300))
    for exponent in range(-info.nmant, info.maxexp - info.nmant):
        # The denominators of the continued fraction of 2^exponent / (pi / 2), modulo 1.
        a = 1 << (1300 - exponent)
        b, previous, mantissa = scaled_inverse % a, 0, 1
        while (following := a // b * mantissa + previous) < 2 << info.nmant:
            a, b, previous, mantissa = b, a % b, mantissa, following
        yield math.ldexp(mantissa, exponent)


@functools.cache
def hard_cases(kind: str) -> FloatArray:
    """Values around which an algorithm changes course, overflows or cancels."""
    info = np.finfo(DTYPES[kind])
    powers = [*range(-info.nmant - 2, 102), *range(info.maxexp - 3, info.maxexp)]
    centres = [2.0**k for k in powers] + [2.0**k * math.sqrt(2) for k in range(-2, 3)]
    centres += [k * math.log(2) / 2 for k in range(1, 8)] + [2.5, 3, 6, 20, 28, 40, 86, 707, 708]
    for k in (info.maxexp, info.maxexp + 1, info.minexp, info.minexp - info.nmant - 1):
        centres += [abs(k), abs(k) * math.log(2), math.sqrt(abs(k) * math.log(2))]
    values = np.array(centres, DTYPES[kind])
    turns = np.array(list(near_quarter_turns(kind)), DTYPES[kind])
    around = np.concatenate([values, np.nextafter(values, 0), np.nextafter(values, np.inf), turns])
    return np.concatenate([special_values(kind), around, -around])


def random_values(kind: str, count: int, rng: np.random.Generator) -> FloatArray:
    """A shuffled mix: any bits, everyday sizes, the neighbourhood of 1, and wider spans."""
    dtype, share = DTYPES[kind], count // 8
    size = np.dtype(dtype).itemsize
    signs = rng.choice([-1, 1], share)
    spans = (1, 2, 6, 30, 1.1 * np.finfo(dtype).maxexp)
    parts = [
        np.frombuffer(rng.bytes(share * size), dtype),
        signs * 2 ** rng.uniform(-30, 45, share),
        signs * (1 + rng.uniform(-1, 1, share) * 2 ** rng.uniform(-30, 0, share)),
        *(rng.uniform(-span, span, share) for span in spans),
    ]
    return rng.permutation(np.concatenate(parts, dtype=dtype))


@np.errstate(all="ignore")
def sample(function: LibraryFunction, kind: str, count: int, seed: int = 0) -> list[FloatArray]:
    """One array for each argument."""
    rng = np.random.default_rng(seed)
    x, y = random_values(kind, count, rng), random_values(kind, count, rng)
    if function.arity == 1:
        return [np.concatenate([hard_cases(kind), x])]
    grid = np.meshgrid(special_values(kind), special_values(kind))
    # Unrelated values seldom have a ratio near 1, or a power near overflow that is still finite.
    spread = rng.uniform(-1.2, 1.2, len(x)).astype(x.dtype)
    steep = spread * np.finfo(x.dtype).maxexp / np.log2(abs(x))
    return [
        np.concatenate([grid[0].ravel(), x, x, x, abs(x)]),
        np.concatenate([grid[1].ravel(), y, np.round(y), x * spread, steep]),
    ]


def ulp_errors(
    xp: Namespace, got: FloatArray, reference: FloatArray, kind: str, floor: float
) -> FloatArray:
    """Infinite where only one side is NaN, or, with no floor, where a zero has the wrong sign."""
    info = np.finfo(DTYPES[kind])
    # Halving makes room for infinity, which counts as the number just past the largest.
    top = 2.0 ** (info.maxexp - 1)
    size = xp.clip(abs(reference), max(floor, float(info.tiny)), float(info.max))
    half_ulp = size / xp.frexp(size)[0] * 2.0 ** (-info.nmant - 2)
    errors = abs(xp.clip(got / 2, -top, top) - xp.clip(reference / 2, -top, top)) / half_ulp
    wrong = xp.isnan(errors)
    if not floor:
        wrong |= (got == 0) & (xp.signbit(got) != xp.signbit(reference))
    return xp.where(xp.isnan(got) & xp.isnan(reference), 0, xp.where(wrong, math.inf, errors))


def promised(xp: Namespace, arguments: list[FloatArray], bound: ErrorBound) -> FloatArray:
    """Where a @fast bound applies: no argument is so extreme that a step could be flushed."""
    sizes = [abs(argument) for argument in arguments]
    extreme = (
        (size > 0) & (size < 2.0**-120) | (size > 2.0**120) & xp.isfinite(size) for size in sizes
    )
    return ~functools.reduce(xp.logical_or, extreme, sizes[-1] > bound.reach)


@np.errstate(all="ignore")
def worst(
    xp: Namespace,
    function: LibraryFunction,
    kind: str,
    fast: bool,
    arguments: list[FloatArray],
    got: FloatArray,
    reference: FloatArray,
) -> WorstError:
    bound = function.fast if fast else function.exact
    got = xp.asarray(got, dtype=reference.dtype)
    errors = ulp_errors(xp, got, reference, kind, bound.floor)
    if bound.negative_floor:
        floored = ulp_errors(xp, got, reference, kind, bound.negative_floor)
        errors = xp.where(arguments[0] < 0, floored, errors)
    if fast:
        errors = xp.where(promised(xp, arguments, bound), errors, 0)
    at = errors.argmax()
    return WorstError(float(errors[at]), tuple(float(argument[at]) for argument in arguments))


@functools.lru_cache(maxsize=1)
@np.errstate(all="ignore")
def sample_with_reference(
    function: LibraryFunction, kind: str, count: int
) -> tuple[list[FloatArray], FloatArray]:
    arguments = sample(function, kind, count)
    return arguments, function.reference(np, *(a.astype(WIDER[kind]) for a in arguments))


def measure_sample(
    function: LibraryFunction, kind: str, fast: bool, device: str, count: int = QUICK_SAMPLES
) -> WorstError:
    arguments, reference = sample_with_reference(function, kind, count)
    got = kernel(function, fast)(*arguments, device=device)
    return worst(np, function, kind, fast, arguments, got, reference)


def measure_every_f32(function: LibraryFunction, device: str, stride: int) -> list[WorstError]:
    """Without and with @fast, over every `stride`-th bit pattern. The data stays on the device."""
    import torch

    span = stride << (26 if device.startswith("cuda") else 16)
    found = [WorstError(0, ())] * 2
    for start in range(-(2**31), 2**31, span):
        bits = torch.arange(start, min(start + span, 2**31), stride, device=device)
        x = bits.to(torch.int32).view(torch.float32)
        reference = function.reference(torch, x.double())
        for fast in (False, True):
            got = kernel(function, fast)(x)
            found[fast] = max(found[fast], worst(torch, function, "f32", fast, [x], got, reference))
    return found


def measure(
    function: LibraryFunction, options: argparse.Namespace
) -> dict[tuple[str, bool], WorstError]:
    """The worst case by type, without and with @fast."""
    found = {
        (kind, fast): measure_sample(function, kind, fast, options.device, options.samples)
        for kind, fast in itertools.product(DTYPES, (False, True))
    }
    if options.exhaustive and function.arity == 1:
        for fast, case in enumerate(measure_every_f32(function, options.device, options.stride)):
            found["f32", bool(fast)] = max(found["f32", bool(fast)], case)
    return found


def parse_options(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="FUNCTION", help="default: all of them")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or sim")
    parser.add_argument("--samples", type=int, default=QUICK_SAMPLES, help="random values to try")
    parser.add_argument("--exhaustive", action="store_true", help="also every f32 (needs PyTorch)")
    parser.add_argument("--stride", type=int, default=1, help="thin --exhaustive by this factor")
    options = parser.parse_args(argv)
    if unknown := set(options.names) - {function.name for function in FUNCTIONS}:
        parser.error(f"no such function: {', '.join(sorted(unknown))}")
    if options.exhaustive and options.device == "sim":
        parser.error("--exhaustive needs cpu or cuda")
    if options.stride < 1 or options.samples < 8:
        parser.error("--stride must be at least 1, and --samples at least 8")
    return options


def main(argv: list[str] | None = None) -> int:
    options = parse_options(argv)
    print("| Function | Bound | `f32` | `f64` | `@fast` bound | `f32` | `f64` |")
    print("|---|---|---|---|---|---|---|")
    failures = []
    for function in FUNCTIONS:
        if options.names and function.name not in options.names:
            continue
        found = measure(function, options)
        cells = [f"`{function.name}`"]
        for fast, bound in ((False, function.exact), (True, function.fast)):
            cells += [str(bound), *(f"{found[kind, fast].ulps:.2f}" for kind in DTYPES)]
            prefix = "@fast " if fast else ""
            failures += [
                f"{prefix}{kind} {function.name} is outside its bound: {found[kind, fast]}"
                for kind in DTYPES
                if found[kind, fast].ulps > bound.ulps
            ]
        print(f"| {' | '.join(cells)} |", flush=True)
    for failure in failures:
        print(failure, file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
