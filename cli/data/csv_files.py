"""Reads and writes `.csv`. What could be read two ways is refused, with its line."""

from __future__ import annotations

import csv
import io
import math
import re
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from klc.cli.data.array_files import in_numpy_type
from klc.cli.data.literals import NAMED, Nested, quoted
from klc.cli.errors import DataError
from klc.lang.elements import Number, complex_number

GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
"""One thousand and more in one country, one and a bit in another."""
MISSING = re.compile(r"|n[./]?a\.?|<na>|null|none|#n/?[adv](?: n/a)?|#\S+[!?]|err:\d+", re.I)
"""How data frames and spreadsheets write a missing value, or a formula that failed."""
DECLARED_DELIMITER = re.compile(r'"?sep=([,;\t|])"?$', re.MULTILINE)
"""The first line of a file that is meant for Excel."""


class CsvRow(NamedTuple):
    line: int
    cells: list[str]


def read(path: Path) -> Nested:
    """The rows of numbers, without the header."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DataError(f'{path} is not UTF-8 text; save it as "CSV UTF-8"') from None
    lines = ["" if line.startswith("# ") else line for line in text.split("\n")]
    if declared := DECLARED_DELIMITER.match(text):
        lines[0], delimiter = "", declared[1]
    else:
        last = next((line for line in reversed(lines) if line.strip()), "")
        delimiter = next((mark for mark in ";\t" if mark in last.strip()), ",")
    try:
        rows = _without_header(_rows(lines, delimiter))
        if delimiter != ",":
            rows = _with_decimal_points(rows)
        return [[_number(row, cell) for cell in row.cells] for row in rows]
    except (DataError, csv.Error) as error:
        raise DataError(f"{path}: {error}") from None


def write(file: IO[bytes], name: str, array: NDArray[Any]) -> None:
    if array.ndim > 2:
        raise DataError(f"a .csv has at most 2 axes, but `{name}` has {array.ndim}; use .npy")
    array = in_numpy_type(array)
    table = array if array.ndim == 2 else array.reshape(-1, 1)
    if table.dtype.kind == "c":
        table = np.char.strip(table.astype(str), "()")
    text = io.StringIO()
    # NumPy prints the fewest digits that read back as the same number.
    np.savetxt(text, table.astype(np.uint8) if table.dtype == bool else table, "%s", ",")
    file.write(text.getvalue().encode())


def _rows(lines: list[str], delimiter: str) -> list[CsvRow]:
    """The rows that are not blank, without the empty columns at either side."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = [CsvRow(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    # Bare delimiters are a row of missing values, and so is a quoted nothing.
    rows = [row for row in rows if len(row.cells) > 1 or lines[row.line - 1].strip()]
    used = {column for row in rows for column, cell in enumerate(row.cells) if cell}
    kept = slice(min(used, default=0), max(used, default=0) + 1)
    return [CsvRow(line, cells[kept]) for line, cells in rows]


def _without_header(rows: list[CsvRow]) -> list[CsvRow]:
    first = next((row for row in rows if any(row.cells)), None)
    if first is None:
        raise DataError("there are no numbers")
    if all(map(_is_name, first.cells)):
        rows = rows[rows.index(first) + 1 :]
    for row in rows:
        if not any(row.cells):
            raise DataError(
                f"line {row.line}: every cell is empty; write nan for each missing value, or delete"
                " the line"
            )
        if len(row.cells) != len(first.cells):
            raise DataError(
                f"line {row.line} has {len(row.cells)} values, but line {first.line} has"
                f" {len(first.cells)}; keep one header line at most, and use decimal points"
            )
    if not first.cells[0] and all(first.cells[1:]):
        raise DataError(
            f"line {first.line} starts with an empty cell; fill it in, or if that column numbers"
            " the rows, remove the column"
        )
    if not rows:
        raise DataError("there are no numbers under the header")
    return rows


def _is_name(cell: str) -> bool:
    starts_as_number = re.match(r"[-+.]?\d", cell)
    has_letter = any(map(str.isalpha, cell))
    return (
        has_letter and not (starts_as_number or MISSING.fullmatch(cell)) and _parsed(cell) is None
    )


def _with_decimal_points(rows: list[CsvRow]) -> list[CsvRow]:
    """Where semicolons or tabs part the columns, a comma may be the decimal mark."""
    marked = [(row, cell) for row in rows for cell in row.cells if "," in cell or "." in cell]
    with_comma = [(row, cell) for row, cell in marked if "," in cell]
    if not with_comma:
        return rows
    if len(with_comma) < len(marked) or all(GROUPED.fullmatch(cell) for _, cell in marked):
        row, cell = with_comma[0]
        raise DataError(
            f"line {row.line}: the comma in `{cell}` may mark decimals or thousands; write numbers"
            " with a decimal point and no grouping"
        )
    return [
        CsvRow(line, [cell if "." in cell else cell.replace(",", ".") for cell in cells])
        for line, cells in rows
    ]


def _parsed(cell: str) -> Number | None:
    cell = cell.replace("\N{MINUS SIGN}", "-")
    try:
        if re.search(r"[\dfn]j\)?$", cell):
            whole = complex(cell)
            return complex_number(whole.real, whole.imag)
        return int(cell) if cell.lstrip("+-").isdecimal() else float(cell)
    except ValueError:
        return NAMED.get(cell.lower())


def _number(row: CsvRow, cell: str) -> Number:
    number = _parsed(cell)
    if number is None and MISSING.fullmatch(cell):
        fault = f"{quoted(cell)} is not a number" if cell else "a cell is empty"
        raise DataError(f"line {row.line}: {fault}; write nan for a missing value")
    if number is None:
        raise DataError(
            f"line {row.line}: {quoted(cell)} is not a number; under one header line at most, write"
            " only plain numbers such as -1234.5, or nan"
        )
    infinite_parts = sum(abs(part) == math.inf for part in (number.real, number.imag))
    if infinite_parts > cell.lower().count("inf"):
        raise DataError(f"line {row.line}: {quoted(cell)} is too large; floats stop at 1.8e308")
    return number
