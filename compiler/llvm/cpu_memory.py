"""Reads and writes on a CPU. Lanes that are masked off touch no memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from klc.compiler.lane.ops import Global
from klc.compiler.llvm import vectors
from klc.compiler.llvm.transfer import Transfer
from klc.compiler.llvm.writer import I1, I64, VOID, Code, Reg, listed, literal, literals

_MAX_SPREAD = 4
"""Lanes up to this many elements apart are cheaper to shuffle than to gather or scatter."""


def read(code: Code, transfer: Transfer) -> Reg:
    type, mask = transfer.type, transfer.mask
    zeros = literal(type, 0)
    if mask is None:
        if transfer.is_contiguous:
            return code.load(type, transfer.start, transfer.align, transfer.load_tag)
        if spread := _spread(transfer):
            return _read_spread(code, transfer, spread)
        # A gather only pays where the addresses are in a vector already.
        if transfer.step.type.lanes == 1 or not _has_instruction(code, transfer, is_write=False):
            return vectors.pack(code, [read(code, lane) for lane in _lanes(code, transfer)])
        mask = literal(type.of("i1"), True)
    if mask.type.lanes == 1:
        return code.either(mask, lambda: read(code, transfer.unmasked()), lambda: zeros)
    if transfer.mask and (spread := _spread(transfer)):
        whole = replace(transfer, step=literal(I64, transfer.lane_size), align=transfer.lane_align)
        if _has_instruction(code, whole, is_write=False):
            return _read_spread_masked(code, whole, mask, spread)
    if _has_instruction(code, transfer, is_write=False):
        return _masked(code, transfer, mask, None)

    def some() -> Reg:
        staged = code.variable(zeros)
        with _each_active(code, transfer, mask, staged) as (pointer, slot):
            code.store(code.load(type.by(1), pointer, transfer.lane_align), slot, 1)
        return code.load(type, staged)

    return code.either(vectors.all_lanes(code, mask), lambda: read(code, transfer.unmasked()), some)


def write(code: Code, transfer: Transfer, value: Reg) -> None:
    type, mask = transfer.type, transfer.mask
    if mask is not None and mask.type.lanes == 1:
        with code.when(mask):
            write(code, transfer.unmasked(), value)
    elif mask is None and transfer.is_contiguous:
        tag = "!nontemporal !{i32 1}" * is_streamed(code, transfer)
        code.store(value, transfer.start, transfer.align, tag)
    elif (spread := _spread(transfer)) and code.target.has_mask_registers:
        _write_spread(code, transfer, value, spread)
    elif mask is None:
        for lane, scalar in zip(_lanes(code, transfer), vectors.unpack(code, value), strict=True):
            write(code, lane, scalar)
    elif _has_instruction(code, transfer, is_write=True):
        _masked(code, transfer, mask, value)
    else:

        def some() -> None:
            with _each_active(code, transfer, mask, code.variable(value)) as (pointer, slot):
                code.store(code.load(type.by(1), slot, 1), pointer, transfer.lane_align)

        code.either(
            vectors.all_lanes(code, mask), lambda: write(code, transfer.unmasked(), value), some
        )


def kept_whole(code: Code, transfer: Transfer, blend: Reg) -> Reg:
    """LLVM makes a masked store of a blend with what is there, which AMD's AVX2 does slowly."""
    is_whole = transfer.mask is None and transfer.is_contiguous and transfer.type.lanes > 1
    could_mask = isinstance(transfer.memory, Global) and _has_instruction(code, transfer, True)
    if code.target.has_mask_registers or not (is_whole and could_mask):
        return blend
    floats = code.bitcast(blend, blend.type.of("float" if transfer.lane_size == 4 else "double"))
    return code.bitcast(code.lanewise("arithmetic.fence", floats), blend.type)


def is_streamed(code: Code, transfer: Transfer) -> bool:
    """Whether a write may go round the caches, and so need a fence before others look."""
    piece = min(transfer.type.size, code.target.vector_bytes)
    return transfer.cache == "streaming" and 16 <= piece <= transfer.align


def _has_instruction(code: Code, transfer: Transfer, is_write: bool) -> bool:
    """Whether one masked instruction does this. LLVM would make a branch for each lane."""
    if code.target.family != "x86_64":
        return False
    has_avx512, has_words = code.target.has_mask_registers, transfer.lane_size >= 4
    if transfer.is_contiguous:
        return has_avx512 or has_words
    return has_words and transfer.type.lanes >= 4 and (has_avx512 or not is_write)


