"""A small language over `klc.compiler.llvm.writer` in which every value is one 64-bit word.

The wheel holds no C, so native services are written as Python functions that *emit* code:

    @routine
    def total(values: Word, count: Word) -> WordOperand:
        result = WordVariable(0)
        with each(count) as index:
            result.set(result + values[index])
        return result

Python's own `if` and `for` run while the code is built; `when`, `loop` and `each` run in it.
Addresses are words too, and the C calling conventions of our hosts pass both alike.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

from klc.compiler.abi.targets import Target
from klc.compiler.llvm import writer
from klc.compiler.llvm.writer import I1, Code, Reg, Type

WordOperand: TypeAlias = "Word | int"

_UNTRACKED = Type("unknown")
"""Templates spell their own types, so the writer need not know them."""


class NativeModule(writer.LLVMModule):
    """Defines each symbol the first time that it is mentioned."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._mentioned: set[str] = set()
        self._public: set[str] = set()

    def publish(self, *symbols: NativeSymbol) -> None:
        """Defines these, and privately whatever they use."""
        self._public.update(symbol.name for symbol in symbols)
        for symbol in symbols:
            self.mention(symbol)

    def mention(self, symbol: NativeSymbol) -> str:
        if symbol.name not in self._mentioned:
            self._mentioned.add(symbol.name)
            symbol.define(self, "dso_local" if symbol.name in self._public else "internal")
        return f'@"{symbol.name}"'


_code: ContextVar[Code] = ContextVar("code")
"""The function being built."""


def current_module() -> NativeModule:
    module = _code.get().module
    assert isinstance(module, NativeModule)
    return module


def _text(operand: WordOperand | str) -> str:
    if isinstance(operand, Word):
        return operand.read()
    return operand if isinstance(operand, str) else str(ctypes.c_int64(operand).value)


def statement(template: str, *operands: WordOperand | str) -> None:
    """Emits one line of raw IR."""
    _code.get().do(template.format(*map(_text, operands)))


def instruction(template: str, *operands: WordOperand | str) -> str:
    """Emits one raw instruction of any type, and gives the name of its result."""
    return _code.get().let(_UNTRACKED, template.format(*map(_text, operands))).text


def pointer(address: WordOperand) -> str:
    return instruction("inttoptr i64 {} to ptr", address)


def _arithmetic(opcode: str) -> Callable[[WordOperand, WordOperand], Word]:
    return lambda left, right: Word(instruction(opcode + " i64 {}, {}", left, right))


def _comparison(predicate: str) -> Callable[[WordOperand, WordOperand], Word]:
    return lambda left, right: flag(instruction("icmp {} i64 {}, {}", predicate, left, right))


