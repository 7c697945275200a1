"""Loads the native services when first needed, and ties them to this process's life."""

from __future__ import annotations

import ctypes
import os
import signal
import threading
from functools import cache, wraps
from importlib import import_module

from klc.compiler.abi.build import Service, compile_service
from klc.compiler.abi.structures import Interrupt, Pool
from klc.runtime.cache import cached
from klc.runtime.cpython import python_api
from klc.runtime.host import host_arch
from klc.runtime.native.loader import Image

_offered: dict[Service, bytes] = {}
_images: dict[Service, Image] = {}


def offer(service: Service, object_code: bytes) -> None:
    """Saves compiling it. The code must be this klc's, and for our family of CPUs."""
    _offered[service] = object_code


def symbol(service: Service, name: str) -> int:
    if service not in _images:
        arch = host_arch()
        code = _offered.get(service) or cached(
            f"service {service} {arch}", lambda: compile_service(service, arch)
        )
        # Threads may race to here. All use the first image, and no lock can outlive a fork.
        _images.setdefault(service, Image(code))
    return _images[service].symbols[f"kl.{name}"]


# Threads

_threads: int | None = None


def threads() -> int:
    return _threads or int(ctypes.CFUNCTYPE(ctypes.c_int64)(symbol("cpu", "usable_cpus"))())


def set_threads(count: int) -> None:
    """Calls that are running keep the count that they started with."""
    global _threads
    _threads = count
    if "cpu" in _images:
        start_pool()


def start_pool() -> None:
    """Makes the CPU's services ready. The threads themselves start when there is work for them."""
    Pool.from_address(symbol("cpu", "pool")).threads = threads()
    watch_for_interrupts()


def _after_fork() -> None:
    if "cpu" in _images:
        ctypes.CFUNCTYPE(None)(symbol("cpu", "forget_workers"))()
        interrupt().main_thread = threading.get_ident()


os.register_at_fork(after_in_child=_after_fork)


# Ctrl-C

_get_handler = python_api("PyOS_getsig", ctypes.c_int64, ctypes.c_int)
_set_handler = python_api("PyOS_setsig", ctypes.c_int64, ctypes.c_int, ctypes.c_int64)


@cache
def interrupt() -> Interrupt:
    state = Interrupt.from_address(symbol("cpu", "interrupt"))
    state.main_thread = threading.main_thread().ident
    return state


def watch_for_interrupts() -> None:
    """Keeps our handler of SIGINT before Python's, whenever the program has none of its own.

    Python's only sets a flag, which running kernels never see. A program's own handler may
    mean the work to go on, so it is left alone.
    """
    _follow_handler_changes()
    state, current = interrupt(), _get_handler(signal.SIGINT)
    is_pythons = current > signal.SIG_IGN and state.previous in (0, current)
    if is_pythons and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        state.previous = current
        _set_handler(signal.SIGINT, symbol("cpu", "on_interrupt"))


@cache
def _follow_handler_changes() -> None:
    """Wraps the function under `signal.signal`, which removes our handler, as in `asyncio.run`.

    Nothing else tells of that, and asking the system at each call would double a small one's cost.
    """
    module = import_module("_signal")
    set_handler = module.signal

    @wraps(set_handler)
    def set_and_watch(number: int, handler: object, /) -> object:
        replaced = set_handler(number, handler)
        if number == signal.SIGINT and handler is signal.default_int_handler:
            interrupt().previous = _get_handler(number)
            watch_for_interrupts()
        return replaced

    vars(module)["signal"] = set_and_watch
