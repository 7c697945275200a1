"""Records, named types and functions as values, against NumPy and through every way to call."""

import numpy as np
import pytest

import klc
from klc.lang.imports import search_path
from klc.lang.program import Program
from klc.lang.source import Source
from klc.lang.syntax.formatter import format_source

GEOMETRY = """\
const _AXES = 3

type Real = f32 | f64
type Vec = f32[_AXES]

# A half-line.
struct Ray { origin: Vec, towards: Vec, length: f32 = 1 }

struct Best[T: Real] {
    value: T,
    index: i64,
}
"""

RECORDS = """\
import geometry
from geometry import Best, Ray

const _AXES = 7
const UP = Ray([0, 0, 0], [0, 1, 0])

struct Hit { ray: Ray, ends: (f32, f32) }

@associative(identity = Best[T = T](-inf, -1))
fn better[T: geometry.Real](a: Best[T], b: Best[T = T]) -> Best[T] {
    return b if b.value > a.value else a
}

fn advanced(ray: geometry.Ray, t: f32) -> Ray {
    if t < 0 { return UP }
    return Ray(towards = ray.towards, origin = ray.origin + t * ray.towards, length = t)
}

kernel march(p: f32[N, 3], d: geometry.Vec, t: f32[N]) -> (q: f32[N, 3], ends: f32[N]) {
    elementwise i in N {
        var hit = Hit(Ray(p[i], d), (0, 0))
        for _ in 2 {
            hit.ray = advanced(hit.ray, t[i])
            hit.ends.1 += hit.ray.length
        }
        hit.ray.origin[2] *= 2
        (q[i], ends[i]) = (hit.ray.origin, hit.ends.1)
    }
}

kernel records[T: geometry.Real](x: T[M, N]) -> (at: i64[M], running: T[M, N]) {
    let entries = Best(x, arange(N))
    at = reduce(better, entries, axis = 1).index
    running = scan(better, entries).value
}

test "printed" { print(Hit(UP, (1, 2)), Best(1.0, 2) == Best(1.0, 2)) }
"""

FUNCTIONS = """\
import nn
from nn import relu

type Integrand = fn(f64) -> f64

fn midpoint(f: Integrand, b: f64, n: i64 = 5) -> f64 {
    return sum(f((arange(n) + 0.5) * b / n)) * b / n
}

fn folded(x: f64[N], with: fn = sum) { return with(x) }

kernel integrals(k: f64[N]) -> (double: f64[N], single: f64, greatest: f64, total: f64) {
    parallel i in N {
        let rate = k[i]
        fn row(y: f64) {
            fn point(x: f64) { return rate * x * y + i }
            return midpoint(point, y)
        }
        double[i] = midpoint(row, 2)
    }
    (single, greatest, total) = (midpoint(exp, 1), folded(k, max), folded(k))
}

fn _halved(x: f32) { return x / 2 }

kernel layer[
    fn ACT = relu,
](x: f32[N]) -> (y: f32[N]) {
    y = ACT(x) + 1
}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("records")
    (path / "geometry.kl").write_text(GEOMETRY)
    (path / "records.kl").write_text(RECORDS)
    return path


@pytest.fixture(scope="module")
def records(folder):
    return klc.load(folder / "records.kl")


def test_records_pass_through_calls_branches_and_variables(records, device):
    rng = np.random.default_rng(0)
    p, d, t = (rng.integers(-4, 5, shape).astype(np.float32) for shape in ((37, 3), 3, 37))
    q, ends = records.march(p, d, t, device=device)
    np.testing.assert_array_equal(
        q, np.where(t[:, None] < 0, 0, p + 2 * t[:, None] * d) * [1, 1, 2]
    )
    np.testing.assert_array_equal(ends, np.where(t < 0, 2, 2 * t))


def test_records_are_reduced_and_scanned(records, device):
    x = np.random.default_rng(1).integers(0, 20, (3, 45)).astype(np.float64)
    at, running = records.records(x, device=device)
    np.testing.assert_array_equal(at, x.argmax(axis=1))
    np.testing.assert_array_equal(running, np.maximum.accumulate(x, axis=1))


def test_a_record_prints_as_it_is_made(folder, capfd):
    from klc.runtime.code.unit import open_unit
    from klc.runtime.python.kernel import Kernel

    Kernel(open_unit(folder / "records.kl"), 'test "printed"')()
    ray = "Ray(origin = [0, 0, 0], towards = [0, 1, 0], length = 1)"
    assert capfd.readouterr().out == f"Hit(ray = {ray}, ends = (1, 2)) true\n"


def test_functions_are_passed_and_nested(device):
    k = np.array([1.0, -2.5, 4.0])
    got = klc.compile(FUNCTIONS).integrals(k, device=device)
    steps = (np.arange(5) + 0.5) / 5
    y = 2 * steps[:, None]
    expected = [((rate * steps * y * y + i) * y).mean() * 2 for i, rate in enumerate(k)]
    np.testing.assert_allclose(got.double, expected, rtol=1e-14)
    np.testing.assert_allclose(got.single, np.exp(steps).mean(), rtol=1e-14)
    assert (got.greatest, got.total) == (4, 2.5)


def test_a_function_generic_is_named_from_python():
    layer, x = klc.compile(FUNCTIONS).layer, np.linspace(-2, 2, 9, dtype=np.float32)
    expected = {None: np.maximum(x, 0), "nn.silu": x / (1 + np.exp(-x)), "_halved": x / 2}
    for _ in range(3):  # The later rounds take the native entry.
        for name, values in expected.items():
            np.testing.assert_allclose(layer(x, ACT=name), values + 1, rtol=1e-6)
    with pytest.raises(klc.CompileError, match="`nn` has no `sillu`"):
        layer(x, ACT="nn.sillu")
    with pytest.raises(klc.ArgumentError, match="must be the name of a function"):
        layer(x, ACT=np.tanh)


@pytest.mark.parametrize("text", [GEOMETRY, RECORDS, FUNCTIONS])
def test_the_formatter_keeps_them(text):
    assert format_source(Source("a.kl", text)) == text
    assert format_source(Source("a.kl", text.replace("    ", "").replace(": ", " : "))) == text


def test_names_of_types_and_fields_lead_to_their_declarations(folder):
    program = Program(Source(str(folder / "records.kl"), RECORDS), search_path())
    assert program.check() == []
    found = {each.use.start: each for each in program.references()}
    vec, ray = found[RECORDS.index("Vec")], found[RECORDS.index("Ray, ends")]
    assert (vec.type_text, vec.definition.text) == ("type Vec = f32[_AXES]", "Vec")
    assert (ray.doc, ray.definition.source.text) == ("A half-line.", GEOMETRY)
    field = found[RECORDS.index("length\n")]
    assert (field.type_text, field.definition.start) == ("length: f32", GEOMETRY.index("length"))


def test_a_type_that_doubles_again_and_again_is_refused_at_once():
    levels = "".join(f"type T{k + 1} = (T{k}, T{k})\n" for k in range(40))
    program = Program(Source("a.kl", f"type T0 = f32\nfn f(x: T40) {{}}\n{levels}"), search_path())
    assert {each.code for each in program.check()} == {"program-limit"}
