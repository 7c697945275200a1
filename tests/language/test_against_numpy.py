"""Where KL borrows a rule from NumPy, NumPy is the reference."""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest

import klc
from klc.lang.elements import Elem
from klc.lang.imports import search_path, source_from_text
from klc.lang.program import Program

TOUR = Path(__file__).with_name("tour.kl")
INTEGERS = [elem for elem in Elem if elem.is_int]


def test_integers_meet_in_numpys_type_or_32_bits():
    for a, b in itertools.product(INTEGERS, repeat=2):
        text = f"fn f(a: {a}, b: {b}) {{ let _sum = a + b }}"
        program = Program(source_from_text(text), search_path())
        promoted = np.promote_types(a.dtype, b.dtype)
        if promoted.kind == "f":
            assert [each.code for each in program.check()] == ["type-mismatch"]
            continue
        [found] = [each.type_text for each in program.references() if each.use.text == "_sum"]
        expected = "i32" if promoted.itemsize < 4 else f"{promoted.kind}{8 * promoted.itemsize}"
        assert found == f"let _sum: {expected}"


def random_subscript(chance, extent):
    low, high = sorted(chance.sample(range(extent + 1), 2))
    step = chance.randint(1, 3)
    backward = f"{high - 1}:{low - 1 if low else ''}:{-step}"
    return chance.choice([":", f"{low}:{high}:{step}", f"{low}::{step}", f"::{-step}", backward])


def random_view(chance, text, array):
    """A view of a view, in KL and in NumPy."""
    kind = chance.choice(["slice", "slice", "permute", "reshape", "gather"])
    if kind == "slice":
        parts = [random_subscript(chance, extent) for extent in array.shape]
        bounds = [[int(end) if end else None for end in part.split(":")] for part in parts]
        return f"{text}[{', '.join(parts)}]", array[tuple(slice(*each) for each in bounds)]
    if kind == "gather":
        rows = chance.choices(range(len(array)), k=3)
        return f"{text}[{rows}]", array[rows]
    order = tuple(chance.sample(range(array.ndim), array.ndim))
    if kind == "permute":
        return f"permute({text}, {order})", array.transpose(order)
    shape = tuple(array.shape[axis] for axis in order)
    return f"reshape({text}, {shape})", array.reshape(shape)


def test_stacked_views():
    chance, x = random.Random(0), np.arange(4 * 5 * 6).reshape(4, 5, 6)
    views = [("x", x)] * 30
    for _ in range(4):
        views = [random_view(chance, *view) for view in views]
    results = ", ".join(f"y{n}: i64{list(view.shape)}" for n, (_, view) in enumerate(views))
    body = "\n".join(f"y{n} = {text}" for n, (text, _) in enumerate(views))
    kernel = klc.compile(f"kernel k(x: i64[4, 5, 6]) -> ({results}) {{\n{body}\n}}").k
    for found, (text, expected) in zip(kernel(x), views, strict=True):
        assert np.array_equal(found, expected), text


@pytest.mark.parametrize("length", [3, 33, 1000, 100_000])
def test_a_scan_gives_the_serial_loops_values(length, device):
    # Signs and small integers keep every regrouping exact.
    chance = np.random.default_rng(length)
    a = chance.choice([-1, 1], length).astype(np.float32)
    b = chance.integers(-3, 4, length).astype(np.float32)
    serial = itertools.accumulate(zip(a, b, strict=True), lambda h, p: p[0] * h + p[1], initial=0)
    assert klc.load(TOUR).recurrence(a, b, device=device).tolist() == list(serial)[1:]
