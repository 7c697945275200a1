"""Where KL keeps files of its own."""

from __future__ import annotations

import os
from pathlib import Path


def cache_folder() -> Path:
    """The user's own cache folder. It may be missing, and may refuse to be written."""
    if chosen := os.environ.get("KLC_CACHE_DIR"):
        return Path(chosen)
    # Unlike `Path.home`, this does not raise for a user who has no home.
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(caches, "klc")
