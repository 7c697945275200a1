"""Prints the lower bounds of pyproject.toml as exact requirements, for `make test-lowest`.

They are those of the build, of KL itself and of the language server.
"""

import re
import tomllib
from pathlib import Path

pyproject = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
project = pyproject["project"]

for requirement in (
    *pyproject["build-system"]["requires"],
    *project["dependencies"],
    *project["optional-dependencies"]["lsp"],
):
    pinned, bounds = re.subn(r">=([^,;]+)[^;]*", r"==\1", requirement, count=1)
    if not bounds:
        raise SystemExit(f"{requirement} has no lower bound")
    print(pinned)
