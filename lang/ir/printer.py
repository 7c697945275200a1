"""IR as text, for people. Names depend only on the order in which things appear.

Operations without a form of their own print as their fields.
"""

from __future__ import annotations

import dataclasses
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from klc.lang.ir import ops
from klc.lang.ir.ops import Access, Block, Index, KernelIR, Op, Operator, QualifiedName
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import blocks, definitions
from klc.lang.ir.values import Buffer, Cell, Lazy, Value
from klc.lang.source import Span

INDENT = "    "
_MAX_LISTED = 64


def show(kernel: KernelIR) -> str:
    return Printer().kernel(kernel)


def show_block(block: Block) -> str:
    return "\n".join(Printer().lines(block))


def _quoted(text: str) -> str:
    return text if text.isidentifier() else json.dumps(text, ensure_ascii=False)


class Printer:
    """Prints any number of blocks, in which each thing keeps one name."""

    def __init__(self) -> None:
        self._names: dict[object, str] = {}
        self._taken: Counter[str] = Counter()
        self._functions: list[ops.Function] = []

    def kernel(self, kernel: KernelIR) -> str:
        header = f"kernel {_quoted(kernel.name)}({self.declared(kernel.parameters)})"
        if kernel.results:
            header += f" -> ({self.declared(kernel.results)})"
        return "\n".join([f"{header} {{", *self.lines(kernel.body, INDENT), "}", *self.functions()])

    def lines(self, block: Block, indent: str = "") -> Iterator[str]:
        for op in block:
            inner = blocks(op)
            results = () if inner else definitions(op)
            line = indent + (f"{self.declared(results)} = " if results else "") + self.heading(op)
            yield f"{line} {{" if inner else line
            for number, each in enumerate(inner):
                if number and isinstance(op, ops.While):
                    yield f"{indent}}} while {self.text(op.condition)} {{"
                elif number and each:
                    yield f"{indent}}} else {{"
                yield from self.lines(each, indent + INDENT)
            if isinstance(op, ops.Generate):
                yield f"{indent}{INDENT}yield {self.text(op.value)}"
            if inner:
                yield indent + "}"

    def functions(self) -> Iterator[str]:
        """The definition of each function that has been named, or that one of those names."""
        for function in self._functions:
            yield ""
            yield f"fn {self.text(function)}({self.declared(function.parameters)}) {{"
            yield from self.lines(function.body, INDENT)
            yield f"{INDENT}return {self.text(function.result)}"
            yield "}"

    def declared(self, things: Iterable[Value | Cell | Buffer | Lazy]) -> str:
        """Each name with its type."""

        def typed(thing: Value | Cell | Buffer | Lazy) -> str:
            if isinstance(thing, Buffer | Lazy):
                return f"{self.text(thing)}: {thing.elem}[{self.listed(thing.shape)}]"
            lanes = f"x{thing.lanes}" if thing.lanes > 1 else ""
            return f"{self.text(thing)}: {thing.elem}{lanes}"

        return ", ".join(map(typed, things))

    def text(self, item: object) -> str:
        """Any field of an operation."""
        match item:
            case Value(constant=number) if number is not None:
                return str(number).lower()
            case Value():
                return self.named(item, "%", item.name)
            case Cell():
                return self.named(item, "$", item.name)
            case Buffer() | Lazy():
                return self.named(item, "@", item.name)
            case Poly():
                return item.spelled(self.text)
            case Operator(kind=QualifiedName() as function):
                return self.text(function)
            case Operator():
                return item.name
            case ops.Function():
                if item not in self._names:
                    self._functions.append(item)
                return self.named(item, f"{_quoted(item.name.module)}.", item.name.name)
            case QualifiedName():
                return f"{_quoted(item.module)}.{item.name}"
            case str():
                return json.dumps(item, ensure_ascii=False)
            case tuple():
                rest = ", ..." if len(item) > _MAX_LISTED else ""
                return f"({self.listed(item[:_MAX_LISTED])}{rest})"
        return self.record(item) if dataclasses.is_dataclass(item) else str(item).lower()

    def named(self, thing: object, sigil: str, hint: str) -> str:
        if thing not in self._names:
            stem = sigil + (_quoted(hint) if hint else "")
            count = self._taken[stem]
            self._taken[stem] += 1
            if hint:
                self._names[thing] = f"{stem}'{count}" if count else stem
            else:
                self._names[thing] = f"{stem}{count}"
        return self._names[thing]

    def listed(self, items: Iterable[object]) -> str:
        return ", ".join(map(self.text, items))

    def record(self, item: object) -> str:
        """A dataclass by its fields, less those that are defaults, results, spans or code."""
        assert dataclasses.is_dataclass(item)
        parts = [
            f"{field.name}={self.text(value)}"
            for field in dataclasses.fields(item)
            if (value := getattr(item, field.name)) != field.default
            and field.name not in ("result", "results", "body")
            and not isinstance(value, Span)
        ]
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(item).__name__).lower()
        return f"{name}({', '.join(parts)})"

    def _element(self, tensor: Buffer | Lazy, index: Index, access: Access) -> str:
        text = f"{self.text(tensor)}[{self.listed(index)}]"
        for each in access.bounds:
            text += f" checking [{self.listed(each.index)}] in [{self.listed(each.shape)}]"
        if access.unordered:
            text += " unordered"
        return f"{text} {access.cache}" if access.cache else text

    def heading(self, op: Op) -> str:
        text, listed = self.text, self.listed
        match op:
            case ops.Compute():
                return f"{op.opcode.value} {listed(op.args)}" + (" fast" if op.fast else "")
            case ops.Call():
                return f"call {text(op.function)}{text(op.args)}"
            case ops.KernelCall():
                generics = f"[{listed(op.generics)}]" if op.generics else ""
                return f"called {text(op.callee)}{generics}{text(op.args)} -> {text(op.results)}"
            case ops.Declare():
                return f"var {self.declared([op.cell])} = {text(op.initial)}"
            case ops.Get():
                return text(op.cell)
            case ops.Set():
                return f"{text(op.cell)} = {text(op.value)}"
            case ops.Allocate():
                return f"allocate {self.declared([op.buffer])}"
            case ops.Clear():
                return f"clear {text(op.buffer)}"
            case ops.Load(buffer=tensor) | ops.Element(tensor=tensor):
                return self._element(tensor, op.index, op.access)
            case ops.Store():
                return f"{self._element(op.buffer, op.index, op.access)} = {text(op.value)}"
            case ops.Atomic():
                place = self._element(op.buffer, op.index, op.access)
                return f"atomic_{op.kind} {place}, {listed(op.args)}".rstrip(", ")
            case ops.Accumulate():
                update = f"accumulate {listed(op.cells)} by {text(op.operator)} {listed(op.values)}"
                return update + (f" product of ({self.declared(op.factors)})" if op.factors else "")
            case ops.AccumulateAt():
                place = self._element(op.buffer, op.index, op.access)
                return f"accumulate {place} by {text(op.operator)} {text(op.value)}"
            case ops.Plane():
                return f"plane_{op.kind} {listed(op.args)}".rstrip()
            case ops.Check():
                return f"check {listed([op.condition, op.message, *op.values])}"
            case ops.Assume():
                return f"assume {text(op.condition)}"
            case ops.If():
                return f"if {text(op.condition)}"
            case ops.While():
                return "loop"
            case ops.For():
                running = f" while {text(op.running)}" if op.running else ""
                return f"for {text(op.index)} in {text(op.count)}{running}"
            case ops.Forall():
                header = f"{op.construct or 'forall'} {text(op.indices)} in {text(op.extents)}"
                simd = f" simd {op.simd}" if op.simd else ""
                return header + simd + (f" trace {text(op.label)}" if op.label else "")
            case ops.Generate():
                return f"generate {self.declared([op.tensor])} at {text(op.indices)}"
        return self.record(op)
