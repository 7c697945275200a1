"""Every opcode at every type, and awkward numbers to try them on."""

import itertools
import math
from functools import cache

import numpy as np

from klc.lang.elements import FLOAT_FORMATS, Elem, int_range
from klc.lang.ir.arithmetic import decode, evaluate, storage
from klc.lang.ir.ops import COMPARISONS, Opcode

ELEMS = [elem for elem in Elem if not (elem.is_atomic or elem.is_complex)]
COUNT = 1 << 16


def _named(names):
    return [Opcode(name) for name in names.split()]


_UNARY = _named("neg abs sqrt floor ceil trunc round popcount clz ctz not")
_NUMERIC = "add sub mul neg abs min max eq ne lt le"
_FLOAT = _named(f"{_NUMERIC} div fma sqrt floor ceil trunc round copysign")
_INTEGER = _named(f"{_NUMERIC} floordiv mod shl shr popcount clz ctz and or xor not")


def operations(elem):
    """Each (opcode, number of operands, result type) on operands of `elem`."""
    opcodes = _named("and or xor not eq ne") if elem is Elem.BOOL else []
    if elem.size >= 4:
        opcodes = _FLOAT if elem.is_float else _INTEGER + [Opcode.IN_RANGE] * (elem is Elem.I64)
    for opcode in opcodes:
        arity = 1 if opcode in _UNARY else 3 if opcode is Opcode.FMA else 2
        yield opcode, arity, Elem.BOOL if opcode in COMPARISONS else elem
    for result in ELEMS:
        if result is not elem:
            yield Opcode.CAST, 1, result
            if result.size == elem.size:
                yield Opcode.BITCAST, 1, result


def _edges(elem):
    """The numbers of which every pair is tried."""
    if elem.is_int:
        least, greatest = int_range(elem)
        sizes = [0, 1, 2, 3, 7, 31, 32, 33, 63, 64, 2**31 - 1, 2**31, 2**32, greatest, least + 1]
        return [elem.constant(sign * size) for size in [*sizes, least] for sign in (1, -1)]
    info = np.finfo(elem.dtype)
    sizes = [0, 0.5, 1, 1 + info.eps, 1.5, 2.5, info.smallest_subnormal, info.tiny, info.max]
    return [sign * float(size) for size in [*sizes, math.inf, math.nan] for sign in (1, -1)]


def _near_ties(elem):
    """Numbers at and just beside those where some cast changes its mind."""
    centres = [2.0**bits - half for bits in (7, 8, 15, 16, 31, 32, 63, 64) for half in (0, 0.5)]
    for form in list(FLOAT_FORMATS.values())[:-1]:
        half = 2.0**-form.precision
        exponents = [0, 12, 26, 30, 31, 53, 55, 62, 63, form.min_exponent]
        centres += [(1 + odd * half) * 2.0**exponent for odd in (1, 3) for exponent in exponents]
        centres += [odd * half * 2.0**form.min_exponent for odd in (1, 3)]
        centres.append(form.largest + half * 2.0 ** math.floor(math.log2(form.largest)))
    signed = np.array([elem.constant(sign * c) for c in centres for sign in (1, -1)], elem.dtype)
    return np.concatenate([signed.view(f"u{elem.size}") + k for k in range(3)]) - 1


@cache
def operands(elem):
    """Three arrays of `COUNT`. The first holds every pattern of a type of under 32 bits."""
    random, bits = np.random.default_rng(elem.size), np.dtype(f"u{elem.size}")
    if elem is Elem.BOOL:
        return tuple(random.random((3, COUNT)) < 0.5)
    patterns = random.integers(0, 1 << 8 * elem.size, (3, COUNT), bits)
    if elem.size < 4:
        patterns[0] = np.arange(COUNT).astype(bits)
        return tuple(patterns.view(storage(elem)))

    arrays, half = patterns.view(elem.dtype), COUNT // 2
    if elem.is_int:
        arrays[:, half:] >>= random.integers(0, 8 * elem.size, (3, half)).astype(elem.dtype)
        arrays[:, -4096:] &= 0xFFFFF
    else:
        arrays[:, half:] = random.normal(size=(3, half)) * 2.0 ** random.integers(-20, 40, half)
        arrays[2, -4096:] = -arrays[0, -4096:] * arrays[1, -4096:]
    pairs, ties = (
        np.array(list(itertools.product(_edges(elem), repeat=2)), elem.dtype),
        _near_ties(elem),
    )
    arrays[:2, : len(pairs)] = pairs.T
    arrays[2, : len(pairs)] = random.permutation(pairs[:, 0])
    patterns[0, len(pairs) : len(pairs) + len(ties)] = ties
    return tuple(arrays)


@cache
def expected(opcode, arity, source, result):
    return evaluate(opcode, operands(source)[:arity], source, result)


def assert_same(found, wanted, elem, what, inputs=()):
    """Bit for bit, but that any NaN will do for a NaN."""
    bits = f"u{elem.size}"
    is_wrong = found.view(bits) != wanted.view(bits)
    if elem.is_float:
        is_wrong &= ~(np.isnan(decode(found, elem)) & np.isnan(decode(wanted, elem)))
    at = is_wrong.argmax()
    assert not is_wrong[at], f"{what}{[x[at] for x in inputs]} is {found[at]}, not {wanted[at]}"
