"""The disk cache: bytes under a key. It only ever saves time, so none of its faults is an error.

A key names a folder, which may hold several entries. Each is written through a rename and starts
with a checksum of its key and contents, so races, kills and damage all read as a miss.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from klc.compiler.abi.build import COMPILING
from klc.lang.folders import cache_folder
from klc.runtime.files import replacing

_CODE_FOLDERS = ("compiler", "grammar", "lang", "runtime", "stdlib")
_CODE_SUFFIXES = (".py", ".kl", ".json", ".lark")
_ENTRY_FOLDERS = "entries/" + "[0-9a-f]" * 32
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class Usage(NamedTuple):
    folder: Path
    entries: int
    size: int


def digest(*parts: object) -> str:
    """A short name for plain data."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


@cache
def klc_fingerprint() -> str:
    """Names this klc by the contents of its code, wherever it is installed."""
    root = Path(__file__).parents[1]
    total = hashlib.sha256()
    for top in _CODE_FOLDERS:
        for folder, _, names in sorted(os.walk(root / top)):
            for name in sorted(names):
                if name.endswith(_CODE_SUFFIXES) and not name.startswith("."):
                    total.update(Path(folder, name).read_bytes())
    return total.hexdigest()[:32]


def read(key: str) -> list[bytes]:
    """The sound entries under `key`."""
    folder = _folder_of(key)
    found = []
    with suppress(OSError):
        for path in sorted(folder.iterdir()):
            with suppress(OSError):
                stored = path.read_bytes()
                data = stored[_CHECKSUM_BYTES:]
                if stored[:_CHECKSUM_BYTES] == _checksum(folder, data):
                    found.append(data)
    return found


def write(key: str, data: bytes, name: str = "entry") -> None:
    """Stores `data` under `key`, in place of any entry called `name`."""
    folder = _folder_of(key)
    with suppress(OSError):
        # The cache holds native code, so it is closed to other users.
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / name, durable=False) as file:
            file.write(_checksum(folder, data) + data)


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """The entry under `key`, made by `build` if there is none."""
    if found := read(key):
        return found[0]
    with COMPILING:
        data = build()
    write(key, data)
    return data


def usage() -> Usage:
    sizes = []
    for path in _own_files():
        with suppress(FileNotFoundError):
            sizes.append(path.stat().st_size)
    return Usage(cache_folder(), len(sizes), sum(sizes))


def clear() -> Usage:
    """Removes what KL stored, and nothing else that the folder holds. Gives what was removed."""
    before = usage()
    for path in _own_files():
        path.unlink(missing_ok=True)
    for folder in cache_folder().glob(_ENTRY_FOLDERS):
        with suppress(OSError):
            folder.rmdir()
    return before


def _own_files() -> list[Path]:
    return list(cache_folder().glob(f"{_ENTRY_FOLDERS}/*"))


def _folder_of(key: str) -> Path:
    return cache_folder() / "entries" / digest(klc_fingerprint(), _llvm_fingerprint(), key)


def _checksum(folder: Path, data: bytes) -> bytes:
    return hashlib.sha256(folder.name.encode() + data).digest()


@cache
def _llvm_fingerprint() -> bytes:
    """Tells one llvmlite from another without the cost of importing it."""
    spec = find_spec("llvmlite")
    return Path(spec.origin).with_name("_version.py").read_bytes() if spec and spec.origin else b""
