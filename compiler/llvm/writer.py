"""A small typed writer of LLVM IR text. It knows LLVM's syntax, and nothing of KL's meaning.

Wherever an operand's type follows from another's, a Python number stands for that constant in
every lane.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from klc.compiler.abi.targets import Target

_FLOAT_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}
_SUFFIXES = {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64", "ptr": "p0"}

SHARED_SPACE = 3
"""The address space of a GPU block's shared memory."""
INVARIANT = "!invariant.load !{}"
"""Tags a load from memory that does not change."""


class Type(NamedTuple):
    scalar: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.scalar if self.lanes == 1 else f"<{self.lanes} x {self.scalar}>"

    @property
    def is_float(self) -> bool:
        return self.scalar in _FLOAT_BITS

    @property
    def bits(self) -> int:
        """Of one lane."""
        return _FLOAT_BITS.get(self.scalar) or int(self.scalar[1:])

    @property
    def size(self) -> int:
        """Of all lanes, in bytes."""
        return self.bits * self.lanes // 8

    @property
    def suffix(self) -> str:
        """How the name of an overloaded intrinsic spells it."""
        scalar = _SUFFIXES.get(self.scalar, self.scalar)
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"

    @property
    def ptx_register(self) -> str:
        """The constraint that passes one lane to inline PTX."""
        return {"i32": "r", "i64": "l", "float": "f", "double": "d"}[self.scalar]

    def of(self, scalar: str) -> Type:
        return Type(scalar, self.lanes)

    def by(self, lanes: int) -> Type:
        return Type(self.scalar, lanes)


VOID, POINTER, I1, I8, I32, I64 = map(Type, ("void", "ptr", "i1", "i8", "i32", "i64"))


class Reg(NamedTuple):
    """An operand. It prints with its type."""

    type: Type
    text: str
    number: float | None = None
    """What every lane holds, if that is a known constant."""

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


Operand = Reg | float


def literal(type: Type, number: float) -> Reg:
    if type.is_float:
        text = f"0x{struct.pack('>d', number).hex()}"
    else:
        half = 1 << type.bits - 1
        text = str((int(number) + half) % (2 * half) - half)
    return Reg(type, text if type.lanes == 1 else f"splat ({type.scalar} {text})", number)


def literals(scalar: str, numbers: Sequence[float]) -> Reg:
    """The constant with `numbers` in its lanes."""
    lanes = [literal(Type(scalar), number) for number in numbers]
    return lanes[0] if len(lanes) == 1 else Reg(Type(scalar, len(lanes)), f"<{listed(lanes)}>")


def poison(type: Type) -> Reg:
    return Reg(type, "poison")


def listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items))


def quoted(data: bytes) -> str:
    """Any bytes, as a string or a name."""
    characters = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in data)
    return f'"{"".join(characters)}"'


class LLVMModule:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._entities: dict[str, None] = {}
        self._data: dict[bytes, Reg] = {}

    def add(self, entity: str) -> None:
        """A definition or a declaration. Repeats are dropped."""
        self._entities[entity] = None

    def variable(self, definition: str, space: int = 0) -> Reg:
        """The address of a new global, which nothing outside the module can name."""
        name, where = f"@data{len(self._entities)}", f" addrspace({space})" if space else ""
        self.add(f"{name} = private unnamed_addr{where} {definition}")
        return Reg(Type("ptr" + where), name)

    def dynamic_shared(self) -> Reg:
        """The address of the shared memory that a launch asks for."""
        space = f"addrspace({SHARED_SPACE})"
        self.add(f"@dynamic_shared = external {space} global [0 x i8], align 1024")
        return Reg(Type(f"ptr {space}"), "@dynamic_shared")

    def data(self, contents: bytes) -> Reg:
        """The address of constant bytes, aligned to 64. On a GPU they are in global memory."""
        if contents not in self._data:
            definition = f"constant [{len(contents)} x i8] c{quoted(contents)}, align 64"
            self._data[contents] = self.variable(definition, int(self.target.is_gpu))
        return self._data[contents]

    def __str__(self) -> str:
        return "\n".join(self._entities) + "\n"


