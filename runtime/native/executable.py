"""Calls a variant's entry from Python."""

from __future__ import annotations

import ctypes
import struct
import threading
import time
from array import array
from typing import TYPE_CHECKING

from klc.compiler.abi import structures
from klc.compiler.abi.entry import ENTRY, FAILURE_FIELDS, FailureField, Status
from klc.compiler.abi.slots import Slots
from klc.compiler.abi.variant import Variant
from klc.lang.elements import Elem, Number
from klc.lang.errors import DeviceError
from klc.runtime.native import services, tracing
from klc.runtime.native.loader import Image, address_of

if TYPE_CHECKING:
    from klc.runtime.native.gpu import GpuServices

Failure = tuple[int, ...]
"""A failure record, from its `SITE` on."""

FailureRecord = ctypes.c_int64 * FAILURE_FIELDS
_RunFunction = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 5)


def slot_bits(value: Number, elem: Elem) -> int:
    """A number as a slot holds it, read as unsigned."""
    if not elem.is_float:
        return int(value) % 2**64
    if elem.size >= 4:
        return int.from_bytes(struct.pack("<f" if elem.size == 4 else "<d", value), "little")
    return int.from_bytes(elem.dtype.type(value).tobytes(), "little")


class Executable:
    """A variant in memory."""

    gpu: GpuServices | None = None

    def __init__(self, variant: Variant, run: int) -> None:
        self.variant = variant
        self._image = Image(variant.object_code)
        self.native = structures.ExecutableRecord(run=run, entry=self._image.symbols[ENTRY])
        self._run = _RunFunction(run)

    def pack(self, slots: Slots) -> array[int]:
        return array("Q", [slot_bits(slots[name], elem) for name, elem in self.variant.slots])

    def outcome(self, status: int, record: int) -> Failure:
        """Reads a status and the failure record at an address. Raises unless a check failed."""
        raise NotImplementedError

    def _call(
        self, slots: Slots, record: int, stream: int, clock: tracing.TraceClock
    ) -> Failure | None:
        block, observer = self.pack(slots), tracing.observer(self.variant.launches, clock)
        native, observe = ctypes.addressof(self.native), observer and address_of(observer)
        status = self._run(native, block.buffer_info()[0], record, stream, observe)
        return self.outcome(status, record) if status else None


class CpuClock:
    device = "cpu"

    def mark(self) -> int:
        return time.perf_counter_ns()

    def microseconds(self, start: int, end: int) -> float:
        return (end - start) / 1000


class CpuExecutable(Executable):
    def __init__(self, variant: Variant) -> None:
        super().__init__(variant, services.symbol("cpu", "run_on_cpu"))
        services.start_pool()

    def run(self, slots: Slots) -> Failure | None:
        interrupt = services.interrupt()
        if threading.get_ident() == interrupt.main_thread:
            services.watch_for_interrupts()
            record = interrupt.failure
        else:
            record = FailureRecord()
        return self._call(slots, ctypes.addressof(record), 0, CpuClock())

    def outcome(self, status: int, record: int) -> Failure:
        if status == Status.OUT_OF_MEMORY:
            raise DeviceError("the CPU is out of memory for the kernel's temporary tensors")
        failure = tuple(FailureRecord.from_address(record)[FailureField.SITE :])
        if not failure[0]:
            raise KeyboardInterrupt
        return failure
