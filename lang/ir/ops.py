"""The operations of tensor IR.

A block is a sequence of operations. A value is defined once, and is visible in the rest of its
block and in the blocks nested there; data leaves a block only through cells and buffers. There
are no jumps: `break`, `continue` and `return` have become conditions.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from fractions import Fraction
from functools import cache
from typing import ClassVar, Literal, NamedTuple

from klc.lang.advice import Advice
from klc.lang.elements import Elem, Number
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import Buffer, Cell, Dimension, Lazy, Value
from klc.lang.source import Span


class Opcode(Enum):
    """Total, pure scalar operations, with the meaning that the language gives them.

    Operands share one type, which is 32 or 64 bits wide, or `bool` for the bitwise operations,
    `EQ` and `NE`. Narrower types meet only `SELECT`, `CAST` and `BITCAST`; and in a GPU's lane
    IR, 16-bit floats meet `MIN` and `MAX`.
    """

    ADD = "add"
    SUB = "sub"
    MUL = "mul"
    NEG = "neg"
    ABS = "abs"
    MIN = "min"
    MAX = "max"
    # Floats only.
    DIV = "div"
    FMA = "fma"
    SQRT = "sqrt"
    FLOOR = "floor"
    CEIL = "ceil"
    TRUNC = "trunc"
    ROUND = "round"
    COPYSIGN = "copysign"
    # Integers only.
    FLOORDIV = "floordiv"
    MOD = "mod"
    SHL = "shl"
    SHR = "shr"
    POPCOUNT = "popcount"
    CLZ = "clz"
    CTZ = "ctz"
    # Integers and `bool`.
    AND = "and"
    OR = "or"
    XOR = "xor"
    NOT = "not"
    # These give `bool`.
    EQ = "eq"
    NE = "ne"
    LT = "lt"
    LE = "le"
    IN_RANGE = "in_range"
    """`0 <= a < b` on `i64`. The scheduler expects it to hold, and makes that case fast."""
    SELECT = "select"
    CAST = "cast"
    BITCAST = "bitcast"
    # Only in the checker, whose last step takes complex numbers apart.
    COMPLEX = "complex"
    REAL = "real"
    IMAG = "imag"
    # A GPU's approximate `f32` instructions.
    APPROX_EXP2 = "approx_exp2"
    APPROX_LOG2 = "approx_log2"
    APPROX_SIN = "approx_sin"
    APPROX_COS = "approx_cos"
    APPROX_TANH = "approx_tanh"
    APPROX_RCP = "approx_rcp"
    APPROX_RSQRT = "approx_rsqrt"

    __hash__ = object.__hash__


COMPARISONS = frozenset({Opcode.EQ, Opcode.NE, Opcode.LT, Opcode.LE, Opcode.IN_RANGE})


@dataclass(frozen=True)
class Effect:
    """What an operation does besides giving its results, apart from what is nested in it.

    The first three concern the cells and tensors in its fields, or in lane IR its address.
    """

    declares: bool = False
    reads: bool = False
    writes: bool = False
    is_atomic: bool = False
    """Other workers take part, so that even a read may not be dropped, repeated or moved."""
    stops: bool = False
    """It may end the worker."""
    communicates: bool = False
    """It acts outside the program's variables: on output, other workers, or the machine."""


PURE = Effect()


class Op:
    """The base of all operations, lane IR's included. One that defines a value has `result`."""

    effect: ClassVar[Effect]
    """It has no default, so that a new operation cannot pass for pure."""
    nested: ClassVar[tuple[str, ...]] = ()
    """The fields that hold blocks."""

    def __init_subclass__(cls) -> None:
        if not hasattr(cls, "effect"):
            raise TypeError(f"the operation {cls.__name__} does not declare its `effect`")


Block = tuple[Op, ...]
Index = tuple[Poly, ...]


@dataclass(frozen=True)
class QualifiedName:
    """Which declared function or kernel is meant, among all the files of a program."""

    module: str
    name: str
    path: str | None = None
    """Of the module's file. None for the standard library."""


