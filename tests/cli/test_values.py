"""Literals and generators, and the types that they take."""

import math

import numpy as np
import pytest

from klc import Elem
from klc.cli.data.values import rounded


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ("x=[1,2,3]", "y  i64[3]  [1 2 3]"),
        ("x=[1,2.5,]", "y  f32[2]  [1 2.5]"),
        ("x=[true,false]", "y  bool[2]  [true false]"),
        ("x=[0xFF,1_0,-3]", "y  i64[3]  [255 10 -3]"),
        ("x=[-inf,nan,-0.0]", "y  f32[3]  [-inf nan -0]"),
        ("x=7", "y  i64  7"),
        ("x=[]", "y  f32[0]  []"),
        ("x=arange(3)", "y  i64[3]  [0 1 2]"),
        ("x=arange(3) -D T=f32", "y  f32[3]  [0 1 2]"),
        ("x=zeros(2)", "y  f32[2]  [0 0]"),
        ("x=ones((2,)) T=u8", "y  u8[2]  [1 1]"),
        ("x=randint(5,6,2)", "y  i64[2]  [5 5]"),
        ("x=[259,257,511] -D T=bf16", "y  bf16[3]  [260 256 512]"),
        ("x=[1,18446744073709551615] -D T=u64", "y  u64[2]  [1 18446744073709551615]"),
        ("x=[9007199254740993]", "y  i64[1]  [9007199254740993]"),
    ],
)
def test_a_value_and_its_type(klc, words, shown):
    assert klc(f"run ops.kl same {words}").stdout == shown + "\n"


def test_a_literal_keeps_its_precision_until_it_has_a_type(klc):
    assert klc.json("run ops.kl same x=[0.1,1e60] -D T=f64") == {"y": [0.1, 1e60]}


def test_one_float_makes_a_shared_generic_a_float(klc):
    assert klc.json("run ops.kl scale x=arange(3) by=0.5") == {"x": [0, 0.5, 1]}


def test_a_file_decides_a_shared_generic(klc):
    np.save("x.npy", np.array([0.1]))
    assert klc.json("run ops.kl scale x=x.npy by=0.1") == {"x": [0.1 * 0.1]}


def test_generators_follow_the_seed(klc):
    first, again, other = (klc.json(f"run ops.kl vector x=randn(4) --seed {n}") for n in (1, 1, 2))
    assert first == again != other


def test_generators_have_their_distributions(klc):
    normal, uniform = (
        np.array(klc.json(f"run ops.kl matrix x={name}(100,50)")["y"]) for name in ("randn", "rand")
    )
    assert normal.shape == uniform.shape == (100, 50)
    assert abs(normal.mean()) < 0.05 and abs(normal.std() - 1) < 0.05
    assert 0 <= uniform.min() <= uniform.max() < 1
    assert abs(uniform.std() - math.sqrt(1 / 12)) < 0.01


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("x=[1,300] T=u8", "300 at [1] does not fit u8"),
        ("x=[-1] T=u64", "-1 at [0] does not fit u64"),
        ("x=[1.5] T=i32", "1.5 at [0] does not fit i32"),
        ("x=[nan] T=i32", "nan at [0] does not fit i32"),
        ("x=[2] T=bool", "does not fit bool"),
        ("x=[1e60]", "does not fit f32"),
        ("x=arange(300) T=u8", "256 at [256] does not fit u8"),
        ("x=randint(0,257,4) T=u8", "does not fit u8"),
        ("x=[99999999999999999999999]", "does not fit 64 bits"),
        ("x=randn(4) T=i32", "use randint"),
        ("x=[[1,2],[3]]", "differ in length"),
        ("x=[1,2", "is not a value"),
        ("x=" + "[" * 5000, "is not a value"),
        ("x=1+1", "is not a value"),
        ("x=data.txt", ".npy, .npz"),
        ("x=randn(-1)", "extents are whole numbers"),
        ("x=randn(2.5)", "extents are whole numbers"),
        ("x=zeros(10000000000,10000000000)", "too large"),
        ("x=zeros(10000000,1000000000)", "out of memory"),
        ("x=arange(1,2)", "arange takes one count"),
        ("x=randint(3,3,1)", "a greater high"),
        ("x=eye(3)", "no generator `eye`"),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_value_is_refused_with_its_cause(klc, words, cause):
    klc.refuses(f"run ops.kl same {words}", cause)


@pytest.mark.parametrize("number", ["1" + "0" * 5000, "0x" + "f" * 5000, "-1e999"], ids=len)
def test_a_huge_number_is_refused_briefly(klc, number):
    for line, status in [
        (f"run ops.kl scale x=[1] by=1 -D K={number}", 2),
        (f"compile ops.kl -k scale -D K={number}", 2),
        (f"run ops.kl same x=zeros({number})", 1),
    ]:
        message = klc(line, status).stderr
        assert "has a number that is too large" in message and len(message) < 300


def test_nothing_is_evaluated(klc, folder):
    klc.refuses("""run ops.kl same "x=[open('made','w').write('')]" """, "is not a value")
    assert not (folder / "made").exists()


@pytest.mark.parametrize("elem", [e for e in Elem if e.is_float and not e.is_atomic], ids=str)
def test_whole_arrays_round_as_single_constants_do(elem):
    rng = np.random.default_rng(0)
    floats = rng.standard_normal(200) * 10.0 ** rng.integers(-45, 45, 200)
    awkward = [0.0, -0.0, np.inf, -np.inf, np.nan, 259, 257, 1 + 2**-8 + 2**-40, 464, 65520, 3e9]
    values = np.array([*floats, *awkward])
    expected = [elem.constant(value) for value in values.tolist()]
    np.testing.assert_array_equal(rounded(values, elem).tolist(), expected)
