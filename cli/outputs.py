"""What `klc run` does with a kernel's results: a table, JSON, or files."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.text import Text

from klc.cli.data import array_files, csv_files, png_files
from klc.cli.data.values import ELEM_OF_DTYPE, DataArray
from klc.cli.errors import UsageError
from klc.cli.options import assignments
from klc.cli.terminal import line_width, show_table
from klc.cli.writing import Content
from klc.lang.phrases import listed
from klc.lang.signature import Signature

WRITERS = {
    ".npy": array_files.write_npy,
    ".safetensors": array_files.write_safetensors,
    ".csv": csv_files.write,
    ".png": png_files.write,
}
MOST_SHOWN = 100
"""A larger array shows only its corners."""


def output_names(signature: Signature) -> list[str]:
    mutable = [parameter for parameter in signature.parameters if parameter.mutable]
    return [parameter.name for parameter in (*signature.results, *mutable)]


def destinations(words: Sequence[str], signature: Signature) -> dict[str, Path]:
    """Reads each `--out name=FILE`. The name may be left out where there is only one."""
    names = output_names(signature)
    if len(names) == 1:
        words = [word if "=" in word else f"{names[0]}={word}" for word in words]
    paths = {}
    for name, text in assignments(words, "--out name=FILE").items():
        path = Path(text).expanduser()
        if name not in names:
            raise UsageError(f"{signature.name} has no output `{name}`; it has {listed(names)}")
        if path.suffix.lower() not in WRITERS:
            raise UsageError(f"--out writes {', '.join(WRITERS)}, but got `{text}`")
        paths[name] = path
    return paths


def array_writer(path: Path, name: str, array: DataArray) -> Content:
    return lambda file: WRITERS[path.suffix.lower()](file, name, array)


def print_json(outputs: Mapping[str, DataArray]) -> None:
    """A complex number is the list of its two parts."""
    lists = {name: array.tolist() for name, array in outputs.items()}
    print(json.dumps(lists, default=lambda number: [number.real, number.imag]))


def show_outputs(outputs: Mapping[str, DataArray], written: Mapping[str, Path]) -> None:
    if not outputs:
        return
    types = {name: _type_of(array) for name, array in outputs.items()}
    room = line_width() - sum(max(map(len, column)) + 2 for column in (types, types.values()))
    show_table(
        (
            name,
            Text(types[name], "cyan"),
            f"written to {written[name]}" if name in written else _abridged(array, room),
        )
        for name, array in outputs.items()
    )


def _type_of(array: DataArray) -> str:
    return f"{ELEM_OF_DTYPE[array.dtype]}{list(array.shape) or ''}"


def _abridged(array: DataArray, room: int) -> str:
    def spelled(number: Any) -> str:
        value = number.item()
        return f"{value:.6g}" if isinstance(value, float | complex) else str(value).lower()

    def formatted(formatter: Callable[[Any], str]) -> str:
        return np.array2string(
            array, max_line_width=room, threshold=MOST_SHOWN, formatter={"all": formatter}
        )

    if array.ndim < 2:
        return formatted(spelled)
    # NumPy pads its own numbers, but leaves ours as they are.
    width = max(map(len, formatted(spelled).replace("[", " ").replace("]", " ").split()), default=0)
    return formatted(lambda number: spelled(number).rjust(width))
