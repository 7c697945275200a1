"""Numbers at the edges: too small for the caller's floating-point mode, or too long to print."""

import ctypes
import re

import numpy as np
import pytest
from language.test_float_mode import MODES, mode
from native.calling import exported, tensor

import klc
from klc.runtime.call.ahead import build_module
from klc.runtime.code.unit import unit_from_text
from klc.runtime.host import host_arch

SOURCE = """
kernel echo(a: f32, b: bf16, c: f64 = 1e-310) -> (p: f32, q: bf16, r: f64)
    requires a > 0, b > 0, c > 0 {
    p = a
    q = b
    r = c
}
"""
TINY = 1e-40
SINGLE = ctypes.c_float(TINY), np.float32(TINY)
BITS = [71362, 1, 20240225330731]
"""Of `TINY` in `f32` and in `bf16`, and of 1e-310."""


def bits(results):
    return [int(result.view(f"u{result.itemsize}")) for result in results]


@pytest.mark.parametrize("name", MODES)
def test_scalars_from_python_ignore_the_callers_mode(name, own_cache, tmp_path):
    with mode(name):
        build_module(unit_from_text(SOURCE), tmp_path / "echo.klm", [host_arch()])
        for kernels in (klc.compile(SOURCE), klc.compile(SOURCE), klc.load(tmp_path / "echo.klm")):
            for number in [TINY] * 3 + [SINGLE[1]] * 2:
                assert bits(kernels.echo(number, number)) == BITS
        assert bits(kernels.echo(TINY, TINY, device="sim")) == BITS


def test_numbers_in_a_list_ignore_it_too(ops):
    with mode("flush"):
        assert bits(ops.copy([TINY], T="f32")) == BITS[:1]


def test_scalars_from_c_ignore_the_callers_mode(tmp_path):
    results = [np.zeros((), klc.Elem.parse(elem).dtype) for elem in ("f32", "bf16", "f64")]
    scalars = SINGLE[0], SINGLE[0], ctypes.c_double(1e-310)
    with mode("flush"):
        status = exported(SOURCE, tmp_path)["echo"](*scalars, *map(tensor, results))
    assert (status.message, bits(results)) == (b"", BITS)


HUGE = 10**5000
LIMITED = """
kernel k[T: float, const K = 1](x: T[N], on: bool = true) -> (y: T[K * K]) requires K * 0.5 > 0 {
    y = 0
}
"""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"K": HUGE}, "`K` is an integer of 16610 bits, and a constant may have 8192"),
        ({"K": -HUGE}, "`K` is an integer of 16610 bits"),
        ({"K": 2**8000}, "cannot work out `K * 0.5 > 0` with K = an integer of 8001 bits"),
        ({"K": 2**1000}, "the extent `K * K` = an integer of 2001 bits"),
        ({"K": [HUGE]}, "`K` must be a number, but got a value of type list"),
        ({"T": HUGE}, "`T` must be f"),
        ({"on": HUGE}, "`on` must be true or false, but got an integer of 16610 bits"),
        ({"device": HUGE}, "`device` must be"),
        ({"stream": HUGE}, "`stream` must be"),
    ],
    ids=range(9),
)
def test_an_integer_too_long_to_print_is_refused_in_words(options, message):
    with pytest.raises(klc.ArgumentError, match=re.escape(message)):
        klc.compile(LIMITED).k([1.0], **options)


def test_so_is_such_a_number_of_threads():
    with pytest.raises(klc.ArgumentError, match="number of threads"):
        klc.set_num_threads(HUGE)
