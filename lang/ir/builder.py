"""The one way that IR gets made.

The builder folds constants, numbers equal values alike, forwards cells, and keeps `facts` true
of the place being written. Any pass that rebuilds a block therefore also simplifies it.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from klc.lang.elements import Elem
from klc.lang.ir import complex_arithmetic, folding
from klc.lang.ir.facts import Facts
from klc.lang.ir.ops import (
    COMPARISONS,
    Access,
    Accumulate,
    Assume,
    Block,
    Call,
    Check,
    Compute,
    Construct,
    Declare,
    Element,
    For,
    Forall,
    Function,
    Get,
    If,
    Index,
    KernelCall,
    Load,
    Op,
    Opcode,
    Set,
    While,
)
from klc.lang.ir.poly import Atom, Poly, flatten
from klc.lang.ir.values import FALSE, TRUE, Buffer, Cell, Lazy, Role, Value, constant
from klc.lang.source import Span

T = TypeVar("T")


class _EveryCell:
    def __contains__(self, cell: object) -> bool:
        return True


EVERY_CELL: Container[Cell] = _EveryCell()


@dataclass
class _OpenBlock:
    """A block that is being written."""

    clobbers: Container[Cell]
    ops: list[Op] = field(default_factory=list)
    remembered: list[Hashable] = field(default_factory=list)
    contents: dict[Cell, Value | None] = field(default_factory=dict)
    """What each cell holds now; None where that is unknown."""
    assigned: set[Cell] = field(default_factory=set)


@dataclass(frozen=True)
class Bookmark:
    """A place in a block that is still being written."""

    block: list[Op]
    position: int


class Builder:
    """Writes IR at a current place, simplifying as it goes."""

    def __init__(self, fast: bool = False) -> None:
        self.facts = Facts()
        self._fast = fast
        self._frames = [_OpenBlock(())]
        self._memory: dict[Hashable, Any] = {}

    @property
    def ops(self) -> list[Op]:
        """The block being written."""
        return self._frames[-1].ops

    @property
    def fast(self) -> bool:
        """Whether new float operations are under `@fast`."""
        return self._fast

    @contextmanager
    def fast_math(self, is_on: bool = True) -> Iterator[None]:
        """Sets `fast` for what is written inside."""
        outer, self._fast = self._fast, is_on
        try:
            yield
        finally:
            self._fast = outer

    def emit(self, op: Op) -> None:
        """Appends `op` as it is, unless it does nothing, and learns from it."""
        match op:
            case Check() | Assume():
                if op.condition is TRUE:
                    return
                self.learn(op.condition, True)
            case Declare():
                self._hold(op.cell, op.initial)
            case Set():
                self._hold(op.cell, op.value)
            case Accumulate():
                for cell in op.cells:
                    self._hold(cell, None)
            case KernelCall():
                for result in op.results:
                    if isinstance(result, Cell) and result.elem.is_float:
                        self._hold(result, None)
            case If(then=(), otherwise=()) | For(body=()) | Forall(body=()):
                return
        self.ops.append(op)

    def remember(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave for `key` in this block or one around it; else calls it now."""
        if key not in self._memory:
            made = make()
            if key not in self._memory:
                self._frames[-1].remembered.append(key)
            self._memory[key] = made
        found: T = self._memory[key]
        return found

    def learn(self, condition: Value, truth: bool) -> None:
        """Notes that `condition` equals `truth` for the rest of this block."""
        self.facts.assume(condition, truth)
        self.remember(("truth", condition), lambda: TRUE if truth else FALSE)

    def decided(self, condition: Value) -> Value:
        """`TRUE` or `FALSE` if this place settles `condition`; else `condition`."""
        found: Value = self._memory.get(("truth", condition), condition)
        return found

    # Values

    def compute(
        self, opcode: Opcode, *args: Value, elem: Elem | None = None, fast: bool | None = None
    ) -> Value:
        """The value of `opcode` on `args`.

        `elem` is the type that a cast gives; the other opcodes imply theirs. `fast` overrides
        the builder's own.
        """
        elem = elem or (Elem.BOOL if opcode in COMPARISONS else args[-1].elem)
        is_complex = elem.is_complex or args[0].elem.is_complex
        if is_complex and opcode not in complex_arithmetic.STRUCTURAL:
            return complex_arithmetic.by_parts(partial(self.compute, fast=fast), opcode, args, elem)
        if (folded := folding.fold(opcode, args, elem, self.facts)) is not None:
            return folded
        if opcode is Opcode.SELECT and (logic := folding.as_logic(*args)):
            return self.compute(*logic)
        poly = folding.polynomial(opcode, args, self.facts) if elem is Elem.I64 else None
        lanes = max(arg.lanes for arg in args)
        # Where the vectors cancel, as in `(base + lane) - lane`, the result is a scalar.
        if poly is not None and (_as_value(poly) or (lanes > 1 and poly.lanes == 1)):
            return self.index(poly)
        fast = (self._fast if fast is None else fast) and elem.is_float

        def make() -> Value:
            result = Value(elem, lanes=lanes)
            result.definition = Compute(result, opcode, args, fast)
            result.poly = poly
            self.ops.append(result.definition)
            return result

        result = self.remember((opcode, args, elem, fast) if poly is None else poly, make)
        return self.decided(result) if elem is Elem.BOOL else result

    def call(self, function: Function, args: tuple[Value, ...], span: Span) -> Value:
        """The value of `function` on `args`."""

        def make() -> Value:
            result = Value(function.result.elem)
            self.ops.append(Call(result, function, args, span))
            return result

        return self.remember((function, args), make)

    def adopt(self, op: Compute) -> None:
        """Appends an existing operation, whose result then serves for equal ones."""
        self.ops.append(op)
        key = op.result.poly or (op.opcode, op.args, op.result.elem, op.fast)
        self.remember(key, lambda: op.result)

    def cast(self, value: Value, elem: Elem) -> Value:
        return self.compute(Opcode.CAST, value, elem=elem)

    def select(self, condition: Value, then: Value, otherwise: Value) -> Value:
        return self.compute(Opcode.SELECT, condition, then, otherwise)

    def all_of(self, *conditions: Value) -> Value:
        result = TRUE
        for condition in conditions:
            result = self.compute(Opcode.AND, result, condition)
        return result

    def index(self, item: Poly | int) -> Value:
        """The `i64` value of a polynomial."""
        poly = Poly.of(item)
        if (plain := _as_value(poly)) is not None:
            return plain
        if poly in self._memory:
            found: Value = self._memory[poly]
            return found
        total = constant(Elem.I64, 0)
        # Oldest terms first, so that what does not change in a loop can be hoisted as one.
        for monomial in sorted(poly.terms, key=lambda m: m[-1].age if m else float("inf")):
            term = constant(Elem.I64, poly.terms[monomial])
            for atom in monomial:
                term = self.compute(Opcode.MUL, term, self._atom(atom))
            total = self.compute(Opcode.ADD, total, term)
        return total

    def relate(self, opcode: Opcode, left: Poly | int, right: Poly | int) -> Value:
        """`opcode` on the values of two polynomials."""
        return self.compute(opcode, self.index(left), self.index(right))

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Value):
            return atom
        return self.relate(Opcode.FLOORDIV, atom.numerator, atom.denominator)

    # Cells

    def declare(self, initial: Value, name: str = "", lanes: int = 1) -> Cell:
        cell = Cell(initial.elem, name, max(lanes, initial.lanes))
        self.emit(Declare(cell, initial))
        return cell

    def get(self, cell: Cell, span: Span | None = None) -> Value:
        for frame in reversed(self._frames):
            if cell in frame.contents:
                if (held := frame.contents[cell]) is not None:
                    return held
                break
            if cell in frame.clobbers:
                break
        result = Value(cell.elem, cell.name, cell.lanes)
        self.ops.append(Get(result, cell, span))
        self._frames[-1].contents[cell] = result
        return result

    def set(self, cell: Cell, value: Value, span: Span | None = None) -> None:
        self.emit(Set(cell, value, span))

    def _hold(self, cell: Cell, value: Value | None) -> None:
        self._frames[-1].contents[cell] = value
        self._frames[-1].assigned.add(cell)

    # Tensors

    def load(self, source: Buffer | Lazy, index: Index, access: Access) -> Value:
        """One element of a buffer or of a lazy tensor."""

        def make() -> Value:
            result = Value(source.elem)
            if isinstance(source, Buffer):
                self.ops.append(Load(result, source, index, access))
            else:
                self.ops.append(Element(result, source, index, access))
            return result

        if isinstance(source, Buffer) and not source.is_read_only:
            return make()
        if isinstance(source, Buffer) and source.role is Role.TABLE:
            checked = [(index, source.shape), *((b.index, b.shape) for b in access.bounds)]
            at = flatten(index, source.shape).constant
            if at is not None and all(all(map(self.facts.in_range, *pair)) for pair in checked):
                return constant(source.elem, source.contents[at])
        return self.remember((source, index, access.bounds, access.cache), make)

    def is_inside(self, index: Sequence[Poly | None], shape: Index) -> Value:
        """Whether each subscript that is given lies within its axis."""
        pairs = ((at, extent) for at, extent in zip(index, shape, strict=True) if at is not None)
        return self.all_of(*(self.relate(Opcode.IN_RANGE, *pair) for pair in pairs))

    def check_bounds(self, access: Access) -> None:
        """Writes a `Check` for each of the bounds of `access` that is not proved."""
        for bounds in access.bounds:
            inside = self.is_inside(bounds.index, bounds.shape)
            holes = ", ".join(["{}"] * len(bounds.index))
            name = bounds.name.replace("{", "{{").replace("}", "}}")
            message = f"index [{holes}] is outside `{name}`, whose shape is [{holes}]"
            values = tuple(map(self.index, bounds.index + bounds.shape))
            self.emit(Check(inside, message, values, access.span))

    # Going back, for what is known only once later code has been seen

    def bookmark(self) -> Bookmark:
        return Bookmark(self.ops, len(self.ops))

    def written_since(self, mark: Bookmark) -> Block:
        assert mark.block is self.ops
        return tuple(self.ops[mark.position :])

    def rewrite_since(self, mark: Bookmark, block: Iterable[Op]) -> None:
        """Replaces what was written since `mark`.

        Nothing is unlearnt, so `block` must define the same values and leave the same in the
        cells that this builder declared.
        """
        assert mark.block is self.ops
        self.ops[mark.position :] = block

    def declare_at(self, mark: Bookmark, initial: Value, name: str = "") -> Cell:
        """A cell that starts as a constant at `mark`, in this block or one around it."""
        assert initial.constant is not None
        cell = Cell(initial.elem, name)
        mark.block.insert(mark.position, Declare(cell, initial))
        return cell

    def splice(self, block: Iterable[Op]) -> None:
        """Appends, as they are, operations that `block()` collected here or further out."""
        self.ops.extend(block)

    # Blocks

    @contextmanager
    def block(self, clobbers: Container[Cell] = ()) -> Iterator[list[Op]]:
        """Collects a nested block. For a loop's body, `clobbers` has the cells it may assign."""
        frame = _OpenBlock(clobbers)
        self._frames.append(frame)
        try:
            with self.facts.scope():
                yield frame.ops
        finally:
            self._frames.pop()
            for key in frame.remembered:
                del self._memory[key]
            for cell in frame.assigned:
                self._hold(cell, None)

    def branch(
        self,
        condition: Value,
        then: Callable[[], object],
        otherwise: Callable[[], object] = lambda: None,
        span: Span | None = None,
        expected: bool | None = None,
    ) -> None:
        """An `If`, or only the side that is taken when that is known."""
        condition = self.decided(condition)
        if condition.constant is not None:
            (then if condition.constant else otherwise)()
            return
        sides = []
        for truth, write in (True, then), (False, otherwise):
            with self.block() as ops:
                self.learn(condition, truth)
                write()
            sides.append(tuple(ops))
        self.emit(If(condition, sides[0], sides[1], span, expected))

    @contextmanager
    def loop(
        self,
        count: Poly | int,
        name: str = "",
        running: Cell | None = None,
        span: Span | None = None,
        clobbers: Container[Cell] = EVERY_CELL,
    ) -> Iterator[Value]:
        """A `For`. Gives its index."""
        limit = self.index(count)
        index = Value(Elem.I64, name)
        with self.block(clobbers) as body:
            self.facts.assume_index(Poly.of(index), Poly.of(count))
            yield index
        self.emit(For(index, limit, tuple(body), running, span))

    def repeat(
        self,
        head: Callable[[], Value],
        body: Callable[[], object] = lambda: None,
        span: Span | None = None,
        clobbers: Container[Cell] = EVERY_CELL,
    ) -> None:
        """A `While`. `head` writes the test and gives the condition."""
        with self.block(clobbers) as head_ops:
            condition = head()
            with self.block() as body_ops:
                self.learn(condition, True)
                body()
        self.emit(While(tuple(head_ops), condition, tuple(body_ops), span))

    def indices(self, extents: Index, names: Sequence[str] = ()) -> tuple[Value, ...]:
        """Fresh indices, known for the rest of this block to lie inside `extents`."""
        indices = tuple(Value(Elem.I64, name) for name in names or ["i"] * len(extents))
        for index, extent in zip(indices, extents, strict=True):
            self.facts.assume_index(Poly.of(index), extent)
        return indices

    @contextmanager
    def forall(
        self,
        extents: Index,
        span: Span,
        names: Sequence[str] = (),
        construct: Construct | None = None,
        simd: int | None = None,
        label: str = "",
        clobbers: Container[Cell] = EVERY_CELL,
    ) -> Iterator[tuple[Value, ...]]:
        """A `Forall`. Gives its indices. With no axes, the body is simply written in place."""
        if not extents:
            yield ()
            return
        with self.block(clobbers) as body:
            indices = self.indices(extents, names)
            yield indices
        self.emit(Forall(indices, extents, tuple(body), span, construct, simd, label))


def _as_value(poly: Poly) -> Value | None:
    """The value of a polynomial that takes no arithmetic."""
    if poly.constant is not None:
        return constant(Elem.I64, poly.constant)
    atom = poly.atom
    return atom if isinstance(atom, Value) else None
