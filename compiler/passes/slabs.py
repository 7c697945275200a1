"""Copies the part of a buffer that a lazy tensor's load can reach, ahead of a clobbering write.

That part is a *slab*: the buffer with some subscripts fixed. It is the better copy where the tensor
itself would take more room, as in `x = x - x[0, :]`, or would need a record of faults.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Access, Block, Element, Generate, Index, Load, Op
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import blocks, defined_in, with_blocks
from klc.lang.ir.values import Buffer, Dimension, Lazy, constant


@dataclass(frozen=True)
class Slab:
    reader: Generate
    buffer: Buffer
    subscripts: tuple[Poly | None, ...]
    """Those that are the same for every needed element of `reader`. None takes the whole axis."""

    @staticmethod
    def under(load: Load, reader: Generate, needed: Iterable[Index]) -> Slab:
        """The slab that `load` reaches, when only the `needed` elements of `reader` are taken."""
        inside = defined_in((reader,))
        uses = [dict(zip(reader.indices, index, strict=True)) for index in needed]

        def fixed(subscript: Poly) -> Poly | None:
            if inside.isdisjoint(subscript.values()):
                return subscript
            match list({subscript.at(use) for use in uses}):
                case [only] if all(isinstance(value, Dimension) for value in only.values()):
                    return only
            return None

        return Slab(reader, load.buffer, tuple(map(fixed, load.index)))

    @property
    def shape(self) -> Index:
        return self.narrowed(self.buffer.shape)

    def narrowed(self, index: Index) -> Index:
        """`index` without the axes that the slab lacks."""
        return tuple(each for each, at in zip(index, self.subscripts, strict=True) if at is None)


def with_slabs(block: Block, loads: Mapping[Load, Slab]) -> tuple[Block, set[Lazy]]:
    """Redirects each of `loads` to a tensor that holds its slab. Also gives those tensors."""
    copies = {slab: _copy(slab) for slab in dict.fromkeys(loads.values())}
    ahead: dict[Op, list[Generate]] = {}
    for slab, copy in copies.items():
        ahead.setdefault(slab.reader, []).append(copy)

    def rewritten(op: Op) -> Op:
        if isinstance(op, Load) and (slab := loads.get(op)):
            return Element(op.result, copies[slab].tensor, slab.narrowed(op.index), op.access)
        return with_blocks(op, list(map(rewrite, blocks(op)))) if blocks(op) else op

    def rewrite(block: Block) -> Block:
        return tuple(each for op in block for each in (*ahead.get(op, ()), rewritten(op)))

    return rewrite(block), {copy.tensor for copy in copies.values()}


def _copy(slab: Slab) -> Generate:
    """A tensor that holds `slab`; zeros if that lies outside its buffer, where a use will fail."""
    builder, buffer, span = Builder(), slab.buffer, slab.reader.span
    indices = builder.indices(slab.shape)
    free = map(Poly.of, indices)
    index = tuple(next(free) if at is None else at for at in slab.subscripts)
    inside = builder.is_inside(index, buffer.shape)
    cell = builder.declare(constant(buffer.elem, 0))
    builder.branch(inside, lambda: builder.set(cell, builder.load(buffer, index, Access(span))))
    value = builder.get(cell)
    return Generate(
        Lazy(buffer.name, buffer.elem, slab.shape), indices, tuple(builder.ops), value, span
    )
