"""`klc info` and `klc cache`."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from enum import StrEnum
from typing import Annotated

import typer

import klc
from klc.cli.terminal import show, show_table
from klc.lang.errors import DeviceError
from klc.lang.phrases import counted

PACKAGES = ("llvmlite", "numpy", "cuda-bindings")


class CacheAction(StrEnum):
    CLEAR = "clear"


def info() -> None:
    """Show the devices and the versions."""
    from klc.lang.folders import cache_folder

    show_table(
        [
            ("klc", version_of("kl-lang")),
            ("python", platform.python_version()),
            *((package, version_of(package)) for package in PACKAGES),
            ("cpu", _cpu()),
            *_gpus(),
            ("cache", str(cache_folder())),
        ]
    )


def cache(
    action: Annotated[
        CacheAction | None, typer.Argument(metavar="[clear]", help="Empty the cache.")
    ] = None,
) -> None:
    """Show where compiled code is kept and how much, or clear it.

    Examples:
        klc cache clear
    """
    from rich.filesize import decimal

    from klc.runtime.cache import clear, usage

    held = clear() if action else usage()
    amount = f"{counted(held.entries, 'file')}, {decimal(held.size)}"
    show(f"removed {amount} from {held.folder}" if action else f"{held.folder}: {amount}")


def version_of(distribution: str) -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version(distribution)
    except PackageNotFoundError:
        return "not installed"


def _cpu() -> str:
    from klc.runtime.host import host_arch

    try:
        return f"{host_arch()}, {counted(klc.get_num_threads(), 'thread')}"
    except DeviceError as error:
        return str(error)


def _gpus() -> Iterator[tuple[str, str]]:
    from klc.runtime.devices.cuda import describe_gpus, driver_version

    try:
        for gpu in describe_gpus():
            size = f"{gpu.multiprocessors} multiprocessors, {gpu.memory / 2**30:.0f} GiB"
            yield f"cuda:{gpu.index}", f"{gpu.name}, {gpu.arch}, {size}"
        yield "driver", f"CUDA {driver_version()}"
    except DeviceError as error:
        yield "cuda", str(error)
