"""Keeps a group's narrow tiles in `f32` until they are used, if they were rounded from that.

The registers of a left operand must not be written while the last trip's product still reads them,
and the assembler would take a narrow tile that is merely copied there for those very registers.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.schedule.loops import accesses_in, tiles_in
from klc.lang.elements import Elem
from klc.lang.ir.ops import Allocate, For, Forall, Load, Op, Opcode, Store
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import find
from klc.lang.ir.values import Buffer, Value


def before_rounding(value: Value) -> Value:
    """The `f32` that a 16-bit float was rounded from, or else `value`."""
    op = value.definition
    is_rounded = op and op.opcode is Opcode.CAST and op.args[0].elem is Elem.F32
    return op.args[0] if op and is_rounded and value.elem in (Elem.F16, Elem.BF16) else value


def round_late(loop: Forall) -> Forall:
    # One that lasts for several trips is an operand as it stands, and is better off small.
    tiles = {tile for each in find(loop.body, For) for tile in tiles_in(each.body)}
    for op in accesses_in(loop.body):
        is_rounded = isinstance(op, Store) and before_rounding(op.value) is not op.value
        if not (is_rounded or isinstance(op, Load)):
            tiles.discard(op.buffer)
    if not tiles:
        return loop
    copier = _Widener(tiles)
    copier.inline(loop.body)
    return replace(loop, body=tuple(copier.builder.ops))


class _Widener(Rewriter):
    def __init__(self, tiles: set[Buffer]) -> None:
        super().__init__()
        self._tiles = tiles

    def visit(self, op: Op) -> None:
        builder = self.builder
        match op:
            case Allocate(buffer=tile) if tile in self._tiles:
                self.replacements[tile] = replace(
                    tile, elem=Elem.F32, shape=self.mapped(tile.shape)
                )
                builder.emit(Allocate(self.mapped(tile)))
            case Store() if op.buffer in self._tiles:
                self.copy(replace(op, value=before_rounding(op.value)))
            case Load() if op.buffer in self._tiles:
                self.copy(op)
                self.replacements[op.result] = builder.cast(self.mapped(op.result), op.result.elem)
            case _:
                self.copy(op)
