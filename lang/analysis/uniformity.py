"""Which values may differ between lanes that run a block in step.

Differences flow along a graph: from operands to results, from stored values to what holds them,
and from a branch or a loop to whatever outlives it and is assigned inside it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from klc.lang.diagnostics import Diagnostic, Label
from klc.lang.ir.ops import (
    Accumulate,
    AccumulateAt,
    Allocate,
    Atomic,
    Block,
    Declare,
    Element,
    For,
    Forall,
    Generate,
    Get,
    If,
    Load,
    Op,
    Plane,
    Set,
    Store,
    While,
)
from klc.lang.ir.traverse import blocks, contains, definitions, find, operands
from klc.lang.ir.values import Buffer, Cell, Lazy, Value
from klc.lang.source import Span

_Control = If | For | While | Forall | Generate
_Node = Value | Cell | Buffer | Lazy | Op
_SAME_ACROSS_A_PLANE = frozenset({"broadcast", "sum", "prod", "min", "max", "all", "any", "ballot"})


def varying(block: Block, seeds: Iterable[Value], cells: Iterable[Cell] = ()) -> set[Value | Cell]:
    """Everything that may differ between lanes, if `seeds` and `cells` do.

    So do the results of atomics and of plane operations, and loads from buffers that `block`
    allocates. A loop's index does not: lanes that have finished sit out the other iterations.
    """
    flow = _Flow(block)
    sources: list[_Node] = [*flow.racy, *flow.allocated, *(op.result for op, _ in flow.planes)]
    return {
        node for node in flow.reach([*seeds, *cells, *sources]) if isinstance(node, Value | Cell)
    }


def divergent_plane_operations(block: Block) -> list[Diagnostic]:
    """One error for each condition that lets some lanes of a plane skip a plane operation."""
    found: dict[Span, Diagnostic] = {}
    for loop in find(block, Forall):
        if loop.construct == "elementwise" and contains(loop.body, Plane):
            for error in _divergences(loop):
                found.setdefault(error.span, error)
    return list(found.values())


def _divergences(loop: Forall) -> Iterator[Diagnostic]:
    flow = _Flow(loop.body)
    own_lane = [op.result for op, _ in flow.planes if op.kind not in _SAME_ACROSS_A_PLANE]
    causes = flow.reach([loop.indices[-1], *flow.racy, *own_lane])
    for op, controls in flow.planes:
        if culprit := next((control for control in controls if control in causes), None):
            yield Diagnostic(
                "divergent-plane-op",
                f"some lanes of a plane could skip `plane_{op.kind}`",
                (
                    Label(_condition(culprit, causes) or op.span, "this differs between lanes"),
                    Label(op.span, "all 32 lanes must arrive here together"),
                ),
                "run it on every lane, with a neutral value where it does not apply, or make the "
                "condition the same for all with `plane_any` or `plane_all`",
            )


def _condition(control: Op, causes: dict[_Node, _Node | None]) -> Span | None:
    """The condition in the source that makes `control` diverge.

    A `break` or a `continue` has become a flag, so the blame goes to the branch that sets it.
    """
    node: _Node | None = control
    while node is not None:
        cause = causes[node]
        if isinstance(node, _Control) and node.span and not isinstance(cause, Cell):
            return node.span
        node = cause
    return control.span if isinstance(control, _Control) else None


class _Flow:
    def __init__(self, block: Block) -> None:
        self.racy: list[Value] = []
        """Results that depend on what other lanes did first."""
        self.allocated: list[Buffer] = []
        self.planes: list[tuple[Plane, tuple[Op, ...]]] = []
        """Each with the branches and loops around it."""
        self._edges: dict[_Node, list[_Node]] = defaultdict(list)
        self._depths: dict[Cell | Buffer, int] = {}
        self._visit(block, ())

    def reach(self, sources: Iterable[_Node]) -> dict[_Node, _Node | None]:
        """Whatever the sources reach, each with the node that it was first reached from."""
        causes: dict[_Node, _Node | None] = dict.fromkeys(sources)
        queue = list(causes)
        for node in queue:
            for successor in self._edges.get(node, ()):
                if successor not in causes:
                    causes[successor] = node
                    queue.append(successor)
        return causes

    def _connect(self, sources: Iterable[_Node], *targets: _Node) -> None:
        for source in sources:
            self._edges[source] += targets

    def _visit(self, block: Block, controls: tuple[Op, ...]) -> None:
        for op in block:
            inputs = operands(op)
            match op:
                case Declare():
                    self._depths[op.cell] = len(controls)
                    self._connect(inputs, op.cell)
                case Allocate():
                    self._depths[op.buffer] = len(controls)
                    self.allocated.append(op.buffer)
                case Set() | Accumulate():
                    for cell in op.cells if isinstance(op, Accumulate) else [op.cell]:
                        self._connect([*inputs, *controls[self._depths.get(cell, 0) :]], cell)
                    if isinstance(op, Accumulate):
                        self._connect(op.cells, *op.cells)
                case Store() | AccumulateAt() if op.buffer in self._depths:
                    self._connect([*inputs, *controls[self._depths[op.buffer] :]], op.buffer)
                case Atomic():
                    self.racy.append(op.result)
                case Get(cell=source) | Load(buffer=source) | Element(tensor=source):
                    self._connect([source, *inputs], op.result)
                    if isinstance(op, Load) and op.access.unordered:
                        self.racy.append(op.result)
                case Plane():
                    self.planes.append((op, controls))
                case Generate():
                    self._connect([op.value], op.tensor)
                    self._connect([v for extent in op.tensor.shape for v in extent.values()], op)
                case For(running=Cell() as running):
                    self._connect([running, *inputs], op)
                case If() | For() | While() | Forall():
                    self._connect(inputs, op)
                case _:
                    self._connect(inputs, *definitions(op))
            for inner in blocks(op):
                self._visit(inner, (*controls, op))
