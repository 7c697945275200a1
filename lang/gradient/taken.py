"""Finds the values that surely reach a result, whichever way the branches and choices go.

Any other may be a NaN that nothing takes, and its adjoint of 0 must not be multiplied by that.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from klc.lang.analysis.places import axes, is_bijection
from klc.lang.gradient.partials import SCALED
from klc.lang.ir import ops
from klc.lang.ir.ops import Block, Index, Opcode
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import find
from klc.lang.ir.values import Buffer, Cell, Lazy, Value

_Axes = Mapping[Value, Poly]

_CHOOSING = Opcode.SELECT, Opcode.MIN, Opcode.MAX, Opcode.ABS, Opcode.COPYSIGN


def surely_taken(block: Block, results: Iterable[Buffer]) -> set[Value | Cell]:
    """Each of `results` starts with one store, of zeros."""
    stores = Counter(op.buffer for op in find(block, ops.Store))
    final = {buffer for buffer in results if stores[buffer] <= 2}
    reassigned = {op.cell for op in find(block, ops.Set)}
    taken: set[Value | Cell] = set()
    reads: dict[Lazy, list[tuple[Index, _Axes]]] = defaultdict(list)

    def covers(index: Index, around: _Axes, outer: _Axes, shape: Index) -> bool:
        used = (i for i in around if i not in outer and any(each.mentions(i) for each in index))
        return is_bijection(index, {i: around[i] for i in used}, shape)

    def visit(block: Block, around: _Axes) -> None:
        for op in reversed(block):
            match op:
                case ops.Store() if op.buffer in final:
                    taken.add(op.value)
                case ops.Compute() if op.result in taken and op.opcode not in _CHOOSING:
                    taken.update(op.args)
                case ops.Call() if op.result in taken and op.function.name != SCALED:
                    taken.update(op.args)
                case ops.Get() if op.result in taken and op.cell not in reassigned:
                    taken.add(op.cell)
                case ops.Accumulate() if op.cells[0] in taken and op.operator.kind is Opcode.ADD:
                    taken.update(op.values)
                case ops.Element() if op.result in taken:
                    reads[op.tensor].append((op.index, around))
                case ops.Generate(tensor=tensor):
                    if any(covers(*read, around, tensor.shape) for read in reads[tensor]):
                        taken.add(op.value)
                        visit(op.body, {**around, **axes(op)})
                case ops.Forall():
                    visit(op.body, {**around, **axes(op)})

    visit(block, {})
    return taken
