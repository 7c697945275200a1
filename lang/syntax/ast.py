"""The syntax tree: what the source says, before anything is known of what it means.

Nodes are immutable, and compare and hash by identity. Parentheses leave no node. Text that did
not parse leaves an `Invalid`, whose error has been reported already.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, TypeVar, dataclass_transform

from klc.lang.source import Span

if TYPE_CHECKING:
    from fractions import Fraction

_Class = TypeVar("_Class", bound=type)

UnaryOperator = Literal["-", "+", "~", "not"]
BinaryOperator = Literal["+", "-", "*", "/", "//", "%", "**", "@", "&", "|", "^", "<<", ">>"]
Comparison = Literal["<", "<=", ">", ">=", "==", "!="]


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def _node(cls: _Class) -> _Class:
    # Each generated method is compiled at import, which every cold start pays for.
    dataclass(frozen=True, eq=False, repr=False)(cls)
    return cls


@_node
class Node:
    """Any node. `span` is given by name and takes no part in positional `match` patterns."""

    span: Span = field(kw_only=True)

    def parts(self) -> dict[str, object]:
        """The fields other than the span, in order."""
        return {name: value for name, value in vars(self).items() if name != "span"}

    def children(self) -> Iterator[Node]:
        """The nodes directly below this one."""
        for part in self.parts().values():
            for item in part if isinstance(part, tuple) else (part,):
                if isinstance(item, Node):
                    yield item

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.parts().values()))})"


def are_alike(first: object, second: object) -> bool:
    """Whether two trees, or two fields of nodes, are the same but for their spans."""
    if isinstance(first, Node) and isinstance(second, Node) and type(first) is type(second):
        first, second = tuple(first.parts().values()), tuple(second.parts().values())
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(are_alike, first, second))
    return first == second


def walk(root: Node) -> Iterator[Node]:
    """`root` and every node below it, parents first."""
    pending = [root]
    while pending:
        node = pending.pop()
        yield node
        pending.extend(reversed(list(node.children())))


@_node
class Invalid(Node):
    """An expression, type, statement or declaration that did not parse. Say no more of it."""

    binds: tuple[Name, ...] = ()
    """What it was meant to declare. Uses of these names are not errors."""
    mentions: tuple[str, ...] = ()
    """Every name in its text, each of which it may have read or written."""


# Expressions


@_node
class Name(Node):
    """An identifier, where it is used or where it is bound."""

    name: str


@_node
class Int(Node):
    """`12`, `0xFF`. Never negative: `-1` is a `Unary`."""

    value: int


@_node
class Float(Node):
    """`1.5`, `1e-6`, `0x1.8p3`, exactly."""

    value: Fraction


@_node
class Imaginary(Node):
    """`2j`, `0.5j`: this many times the square root of -1."""

    value: Fraction


@_node
class Bool(Node):
    """`true` or `false`."""

    value: bool


@_node
class String(Node):
    """Text in double quotes, with its escapes undone."""

    value: str


@_node
class Unary(Node):
    """`-x`, `+x`, `~x`, `not x`."""

    operator: UnaryOperator
    operand: Expr


@_node
class Binary(Node):
    """Arithmetic, a bitwise operation or a matrix product."""

    operator: BinaryOperator
    left: Expr
    right: Expr


@_node
class Logical(Node):
    """`a and b`, `a or b`."""

    operator: Literal["and", "or"]
    left: Expr
    right: Expr


@_node
class Compare(Node):
    """`a < b`, or a chain `a < b <= c`. There is one operand more than there are operators."""

    operators: tuple[Comparison, ...]
    operands: tuple[Expr, ...]


@_node
class IsNone(Node):
    """`operand is None`, or `operand is not None`."""

    operand: Expr
    is_negated: bool


@_node
class Conditional(Node):
    """`then if condition else otherwise`."""

    condition: Expr
    then: Expr
    otherwise: Expr


@_node
class Argument(Node):
    """`value` or `name = value`. Those with a name follow those without."""

    name: Name | None
    value: Expr


@_node
class Call(Node):
    """`callee[generics](arguments)`. Casts are calls too, and every generic has a name."""

    callee: Expr
    generics: tuple[Argument, ...]
    arguments: tuple[Argument, ...]


@_node
class Slice(Node):
    """The subscript `start:stop:step`."""

    start: Expr | None
    stop: Expr | None
    step: Expr | None


@_node
class NewAxis(Node):
    """The subscript `None`."""


@_node
class Index(Node):
    """`base[subscripts]`."""

    base: Expr
    subscripts: tuple[Subscript, ...]


@_node
class Member(Node):
    """`x.shape`, `nn.gelu`."""

    base: Expr
    name: Name


@_node
class TupleItem(Node):
    """`pair.0`."""

    base: Expr
    position: int


@_node
class Tuple(Node):
    """`(a, b)`, `(a,)`, `()`."""

    items: tuple[Expr, ...]


@_node
class List(Node):
    """`[1, 2, 3]`."""

    items: tuple[Expr, ...]


@_node
class Comprehension(Node):
    """`[element for pattern in domain]`."""

    element: Expr
    pattern: Pattern
    domain: Expr


@_node
class Range(Node):
    """`start..stop step s`. It parses as a domain and inside parentheses, wherever those are."""

    start: Expr
    stop: Expr
    step: Expr | None


@_node
class Quoted(Node):
    """An extent or an element from a `type` or `struct`, put by the checker where that is named.

    Its names are those of the module `home`, and are hidden from `walk`.
    """

    inner: Node
    home: object

    def children(self) -> Iterator[Node]:
        return iter(())


Expr = (
    Name
    | Int
    | Float
    | Imaginary
    | Bool
    | String
    | Unary
    | Binary
    | Logical
    | Compare
    | IsNone
    | Conditional
    | Call
    | Index
    | Member
    | TupleItem
    | Tuple
    | List
    | Comprehension
    | Range
    | Quoted
    | Invalid
)
Subscript = Expr | Slice | NewAxis


# Types. Inside an expression, as in `zeros(wide(T), 4)`, a type is a `Name` or a `Call`.


@_node
class DerivedType(Node):
    """`wide(T)` or `real(T)`."""

    function: Literal["wide", "real"]
    element: Type


@_node
class AtomicType(Node):
    """`atomic[T]`."""

    element: Type


@_node
class TensorType(Node):
    """`element[*batch, shape...]`."""

    element: Type
    batch: Name | None
    shape: tuple[Expr, ...]


@_node
class TupleType(Node):
    """`(f32, f32)`."""

    items: tuple[Type, ...]


@_node
class GenericType(Node):
    """`Point[T = f32]`. With no names, as in `Point[f32]`, it parses as a `TensorType`."""

    base: Type
    generics: tuple[Argument, ...]


@_node
class FunctionType(Node):
    """`fn(f64) -> f64`, or plain `fn`, whose `parameters` are None."""

    parameters: tuple[Type, ...] | None = None
    result: Type | None = None


Type = (
    Name
    | Member
    | DerivedType
    | AtomicType
    | TensorType
    | TupleType
    | GenericType
    | FunctionType
    | Quoted
    | Invalid
)

# Patterns


@_node
class TuplePattern(Node):
    """`(i, j)`."""

    items: tuple[Pattern, ...]


@_node
class RunPattern(Node):
    """`[even, odd]`: neighbours on one axis. Only the pattern of a `sweep` holds one."""

    names: tuple[Name, ...]


Pattern = Name | TuplePattern | RunPattern


# Statements


@_node
class Block(Node):
    """`{ statements }`."""

    statements: tuple[Stmt, ...]


@_node
class Let(Node):
    """`let pattern: type = value`, or `var` if it is `mutable`."""

    mutable: bool
    pattern: Pattern
    type: Type | None
    value: Expr


@_node
class Assign(Node):
    """`target = value`, or `target += value` with the operator `+`. Any target parses."""

    target: Expr
    operator: BinaryOperator | None
    value: Expr


@_node
class CallStatement(Node):
    """A call that stands alone, `print(...)` among them."""

    call: Call


@_node
class If(Node):
    """`if`. After `else if`, `otherwise` is a block that holds the second `If` alone."""

    condition: Expr
    then: Block
    otherwise: Block | None


@_node
class While(Node):
    """`while condition { body }`."""

    condition: Expr
    body: Block


@_node
class For(Node):
    """`for pattern in domain { body }`."""

    pattern: Pattern
    domain: Expr
    body: Block


@_node
class ParallelLoop(Node):
    """`kind pattern in domain simd W at k { body }`. Only a `sweep` has `at`."""

    kind: Literal["elementwise", "parallel", "sweep"]
    pattern: Pattern
    domain: Expr
    simd: Expr | None
    at: Expr | None
    body: Block


@_node
class Break(Node):
    """`break`."""


@_node
class Continue(Node):
    """`continue`."""


@_node
class Return(Node):
    """`return`, with or without a value."""

    value: Expr | None


@_node
class Assert(Node):
    """`assert condition, "message"`."""

    condition: Expr
    message: String | None


@_node
class Attribute(Node):
    """`@name` or `@name(arguments)`. Any name parses."""

    name: Name
    arguments: tuple[Argument, ...]


@_node
class Attributed(Node):
    """A statement under an attribute, such as `@trace("label")`."""

    attribute: Attribute
    statement: Stmt


def without_attributes(node: Node) -> Node:
    """The statement that stands under any attributes."""
    while isinstance(node, Attributed):
        node = node.statement
    return node


# Declarations. A span runs from the keyword to the end; `doc` is the comment above, without `# `.


@_node
class Import(Node):
    """`import module`."""

    module: Name


@_node
class FromImport(Node):
    """`from module import names`."""

    module: Name
    names: tuple[Name, ...]


@_node
class Const(Node):
    """`const name: type = value`."""

    name: Name
    type: Type | None
    value: Expr
    doc: str = ""


@_node
class TypeParameter(Node):
    """`T: float` or `T: f32 | f64`. Each choice names a class, an element type or a `type`."""

    name: Name
    choices: tuple[Type, ...]


@_node
class ConstParameter(Node):
    """`const K` or `const K = 3`."""

    name: Name
    default: Expr | None


@_node
class FunctionParameter(Node):
    """`fn ACT` or `fn ACT = relu`."""

    name: Name
    default: Expr | None


Generic = TypeParameter | ConstParameter | FunctionParameter


@_node
class Parameter(Node):
    """`mut name: type = default`. A kernel's result is one too, with neither extra."""

    name: Name
    type: Type
    mutable: bool
    default: Expr | None

    @property
    def is_optional(self) -> bool:
        """Whether it is a tensor whose default is `None`."""
        is_none = isinstance(self.default, Name) and self.default.name == "None"
        return is_none and isinstance(self.type, TensorType)


