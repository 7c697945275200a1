"""Reads and writes of one GPU thread, in the widest pieces that their alignment allows.

A masked or hinted access to global memory is one predicated instruction in inline PTX, which stays
where it was written. LLVM would bring each load and its first use together, so none could overlap.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from klc.compiler.lane.ops import Global
from klc.compiler.llvm import ptx, vectors
from klc.compiler.llvm.transfer import Transfer
from klc.compiler.llvm.writer import I1, I32, VOID, Code, Reg, Type, listed, literal

_READ_HINTS = {None: "", "streaming": ".cs", "keep": ".ca", "global": ".cg", "ahead": ""}
_WRITE_HINTS = {None: "", "streaming": ".cs", "keep": ".wb", "global": ".cg"}


def read(code: Code, transfer: Transfer) -> Reg:
    def by_lanes() -> Reg:
        return vectors.pack(code, [read(code, lane) for lane in _lanes(code, transfer)])

    if not transfer.is_contiguous:
        return by_lanes()
    if (mask := transfer.mask) is not None and mask.type.lanes > 1:
        if transfer.align <= transfer.lane_size:
            return by_lanes()
        is_whole, is_partial = _coverage(code, mask)
        whole = read(code, replace(transfer, mask=is_whole))
        return code.either(is_partial, by_lanes, lambda: whole)
    pieces = [_load(code, piece) for piece in _pieces(code, transfer)]
    return code.bitcast(vectors.join(code, pieces), transfer.type)


def write(code: Code, transfer: Transfer, value: Reg) -> None:
    def by_lanes() -> None:
        for lane, scalar in zip(_lanes(code, transfer), vectors.unpack(code, value), strict=True):
            write(code, lane, scalar)

    if not transfer.is_contiguous:
        by_lanes()
    elif (mask := transfer.mask) is None or mask.type.lanes == 1:
        pieces = list(_pieces(code, transfer))
        type = pieces[0].type
        words = code.bitcast(value, type.by(type.lanes * len(pieces)))
        for piece, part in zip(pieces, vectors.split(code, words, type.lanes), strict=True):
            _store(code, piece, part)
    elif transfer.align <= transfer.lane_size:
        by_lanes()
    else:
        is_whole, is_partial = _coverage(code, mask)
        write(code, replace(transfer, mask=is_whole), value)
        with code.when(is_partial):
            by_lanes()


def _coverage(code: Code, mask: Reg) -> tuple[Reg, Reg]:
    """Whether all lanes are on, and whether only some are."""
    is_whole = vectors.all_lanes(code, mask)
    return is_whole, code.op("xor", is_whole, vectors.any_lane(code, mask))


def _lanes(code: Code, transfer: Transfer) -> Iterator[Transfer]:
    for lane in range(transfer.type.lanes):
        yield replace(
            transfer,
            start=transfer.pointer(code, lane),
            type=transfer.type.by(1),
            align=transfer.lane_align,
            mask=transfer.mask and vectors.extract(code, transfer.mask, lane),
        )


def _pieces(code: Code, transfer: Transfer) -> Iterator[Transfer]:
    """The instructions of a contiguous transfer. They move 32-bit words wherever they can."""
    size = min(transfer.type.size, transfer.align, code.target.vector_bytes)
    type = I32.by(size // 4) if size >= 4 else Type(f"i{8 * size}")
    for offset in range(0, transfer.type.size, size):
        yield replace(transfer, start=code.advance(transfer.start, offset), type=type, align=size)


def _needs_ptx(piece: Transfer) -> bool:
    return isinstance(piece.memory, Global) and (piece.mask, piece.cache) != (None, None)


def _load(code: Code, piece: Transfer) -> Reg:
    type, count = piece.type, piece.type.lanes
    if not _needs_ptx(piece):
        if piece.mask is None:
            return code.load(type, piece.start, piece.align, piece.load_tag)
        return code.either(
            piece.mask, lambda: _load(code, piece.unmasked()), lambda: literal(type, 0)
        )

    ahead = ".L2::256B" * (piece.cache == "ahead")
    name = f"ld.global{_READ_HINTS[piece.cache]}{'.nc' * piece.is_invariant}{ahead}{_shape(type)}"
    clearing = "".join(f"mov.b32 ${word}, 0; " for word in range(count))
    text = f"{clearing}@${count + 1} {name} {_registers(count)}, [${count}];"
    result = I32 if count == 1 else Type(f"{{{listed([I32] * count)}}}")
    operands = piece.start, piece.mask or literal(I1, True)
    loaded = code.asm(result, text, "=&r," * count + "l,b", *operands, pure=False)
    if count == 1:
        return code.resize(loaded, type.bits)
    return vectors.pack(code, [code.let(I32, f"extractvalue {loaded}, {k}") for k in range(count)])


def _store(code: Code, piece: Transfer, value: Reg) -> None:
    count = piece.type.lanes
    if _needs_ptx(piece):
        name = f"st.global{_WRITE_HINTS[piece.cache]}{_shape(piece.type)}"
        text = f"@${count + 1} {name} [${count}], {_registers(count)};"
        words = vectors.unpack(code, code.resize(value, 32))
        operands = *words, piece.start, piece.mask or literal(I1, True)
        code.asm(VOID, text, "r," * count + "l,b", *operands, pure=False)
    elif piece.mask is None:
        code.store(value, piece.start, piece.align)
    else:
        with code.when(piece.mask):
            _store(code, piece.unmasked(), value)


def _shape(type: Type) -> str:
    return f".u{type.bits}" if type.lanes == 1 else f".v{type.lanes}.u32"


def _registers(count: int) -> str:
    """The first `count` operands, as the data of a load or a store."""
    return "$0" if count == 1 else ptx.vector(0, count)
