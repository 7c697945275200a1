"""Reads and writes `.npy`, `.npz` and `.safetensors`. Nothing is unpickled."""

from __future__ import annotations

import io
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from klc.cli.errors import DataError
from klc.lang.elements import Elem
from klc.lang.phrases import listed

MOST_KEYS_SHOWN = 20
EIGHT_BIT_FLOATS = {"F8_E4M3": Elem.F8E4M3, "F8_E5M2": Elem.F8E5M2}
NOT_IN_NUMPY = (Elem.BF16, Elem.F8E4M3, Elem.F8E5M2)


def _read_npy(path: Path, key: str | None) -> NDArray[Any]:
    with path.open("rb") as file, _reading(path):
        return _npy_array(file)


def _read_npz(path: Path, key: str | None) -> NDArray[Any]:
    with path.open("rb") as file, _reading(path), zipfile.ZipFile(file) as archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        with archive.open(members[_chosen(path, key, list(members))]) as member:
            return _npy_array(member)


def _read_safetensors(path: Path, key: str | None) -> NDArray[Any]:
    import ml_dtypes  # noqa: F401  (It teaches NumPy the name `bfloat16`.)

    with path.open("rb") as file, _reading(path), safetensors.safe_open(path, "np") as tensors:
        key = _chosen(path, key, tensors.keys())
        if elem := EIGHT_BIT_FLOATS.get(tensors.get_slice(key).get_dtype()):
            # The library gives these to NumPy only as bytes.
            raw = dict(safetensors.deserialize(file.read()))[key]  # type: ignore[no-untyped-call]
            return np.frombuffer(raw["data"], elem.dtype).reshape(raw["shape"])
        return np.asarray(tensors.get_tensor(key))


READERS = {"npy": _read_npy, "npz": _read_npz, "safetensors": _read_safetensors}


def in_numpy_type(array: NDArray[Any]) -> NDArray[Any]:
    """`array`, but as `f32` if it is `bf16` or `f8`, which `f32` holds exactly."""
    is_foreign = any(array.dtype == elem.dtype for elem in NOT_IN_NUMPY)
    return array.astype(np.float32) if is_foreign else array


def write_npy(file: IO[bytes], name: str, array: NDArray[Any]) -> None:
    array = np.asarray(in_numpy_type(array), order="C")
    np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
    # Unlike `np.save`, this keeps the system's reason when a write fails.
    file.write(array.data)


def write_safetensors(file: IO[bytes], name: str, array: NDArray[Any]) -> None:
    if array.dtype == np.complex128:
        raise DataError(f"a .safetensors holds no c128, which `{name}` is; use .npy")
    file.write(safetensors.numpy.save({name: np.asarray(array, order="C")}))


def _npy_array(file: IO[bytes]) -> NDArray[Any]:
    # NumPy saves `f8e5m2` as a one-byte float, a type that its own reader does not know.
    is_f8e5m2 = b"{'descr': '<f1'" in file.read(32)
    file.seek(0)
    if is_f8e5m2:
        file = io.BytesIO(file.read().replace(b"<f1", b"|u1", 1))
    array: NDArray[Any] = np.lib.format.read_array(file, allow_pickle=False)
    return array.view(Elem.F8E5M2.dtype) if is_f8e5m2 else array


def _chosen(path: Path, key: str | None, keys: Sequence[str]) -> str:
    if key is not None and key in keys:
        return key
    if key is None and len(keys) == 1:
        return keys[0]
    held = listed(keys if len(keys) <= MOST_KEYS_SHOWN else [*keys[:MOST_KEYS_SHOWN], "..."])
    fault = f"choose an array, as {path}:KEY" if key is None else f"{path} has no array `{key}`"
    raise DataError(f"{fault}; the keys are: {held}")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        ValueError,
        EOFError,
        OSError,
        OverflowError,
        RuntimeError,
        SyntaxError,
        TokenError,
        zipfile.BadZipFile,
        zlib.error,
        safetensors.SafetensorError,
    ) as error:
        if "allow_pickle" in str(error):
            raise DataError(f"{path} holds Python objects, which klc never unpickles") from None
        raise DataError(f"{path} is damaged, or is not a {path.suffix} file: {error}") from None
