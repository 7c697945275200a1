"""Checks that tensor IR keeps the rules in `ops`, so that a faulty pass is caught at once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from klc.lang.elements import Elem
from klc.lang.ir import ops
from klc.lang.ir.ops import COMPARISONS, Block, KernelIR, Op, Opcode
from klc.lang.ir.printer import show_block
from klc.lang.ir.traverse import blocks, computes_only, definitions, operands, state
from klc.lang.ir.values import Buffer, Cell, Lazy, Role, Value

_Thing = Value | Cell | Buffer | Lazy


class InvalidIRError(Exception):
    """IR breaks a rule. The message gives the rule and the operation."""


def verify(kernel: KernelIR) -> None:
    """Raises `InvalidIRError` at the first operation that breaks a rule."""
    Verifier().kernel(kernel)


def require(condition: object, rule: str, op: Op) -> None:
    if not condition:
        raise InvalidIRError(f"{rule}: {show_block((op,)).splitlines()[0]}")


class Verifier:
    """Checks that all is defined once, before its use. Later forms of IR override `check`."""

    narrow_opcodes = frozenset({Opcode.CAST, Opcode.BITCAST, Opcode.SELECT})
    """Those that a type of under 32 bits may meet."""

    def __init__(self, given: Iterable[_Thing] = ()) -> None:
        self.visible: dict[_Thing, None] = dict.fromkeys(given)
        self._defined: set[_Thing] = set()
        self._verified: set[ops.Function | ops.Operator] = set()

    def kernel(self, kernel: KernelIR) -> None:
        self.visible |= dict.fromkeys([*kernel.dimensions, *kernel.parameters, *kernel.results])
        self.block(kernel.body, None)

    def check(self, op: Op, parent: Op | None) -> None:
        """The rules for one operation, which stands in a block of `parent`."""
        check_types(op)
        _check_place(op, parent)
        if isinstance(op, ops.Compute) and op.opcode not in self.narrow_opcodes:
            elem = op.args[0].elem
            require(elem.size >= 4 or elem is Elem.BOOL, "arithmetic on a narrow type", op)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        count = len(self.visible)
        yield
        while len(self.visible) > count:
            self.visible.popitem()

    def _define(self, things: Iterable[_Thing], op: Op) -> None:
        for thing in things:
            require(thing not in self._defined, "defined twice", op)
            self._defined.add(thing)
            self.visible[thing] = None

    def _use(self, things: Iterable[_Thing], op: Op) -> None:
        for thing in things:
            is_constant = (isinstance(thing, Value) and thing.constant is not None) or (
                isinstance(thing, Buffer) and thing.role is Role.TABLE
            )
            require(is_constant or thing in self.visible, f"{thing.name!r} is not visible", op)

    def _closed(self, code: ops.Function | ops.Operator, user: Op) -> None:
        """Checks that a function or an operator sees nothing of the places that use it."""
        if code in self._verified:
            return
        inner = Verifier()
        inner._verified, inner.narrow_opcodes = self._verified, self.narrow_opcodes
        self._verified.add(code)
        require(computes_only(code.body), "a function or operator does more than compute", user)
        inner._define(code.parameters, user)
        inner.block(code.body, None)
        inner._use([code.result] if isinstance(code, ops.Function) else code.results, user)

    def block(self, block: Block, parent: Op | None) -> None:
        for op in block:
            self.check(op, parent)
            if isinstance(op, ops.Call | ops.Accumulate | ops.AccumulateAt | ops.Prefix):
                self._closed(op.function if isinstance(op, ops.Call) else op.operator, op)
            match op:
                case ops.While():
                    with self._scope():
                        self.block(op.head, op)
                        self._use([op.condition], op)
                        self.block(op.body, op)
                case ops.Generate():
                    self._use((v for extent in op.tensor.shape for v in extent.values()), op)
                    with self._scope():
                        self._define(op.indices, op)
                        self.block(op.body, op)
                        self._use([op.value], op)
                    self._define([op.tensor], op)
                case ops.Declare(cell=own) | ops.Allocate(buffer=own):
                    self._use(operands(op), op)
                    self._define([own], op)
                case _:
                    self._use([*operands(op), *state(op)], op)
                    for inner in blocks(op):
                        with self._scope():
                            self._define(definitions(op), op)
                            self.block(inner, op)
                    if not blocks(op):
                        self._define(definitions(op), op)


def check_types(op: Op) -> None:
    def agree(*elems: object) -> None:
        require(len(set(elems)) == 1, "types differ", op)

    match op:
        case ops.Compute(opcode=Opcode.CAST):
            pass
        case ops.Compute(opcode=Opcode.BITCAST):
            agree(op.args[0].elem.size, op.result.elem.size)
        case ops.Compute(opcode=Opcode.SELECT):
            agree(op.args[0].elem, Elem.BOOL)
            agree(op.args[1].elem, op.args[2].elem, op.result.elem)
        case ops.Compute():
            elem = op.args[0].elem
            agree(*(arg.elem for arg in op.args))
            agree(op.result.elem, Elem.BOOL if op.opcode in COMPARISONS else elem)
        case ops.Call(function=function):
            agree(*(tuple(each.elem for each in side) for side in (op.args, function.parameters)))
            agree(op.result.elem, function.result.elem)
        case ops.Declare(initial=value) | ops.Set(value=value) | ops.Get(result=value):
            agree(op.cell.elem, value.elem)
        case (
            ops.Load(buffer=tensor, result=value)
            | ops.Store(buffer=tensor, value=value)
            | ops.Element(tensor=tensor, result=value)
        ):
            agree(tensor.elem, value.elem)
            require(len(op.index) == len(tensor.shape), "wrong number of subscripts", op)
        case ops.Generate():
            agree(op.tensor.elem, op.value.elem)
            require(len(op.indices) == len(op.tensor.shape), "wrong number of indices", op)
        case ops.If() | ops.While() | ops.Check() | ops.Assume():
            agree(op.condition.elem, Elem.BOOL)
        case ops.For():
            agree(op.index.elem, op.count.elem, Elem.I64)
        case ops.Forall():
            require(len(op.indices) == len(op.extents) > 0, "wrong number of indices", op)
        case ops.Accumulate(cells=targets) | ops.Prefix(results=targets):
            groups = targets, op.values
            agree(op.operator.elems, *(tuple(each.elem for each in group) for group in groups))
    if isinstance(op, ops.Accumulate) and op.factors:
        is_sum = op.operator.kind in (Opcode.ADD, Opcode.OR)
        require(is_sum and len(op.values) == 1, "a product that is no sum", op)
    for target in state(op) if op.effect.writes else ():
        is_read_only = isinstance(target, Buffer) and target.is_read_only
        require(not is_read_only, "a write to a read-only buffer", op)


def _check_place(op: Op, parent: Op | None) -> None:
    if isinstance(op, ops.Prefix) or (
        isinstance(op, ops.Accumulate) and not op.operator.commutative
    ):
        has_one_axis = isinstance(parent, ops.Forall) and len(parent.indices) == 1
        require(has_one_axis, "an ordered operation outside a loop with one axis", op)