class Code:
    """The body of one function. Each instruction's method gives its result."""

    def __init__(self, module: LLVMModule) -> None:
        self.module = module
        self.target = module.target
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()
        self.block = "%start"
        """The label of the block being written."""

    def define(self, header: str) -> None:
        """Adds the finished function to its module."""
        lines = [f"define {header} {{", "start:", *self._allocations, *self._lines, "}"]
        self.module.add("\n".join(lines))

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def let(self, type: Type, instruction: str) -> Reg:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return Reg(type, name)

    # Values

    def op(self, name: str, left: Reg, right: Operand) -> Reg:
        return self.let(left.type, f"{name} {left}, {_like(left, right).text}")

    def compare(self, predicate: str, left: Reg, right: Operand) -> Reg:
        name = "fcmp" if left.type.is_float else "icmp"
        return self.let(left.type.of("i1"), f"{name} {predicate} {left}, {_like(left, right).text}")

    def select(self, condition: Reg, then: Operand, otherwise: Reg) -> Reg:
        return self.let(
            otherwise.type, f"select {condition}, {_like(otherwise, then)}, {otherwise}"
        )

    def convert(self, name: str, value: Reg, scalar: str) -> Reg:
        type = value.type.of(scalar)
        return value if type == value.type else self.let(type, f"{name} {value} to {type}")

    def bitcast(self, value: Reg, type: Type) -> Reg:
        return value if type == value.type else self.let(type, f"bitcast {value} to {type}")

    def as_integer(self, value: Reg) -> Reg:
        return self.convert("bitcast", value, f"i{value.type.bits}")

    def resize(self, value: Reg, bits: int, signed: bool = False) -> Reg:
        name = "trunc" if bits < value.type.bits else "sext" if signed else "zext"
        return self.convert(name, value, f"i{bits}")

    # Calls

    def call(self, result: Type, callee: str, *args: Reg | str) -> Reg:
        return self._result(result, f"call {result} {callee}({listed(args)})")

    def intrinsic(self, name: str, result: Type, *args: Reg) -> Reg:
        self.module.add(f"declare {result} @llvm.{name}({listed([arg.type for arg in args])})")
        return self.call(result, f"@llvm.{name}", *args)

    def lanewise(self, name: str, first: Reg, *rest: Operand) -> Reg:
        """An intrinsic that is overloaded on the type of `first`, and gives that type."""
        args = [_like(first, arg) for arg in rest]
        return self.intrinsic(f"{name}.{first.type.suffix}", first.type, first, *args)

    def asm(self, result: Type, text: str, constraints: str, *args: Reg, pure: bool = True) -> Reg:
        """Inline assembly. One that is not pure keeps its place among accesses to memory."""
        callee = f'asm "{text}", "{constraints}"'
        if not pure:
            clobbering = f"{constraints},~{{memory}}".lstrip(",")
            callee = f'asm sideeffect "{text}", "{clobbering}"'
        traits = "nounwind willreturn" + " memory(none)" * pure
        return self._result(result, f"call {result} {callee}({listed(args)}) {traits}")

    def _result(self, type: Type, instruction: str) -> Reg:
        if type != VOID:
            return self.let(type, instruction)
        self.do(instruction)
        return poison(VOID)

    # Memory

    def allocate(self, type: Type | str, align: int = 8) -> Reg:
        """Stack space that lasts for the whole call."""
        name = f"%v{next(self._numbers)}"
        self._allocations.append(f"{name} = alloca {type}, align {align}")
        return Reg(POINTER, name)

    def allocate_bytes(self, size: int, align: int) -> Reg:
        """Stack space that is read and written in pieces of any type.

        LLVM 22's SROA joins vector stores that one wider load reads, and puts the join before its
        operands unless the stores go in order of address. It does so only where nothing but loads
        and stores uses the memory, so a marker that means nothing else keeps it away.
        """
        address = self.allocate(f"[{size} x i8]", align)
        self.module.add("declare void @llvm.lifetime.start.p0(ptr)")
        self._allocations.append(f"call void @llvm.lifetime.start.p0({address})")
        return address

    def array(self, items: Sequence[Reg]) -> Reg:
        """The address of a copy of integers that are all of one type."""
        array = self.allocate(f"[{len(items)} x {items[0].type}]")
        for position, item in enumerate(items):
            self.store(item, self.advance(array, item.type.size * position), item.type.size)
        return array

    def advance(self, pointer: Reg, offset: Reg | int) -> Reg:
        """`pointer` plus `offset` bytes."""
        step = offset if isinstance(offset, Reg) else literal(I64, offset)
        if step.number == 0 and step.type.lanes == 1:
            return pointer
        return self.let(pointer.type.by(step.type.lanes), f"getelementptr i8, {pointer}, {step}")

    def load(self, type: Type, pointer: Reg, align: int = 8, tag: str = "") -> Reg:
        return self.let(type, f"load {type}, {pointer}, align {align}{_metadata(tag)}")

    def store(self, value: Reg, pointer: Reg, align: int = 8, tag: str = "") -> None:
        self.do(f"store {value}, {pointer}, align {align}{_metadata(tag)}")

    # Control

    def label(self) -> str:
        return f"%b{next(self._numbers)}"

    def start(self, label: str) -> None:
        """Begins a block. The one before must have ended."""
        self._lines.append(f"{label[1:]}:")
        self.block = label

    def jump(self, label: str, then_start: str) -> None:
        self.do(f"br label {label}")
        self.start(then_start)

    def branch(self, condition: Reg, then: str, otherwise: str, rare: bool = False) -> None:
        """Ends the block, and begins `then`."""
        weights = _metadata('!prof !{!"branch_weights", i32 1, i32 2000}' * rare)
        self.do(f"br {condition}, label {then}, label {otherwise}{weights}")
        self.start(then)

    @contextmanager
    def when(self, condition: Reg, rare: bool = False) -> Iterator[None]:
        end = self.label()
        self.branch(condition, self.label(), end, rare)
        yield
        self.jump(end, end)

    def either(
        self, condition: Reg, then: Callable[[], Reg | None], otherwise: Callable[[], Reg | None]
    ) -> Reg:
        """Runs one side. Gives that side's value, if both sides have one."""
        second, end = self.label(), self.label()
        self.branch(condition, self.label(), second)
        a, after_a = then(), self.block
        self.jump(end, second)
        b, after_b = otherwise(), self.block
        self.jump(end, end)
        if a is None or b is None:
            return poison(VOID)
        return self.let(a.type, f"phi {a.type} [{a.text}, {after_a}], [{b.text}, {after_b}]")

    @contextmanager
    def loop(self) -> Iterator[Callable[[Reg], None]]:
        """Repeats the block. Gives `only_while(condition)`, which is the way out."""
        head, end = self.label(), self.label()
        self.jump(head, head)
        yield lambda condition: self.branch(condition, self.label(), end)
        self.jump(head, end)

    def variable(self, initial: Reg) -> Reg:
        """The address of a mutable copy of `initial`."""
        address = self.allocate(initial.type)
        self.store(initial, address)
        return address


def _like(model: Reg, operand: Operand) -> Reg:
    return operand if isinstance(operand, Reg) else literal(model.type, operand)


def _metadata(tag: str) -> str:
    return f", {tag}" if tag else ""