def _masked(code: Code, transfer: Transfer, mask: Reg, value: Reg | None) -> Reg:
    """A masked load or gather; or with a value, a store or scatter."""
    type = transfer.type
    if transfer.is_contiguous:
        names, where, align = ("load", "store"), transfer.start, transfer.align
    else:
        names, where, align = ("gather", "scatter"), transfer.pointers(code), transfer.lane_align
    callee = f"@llvm.masked.{names[value is not None]}.{type.suffix}.{where.type.suffix}"
    address = f"{where.type} align {align} {where.text}"
    if value is None:
        code.module.add(f"declare {type} {callee}({listed([where.type, mask.type, type])})")
        return code.call(type, callee, address, mask, literal(type, 0))
    if transfer.is_contiguous and code.target.has_mask_registers and type.scalar.startswith("i"):
        mask = _hidden(code, mask)
    code.module.add(f"declare void {callee}({listed([type, where.type, mask.type])})")
    return code.call(VOID, callee, value, address, mask)


def _hidden(code: Code, mask: Reg) -> Reg:
    """LLVM 22 stores a narrowed integer at its old width, if it sees that just one lane is on."""
    bits = code.asm(I64, "", "=r,0", code.resize(vectors.mask_bits(code, mask), 64))
    return code.bitcast(code.resize(bits, mask.type.lanes), mask.type)


def _lanes(code: Code, transfer: Transfer) -> Iterator[Transfer]:
    for lane in range(transfer.type.lanes):
        start = transfer.pointer(code, lane)
        yield replace(transfer, start=start, type=transfer.type.by(1), align=transfer.lane_align)


@contextmanager
def _each_active(
    code: Code, transfer: Transfer, mask: Reg, staged: Reg
) -> Iterator[tuple[Reg, Reg]]:
    """A loop over the lanes that are on. Gives each one's address, and its place in `staged`."""
    bits = code.resize(vectors.mask_bits(code, mask), max(mask.type.lanes, 64))
    remaining = code.variable(bits)
    with code.loop() as only_while:
        bits = code.load(bits.type, remaining)
        only_while(code.compare("ne", bits, 0))
        code.store(code.op("and", bits, code.op("sub", bits, 1)), remaining)
        lane = code.resize(code.lanewise("cttz", bits, literal(I1, True)), 64)
        slot = code.advance(staged, code.op("mul", lane, transfer.lane_size))
        yield transfer.pointer(code, lane), slot


def _spread(transfer: Transfer) -> int:
    """How many elements apart the lanes are, if that is a small constant; else 0."""
    spread, rest = divmod(transfer.stride or 0, transfer.lane_size)
    return spread if not rest and 1 < spread <= _MAX_SPREAD else 0


def _read_spread(code: Code, transfer: Transfer, spread: int) -> Reg:
    """Reads all that lies between the first lane and the last, and nothing beyond."""
    lanes = transfer.type.lanes
    overlap = spread - 1
    starts = [min(k * lanes, (spread - 1) * lanes - overlap) for k in range(spread)]
    pointers = [code.advance(transfer.start, start * transfer.lane_size) for start in starts]
    parts = [code.load(transfer.type, pointer, transfer.lane_align) for pointer in pointers]
    elements = [start + k for start in starts for k in range(lanes)]
    return vectors.permute(code, parts, [elements.index(k * spread) for k in range(lanes)])


def _read_spread_masked(code: Code, whole: Transfer, mask: Reg, spread: int) -> Reg:
    """Masked loads that skip the elements between the lanes. `whole` has no gaps."""
    lanes, bits = whole.type.lanes, code.resize(vectors.mask_bits(code, mask), 64)
    parts = []
    for first in range(0, lanes * spread, lanes):
        places = sum(1 << k for k in range(lanes) if (first + k) % spread == 0)
        owners = code.op("lshr", bits, -(-first // spread))
        wanted = code.intrinsic("x86.bmi.pdep.64", I64, owners, literal(I64, places))
        part = replace(whole, start=code.advance(whole.start, first * whole.lane_size))
        parts.append(_masked(code, part, code.bitcast(code.resize(wanted, lanes), mask.type), None))
    return vectors.permute(code, parts, range(0, lanes * spread, spread))


def _write_spread(code: Code, transfer: Transfer, value: Reg, spread: int) -> None:
    """Masked stores that skip the elements between the lanes."""
    lanes = transfer.type.lanes
    for first in range(0, (lanes - 1) * spread + 1, lanes):
        elements = range(first, first + lanes)
        owners = [element // spread for element in elements]
        mask = literals("i1", [element % spread == 0 for element in elements])
        if transfer.mask is not None:
            mask = code.op("and", mask, vectors.shuffle(code, transfer.mask, owners))
        part = replace(
            transfer,
            start=code.advance(transfer.start, first * transfer.lane_size),
            step=literal(I64, transfer.lane_size),
            align=transfer.lane_align,
        )
        _masked(code, part, mask, vectors.shuffle(code, value, owners))
