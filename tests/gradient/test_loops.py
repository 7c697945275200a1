"""A derived gradient has the loops and temporaries that one written by hand would have."""

from pathlib import Path

import pytest
from passes.lowering import nest, optimised, program, temporaries

from klc.lang.elements import Elem
from klc.lang.ir.ops import Accumulate, Atomic
from klc.lang.ir.traverse import contains, find
from klc.lang.machine import Machine
from klc.lang.signature import gradient_key

SUITE = (Path(__file__).parents[2] / "benchmarks" / "suite.kl").read_text()
OTHERS = """
kernel product[T: float](a: T[M, K], b: T[K, N]) -> (c: T[M, N]) { c = a @ b }

kernel filter(x: f32[N + 4], w: f32[5]) -> (y: f32[N]) {
    elementwise i in N {
        var total = 0.0
        for k in 5 { total += w[k] * x[i + k] }
        y[i] = total
    }
}
"""
ATTENTION = (Path(__file__).parents[2] / "samples" / "attention.kl").read_text()


def gradient(text, name):
    return optimised(program(text).instantiate(gradient_key(name, ()), {"T": Elem.BF16}, Machine()))


@pytest.mark.parametrize(
    ("name", "loops", "stored"),
    [
        ("swiglu", "S", []),
        ("stencil", "M,N", []),
        ("running_sum", "N", []),
        ("bias_gelu", "N B(N) N", ["N"]),
        ("softmax", "B(N N N)", []),
        ("cross_entropy", "B(V V V)", []),
        ("rmsnorm", "N B(N N) N", ["N"]),
        ("layernorm", "N N B(N N N N) N", ["N", "N"]),
    ],
)
def test_the_suite(name, loops, stored):
    kernel = gradient(SUITE, name)
    assert (nest(kernel.body), temporaries(kernel)) == (loops, stored)
    assert not contains(kernel.body, Atomic)


def test_a_product_gives_two_products():
    kernel = gradient(OTHERS, "product")
    assert nest(kernel.body) == "M,K(N) K,N(M)"
    assert all(op.factors for op in find(kernel.body, Accumulate))


def test_a_window_is_gathered():
    kernel = gradient(OTHERS, "filter")
    assert not contains(kernel.body, Atomic)
    assert all("N" not in shape for shape in temporaries(kernel))


def test_attention_stores_no_matrix_of_scores():
    kernel = gradient(ATTENTION, "attention")
    assert not contains(kernel.body, Atomic)
    assert all(shape.count("N") < 2 for shape in temporaries(kernel))
