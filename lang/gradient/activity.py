"""Finds what is *active*: it varies with the inputs, and the outputs vary with it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from klc.lang.elements import Elem
from klc.lang.ir import ops
from klc.lang.ir.ops import PURE, Block, Op, Opcode
from klc.lang.ir.traverse import definitions, find, state, walk
from klc.lang.ir.values import Buffer, Cell, Lazy, Value

Carrier = Value | Cell | Buffer | Lazy

_STEPWISE = Opcode.FLOOR, Opcode.CEIL, Opcode.TRUNC, Opcode.ROUND


@dataclass(frozen=True, eq=False)
class Surrogate(Op):
    """`result` is `value`, and its gradient is that of `proxy`, which is never computed."""

    result: Value
    value: Value
    proxy: Value

    effect = PURE


class Activity:
    """Blind to the order of operations. An integer is active only if it holds a float's bits."""

    def __init__(self, block: Block, inputs: Iterable[Carrier], outputs: Iterable[Carrier]) -> None:
        calls = [op for op in find(block, ops.KernelCall) if op.gradient]
        self._sealed = {result for op in calls for result in op.results}
        """The results of kernels with a gradient of their own, which replaces their bodies'."""
        self._inputs, self._outputs = list(inputs), list(outputs)
        self._sources: dict[Carrier, list[Carrier]] = defaultdict(list)
        for op in walk(block):
            for target, sources in flows(op):
                if target not in self._sealed or isinstance(op, ops.KernelCall):
                    self._sources[target] += sources
        self._active = self._connected()
        # A rule is elaborated when it is first asked for, so only those that matter are.
        for call in find(block, ops.Call):
            if call.result in self._active and (rule := call.function.derivative):
                pairs = zip(call.args, rule().partials, strict=True)
                self._sources[call.result] = [arg for arg, by in pairs if by.constant != 0]
        self._active = self._connected()

    def __contains__(self, carrier: object) -> bool:
        return carrier in self._active

    def has_adjoint(self, target: object) -> bool:
        """Whether the writes to a cell or a buffer are to be reversed."""
        return target in self and target not in self._sealed

    def involves(self, op: Op) -> bool:
        """Whether `op`, or one nested in it, defines or changes anything active."""
        return any(
            made in self._active
            for each in walk((op,))
            for made in (
                *definitions(each),
                *(state(each) if each.effect.writes or each.effect.declares else ()),
            )
        )

    def _connected(self) -> set[Carrier]:
        targets: dict[Carrier, list[Carrier]] = defaultdict(list)
        for target, sources in self._sources.items():
            for source in sources:
                targets[source].append(target)
        return _reached(self._inputs, targets) & _reached(self._outputs, self._sources)


def _reached(starts: list[Carrier], edges: dict[Carrier, list[Carrier]]) -> set[Carrier]:
    found: set[Carrier] = set()
    pending = list(starts)
    while pending:
        if (carrier := pending.pop()) not in found:
            found.add(carrier)
            pending += edges.get(carrier, ())
    return found


def smooth_operands(op: ops.Compute) -> range:
    """The positions of the operands that the result follows by more than steps."""
    truncates = op.opcode is Opcode.CAST and op.args[0].elem.is_float and op.result.elem.is_int
    if truncates or op.result.elem is Elem.BOOL or op.opcode in _STEPWISE:
        return range(0)
    if op.opcode is Opcode.SELECT:
        return range(1, 3)
    return range(1 if op.opcode is Opcode.COPYSIGN else len(op.args))


def flows(op: Op) -> Iterator[tuple[Carrier, Iterable[Carrier]]]:
    """Each thing that `op` gives a value, with what that value is made from."""
    match op:
        case ops.Compute():
            yield op.result, (op.args[at] for at in smooth_operands(op))
        case ops.Call():
            yield op.result, op.args
        case ops.Plane():
            yield op.result, op.args[:1]
        case (
            ops.Declare(cell=target, initial=source)
            | ops.Set(cell=target, value=source)
            | ops.Get(result=target, cell=source)
            | ops.Load(result=target, buffer=source)
            | ops.Store(buffer=target, value=source)
            | ops.AccumulateAt(buffer=target, value=source)
            | ops.Generate(tensor=target, value=source)
            | ops.Element(result=target, tensor=source)
            | Surrogate(result=target, proxy=source)
        ):
            yield target, (source,)
        case ops.Atomic():
            yield op.buffer, op.args
            yield op.result, (op.buffer,)
        case ops.Accumulate():
            yield from ((cell, op.values + op.cells) for cell in op.cells if cell.elem.is_float)
        case ops.Prefix():
            yield from ((result, op.values) for result in op.results if result.elem.is_float)
        case ops.KernelCall() if op.gradient:
            yield from ((result, op.args) for result in op.results if result.elem.is_float)
