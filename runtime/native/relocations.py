"""The ELF relocations that LLVM uses for position-independent code, by their ABI numbers."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import NamedTuple

STUB_BYTES = 16
STUB_TARGET = 8
"""A stub is a jump, and at this offset the address that it jumps to."""

Patch = Callable[[bytearray, int, int, int], None]
"""`patch(image, offset, address of that offset, target)`."""


class Relocation(NamedTuple):
    apply: Patch
    is_indirect: bool = False
    """Whether it refers to a word that holds the symbol's address."""


class ElfMachine(NamedTuple):
    jump: bytes
    relocations: dict[int, Relocation]


def _absolute(image: bytearray, offset: int, _: int, target: int) -> None:
    struct.pack_into("<Q", image, offset, target)


def _relative(layout: str) -> Patch:
    return lambda image, at, place, target: struct.pack_into(layout, image, at, target - place)


def _insert(image: bytearray, offset: int, value: int, *, lowest: int, bits: int) -> None:
    """Fills a field of an aarch64 instruction, which the assembler left as zeros."""
    (instruction,) = struct.unpack_from("<I", image, offset)
    struct.pack_into("<I", image, offset, instruction | value % (1 << bits) << lowest)


def _branch(image: bytearray, offset: int, place: int, target: int) -> None:
    _insert(image, offset, (target - place) >> 2, lowest=0, bits=26)


def _page(image: bytearray, offset: int, place: int, target: int) -> None:
    pages = (target >> 12) - (place >> 12)
    _insert(image, offset, pages, lowest=29, bits=2)
    _insert(image, offset, pages >> 2, lowest=5, bits=19)


def _within_page(scale: int) -> Patch:
    return lambda image, at, _, to: _insert(image, at, to % 4096 // scale, lowest=10, bits=12)


X86_64 = ElfMachine(
    jump=bytes.fromhex("ff2502000000"),  # jmp *2(%rip)
    relocations={
        1: Relocation(_absolute),  # 64
        2: Relocation(_relative("<i")),  # PC32
        4: Relocation(_relative("<i")),  # PLT32
        9: Relocation(_relative("<i"), is_indirect=True),  # GOTPCREL
        24: Relocation(_relative("<q")),  # PC64
        41: Relocation(_relative("<i"), is_indirect=True),  # GOTPCRELX
        42: Relocation(_relative("<i"), is_indirect=True),  # REX_GOTPCRELX
    },
)
AARCH64 = ElfMachine(
    jump=struct.pack("<2I", 0x58000050, 0xD61F0200),  # ldr x16, .+8; br x16
    relocations={
        257: Relocation(_absolute),  # ABS64
        260: Relocation(_relative("<q")),  # PREL64
        261: Relocation(_relative("<i")),  # PREL32
        275: Relocation(_page),  # ADR_PREL_PG_HI21
        277: Relocation(_within_page(1)),  # ADD_ABS_LO12_NC
        278: Relocation(_within_page(1)),  # LDST8_ABS_LO12_NC
        282: Relocation(_branch),  # JUMP26
        283: Relocation(_branch),  # CALL26
        284: Relocation(_within_page(2)),  # LDST16_ABS_LO12_NC
        285: Relocation(_within_page(4)),  # LDST32_ABS_LO12_NC
        286: Relocation(_within_page(8)),  # LDST64_ABS_LO12_NC
        299: Relocation(_within_page(16)),  # LDST128_ABS_LO12_NC
        311: Relocation(_page, is_indirect=True),  # ADR_GOT_PAGE
        312: Relocation(_within_page(8), is_indirect=True),  # LD64_GOT_LO12_NC
    },
)
MACHINES = {62: X86_64, 183: AARCH64}
