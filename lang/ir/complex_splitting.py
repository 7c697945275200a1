"""Takes the complex numbers out of a checked kernel, so that no later stage knows of them.

A value, a cell or a lazy tensor becomes two real ones, and a buffer gains a last axis of extent 2.
This follows the checks of the language, which thus speak of whole elements.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeGuard

from klc.lang.analysis.effects import effects
from klc.lang.elements import Elem, real
from klc.lang.ir import operators as algebra
from klc.lang.ir import ops
from klc.lang.ir.ops import Block, Index, KernelIR, Op, Opcode, Operator, QualifiedName
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import assigned_cells, mentions, state, walk
from klc.lang.ir.values import Buffer, Cell, Lazy, Role, Value, constant

_PART_NAMES = "re", "im"
_SIDES = 0, 1
_Combining = ops.Accumulate | ops.AccumulateAt | ops.Prefix


def split_complex(kernel: KernelIR) -> KernelIR:
    """`kernel` in real numbers. A scalar parameter `z` becomes `z.re` and `z.im`."""
    header = *kernel.parameters, *kernel.results
    if not (any(each.elem.is_complex for each in header) or _has_complex(kernel.body)):
        return kernel
    splitter = _ComplexSplitter()
    parameters = tuple(part for each in kernel.parameters for part in splitter.parameter(each))
    results = tuple(map(splitter.buffer, kernel.results))
    return replace(splitter.kernel(kernel), parameters=parameters, results=results)


def with_complex_scalars_as_tensors(kernel: KernelIR) -> KernelIR:
    """Each complex scalar as a tensor of no axes, which splitting leaves in one piece."""
    tensors = {
        each: Buffer(each.name, each.elem, (), Role.INPUT, kernel.span)
        for each in kernel.parameters
        if isinstance(each, Value) and each.elem.is_complex
    }
    loads = (ops.Load(each, tensors[each], (), ops.Access(kernel.span)) for each in tensors)
    parameters = (tensors.get(p, p) if isinstance(p, Value) else p for p in kernel.parameters)
    return replace(kernel, parameters=tuple(parameters), body=(*loads, *kernel.body))


def split_inside(body: Block, results: Sequence[Value]) -> tuple[Block, tuple[Value, ...]]:
    """The same for the body of a function, whose parameters and results are real."""
    if not _has_complex(body):
        return body, tuple(results)
    splitter = _ComplexSplitter()
    copies = splitter.evaluate(body, tuple(results))
    return tuple(splitter.builder.ops), copies


def _has_complex(block: Block) -> bool:
    return any(map(_is_complex, walk(block)))


def _is_complex(op: Op) -> bool:
    """Whether `op` itself, apart from the blocks in it, has to do with a complex number."""
    if isinstance(op, ops.Compute):
        return op.result.elem.is_complex or op.args[0].elem.is_complex
    named: list[Value | Cell | Buffer | Lazy] = [*mentions(op), *state(op)]
    if any(each.elem.is_complex for each in named):
        return True
    return isinstance(op, _Combining) and _has_complex(op.operator.body)


def _is_complex_sum(op: Op) -> TypeGuard[ops.AccumulateAt]:
    return isinstance(op, ops.AccumulateAt) and op.buffer.elem.is_complex


def _with_sums_apart(loop: ops.Forall) -> Block:
    """`loop` leaves the terms of its complex sums in tiles, and a second loop adds them."""
    tiles: list[Op] = []
    body: list[Op] = []
    sums: list[Op] = []
    for op in loop.body:
        if not _is_complex_sum(op):
            body.append(op)
            continue
        term, access = Value(op.value.elem), ops.Access(op.access.span)
        tile = Buffer(op.buffer.name, term.elem, loop.extents, Role.LOCAL, op.buffer.span)
        tiles.append(ops.Allocate(tile))
        body.append(ops.Store(tile, op.index, op.value, access))
        sums += ops.Load(term, tile, op.index, access), replace(op, value=term)
    adding = ops.Forall(loop.indices, loop.extents, tuple(sums), loop.span, label=loop.label)
    return *tiles, replace(loop, body=tuple(body)), adding


def _number_parts(number: complex) -> tuple[float, float]:
    return number.real, number.imag


class _ComplexSplitter(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self._pairs: dict[Any, tuple[Any, ...]] = {}
        """The two parts of each complex value, cell and lazy tensor."""

    def parameter(self, whole: Buffer | Value) -> Sequence[Buffer | Value]:
        if isinstance(whole, Buffer):
            return [self.buffer(whole)]
        if whole.elem.is_complex:
            names = (f"{whole.name}.{part}" for part in _PART_NAMES)
            self._pairs[whole] = tuple(Value(real(whole.elem), name) for name in names)
        return self._flat([whole])

    def buffer(self, whole: Buffer) -> Buffer:
        if whole.elem.is_complex and whole not in self.replacements:
            self.replacements[whole] = replace(
                whole,
                elem=real(whole.elem),
                shape=(*whole.shape, Poly.of(2)),
                contents=tuple(part for each in whole.contents for part in _number_parts(each)),
                holds_parts=True,
            )
        return self.mapped(whole)

    def clobbers(self, body: Block) -> set[Cell]:
        cells = assigned_cells(body)
        return {part for cell in cells for part in self._pairs.get(cell) or [self.mapped(cell)]}

    def visit(self, op: Op) -> None:
        if isinstance(op, ops.Forall) and any(map(_is_complex_sum, op.body)):
            # The body will run once for each part, so it may do nothing but sum.
            if effects(tuple(each for each in op.body if not _is_complex_sum(each))).is_pure:
                self._loop_over_parts(op)
            else:
                self.inline(_with_sums_apart(op))
        elif not _is_complex(op):
            self.copy(op)
        elif isinstance(op, _Combining):
            self._combine(op)
        else:
            self._split(op)

    def _flat(self, wholes: Iterable[Any]) -> tuple[Any, ...]:
        """The copies of values or cells, with two for each complex one."""
        found: list[Any] = []
        for whole in wholes:
            if not whole.elem.is_complex:
                found.append(self.mapped(whole))
            elif isinstance(whole, Value) and whole.constant is not None:
                found += (constant(real(whole.elem), n) for n in _number_parts(whole.constant))
            else:
                found += self._pairs[whole]
        return tuple(found)

    def _fresh(self, wholes: Sequence[Value]) -> tuple[Value, ...]:
        """New values that stand for these from here on."""
        for whole in wholes:
            if whole.elem.is_complex:
                self._pairs[whole] = tuple(Value(real(whole.elem)) for _ in _SIDES)
            else:
                self.replacements[whole] = Value(whole.elem, whole.name)
        return self._flat(wholes)

    def _places(self, index: Index) -> list[Index]:
        return [(*self.mapped(index), Poly.of(side)) for side in _SIDES]

    def _split(self, op: Op) -> None:
        builder, mapped, pairs, flat = self.builder, self.mapped, self._pairs, self._flat
        match op:
            case ops.Compute(result, Opcode.COMPLEX, args):
                pairs[result] = mapped(args)
            case ops.Compute(result, opcode, args):
                re, im = flat(args)
                self.replacements[result] = re if opcode is Opcode.REAL else im
            case ops.Declare(cell, initial):
                pairs[cell] = tuple(builder.declare(part, cell.name) for part in flat([initial]))
            case ops.Get(result, cell, span):
                pairs[result] = tuple(builder.get(part, span) for part in pairs[cell])
            case ops.Set(cell, value, span):
                for part, new in zip(pairs[cell], flat([value]), strict=True):
                    builder.set(part, new, span)
            case ops.Allocate(whole):
                shape = *mapped(whole.shape), Poly.of(2)
                self.replacements[whole] = replace(whole, elem=real(whole.elem), shape=shape)
                builder.emit(ops.Allocate(mapped(whole)))
            case ops.Clear(whole):
                builder.emit(ops.Clear(self.buffer(whole)))
            case ops.Load(result, whole, index, access):
                source, access = self.buffer(whole), mapped(access)
                pairs[result] = tuple(
                    builder.load(source, at, access) for at in self._places(index)
                )
            case ops.Store(whole, index, value, access):
                for at, part in zip(self._places(index), flat([value]), strict=True):
                    builder.emit(ops.Store(self.buffer(whole), at, part, mapped(access)))
            case ops.Generate(tensor):
                pairs[tensor] = tuple(self._generate_part(op, side) for side in _SIDES)
            case ops.Element(result, tensor, index, access):
                where = mapped(index), mapped(access)
                pairs[result] = tuple(builder.load(part, *where) for part in pairs[tensor])
            case ops.Plane(result, _, (value, *lane)):
                for new, part in zip(self._fresh([result]), flat([value]), strict=True):
                    builder.emit(replace(op, result=new, args=(part, *flat(lane))))
            case ops.Print(parts):
                builder.emit(ops.Print(tuple(p for each in parts for p in self._printed(each))))
            case _:
                raise NotImplementedError(f"{type(op).__name__} takes no complex numbers")

    def _printed(self, part: str | Value) -> Sequence[str | Value]:
        if isinstance(part, str) or not part.elem.is_complex:
            return [self.mapped(part)]
        re, im = self._flat([part])
        return "complex(", re, ", ", im, ")"

    def _generate_part(self, op: ops.Generate, side: int) -> Lazy:
        """Each part gets its own copy of the body, in which the other's work is dead."""
        tensor = Lazy(op.tensor.name, real(op.tensor.elem), self.mapped(op.tensor.shape))
        with self.builder.block() as body:
            indices = self.builder.indices(tensor.shape, [index.name for index in op.indices])
            self.bind(op.indices, indices)
            self.inline(op.body)
            value = self._flat([op.value])[side]
        self.builder.emit(
            replace(op, tensor=tensor, indices=indices, body=tuple(body), value=value)
        )
        return tensor

    def _combine(self, op: _Combining) -> None:
        emit, flat, operator = self.builder.emit, self._flat, op.operator
        if isinstance(op, ops.Accumulate) and operator.kind is Opcode.ADD:
            for cell, value in zip(flat(op.cells), flat(op.values), strict=True):
                add = algebra.builtin(Opcode.ADD, cell.elem)
                emit(ops.Accumulate(add, (cell,), (value,), op.span))
        elif isinstance(op, ops.Accumulate):
            emit(ops.Accumulate(self._operator(operator), flat(op.cells), flat(op.values), op.span))
        elif isinstance(op, ops.Prefix):
            values, results = flat(op.values), self._fresh(op.results)
            emit(replace(op, results=results, operator=self._operator(operator), values=values))
        else:
            self.copy(replace(op, operator=self._operator(operator)))

    def _operator(self, operator: Operator) -> Operator:
        inner = _ComplexSplitter()
        left, right = inner._fresh(operator.left), inner._fresh(operator.right)
        inner.inline(operator.body)
        kind = operator.kind
        return Operator(
            QualifiedName("complex", kind.value) if isinstance(kind, Opcode) else kind,
            left,
            right,
            tuple(inner.builder.ops),
            inner._flat(operator.results),
            inner._flat(operator.identity),
            operator.commutative,
        )

    def _loop_over_parts(self, loop: ops.Forall) -> None:
        """A sum into a whole tensor, whose loop must have just the axes of that tensor."""
        builder = self.builder
        with self.like(loop, (*self.mapped(loop.extents), Poly.of(2))) as indices:
            self.bind(loop.indices, indices[:-1])
            is_real = builder.compute(Opcode.EQ, indices[-1], constant(Elem.I64, 0))
            for op in loop.body:
                if not isinstance(op, ops.AccumulateAt):
                    self.visit(op)
                    continue
                value = builder.select(is_real, *self._flat([op.value]))
                add, index = algebra.builtin(Opcode.ADD, value.elem), tuple(map(Poly.of, indices))
                builder.emit(ops.AccumulateAt(add, self.buffer(op.buffer), index, value, op.access))
