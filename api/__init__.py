"""KL: kernels from one shape-checked, race-free source, on CPU SIMD and the GPU.

ops = klc.load("softmax.kl")
y = ops.softmax(x)
"""

# Every `klc.*` import passes through here, so the runtime and NumPy are imported only on use.
from __future__ import annotations

import os
from collections.abc import Iterable
from importlib import import_module
from typing import TYPE_CHECKING, Any

from klc.lang.diagnostics import Diagnostic
from klc.lang.elements import Elem
from klc.lang.errors import (
    ArgumentError,
    CompileError,
    DeviceError,
    Error,
    InternalError,
    KernelError,
)

if TYPE_CHECKING:
    from klc.runtime.devices.failures import synchronize
    from klc.runtime.devices.threads import get_num_threads, set_num_threads
    from klc.runtime.errors import ModuleError
    from klc.runtime.python.kernel import Kernel
    from klc.runtime.python.module import Module

__all__ = [
    "ArgumentError",
    "CompileError",
    "DeviceError",
    "Diagnostic",
    "Elem",
    "Error",
    "InternalError",
    "Kernel",
    "KernelError",
    "Module",
    "ModuleError",
    "compile",
    "get_num_threads",
    "install_import_hook",
    "load",
    "set_num_threads",
    "synchronize",
]

_HOMES = {
    "Kernel": "python.kernel",
    "Module": "python.module",
    "ModuleError": "errors",
    "get_num_threads": "devices.threads",
    "set_num_threads": "devices.threads",
    "synchronize": "devices.failures",
}


def load(
    path: str | os.PathLike[str], *, include_dirs: Iterable[str | os.PathLike[str]] = ()
) -> Module:
    """The kernels of a `.kl` or `.klm` file. Loading a `.klm` runs the native code in it.

    Imports are looked up beside the file, then in `include_dirs`, then in the standard library.
    Raises `CompileError` if the source has errors, and `ModuleError` for a damaged `.klm`.
    """
    from klc.runtime.code.unit import open_unit
    from klc.runtime.python.module import module_for

    return module_for(open_unit(path, include_dirs))


def compile(text: str, *, include_dirs: Iterable[str | os.PathLike[str]] = ()) -> Module:
    """The kernels of the KL source `text`. Raises `CompileError` if it has errors."""
    from klc.runtime.code.unit import unit_from_text
    from klc.runtime.python.module import module_for

    if not isinstance(text, str):
        raise TypeError(f"compile() takes source text, not {type(text).__name__}; see klc.load")
    return module_for(unit_from_text(text, include_dirs=include_dirs))


def install_import_hook() -> None:
    """Lets `import name` find `name.klm` or `name.kl`, on `sys.path` and in packages."""
    from klc.runtime.python.importer import install

    install()


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext klc` adds the `%%kl` cell magic."""
    from klc.runtime.python.notebook import register

    register(shell)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version("kl-lang")
        if name not in _HOMES:
            raise AttributeError(f"module 'klc' has no attribute {name!r}")
        return getattr(import_module(f"klc.runtime.{_HOMES[name]}"), name)

else:
    __version__: str