@_node
class Function(Node):
    """`fn name[generics](parameters) -> result { body }`."""

    name: Name
    generics: tuple[Generic, ...]
    parameters: tuple[Parameter, ...]
    result: Type | None
    body: Block
    attributes: tuple[Attribute, ...] = ()
    doc: str = ""


@_node
class Kernel(Node):
    """`kernel name[generics](parameters) -> (results) requires conditions { body }`."""

    name: Name
    generics: tuple[Generic, ...]
    parameters: tuple[Parameter, ...]
    results: tuple[Parameter, ...]
    requires: tuple[Expr, ...]
    body: Block
    attributes: tuple[Attribute, ...] = ()
    doc: str = ""


@_node
class Gradient(Node):
    """`kernel name = gradient(of, wrt = names)`. `of` is a name, perhaps after that of a module."""

    name: Name
    of: Name | Member
    wrt: tuple[Name, ...] | None
    doc: str = ""


@_node
class Test(Node):
    """`test "name" { body }`."""

    name: String
    body: Block
    attributes: tuple[Attribute, ...] = ()
    doc: str = ""


@_node
class Alias(Node):
    """`type name = f32[3]`, or with several choices `type name = f16 | bf16`."""

    name: Name
    choices: tuple[Type, ...]
    doc: str = ""


@_node
class Fields(Node):
    """`{ name: type = default, ... }`."""

    items: tuple[Parameter, ...]


@_node
class Struct(Node):
    """`struct name[generics] { fields }`."""

    name: Name
    generics: tuple[Generic, ...]
    fields: Fields
    doc: str = ""


Stmt = (
    Let
    | Assign
    | CallStatement
    | If
    | While
    | For
    | ParallelLoop
    | Break
    | Continue
    | Return
    | Assert
    | Attributed
    | Function
    | Invalid
)
Decl = Import | FromImport | Const | Alias | Struct | Function | Kernel | Gradient | Test | Invalid


@_node
class Module(Node):
    """One file."""

    declarations: tuple[Decl, ...]


# What the checker makes of a `struct` or a `type`. The parser gives none of these.


@_node
class RecordType(TupleType):
    """The types of the fields of `struct`."""

    struct: Struct


@_node
class RecordLiteral(Tuple):
    """The values of the fields of `struct`."""

    struct: Struct


class Constructor(Function):
    """A `struct` as the function that takes its fields and returns a `RecordLiteral`."""


@_node
class Unexpanded(Invalid):
    """A type that stands for none. Its fault is reported when it is resolved."""

    code: str = ""
    message: str = ""
    hint: str = ""