# Scalars


@dataclass(frozen=True, eq=False)
class Compute(Op):
    """`result = opcode(args)`. In lane IR, a scalar beside a vector stands for every lane."""

    result: Value
    opcode: Opcode
    args: tuple[Value, ...]
    fast: bool = False
    """Under `@fast`."""

    effect = PURE


@dataclass(frozen=True, eq=False)
class Declare(Op):
    """Makes a cell, which lasts to the end of the block."""

    cell: Cell
    initial: Value

    effect = Effect(declares=True)


@dataclass(frozen=True, eq=False)
class Get(Op):
    result: Value
    cell: Cell
    span: Span | None = None

    effect = Effect(reads=True)


@dataclass(frozen=True, eq=False)
class Set(Op):
    cell: Cell
    value: Value
    span: Span | None = None

    effect = Effect(writes=True)


class Derivative(NamedTuple):
    """A function's partial derivatives: one for each parameter, in that parameter's wide type."""

    parameters: tuple[Value, ...]
    body: Block
    partials: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class Function:
    """A declared function of scalars, for one choice of types and of `@fast`.

    `body` sees only `parameters` and constant tables, and has no effect outside itself.
    """

    name: QualifiedName
    parameters: tuple[Value, ...]
    body: Block
    result: Value
    derivative: Callable[[], Derivative] | None = None
    """Elaborates its `@derivative`, if it has one."""


@dataclass(frozen=True, eq=False)
class Call(Op):
    """`result = function(args)`."""

    result: Value
    function: Function
    args: tuple[Value, ...]
    span: Span

    effect = PURE


# Tensors

CacheHint = Literal["streaming", "keep", "global", "ahead"]
"""The last is the scheduler's: what follows in memory will soon be read too."""


@dataclass(frozen=True)
class Bounds:
    """`index` must lie inside `shape`, the shape of the tensor or view that users call `name`."""

    name: str
    index: Index
    shape: Index


@dataclass(frozen=True)
class Access:
    """How an element is reached: from where in the source, with which checks and modes."""

    span: Span
    bounds: tuple[Bounds, ...] = ()
    """Checked in order if the access is needed. With none, it is known to be in range."""
    unordered: bool = False
    cache: CacheHint | None = None
    unchecked: bool = False
    """Only the user vouches that it is in range, and only if it is needed."""


@dataclass(frozen=True, eq=False)
class Allocate(Op):
    """Storage that lasts to the end of the block. Each element is written before it is read."""

    buffer: Buffer

    effect = Effect(declares=True)


@dataclass(frozen=True, eq=False)
class Clear(Op):
    """Zeros throughout, as a result starts. Dropped where nothing can see them."""

    buffer: Buffer

    effect = Effect(writes=True)


@dataclass(frozen=True, eq=False)
class Load(Op):
    result: Value
    buffer: Buffer
    index: Index
    access: Access

    effect = Effect(reads=True)


@dataclass(frozen=True, eq=False)
class Store(Op):
    buffer: Buffer
    index: Index
    value: Value
    access: Access

    effect = Effect(writes=True)


AtomicKind = Literal["add", "and", "or", "xor", "min", "max", "swap", "cas", "load", "store"]


@cache
def atomic_effect(kind: AtomicKind) -> Effect:
    return Effect(reads=True, writes=kind != "load", is_atomic=True)


@dataclass(frozen=True, eq=False)
class Atomic(Op):
    """A relaxed atomic operation. `result` is the old value, but for `store`.

    `cas` takes (expected, desired).
    """

    result: Value
    kind: AtomicKind
    buffer: Buffer
    index: Index
    args: tuple[Value, ...]
    access: Access

    @property
    def effect(self) -> Effect:  # type: ignore[override]
        return atomic_effect(self.kind)


