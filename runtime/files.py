"""Writes a file so that readers see the old one or the new one, whole."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str], *, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends well, and vanishes if not.

    Unless `durable`, a power cut may still leave it damaged.
    """
    target = Path(os.path.realpath(path))
    if Path(path).exists() and not Path(path).is_file():
        # A rename would replace a device or a pipe, such as /dev/stdout, and not write to it.
        with Path(path).open("wb") as stream:
            yield stream
        return
    draft = target.with_name(f".klc-{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(draft)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if os.path.lexists(draft):
            draft.unlink()
