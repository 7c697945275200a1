"""The copy engine and its barriers as inline PTX, and the host's call that describes a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from klc.compiler.abi.targets import WARPGROUP
from klc.compiler.lane.engine import MapTensor
from klc.compiler.lane.matrices import PANEL_BYTES
from klc.compiler.llvm import ptx
from klc.compiler.llvm.ptx import shared_address
from klc.compiler.llvm.writer import I32, Code, Reg, literal

MAP_BYTES, MAP_ALIGNMENT = 128, 64
"""Of a `CUtensorMap`."""

# From cuda.h.
_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
_NO_INTERLEAVE, _SWIZZLE_128, _PROMOTE_128, _FILL_WITH_ZEROS = 0, 3, 2, 0


def map_tensor(
    code: Code,
    encode: Reg,
    op: MapTensor,
    address: Reg,
    extents: Sequence[Reg],
    strides: Sequence[Reg],
) -> tuple[Reg, Reg]:
    """Calls `cuTensorMapEncodeTiled`, at `encode`. Gives the map's address, and its `CUresult`."""
    rank, tensor_map = len(extents), code.allocate(f"[{MAP_BYTES} x i8]", MAP_ALIGNMENT)
    box = [PANEL_BYTES // op.size, *op.box, *[1] * (rank - 1 - len(op.box))]
    lists = [extents, strides, *([literal(I32, n) for n in each] for each in (box, [1] * rank))]
    options = _NO_INTERLEAVE, _SWIZZLE_128, _PROMOTE_128, _FILL_WITH_ZEROS
    result = code.call(
        I32,
        encode.text,
        tensor_map,
        literal(I32, _UNSIGNED_TYPES[op.size]),
        literal(I32, rank),
        address,
        *map(code.array, lists),
        *(literal(I32, option) for option in options),
    )
    return code.convert("ptrtoint", tensor_map, "i64"), result


def load_box(code: Code, box: Reg, tensor_map: Reg, corner: Sequence[Reg], barrier: Reg) -> None:
    name = (
        f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    )
    addresses = shared_address(code, box), shared_address(code, barrier), tensor_map
    ptx.do(code, f"{name} [$0], [$2, {ptx.vector(3, len(corner))}], [$1];", *addresses, *corner)


def store_box(code: Code, box: Reg, tensor_map: Reg, corner: Sequence[Reg]) -> None:
    name = f"cp.async.bulk.tensor.{len(corner)}d.global.shared::cta.bulk_group"
    text = f"{name} [$1, {ptx.vector(2, len(corner))}], [$0]; cp.async.bulk.commit_group;"
    ptx.do(code, text, shared_address(code, box), tensor_map, *corner)


def await_stores(code: Code) -> None:
    ptx.do(code, "cp.async.bulk.wait_group.read 0;")


def init_barrier(code: Code, barrier: Reg, arrivals: int) -> None:
    ptx.do(code, f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", shared_address(code, barrier))


def arrive(code: Code, barrier: Reg, announced: int) -> None:
    name, count = ("arrive.expect_tx", f", {announced}") if announced else ("arrive", "")
    ptx.do(code, f"mbarrier.{name}.shared::cta.b64 _, [$0]{count};", shared_address(code, barrier))


def await_phase(code: Code, barrier: Reg, parity: Reg) -> None:
    text = "mbarrier.try_wait.parity.shared::cta.b64 $0, [$1], $2;"
    ptx.repeat_until(code, text, shared_address(code, barrier), parity)


def baton(code: Code, action: str, warpgroup: Reg) -> None:
    """Each warpgroup waits at a numbered barrier of its own. The block's is number 0."""
    own, other = code.op("add", warpgroup, 1), code.op("sub", literal(I32, 2), warpgroup)
    arrive = f"bar.arrive $0, {2 * WARPGROUP};"
    match action:
        case "open":
            with code.when(code.compare("ne", warpgroup, 0)):
                ptx.do(code, arrive, other)
        case "take":
            ptx.do(code, f"bar.sync $0, {2 * WARPGROUP};", own)
        case "pass":
            ptx.do(code, arrive, other)


def trade_registers(code: Code, count: int, gains: bool) -> None:
    ptx.do(code, f"setmaxnreg.{'inc' if gains else 'dec'}.sync.aligned.u32 {count};")