@dataclass(frozen=True, eq=False)
class Generate(Op):
    """Defines `tensor[indices]` as `value`, as if every element were computed here and now."""

    tensor: Lazy
    indices: tuple[Value, ...]
    body: Block
    value: Value
    span: Span
    label: str = ""

    effect = Effect(declares=True)
    nested = ("body",)


@dataclass(frozen=True, eq=False)
class Element(Op):
    """`result = tensor[index]`, of a lazy tensor."""

    result: Value
    tensor: Lazy
    index: Index
    access: Access

    effect = Effect(reads=True)


GenericValue = Elem | Number | Fraction | QualifiedName


class GradientLayout(NamedTuple):
    """Positions among a kernel's results and parameters, in its gradient's order."""

    seeds: tuple[int, ...]
    """The results whose adjoints it takes."""
    takes: tuple[int, ...]
    """The results that it takes themselves."""
    gives: tuple[int, ...]
    """The parameters whose adjoints it gives."""


@dataclass(frozen=True, eq=False)
class KernelCall(Op):
    """Says that `results` hold what a kernel gives for `args`. Its inlined body precedes this.

    It counts as writing to each result what is there already. So every later use of a float
    result depends on it, while the proofs see the body as if there were no call.
    """

    callee: QualifiedName
    generics: tuple[GenericValue, ...]
    """These, the arguments and the results are in the order of the callee's header."""
    args: tuple[Value | Lazy, ...]
    """Of the parameters' own types and shapes, with `*B` as one axis."""
    results: tuple[Buffer | Cell, ...]
    span: Span
    dimensions: tuple[tuple[str, Poly], ...] = ()
    gradient: Callable[[], tuple[KernelIR, GradientLayout]] | None = None
    """Elaborates the callee's `@gradient`, if it has one."""

    effect = Effect(reads=True, writes=True)


# Control


@dataclass(frozen=True, eq=False)
class If(Op):
    condition: Value
    then: Block
    otherwise: Block = ()
    span: Span | None = None
    """Of the condition, here and in the loops."""
    expected: bool | None = None
    """The usual value of the condition, if known: the other side may be slower."""

    effect = PURE
    nested = ("then", "otherwise")


@dataclass(frozen=True, eq=False)
class For(Op):
    """Runs `body` for each `i64` index from 0 below `count`, in order."""

    index: Value
    count: Value
    body: Block
    running: Cell | None = None
    """A `bool` that is read before each iteration: false ends the loop."""
    span: Span | None = None

    effect = Effect(reads=True)
    nested = ("body",)


@dataclass(frozen=True, eq=False)
class While(Op):
    """Runs `head`, then `body` and again if `condition` holds. `body` sees `head`'s values."""

    head: Block
    condition: Value
    body: Block
    span: Span | None = None

    effect = PURE
    nested = ("head", "body")


Construct = Literal["elementwise", "parallel", "sweep"]


@dataclass(frozen=True, eq=False)
class Forall(Op):
    """Runs `body` for each index inside `extents`, in any order, with at least one axis.

    Who runs it is the scheduler's choice, so one operation serves all three scopes.
    """

    indices: tuple[Value, ...]
    extents: Index
    body: Block
    span: Span
    construct: Construct | None = None
    """What the user wrote. None for a tensor statement, which cannot race with itself."""
    simd: int | None = None
    label: str = ""
    """From `@trace`."""

    effect = PURE
    nested = ("body",)


# Combining across iterations


class Extremum(Enum):
    ARGMIN = "argmin"
    ARGMAX = "argmax"


@dataclass(frozen=True, eq=False)
class Operator:
    """An associative function of two tuples. `body` is pure and sees only `left` and `right`."""

    kind: Opcode | Extremum | QualifiedName
    """Which function it is. Two operators of one kind and type compute the same."""
    left: tuple[Value, ...]
    right: tuple[Value, ...]
    body: Block
    results: tuple[Value, ...]
    identity: tuple[Value, ...]
    commutative: bool
    merge: Operator | None = None
    """If set, `right` must be one later term, and this other operator joins partial results."""

    @property
    def name(self) -> str:
        """What people call it."""
        return self.kind.name if isinstance(self.kind, QualifiedName) else self.kind.value

    @property
    def parameters(self) -> tuple[Value, ...]:
        return self.left + self.right

    @property
    def elems(self) -> tuple[Elem, ...]:
        return tuple(value.elem for value in self.identity)


