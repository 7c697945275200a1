"""The prover and the folder against brute force, and the proofs that the compiler counts on."""

import itertools

import pytest
from ir.chance import randomized
from ir.integers import MEANINGS, exact, wrap

from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.facts import Facts
from klc.lang.ir.ops import COMPARISONS, Opcode
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import TRUE, Dimension, Value, constant

N, M = Dimension("N"), Dimension("M")
i, j = Value(Elem.I64, "i"), Value(Elem.I64, "j")
n, m, pi, pj = map(Poly.of, (N, M, i, j))

ORDERS = sorted(COMPARISONS, key=str)
ARITHMETIC = [
    *[Opcode.ADD, Opcode.SUB, Opcode.MUL] * 2,
    *(Opcode.FLOORDIV, Opcode.MOD, Opcode.MIN, Opcode.MAX, Opcode.AND, Opcode.SHR),
]
EXTREMES = [-(2**63), 1 - 2**63, -(2**62), 2**32, 2**62, 2**63 - 2, 2**63 - 1]


def some_poly(rng):
    terms = [n, m, pi, pj, pi * n, n * m, pi // 2, (pi + pj) // 3, pi // n, pj % 4]
    chosen = rng.sample(terms, rng.randint(1, 3))
    return sum(rng.choice([-2, -1, -1, 1, 1, 3]) * term for term in chosen) + rng.randint(-3, 3)


@randomized(120)
def test_whatever_is_proved_holds_at_every_small_point(rng):
    assumed = [pi, pj, m - 1 - pi, n - 1 - pj]
    assumed = rng.sample(assumed, rng.randint(2, 4)) + [
        some_poly(rng) for _ in range(rng.randrange(3))
    ]
    facts = Facts()
    for poly in assumed:
        facts.assume_nonnegative(poly)
    grid = itertools.product(range(4), range(4), range(-2, 5), range(-2, 5))
    points = [dict(zip((N, M, i, j), point, strict=True)) for point in grid]
    points = [point for point in points if all(exact(poly, point) >= 0 for poly in assumed)]
    for _ in range(6):
        goal = some_poly(rng)
        found = [exact(goal, point) for point in points]
        low, high = facts.interval(goal)
        assert all(low <= number <= high for number in found)
        assert all(number % (facts.divisor(goal) or 1) == 0 for number in found)
        assert not facts.at_most(min(found, default=0) + 1, goal) or not found
        simplified = facts.simplify(goal)
        assert [exact(simplified, point) for point in points] == found


@randomized(500)
def test_folding_gives_what_the_run_would_even_when_it_wraps(rng):
    """Builds a random program down the path that one input takes, learning each condition."""
    pool = [*range(-3, 9), *EXTREMES * rng.randrange(3)]
    numbers = {N: rng.choice([0, 1, 2, 7, 2**24]), M: rng.randrange(5)}
    numbers |= {i: rng.choice(pool), j: rng.choice(pool)}
    builder = Builder()

    def number_of(value):
        if value.constant is not None:
            return value.constant
        if value not in numbers:
            op = value.definition
            numbers[value] = MEANINGS[op.opcode](*map(number_of, op.args))
        return numbers[value]

    def computed(opcode, *args):
        result = builder.compute(opcode, *args)
        assert number_of(result) == MEANINGS[opcode](*map(number_of, args)), (opcode, args)
        return result

    values, truths = list(numbers), [TRUE]
    for _ in range(25):
        a, b = (
            rng.choice(values),
            rng.choice([*values, *[constant(Elem.I64, rng.choice(pool))] * 4]),
        )
        a, b = rng.choice([(a, b), (a, b), (b, a)])
        match rng.randrange(8):
            case 0 | 1 | 2:
                truths.append(computed(rng.choice(ORDERS), a, b))
            case 3:
                truths.append(computed(Opcode.SELECT, *rng.choices(truths, k=3)))
                values.append(computed(Opcode.SELECT, truths[-1], a, b))
            case _:
                values.append(result := computed(rng.choice(ARITHMETIC), a, b))
                for atom in Poly.of(result).values():
                    number_of(atom)
                assert wrap(exact(Poly.of(result), numbers)) == number_of(result)
        if rng.random() < 0.5:
            builder.learn(truths[-1], number_of(truths[-1]))


@pytest.mark.parametrize(
    ("index", "extent"),
    [
        (pi * n + pj, m * n),
        (pj * m + pi, m * n),
        (n - 1 - pj, n),
        (2 * pj + 1, 2 * n),
        (pj + n, 2 * n),
        (pj // 2, (n + 1) // 2),
        (pj // 32, n.ceil_div(32)),
        (pj % 4, Poly.of(4)),
        (pi % n, n),
    ],
    ids=str,
)
def test_everyday_subscripts_are_in_range(index, extent):
    facts = Facts()
    facts.assume_index(pi, m)
    facts.assume_index(pj, n)
    assert facts.in_range(index, extent)
    assert not facts.in_range(index + 1, extent)


def test_a_flat_index_splits_into_rows_and_columns():
    builder = Builder()
    [flat] = builder.indices((m * n,))
    row, column = (builder.compute(opcode, flat, N) for opcode in (Opcode.FLOORDIV, Opcode.MOD))
    assert builder.compute(Opcode.IN_RANGE, row, M) is TRUE
    assert builder.compute(Opcode.IN_RANGE, column, N) is TRUE
    assert builder.facts.simplify(Poly.of(row) * n + Poly.of(column)) == Poly.of(flat)


def test_a_sum_that_can_wrap_is_not_taken_to_grow():
    builder = Builder()
    assert builder.relate(Opcode.LT, pi, pi + 1).constant is None
    assert builder.relate(Opcode.LT, n, n + 1) is TRUE


def test_a_scope_forgets():
    facts = Facts()
    with facts.scope():
        facts.assume_index(pi, n)
        assert facts.at_most(1, n)
    assert not facts.at_most(1, n)


def test_a_quotient_of_a_known_multiple_has_a_known_remainder():
    facts = Facts()
    facts.assume_multiple(N, 16)
    for shift, by, after in itertools.product(range(-5, 6), (-4, 2, 3, 4, 32), range(3)):
        goal = (n + shift) // by + after
        numbers = [(16 * k + shift) // by + after for k in range(8)]
        assert all(number % facts.divisor(goal) == 0 for number in numbers)
    assert facts.divisor((n - 1) // 2 + 1) == 8