class Word:
    """A signed number or an address. Comparisons give 0 or 1; `p[k]` is the k-th word at `p`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def read(self) -> str:
        return self.name

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __and__ = __rand__ = _arithmetic("and")
    __or__ = __ror__ = _arithmetic("or")
    __xor__ = _arithmetic("xor")
    __sub__ = _arithmetic("sub")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("ashr")
    __lt__ = _comparison("slt")
    __le__ = _comparison("sle")
    __gt__ = _comparison("sgt")
    __ge__ = _comparison("sge")
    __eq__ = _comparison("eq")  # type: ignore[assignment]
    __ne__ = _comparison("ne")  # type: ignore[assignment]

    def __neg__(self) -> Word:
        return self * -1

    def __bool__(self) -> bool:
        raise TypeError("a word has no value until the code runs: use `when`")

    def __getitem__(self, index: WordOperand) -> Word:
        return load(self + 8 * index)

    def __setitem__(self, index: WordOperand, value: WordOperand) -> None:
        store(self + 8 * index, value)

    def __call__(self, *arguments: WordOperand) -> Word:
        """Calls the function at this address."""
        return _call("i64 " + pointer(self), arguments)

    def as_int(self) -> Word:
        """The C `int` in the low half."""
        return self << 32 >> 32


def _call(callee: str, arguments: Sequence[WordOperand]) -> Word:
    listed = ", ".join(["i64 {}"] * len(arguments))
    return Word(instruction(f"call {{}}({listed})", callee, *arguments))


def word(operand: WordOperand) -> Word:
    """The value that `operand` has now."""
    return Word(_text(operand))


def flag(bit: str) -> Word:
    return Word(instruction("zext i1 {} to i64", bit))


def _bit(condition: WordOperand) -> Reg:
    return Reg(I1, instruction("icmp ne i64 {}, 0", condition))


def choose(condition: WordOperand, if_true: WordOperand, if_false: WordOperand) -> Word:
    return Word(instruction("select {}, i64 {}, i64 {}", str(_bit(condition)), if_true, if_false))


def least(left: Word, right: WordOperand) -> Word:
    return choose(left < right, left, right)


def greatest(left: Word, right: WordOperand) -> Word:
    return choose(left > right, left, right)


def intrinsic(name: str, result: str, *arguments: tuple[str, WordOperand | str]) -> str:
    """Calls `llvm.NAME` on (type, value) pairs."""
    operands = [Reg(Type(kind), _text(value)) for kind, value in arguments]
    return _code.get().intrinsic(name, Type(result), *operands).text


# Memory


def load(address: WordOperand, size: int = 8, *, signed: bool = True) -> Word:
    value = instruction("load i{}, ptr {}", 8 * size, pointer(address))
    if size < 8:
        value = instruction("{} i{} {} to i64", "sext" if signed else "zext", 8 * size, value)
    return Word(value)


def store(address: WordOperand, value: WordOperand, size: int = 8) -> None:
    narrowed = value if size == 8 else instruction("trunc i64 {} to i{}", value, 8 * size)
    statement("store i{} {}, ptr {}", 8 * size, narrowed, pointer(address))


def atomic_load(address: WordOperand) -> Word:
    return Word(instruction("load atomic i64, ptr {} seq_cst, align 8", pointer(address)))


def atomic(operation: str, address: WordOperand, value: WordOperand) -> Word:
    """`add`, `xchg` or another `atomicrmw` operation. Gives the old value."""
    template = "atomicrmw {} ptr {}, i64 {} seq_cst"
    return Word(instruction(template, operation, pointer(address), value))


def _allocate(words: int) -> str:
    return _code.get().allocate(f"[{words} x i64]", align=16).text


def stack(words: WordOperand) -> Word:
    """Uninitialised memory that lasts until the function returns."""
    if isinstance(words, int):
        memory = _allocate(words)
    else:
        memory = instruction("alloca i64, i64 {}", words)
    return Word(instruction("ptrtoint ptr {} to i64", memory))


class WordVariable(Word):
    def __init__(self, value: WordOperand) -> None:
        super().__init__(_allocate(1))
        self.set(value)

    def read(self) -> str:
        return instruction("load i64, ptr {}", self.name)

    def set(self, value: WordOperand) -> None:
        statement("store i64 {}, ptr {}", value, self.name)


class StructView:
    """A ctypes structure at an address. Reading a field that is an array gives its address."""

    _layout: Any
    address: Word

    def __init__(self, layout: type[ctypes.Structure], address: WordOperand) -> None:
        vars(self).update(_layout=layout, address=word(address))

    def address_of(self, field: str) -> Word:
        return self.address + int(getattr(self._layout, field).offset)

    def __getattr__(self, field: str) -> Word:
        kind = dict(self._layout._fields_)[field]
        if issubclass(kind, ctypes.Array):
            return self.address_of(field)
        return load(self.address_of(field), ctypes.sizeof(kind), signed=kind(-1).value < 0)

    def __setattr__(self, field: str, value: WordOperand) -> None:
        store(self.address_of(field), value, getattr(self._layout, field).size)


def local(layout: type[ctypes.Structure], **fields: WordOperand) -> StructView:
    """A structure on the stack. Fields that are not given start as zeros."""
    words = -(-ctypes.sizeof(layout) // 8)
    view = StructView(layout, stack(words))
    statement("store [{} x i64] zeroinitializer, ptr {}", words, pointer(view.address))
    for field, value in fields.items():
        setattr(view, field, value)
    return view


# Control


def when(condition: WordOperand) -> AbstractContextManager[None]:
    return _code.get().when(_bit(condition))


@contextmanager
def loop() -> Iterator[Callable[[WordOperand], None]]:
    """Repeats for ever. Yields `leave_if(condition)`."""
    with _code.get().loop() as only_while:
        yield lambda condition: only_while(_bit(word(condition) == 0))


@contextmanager
def each(stop: WordOperand, start: WordOperand = 0) -> Iterator[Word]:
    counter, stop = WordVariable(start), word(stop)
    with loop() as leave_if:
        index = word(counter)
        leave_if(index >= stop)
        yield index
        counter.set(index + 1)


@contextmanager
def rows(table: Word, layout: type[ctypes.Structure]) -> Iterator[tuple[Word, StructView]]:
    """Each index and structure of a table, which starts with their count."""
    with each(table[0]) as index:
        yield index, StructView(layout, table + 8 + index * ctypes.sizeof(layout))


def switch(selector: Word, cases: Mapping[int, Callable[[], WordOperand]]) -> Word:
    """The value of the case that `selector` names. Any other selector takes the first."""
    code, results = _code.get(), []
    labels, end = {key: code.label() for key in cases}, code.label()
    targets = " ".join(f"i64 {int(key)}, label {label}" for key, label in labels.items())
    statement("switch i64 {}, label {} [{}]", selector, next(iter(labels.values())), targets)
    for key, build in cases.items():
        code.start(labels[key])
        results.append(f"[{_text(build())}, {code.block}]")
        statement("br label {}", end)
    code.start(end)
    return Word(instruction("phi i64 {}", ", ".join(results)))


def give(value: WordOperand = 0) -> None:
    """Returns from the function."""
    code = _code.get()
    statement("ret i64 {}", value)
    code.start(code.label())


def give_if(condition: WordOperand, value: WordOperand = 0) -> None:
    with when(condition):
        give(value)


# Symbols


@dataclass(frozen=True)
class NativeSymbol:
    name: str

    def define(self, module: NativeModule, linkage: str) -> None:
        raise NotImplementedError

    @property
    def address(self) -> Word:
        return Word(f"ptrtoint (ptr {current_module().mention(self)} to i64)")


def define_function(
    module: NativeModule, header: str, build: Callable[[], WordOperand | None]
) -> None:
    """The function returns what `build` gives, or else 0."""
    code = Code(module)
    outer = _code.set(code)
    try:
        result = build()
        statement("ret i64 {}", 0 if result is None else result)
    finally:
        _code.reset(outer)
    code.define(header)


@dataclass(frozen=True)
class Routine(NativeSymbol):
    arity: int
    build: Callable[..., WordOperand | None]

    def define(self, module: NativeModule, linkage: str) -> None:
        parameters = [f"%p{index}" for index in range(self.arity)]
        listed = ", ".join(f"i64 {name}" for name in parameters)
        header = f'{linkage} i64 @"{self.name}"({listed}) nounwind'
        define_function(module, header, lambda: self.build(*map(Word, parameters)))

    def __call__(self, *arguments: WordOperand) -> Word:
        assert len(arguments) == self.arity, self.name
        return _call("i64 " + current_module().mention(self), arguments)


def routine(build: Callable[..., WordOperand | None]) -> Routine:
    """A native function. Its name holds a dot, so that it can clash with nothing from C."""
    return Routine(f"kl.{build.__name__}", build.__code__.co_argcount, build)


@dataclass(frozen=True)
class External(NativeSymbol):
    """A C function that takes and gives integers or pointers."""

    arity: int
    variadic: bool = False
    hidden: bool = False
    """For one that is linked into the same object, which should not export it."""

    def _parameters(self) -> str:
        fixed = ["i64"] * self.arity
        return ", ".join([*fixed, "..."] if self.variadic else fixed)

    def define(self, module: NativeModule, linkage: str) -> None:
        visibility = "hidden" if self.hidden else "default"
        module.add(f'declare {visibility} i64 @"{self.name}"({self._parameters()}) nobuiltin')

    def __call__(self, *arguments: WordOperand) -> Word:
        assert self.variadic or len(arguments) == self.arity, self.name
        return _call(f"i64 ({self._parameters()}) {current_module().mention(self)}", arguments)


@dataclass(frozen=True)
class GlobalStruct(NativeSymbol):
    """One zeroed structure for the whole process."""

    layout: type[ctypes.Structure]

    def define(self, module: NativeModule, linkage: str) -> None:
        size = ctypes.sizeof(self.layout)
        module.add(f'@"{self.name}" = {linkage} global [{size} x i8] zeroinitializer, align 128')

    def __call__(self) -> StructView:
        return StructView(self.layout, self.address)


def constant_bytes(contents: bytes) -> Word:
    """Their address."""
    return Word(f"ptrtoint ({current_module().data(contents)} to i64)")


def string(text: str) -> Word:
    """The address of a constant C string."""
    return constant_bytes(text.encode(errors="backslashreplace") + b"\0")
