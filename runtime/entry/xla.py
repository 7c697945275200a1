"""Offers loaded code to the native handlers that XLA calls. It stays for as long as the process."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from functools import cache

from klc.compiler.abi.binder import table
from klc.compiler.abi.build import COMPILING
from klc.compiler.abi.slots import Address, Slots
from klc.compiler.abi.xla import BUCKETS, MESSAGE_BYTES, ON_THE_CPU, XlaAddress, XlaCall, XlaCalls
from klc.lang.errors import Error
from klc.runtime.devices import failures
from klc.runtime.entry.script import Loans
from klc.runtime.native import services
from klc.runtime.native.executable import Executable

_loans = Loans()
_executables: dict[int, Executable] = {}
"""By the address of their `XlaCall`."""
_offered: set[tuple[int, int]] = set()


def handler(on_gpu: bool) -> int:
    """The address of an `XLA_FFI_Handler`. Its call must have the key as its only attribute."""
    return services.symbol("xla", "xla_on_gpu" if on_gpu else "xla_on_cpu")


def offer(key: int, code: Mapping[int, Executable], slots: Slots, buffers: Sequence[str]) -> None:
    """Serves the calls with `key` on one device.

    `code` is by the alignment that it needs, and `buffers` names the operands and the results.
    """
    with COMPILING:
        gpu = next(iter(code.values())).gpu
        ordinal = ON_THE_CPU if gpu is None else gpu.ordinal
        if (key, ordinal) in _offered:
            return
        buckets = _calls().buckets
        for alignment, executable in sorted(code.items()):
            addresses = [
                XlaAddress(at, buffers.index(slot.tensor))
                for at, (slot, _) in enumerate(executable.variant.slots)
                if isinstance(slot, Address)
            ]
            call = XlaCall(
                key=key,
                gpu=ordinal,
                alignment=alignment,
                next=buckets[key % BUCKETS],
                executable=ctypes.addressof(executable.native),
                slots=_loans.memory(table(memoryview(executable.pack(slots)).cast("B").cast("q"))),
                addresses=_loans.memory(table(addresses)),
                failure=0 if gpu is None else gpu.native.failure,
            )
            _executables[ctypes.addressof(call)] = executable
            buckets[key % BUCKETS] = _loans.memory(call)
        _offered.add((key, ordinal))


@cache
def _calls() -> XlaCalls:
    calls = XlaCalls.from_address(services.symbol("xla", "xla_calls"))
    calls.explain = ctypes.cast(_explain, ctypes.c_void_p).value
    return calls


@ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)  # type: ignore[untyped-decorator]
def _explain(call: int, status: int, record: int, message: int) -> None:
    try:
        failures.report(_executables[call].outcome(status, record))
    except Error as error:
        text = str(error).encode()[: MESSAGE_BYTES - 1].decode(errors="ignore").encode() + b"\0"
        ctypes.memmove(message, text, len(text))
