"""The instructions of tensor cores, and the copies that feed them, as inline PTX."""

from __future__ import annotations

from collections.abc import Sequence

from klc.compiler.lane.matrices import (
    PANEL_BYTES,
    UNIT_BYTES,
    MatrixInstruction,
    PanelOperand,
    StartProduct,
)
from klc.compiler.llvm import ptx, vectors
from klc.compiler.llvm.writer import I32, VOID, Code, Reg, Type, listed

_SWIZZLE_128 = 1 << 62
_EIGHT_ROWS = 8 * PANEL_BYTES


def copy_async(code: Code, target: Reg, source: Reg, size: Reg) -> None:
    text = f"cp.async.cg.shared.global [$0], [$1], {UNIT_BYTES}, $2;"
    code.asm(VOID, text, "r,l,r", ptx.shared_address(code, target), source, size, pure=False)


def await_copies(code: Code, pending: int) -> None:
    ptx.do(code, f"cp.async.commit_group; cp.async.wait_group {pending};")


def fence_shared(code: Code) -> None:
    ptx.do(code, "fence.proxy.async.shared::cta;")


def read_matrices(code: Code, row: Reg, by_columns: bool) -> Reg:
    name = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * by_columns}.shared.b16"
    text = f"{name} {ptx.vector(0, 4)}, [$4];"
    return vectors.pack(code, _asm(code, text, [I32] * 4, [ptx.shared_address(code, row)]))


def warp_product(
    code: Code, instruction: MatrixInstruction, left: Reg, right: Reg, totals: Reg
) -> Reg:
    operand, total = instruction.operand_name, instruction.total_name
    name = f"mma.sync.aligned.m16n8k{instruction.depth}.row.col.{total}.{operand}.{operand}.{total}"
    lefts, rights = (vectors.unpack(code, each) for each in (left, right))
    sides = f"{ptx.vector(4, len(lefts))}, {ptx.vector(4 + len(lefts), len(rights))}"
    text, args = f"{name} {ptx.vector(0, 4)}, {sides}, {ptx.vector(0, 4)};", [*lefts, *rights]
    return vectors.pack(
        code, _asm(code, text, [totals.type.by(1)] * 4, args, vectors.unpack(code, totals))
    )


def start_product(
    code: Code,
    op: StartProduct,
    lefts: Sequence[Sequence[Reg]],
    rights: Sequence[Sequence[Reg]],
    totals: Sequence[Reg],
) -> list[Reg]:
    """Gives the totals, which mean nothing until they have passed through `await_products`."""
    instruction, count = op.instruction, len(totals)
    operand, total = instruction.operand_name, instruction.total_name
    shape = f"m64n{op.columns}k{instruction.depth}"
    name = f"wgmma.mma_async.sync.aligned.{shape}.{total}.{operand}.{operand}"
    # After whether to add come the operands' signs, and whether each in memory is transposed.
    panels = [side for side in (op.left, op.right) if isinstance(side, PanelOperand)]
    flags = [1, 1] if instruction.total.is_float else []
    if instruction.can_transpose:
        flags += [int(side.panel_stride is not None) for side in panels]
    steps, args = list[str](), list[Reg]()
    for left, right in zip(lefts, rights, strict=True):
        at, adds = count + len(args), int(op.adds or bool(steps))
        sides = ptx.vector(at, len(left)) if len(left) > 1 else f"${at}", f"${at + len(left)}"
        steps.append(f"{name} {listed([ptx.vector(0, count), *sides, adds, *flags])};")
        args += [*left, *right]
    text = " ".join(["wgmma.fence.sync.aligned;", *steps, "wgmma.commit_group.sync.aligned;"])
    return _asm(code, text, [each.type for each in totals], args, totals if op.adds else ())


def await_products(code: Code, pending: int, totals: Sequence[Reg]) -> list[Reg]:
    """The totals pass through the wait, so that LLVM moves no use of them above it."""
    text = f"wgmma.wait_group.sync.aligned {pending};"
    return _asm(code, text, [each.type for each in totals], [], totals)


def descriptor(code: Code, start: Reg, panel_stride: int | None) -> Reg:
    """Addresses and strides count units. Shared memory is too small to carry out of a field."""
    panels, rows = (panel_stride or UNIT_BYTES) // UNIT_BYTES, _EIGHT_ROWS // UNIT_BYTES
    units = code.op("lshr", code.op("and", ptx.shared_address(code, start), 0x3FFFF), 4)
    return code.op("or", code.resize(units, 64), _SWIZZLE_128 | rows << 32 | panels << 16)


def _asm(
    code: Code, text: str, results: Sequence[Type], args: Sequence[Reg], tied: Sequence[Reg] = ()
) -> list[Reg]:
    """Operands are numbered results first. Each of `tied` starts in the register of a result."""
    constraints = [f"={type.ptx_register}" for type in results]
    constraints += [*(arg.type.ptx_register for arg in args), *map(str, range(len(tied)))]
    whole = Type(f"{{{listed(results)}}}")
    found = code.asm(whole, text, ",".join(constraints), *args, *tied, pure=False)
    return [code.let(type, f"extractvalue {found}, {k}") for k, type in enumerate(results)]
