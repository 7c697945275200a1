"""Loads a relocatable ELF object from LLVM into this process.

LLVM's own loader would do, but importing it takes longer than all the rest of a warm start.
We need little of the format: 64-bit, little-endian, position-independent code.
"""

from __future__ import annotations

import ctypes
import mmap
import struct
import weakref
from collections.abc import Callable
from typing import NamedTuple

from klc.lang.errors import DeviceError, InternalError
from klc.runtime.native.relocations import MACHINES, STUB_BYTES, STUB_TARGET

RELOCATIONS, SYMBOLS, ZEROS = 4, 2, 8
"""Kinds of section."""
WRITABLE, LOADED = 1, 2
"""Flags of a section."""
UNDEFINED = 0
"""The section of a symbol from outside."""


class Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    applies_to: int
    alignment: int
    entry_size: int


class ElfSymbol(NamedTuple):
    name: str
    section: int
    offset: int


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class ImageLayout:
    """Where the parts of an object go: a stub for each symbol, code and constants, then data.

    A stub jumps to its symbol and holds its address, so it serves calls that are out of reach
    and stands in for the global offset table too.
    """

    def __init__(self, object_code: bytes) -> None:
        self._file = object_code
        machine, table, count = struct.unpack_from("<18xH20xQ12xH", object_code)
        self._machine = MACHINES[machine]
        headers = object_code[table : table + 64 * count]
        self._sections = [Section(*fields) for fields in struct.iter_unpack("<2I4Q2I2Q", headers)]
        self._symbols = self._read_symbols()

        self._starts: dict[int, int] = {}
        self.size = STUB_BYTES * len(self._symbols)
        self._place(LOADED)
        self.code_size = self.size = _round_up(self.size, mmap.PAGESIZE)
        self._place(LOADED | WRITABLE)

    def _contents(self, section: Section) -> bytes:
        return self._file[section.offset : section.offset + section.size]

    def _read_symbols(self) -> list[ElfSymbol]:
        table = next(section for section in self._sections if section.kind == SYMBOLS)
        names = self._contents(self._sections[table.link])
        return [
            ElfSymbol(names[name : names.index(0, name)].decode(), section, offset)
            for name, section, offset in struct.iter_unpack("<I2xHQ8x", self._contents(table))
        ]

    def _place(self, flags: int) -> None:
        for index, section in enumerate(self._sections):
            if section.flags & (LOADED | WRITABLE) == flags:
                self._starts[index] = _round_up(self.size, max(section.alignment, 1))
                self.size = self._starts[index] + section.size

    def offsets(self) -> dict[str, int]:
        """Where each symbol that the object defines lies."""
        return {
            symbol.name: self._starts[symbol.section] + symbol.offset
            for symbol in self._symbols
            if symbol.section in self._starts
        }

    def link(self, base: int, resolve: Callable[[str], int]) -> bytearray:
        """The bytes that belong at the address `base`."""
        image = bytearray(self.size)
        for index, start in self._starts.items():
            section = self._sections[index]
            if section.kind != ZEROS:
                image[start : start + section.size] = self._contents(section)

        targets = []
        for index, symbol in enumerate(self._symbols):
            stub = STUB_BYTES * index
            if symbol.section == UNDEFINED and symbol.name:
                address, target = resolve(symbol.name), base + stub
            else:
                address = target = base + self._starts.get(symbol.section, 0) + symbol.offset
            struct.pack_into("<8sQ", image, stub, self._machine.jump, address)
            targets.append(target)

        for table in self._sections:
            if table.kind != RELOCATIONS or table.applies_to not in self._starts:
                continue
            for offset, kind, index, addend in struct.iter_unpack("<QIIq", self._contents(table)):
                if kind not in self._machine.relocations:
                    raise InternalError(f"the loader does not know ELF relocation {kind}")
                relocation, place = self._machine.relocations[kind], self._starts[table.applies_to]
                stub = base + STUB_BYTES * index
                target = stub + STUB_TARGET if relocation.is_indirect else targets[index]
                relocation.apply(image, place + offset, base + place + offset, target + addend)
        return image


_process = ctypes.CDLL(None)
_process.mmap.restype = ctypes.c_ssize_t
_process.mmap.argtypes = [ctypes.c_ssize_t] * 6
_process.mprotect.argtypes = [ctypes.c_ssize_t] * 3
_process.munmap.argtypes = [ctypes.c_ssize_t] * 2


def address_of(function: object) -> int:
    """Where a ctypes function lies."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


class Image:
    """An object in memory, for as long as this lives. Its imports come from the process."""

    def __init__(self, object_code: bytes) -> None:
        layout = ImageLayout(object_code)
        private = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        base = _process.mmap(0, layout.size, mmap.PROT_READ | mmap.PROT_WRITE, private, -1, 0)
        if base == -1:
            raise DeviceError("out of memory while loading a kernel")
        # Other threads may still be running this code while Python exits.
        weakref.finalize(self, _process.munmap, base, layout.size).atexit = False

        image = layout.link(base, lambda name: address_of(_process[name]))
        ctypes.memmove(base, bytes(image), layout.size)
        if _process.mprotect(base, layout.code_size, mmap.PROT_READ | mmap.PROT_EXEC):
            raise DeviceError("this system does not let programs run code that they generate")
        self.symbols: dict[str, int] = {name: base + at for name, at in layout.offsets().items()}
