"""The scheduler's forms as text: a distributed kernel, and one with its layouts and choices."""

from __future__ import annotations

from klc.compiler.schedule.layout.layouts import GridLayout, Schedule
from klc.compiler.schedule.layout.linear import Basis, LinearLayout
from klc.compiler.schedule.ops import (
    Grid,
    GroupBarrier,
    LaneLoop,
    RowLoop,
    TileCopy,
    TileGather,
    TileMove,
    TileTranspose,
)
from klc.lang.ir.ops import Allocate, For, KernelIR, Load, Op
from klc.lang.ir.printer import Printer

_LOOP_NAMES = {TileCopy: "copy", TileGather: "gather", TileTranspose: "transpose"}


def show_grids(kernel: KernelIR) -> str:
    return _GridPrinter().kernel(kernel)


def show_schedule(schedule: Schedule) -> str:
    """The kernel with a layout beside each loop and tile, and then the choices behind those."""
    choices = [
        f"# {choice.site} = {str(taken).lower()}, of {', '.join(map(str, choice.options)).lower()}"
        for choice, taken in schedule.choices.items()
    ]
    return "\n".join([_SchedulePrinter(schedule).kernel(schedule.kernel), *choices])


class _GridPrinter(Printer):
    def heading(self, op: Op) -> str:
        match op:
            case Grid():
                label = f" trace {self.text(op.label)}" if op.label else ""
                order = " looking back" if op.looks_back else ""
                return f"grid {self.text(op.indices)} in {self.text(op.extents)}{order}{label}"
            case LaneLoop():
                simd = f" simd {op.simd}" if op.simd else ""
                name = _LOOP_NAMES.get(type(op), "lanes")
                return f"{name} {self.text(op.indices)} in {self.text(op.extents)}{simd}"
            case RowLoop():
                return f"rows {self.text(op.indices)} in {self.text(op.extents)}"
            case GroupBarrier():
                return "barrier"
        return super().heading(op)


class _SchedulePrinter(_GridPrinter):
    def __init__(self, schedule: Schedule) -> None:
        super().__init__()
        self._schedule = schedule
        self._layout: GridLayout | None = None

    def heading(self, op: Op) -> str:
        text = super().heading(op) + " polled" * (op in self._schedule.polled)
        if isinstance(op, Grid):
            self._layout = self._schedule.layouts[op]
            return f"{text} as {self.text(self._layout.workers)}"
        if self._layout and isinstance(op, RowLoop):
            return f"{text} as {self.text(self._layout.rows[op])}"
        if self._layout and isinstance(op, LaneLoop):
            view = self._layout.views.get(op) if isinstance(op, TileMove) else None
            return f"{text} as {self.text(view or self._layout.loops[op])}"
        if self._layout and isinstance(op, For) and op.index in self._layout.pipelines:
            return f"{text} fills {self.text(self._layout.pipelines[op.index].tiles)} ahead"
        if self._layout and isinstance(op, Allocate) and op.buffer in self._layout.tiles:
            return f"{text} as {self.text(self._layout.tiles[op.buffer])}"
        return text

    def text(self, item: object) -> str:
        if isinstance(item, LinearLayout):
            return f"[registers {_bases(item.registers)}, threads {_bases(item.threads)}]"
        return super().heading(item) if isinstance(item, Load) else super().text(item)


def _bases(bases: tuple[Basis, ...]) -> str:
    """Each bit's move, as `r` for rows or `c` for columns, and how many."""
    return " ".join(f"{'rc'[basis.axis]}{basis.stride}" for basis in bases) or "-"