@dataclass(frozen=True, eq=False)
class Accumulate(Op):
    """`cells = operator(cells, values)`, regrouped at will across the enclosing `Forall`s.

    One that does not commute stands directly in the body of a `Forall` with one axis, and
    keeps that axis's order.
    """

    operator: Operator
    cells: tuple[Cell, ...]
    values: tuple[Value, ...]
    span: Span
    factors: tuple[Value, Value] | None = None
    """In the loop of `a @ b`, the elements of `a` and of `b`, each in its own tensor's type.

    The one value is their product, once both are converted to the operator's type.
    """

    effect = Effect(reads=True, writes=True)


@dataclass(frozen=True, eq=False)
class AccumulateAt(Op):
    """`buffer[index] = operator(buffer[index], value)`: a reduction into a whole tensor.

    `index` is exactly the indices of the nearest `Forall`, and the reduction runs across the
    ones around that. It works in the operator's type, and rounds to the buffer's once.
    """

    operator: Operator
    buffer: Buffer
    index: Index
    value: Value
    access: Access

    effect = Effect(reads=True, writes=True)


Accessor = Load | Store | Atomic | AccumulateAt
"""The operations on one element of a buffer."""


@dataclass(frozen=True, eq=False)
class Prefix(Op):
    """A scan: `results` combine `values` over the iterations so far.

    It stands directly in the body of a `Forall` with one axis, at most once, and nothing
    before it there has an effect.
    """

    results: tuple[Value, ...]
    operator: Operator
    values: tuple[Value, ...]
    exclusive: bool
    span: Span
    seed: tuple[Value, ...] = ()
    """What precedes the first iteration, if not the identity. Defined outside the loop."""

    effect = PURE


PlaneKind = Literal[
    "lane", "ballot", "all", "any",
    "broadcast", "shuffle", "shuffle_xor", "shuffle_up", "shuffle_down",
    "sum", "prod", "min", "max",
    "inclusive_sum", "exclusive_sum", "inclusive_prod", "exclusive_prod",
]  # fmt: skip

PLANE = 32


@dataclass(frozen=True, eq=False)
class Plane(Op):
    """`plane_KIND(args)` in the nearest `elementwise`. Lanes are `i64`, and values are wide.

    It synchronises its plane, so it counts as an effect and never crosses control flow.
    """

    result: Value
    kind: PlaneKind
    args: tuple[Value, ...]
    span: Span

    effect = Effect(communicates=True)


# Effects


@dataclass(frozen=True, eq=False)
class Check(Op):
    """If `condition` is false, the call fails and this worker goes no further."""

    condition: Value
    message: str
    """A `str.format` template with a `{}` for each of `values`, which are `i64`."""
    values: tuple[Value, ...]
    span: Span

    effect = Effect(stops=True)


@dataclass(frozen=True, eq=False)
class Assume(Op):
    """`condition` holds: the caller checked it."""

    condition: Value

    effect = PURE


@dataclass(frozen=True, eq=False)
class Print(Op):
    """Writes the parts with nothing between or after them. Values are wide, or `bool`."""

    parts: tuple[str | Value, ...]

    effect = Effect(communicates=True)


@dataclass(frozen=True, eq=False)
class KernelIR:
    """A kernel or a test, for one choice of generics."""

    name: str
    dimensions: tuple[Dimension, ...]
    parameters: tuple[Buffer | Value, ...]
    """Named as in the signature. A scalar has its declared type, which may be narrow."""
    results: tuple[Buffer, ...]
    body: Block
    span: Span
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Results that were merged into the parameters whose memory they share."""
    advice: tuple[Advice, ...] = ()
    """From `@schedule`, in the order written."""
