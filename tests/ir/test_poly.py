import itertools
import operator

from ir.chance import randomized
from ir.integers import exact

from klc.lang.elements import Elem
from klc.lang.ir.poly import Poly, flatten, unflatten
from klc.lang.ir.values import Dimension, Value

N, M = Dimension("N"), Dimension("M")
i, j = Value(Elem.I64, "i"), Value(Elem.I64, "j")
NAMES = N, M, i, j


def expression(rng, numbers, depth=3):
    """A random polynomial, and its value by Python's own arithmetic."""
    if not depth or rng.random() < 0.2:
        leaf = rng.choice([*NAMES, rng.randint(-6, 6)])
        return Poly.of(leaf), numbers.get(leaf, leaf)
    (a, x), (b, y) = expression(rng, numbers, depth - 1), expression(rng, numbers, depth - 1)
    linear = [operator.add, operator.sub, operator.mul]
    combine = rng.choice(linear + [operator.floordiv, operator.mod] * (y != 0))
    return combine(a, b), combine(x, y)


def some_numbers(rng):
    return {name: rng.randint(-7, 7) for name in NAMES}


@randomized(200)
def test_arithmetic_agrees_with_python(rng):
    numbers = some_numbers(rng)
    poly, expected = expression(rng, numbers)
    assert exact(poly, numbers) == expected
    assert eval(str(poly), {name.name: number for name, number in numbers.items()}) == expected


@randomized(100)
def test_substitution_commutes_with_evaluation(rng):
    numbers = some_numbers(rng)
    (poly, _), (inner, value) = expression(rng, numbers), expression(rng, numbers, 2)
    assert exact(poly.at({i: inner}), numbers) == exact(poly, numbers | {i: value})


@randomized(100)
def test_division_and_splitting_lose_nothing(rng):
    numbers = some_numbers(rng)
    (poly, _), (divisor, _) = expression(rng, numbers), expression(rng, numbers, 1)
    quotient, rest = poly.divide(divisor)
    assert quotient * divisor + rest == poly
    scale, rest = poly.split(i)
    assert scale * Poly.of(i) + rest == poly
    if (slope := poly.slope(i)) is not None:
        assert poly.at({i: Poly.of(i) + 1}) - poly == slope


def test_equal_polynomials_are_one_key():
    n, m = Poly.of(N), Poly.of(M)
    assert len({(n + 1) * (m - 1), m * n + m - n - 1}) == 1
    assert (2 * n + 4 * m + 1) // 2 == n + 2 * m
    assert (n + 31) // 32 == n.ceil_div(32)


def test_unflatten_inverts_flatten():
    shape = Poly.of(M), Poly.of(3), Poly.of(N)
    index = unflatten(Poly.of(i), shape)
    assert flatten(index, shape) == Poly.of(i)
    found = [tuple(exact(s, {M: 2, N: 4, i: at}) for s in index) for at in range(24)]
    assert found == list(itertools.product(range(2), range(3), range(4)))
