"""Writes a command's files, all or none."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from klc.runtime.files import replacing

Content = bytes | Callable[[IO[bytes]], None]
"""The bytes, or a function that writes them."""


def write_together(files: Mapping[Path, Content]) -> None:
    """Renames no file into place until every one is written."""
    with ExitStack() as drafts:
        for path, content in files.items():
            file = drafts.enter_context(replacing(path))
            if isinstance(content, bytes):
                file.write(content)
            else:
                content(file)
            file.flush()


def rewrite(path: Path, data: bytes) -> None:
    """Replaces the contents of a file, which keeps its permissions throughout."""
    mode = stat.S_IMODE(path.stat().st_mode)
    with replacing(path) as file:
        os.fchmod(file.fileno(), mode)
        file.write(data)
