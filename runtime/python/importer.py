"""Lets `import softmax` find `softmax.klm` or `softmax.kl`.

Python's own finders go first, so the hook never hides a Python module.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType


class _KernelLoader:
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        from klc.runtime.code.unit import open_unit
        from klc.runtime.python.module import Module

        assert spec.origin is not None
        return Module(spec.name, open_unit(spec.origin))

    def exec_module(self, module: ModuleType) -> None:
        """Loads the file again for `importlib.reload`."""
        if vars(module).setdefault("__loaded__", False):
            assert module.__spec__ is not None
            fresh = vars(self.create_module(module.__spec__))
            renewed = (*fresh["__all__"], "__all__", "__doc__", "__unit__")
            vars(module).update({name: fresh[name] for name in renewed})
        vars(module)["__loaded__"] = True


class _KernelFinder:
    def __init__(self) -> None:
        self.prefixes: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith(tuple(self.prefixes)):
            return None
        for folder in sys.path if path is None else path:
            if isinstance(folder, str) and (file := _module_file(folder, name.rpartition(".")[2])):
                # A bare folder of the same name is only a namespace, and a file goes before that.
                python = PathFinder.find_spec(name, path)
                if python is not None and python.origin is not None:
                    return None
                spec = ModuleSpec(name, _KernelLoader(), origin=str(file))  # type: ignore[arg-type]
                spec.has_location = True
                return spec
        return None


_FINDER = _KernelFinder()


def install(prefix: str = "") -> None:
    """Finds KL modules whose full names start with `prefix`."""
    _FINDER.prefixes.add(prefix)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _FINDER)


def _module_file(folder: str, name: str) -> Path | None:
    """The compiled module, unless there is a source beside it that says something else."""
    compiled, source = (Path(folder, name + suffix).absolute() for suffix in (".klm", ".kl"))
    found = [file for file in (compiled, source) if os.path.isfile(file)]  # noqa: PTH113
    if len(found) == 2:
        from klc.runtime.code.klm import is_built_from

        return compiled if is_built_from(compiled, source) else source
    return found[0] if found else None
