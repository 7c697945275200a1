"""What a `VALUE` means, before and after its element type is known."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from klc.cli.data import array_files, csv_files, png_files
from klc.cli.data.literals import GeneratorCall, Nested, parse_literal
from klc.cli.errors import DataError
from klc.lang.elements import ELEMS, FLOAT_FORMATS, Elem, int_range, real
from klc.lang.signature import Parameter

DataArray = NDArray[Any]

FILE = re.compile(r"(.*?\.(npy|npz|safetensors|csv|png))(?::(.*))?", re.IGNORECASE | re.DOTALL)

ELEM_OF_DTYPE = {elem.dtype: elem for elem in ELEMS.values() if not elem.is_atomic}


@dataclass(frozen=True)
class ParsedValue:
    elem: Elem
    """The type that suits it best, when the parameter leaves the choice open."""
    array: Callable[[Elem], DataArray]
    """Gives it as an array of that type. A typed array stays as it is."""
    origin: Literal["numbers", "picture", "array"] = "numbers"


def parse_value(text: str, parameter: Parameter, seed: int) -> ParsedValue:
    if file := FILE.fullmatch(text):
        return _from_file(Path(file[1]).expanduser(), file[2].lower(), file[3], parameter)
    literal = parse_literal(text)
    if isinstance(literal, GeneratorCall):
        # Each parameter has its own stream, so the order of the arguments does not matter.
        return _generated(literal, np.random.default_rng([seed, *parameter.name.encode()]))
    return _untyped(_array_of(literal))


def _from_file(path: Path, kind: str, key: str | None, parameter: Parameter) -> ParsedValue:
    if key is not None and kind not in ("npz", "safetensors"):
        raise DataError(f"{path} holds one array, so leave out `:{key}`")
    if kind == "csv":
        return _untyped(_shaped_for(parameter, _array_of(csv_files.read(path))))
    if kind == "png":
        pixels = png_files.read(path, parameter)
        return ParsedValue(
            ELEM_OF_DTYPE[pixels.dtype], partial(_pixels_as, pixels), origin="picture"
        )

    array = array_files.READERS[kind](path, key)
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.dtype in ELEM_OF_DTYPE:
        return ParsedValue(ELEM_OF_DTYPE[array.dtype], lambda elem: array, origin="array")
    if array.dtype in (np.dtype("V1"), np.dtype("V2")):
        return ParsedValue(Elem.F32, partial(_raw_as, array))
    raise DataError(f"{path} holds {array.dtype.name}, which is not one of KL's element types")


def _shaped_for(parameter: Parameter, table: DataArray) -> DataArray:
    """One row or one column is a vector, and one cell a scalar, unless more axes are wanted."""
    named_axes = len(parameter.shape or ())
    if table.size == 1 and not named_axes and not parameter.batch:
        return table.reshape(())
    return table.ravel() if named_axes < 2 and 1 in table.shape else table


def _pixels_as(pixels: DataArray, elem: Elem) -> DataArray:
    """Integers keep their levels. Floats run from 0 to 1."""
    white = np.iinfo(pixels.dtype).max
    if elem.is_int and int_range(elem)[1] < white:
        raise DataError(f"the picture has {8 * pixels.itemsize} bits, more than {elem} holds")
    return _fitted(pixels if elem.is_int else pixels / white, elem)


def _raw_as(array: DataArray, elem: Elem) -> DataArray:
    """`np.save` keeps the bytes of a `bf16` or `f8` array, but not its type."""
    if elem not in array_files.NOT_IN_NUMPY or elem.size != array.itemsize:
        raise DataError(
            f"the file holds raw {array.itemsize}-byte items, not {elem}; if they are bf16 or f8,"
            " name the type, as in -D T=bf16"
        )
    return array.view(elem.dtype)


def _array_of(nested: Nested) -> DataArray:
    """Python's numbers as an array that loses no integer which some element type could hold."""
    try:
        array = np.array(nested)
    except ValueError:
        raise DataError("the lists differ in length or depth, or are nested too deeply") from None
    if array.dtype == object:
        raise DataError("an integer does not fit 64 bits; write it as a float, such as 1e20")
    exact = np.array(nested, dtype=object).ravel()
    if array.dtype.kind == "f" and array.size and all(type(n) is int and n >= 0 for n in exact):
        return np.array(nested, np.uint64)
    return array


def _untyped(numbers: DataArray) -> ParsedValue:
    natural = {"f": Elem.F32, "c": Elem.C64, "b": Elem.BOOL}.get(numbers.dtype.kind, Elem.I64)
    return ParsedValue(natural, partial(_fitted, numbers))


