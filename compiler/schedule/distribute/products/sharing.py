"""Which tile each operand of a group's products goes in. Different statements share theirs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.products.blocks import Blocking
from klc.compiler.schedule.distribute.products.nests import ProductNest
from klc.compiler.schedule.distribute.products.row_loops import suits_registers
from klc.compiler.schedule.distribute.products.views import OperandView
from klc.lang.ir.ops import For, Forall, Op, While
from klc.lang.ir.traverse import find, walk


class OperandSharing:
    def __init__(
        self, loop: Forall, blockings: dict[ProductNest, Blocking], context: Scheduling
    ) -> None:
        self._is_gpu, self._context = context.target.is_gpu, context
        self._statements: dict[Forall, Op] = {each: each for each in find(loop.body, Forall)}
        """The outermost serial loop around each parallel one, or else itself."""
        for serial in reversed([op for op in walk(loop.body) if isinstance(op, For | While)]):
            self._statements |= dict.fromkeys(find((serial,), Forall), serial)
        self.views = {
            nest: [
                OperandView(factor, nest, is_left, blocking, context, around=(loop,))
                for is_left, factor in ((True, each.left), (False, each.right))
            ]
            for nest, blocking in blockings.items()
            for each in nest.contractions
        }

    def may_be_held(self, view: OperandView) -> bool:
        """Whether it is a left operand that threads compute, in the order of its rows."""
        if not (self._is_gpu and view.is_left and view.reads_along_depth) or view.is_copyable():
            return False
        # Half as much, since the padding adds to it.
        return suits_registers(2 * view.factor.body, self._context)

    def places(self, blockings: Iterable[Blocking]) -> dict[OperandView, OperandPlace]:
        places, taken = {}, Counter[tuple[Op, OperandPlace]]()
        for (nest, views), blocking in zip(self.views.items(), blockings, strict=True):
            for view, side in zip(views, (blocking.rows, blocking.columns), strict=True):
                is_held = self.may_be_held(view) and blocking.unit != "fma" and view.elem.size == 2
                size = 0 if is_held else side * blocking.depth * view.elem.size
                is_copyable = self._is_gpu and view.is_copyable()
                kind = (
                    view.is_left,
                    view.is_depth_last,
                    is_copyable,
                    view.elem,
                    side,
                    blocking.depth,
                )
                key = self._statements[nest.loop], OperandPlace(kind, size, 0)
                places[view] = OperandPlace(kind, size, taken[key])
                taken[key] += 1
        return places

    def shared_bytes(self, blockings: Iterable[Blocking]) -> int:
        return sum(place.shared_bytes for place in set(self.places(blockings).values()))


class OperandPlace(NamedTuple):
    kind: Hashable
    shared_bytes: int
    number: int
