"""The native services that compiled kernels call. Importing this loads no LLVM.

They come in *units*, compiled apart so that a process pays only for those it uses:

    cpu      the thread pool, scratch memory and Ctrl-C
    cuda     launches and scratch memory on a GPU
    entry    the fast way in from Python
"""

from __future__ import annotations

from typing import Literal

Unit = Literal["cpu", "cuda", "entry"]


def compile_unit(unit: Unit, arch: str) -> bytes:
    """An object that runs on every CPU of the family of `arch`."""
    from klc.compiler.support.units import build

    return build(unit, arch)