def _fitted(numbers: DataArray, elem: Elem) -> DataArray:
    """`numbers` as `elem`. Floats may round; nothing else may change."""
    if elem.is_complex:
        whole = np.empty(numbers.shape, elem.dtype)
        whole.real, whole.imag = (
            _fitted(part, real(elem)) for part in (numbers.real, numbers.imag)
        )
        return whole
    if numbers.dtype.kind == "c":
        raise DataError(f"complex numbers do not fit {elem}")
    if elem.is_float:
        form = FLOAT_FORMATS[str(elem)]
        rounds_to_largest = form.largest * (1 + 2.0 ** -(form.precision + 1))
        magnitudes = np.abs(numbers.astype(np.float64))
        unfit = np.isfinite(magnitudes) & (magnitudes > rounds_to_largest)
        holds = f"reaches {form.largest:g}"
    else:
        low, high = int_range(elem) if elem.is_int else (0, 1)
        holds = f"holds whole numbers from {low} to {high}"
        if numbers.dtype.kind == "f":
            # Past 2^53 a float may no longer be the integer that was written.
            inexact = (numbers != np.trunc(numbers)) | (np.abs(numbers) >= 2**53)
            unfit = inexact | (numbers < low) | (numbers > high)
        else:
            numbers = numbers.astype(np.int64) if numbers.dtype == bool else numbers
            unfit = (numbers < low) | (numbers > high)
    if np.any(unfit):
        index = np.argwhere(unfit)[0].tolist()
        place = f" at {index}" if index else ""
        raise DataError(f"{numbers[tuple(index)]}{place} does not fit {elem}, which {holds}")
    if elem.is_float:
        return rounded(numbers.astype(np.float64), elem)
    return numbers.astype(elem.dtype)


def rounded(values: NDArray[np.float64], elem: Elem) -> DataArray:
    """Rounds once, where `ml_dtypes` would round through `f32` and fail to saturate."""
    form = FLOAT_FORMATS[str(elem)]
    with np.errstate(over="ignore", invalid="ignore"):
        last_place = np.maximum(np.frexp(values)[1] - 1, form.min_exponent) - form.precision + 1
        values = np.ldexp(np.rint(np.ldexp(values, -last_place)), last_place)
        if form.saturates:
            values = np.clip(values, -form.largest, form.largest)
        return np.asarray(values).astype(elem.dtype)


def _generated(call: GeneratorCall, random: np.random.Generator) -> ParsedValue:
    def drawn(draw: Callable[..., DataArray], shape: tuple[int, ...], elem: Elem) -> DataArray:
        if elem.is_complex:
            return drawn(draw, (*shape, 2), real(elem)).view(elem.dtype)[..., 0]
        if not elem.is_float:
            raise DataError(f"{call.name} draws floats, not {elem}; use randint(low,high,...)")
        precision = np.float64 if elem is Elem.F64 else np.float32
        return draw(shape, precision).astype(elem.dtype, copy=False)

    def integers(low: int, high: int, shape: tuple[int, ...], elem: Elem) -> DataArray:
        _fitted(_array_of([low, high - 1]), elem)
        dtype = np.dtype(np.int64) if real(elem).is_float else elem.dtype
        return random.integers(low, high, shape, dtype).astype(elem.dtype, copy=False)

    match call.name, call.arguments:
        case "randn" | "rand", extents:
            draw = random.standard_normal if call.name == "randn" else random.random
            return ParsedValue(Elem.F32, partial(drawn, draw, _shape(extents)))
        case "zeros" | "ones", extents:
            shape = _shape(extents)
            return ParsedValue(
                Elem.F32, lambda elem: np.full(shape, call.name == "ones", elem.dtype)
            )
        case "arange", (count,):
            return _untyped(np.arange(*_shape((count,))))
        case "randint", (int(low), int(high), *rest) if -(2**63) <= low < high <= 2**63:
            return ParsedValue(Elem.I64, partial(integers, low, high, _shape(tuple(rest))))
        case "arange", _:
            raise DataError("arange takes one count, as in arange(8)")
        case "randint", _:
            raise DataError("randint takes low, a greater high, then extents: randint(0,256,4,8)")
    raise DataError(
        f"there is no generator `{call.name}`; use randn, rand, zeros, ones, arange or randint"
    )


def _shape(extents: tuple[Any, ...]) -> tuple[int, ...]:
    if any(type(extent) is not int or extent < 0 for extent in extents):
        raise DataError(f"extents are whole numbers, 0 or more, but got {list(extents)}")
    if len(extents) > 32 or math.prod(filter(None, extents)) > 2**56:
        raise DataError(f"an array of shape {list(extents)} is too large")
    return extents
