"""The state of one elaboration: where IR goes, which names are in scope, what went wrong."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import TYPE_CHECKING, Any, Literal

from klc.lang.advice import Advice
from klc.lang.check.model import limits
from klc.lang.check.model.items import Closure, Item, Scalar, Variable
from klc.lang.diagnostics import Diagnostic, Label
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Check, Function, Generate, KernelIR, Op
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import Cell, Lazy, Value
from klc.lang.machine import Machine
from klc.lang.signature import Generics
from klc.lang.source import Span
from klc.lang.syntax import ast

if TYPE_CHECKING:
    from klc.lang.check.model.builtin import Builtin
    from klc.lang.check.model.jumps import JumpRegion
    from klc.lang.check.model.modules import Namespace
    from klc.lang.check.model.references import Recorder
    from klc.lang.check.operands.joins import Join
    from klc.lang.check.walk.types import ResolvedType


Declaration = ast.Const | ast.Function | ast.Kernel | ast.Test
Standalone = Callable[["Namespace", ast.Kernel, Generics], KernelIR]
"""Elaborates another kernel from the top, apart from any call. Raises `CompileError`."""


class RefusedError(Exception):
    """Abandons an expression whose fault has been reported, so that nothing more is said of it."""


class LimitError(Exception):
    """Abandons all checking, since going on would take too long."""


class Scope(Enum):
    """Who shares the work of a tensor expression."""

    DEVICE = "device"
    GROUP = "group"
    LANE = "lane"
    ANY = "any"
    """In a function that is checked apart from its callers."""


@dataclass(frozen=True)
class Place:
    """Who runs the code being checked."""

    scope: Scope = Scope.DEVICE
    depth: int = 0
    """How many parallel loops surround it."""
    plane_loop: ast.ParallelLoop | None = None
    """The `elementwise` whose planes it is in."""
    plane_step: Poly | None = None
    """The iteration along that loop's last axis, counted from 0."""
    label: str = ""
    """From `@trace`."""
    is_reachable: bool = True
    """False on a side that is checked, though the builder knows that it never runs."""
    keeps_digits: bool = False
    """True while a `const` is computed again, with `f64` as the user's default float."""


BindingRole = Literal[
    "let",
    "var",
    "parameter",
    "result",
    "index",
    "dimension",
    "generic",
    "outer variable",
    "absent",
    "refused",
]


@dataclass(frozen=True)
class Binding:
    """What a local name stands for, and where it was declared."""

    item: Item
    name: ast.Name
    role: BindingRole


@dataclass
class Frame:
    """A declaration that is being elaborated, at the top or inlined."""

    module: Namespace
    declaration: ast.Node
    entry: ast.Node | None = None
    """The call or the name that led here."""
    call: Span | None = None
    blamed: Span | None = None
    """In a library function, the user's call, which run-time failures point at."""
    default_float: Elem = Elem.F32
    scopes: list[dict[str, Binding]] = field(default_factory=lambda: [{}])
    ended: set[str] = field(default_factory=set)
    """Names whose blocks are over."""
    regions: list[JumpRegion] = field(default_factory=list)
    result_type: ResolvedType | None = None
    returns: Join | None = None
    """None in a kernel."""
    bare_return: ast.Return | None = None
    has_faults: bool = False
    closure: Closure | None = None
    functions: tuple[Hashable, ...] = ()
    """Tells the functions that were passed to it. With other ones, a second call is no cycle."""

    @property
    def header(self) -> dict[str, Binding]:
        """Its generics, dimensions, parameters and results."""
        return self.scopes[0]

    def find(self, name: str) -> Binding | None:
        for scope in reversed(self.scopes):
            if name in scope:
                return scope[name]
        return self.closure.bindings.get(name) if self.closure else None


@dataclass(frozen=True)
class ElaboratedFunction:
    """What came of elaborating a function for unknown arguments, and how much that inlined."""

    function: Function | None
    """None if its calls are inlined instead."""
    calls: int
    expressions: int


class Context:
    """The state of one elaboration, which nearly every function of the checker takes as `cx`."""

    def __init__(
        self,
        module: Namespace,
        declaration: ast.Node,
        machine: Machine,
        builtins: Mapping[str, Builtin],
        standalone: Standalone,
        recorder: Recorder | None = None,
    ) -> None:
        self.machine = machine
        self.builtins = builtins
        self.recorder = recorder
        self.standalone = standalone
        self.is_for_gradient = False
        """Whether what is written may be differentiated."""
        self.builder = Builder()
        self.frames = [Frame(module, declaration)]
        self.place = Place()
        self.diagnostics: list[Diagnostic] = []
        self.warnings: list[Diagnostic] = []
        self.advice: list[Advice] = []
        self.inlined_expressions = self.inlined_calls = 0
        self.firm_uses = 0
        """Counts the uses of names that are firm, in the sense of `precision`."""
        self.functions: dict[Hashable, ElaboratedFunction] = {}
        self.lazy_definitions: dict[Lazy, Generate] = {}
        self.unrolled_size = 0
        self.racing_writes: set[Span] = set()
        """The stores that this elaboration has found to race."""
        self.shared_updates: Set[Span] = frozenset()
        """Those that an earlier one found, which are now tried as reductions."""
        self.refused_constants: set[ast.Const] = set()
        self.variable_cells: set[Cell] = set()
        """Those of the user's variables, which only an assignment by name can change."""
        self.unrounded: list[Variable] = []
        """Narrow variables that a parallel loop, still open, accumulates into."""

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    @property
    def judges_sizes(self) -> bool:
        """Whether a constant that is out of range here is a fault of the text.

        Inlined code has its caller's sizes, and may be right to leave the matter to the run.
        """
        return self.place.is_reachable and self.frame.call is None

    # Names and places

    def bind(self, name: ast.Name, item: Item, role: BindingRole) -> None:
        binding = self.frame.scopes[-1][name.name] = Binding(item, name, role)
        if isinstance(item, Scalar) and item.kind.is_int and not self.frame.module.is_library:
            # Widened once, here, it is the same atom in the shapes of every branch below.
            self.builder.cast(item.value, Elem.I64)
        if self.recorder and role != "refused":
            self.recorder.local(name, binding)

    @contextmanager
    def scope(self) -> Iterator[None]:
        frame = self.frame
        frame.scopes.append({})
        try:
            yield
        finally:
            frame.ended.update(frame.scopes.pop())

    @contextmanager
    def within(self, frame: Frame) -> Iterator[None]:
        self.frames.append(frame)
        try:
            yield
        finally:
            self.frames.pop()

    @contextmanager
    def moved(self, **changes: Any) -> Iterator[None]:
        """Changes some fields of `place` for what is checked inside."""
        outer, self.place = self.place, replace(self.place, **changes)
        try:
            yield
        finally:
            self.place = outer

    def frame_of(self, module: Namespace) -> Frame:
        """A frame for what is written at the top of a file, outside any call."""
        return Frame(module, self.frames[0].declaration)

    def span(self, node: ast.Node) -> Span:
        span, call = node.span, self.frame.call
        return Span(span.source, span.start, span.end, call) if call else span

    def site(self, node: ast.Node) -> Span:
        """The span that IR made for `node` carries."""
        return self.frame.blamed or self.span(node)

    # Writing IR

    @contextmanager
    def apart(self) -> Iterator[list[Op]]:
        """Collects operations with a builder that knows nothing of the present place."""
        outer, self.builder = self.builder, Builder(self.builder.fast)
        try:
            yield self.builder.ops
        finally:
            self.builder = outer

    def branch(
        self,
        condition: Scalar,
        then: Callable[[], object],
        otherwise: Callable[[], object],
        at: ast.Node,
    ) -> None:
        """Checks both sides unless the condition is static, and writes those that can run."""
        known = self.builder.decided(condition.value).constant
        if condition.is_static:
            (then if condition.value.constant else otherwise)()
        elif known is None:
            self.builder.branch(condition.value, then, otherwise, self.site(at))
        else:
            with self.builder.block(), self.moved(is_reachable=False):
                (otherwise if known else then)()
            (then if known else otherwise)()

    def check(self, condition: Value, message: str, at: ast.Node, *values: Poly) -> None:
        """A run-time check, unless it is proved. `message` has a `{}` for each of `values`."""
        if not self.builder.decided(condition).constant:
            shown = tuple(map(self.builder.index, values))
            self.builder.emit(Check(condition, message, shown, self.site(at)))

    # Faults

    def error(
        self,
        code: str,
        message: str,
        at: ast.Node,
        label: str = "",
        hint: str = "",
        also: Iterable[tuple[ast.Node, str]] = (),
    ) -> RefusedError:
        """Reports a fault. Raise the result, unless checking can simply go on."""
        labels = Label(self.span(at), label), *(Label(node.span, text) for node, text in also)
        self.diagnostics.append(Diagnostic(code, message, labels, hint))
        return RefusedError()

    def forbid_recursion(
        self, declaration: ast.Node, entry: ast.Node, hint: str, functions: Hashable = ()
    ) -> None:
        """Refuses a cycle of declarations, at its first step in the text."""
        for depth, frame in enumerate(self.frames):
            is_same = frame.declaration is declaration and frame.functions == functions
            if is_same and (depth or not isinstance(declaration, ast.Const)):
                steps = [entry, *(each.entry for each in self.frames[depth + 1 :] if each.entry)]
                first = min(steps, key=lambda step: step.span.start)
                labels = (
                    Label(first.span),
                    *(Label(s.span, "by way of this") for s in steps if s is not first),
                )
                self.diagnostics.append(
                    Diagnostic("recursion", "this leads back to itself", labels, hint)
                )
                raise RefusedError

    def limit(self, message: str, hint: str) -> LimitError:
        """Reports that the outermost declaration is too large."""
        node = self.frames[0].declaration
        label = Label((node.name if isinstance(node, Declaration) else node).span)
        self.diagnostics.append(Diagnostic("program-limit", message, (label,), hint))
        return LimitError()

    def count_inlined(self, calls: int = 0, expressions: int = 0) -> None:
        """Adds to what has been inlined, and gives up past the limits."""
        self.inlined_calls += calls
        self.inlined_expressions += expressions
        if self.inlined_calls > limits.INLINED_CALLS:
            message = f"this makes more than {limits.INLINED_CALLS:,} calls"
        elif self.inlined_expressions > (most := limits.INLINED_EXPRESSIONS):
            message = f"inlining the calls here takes more than {most:,} expressions"
        else:
            return
        hint = "every call is inlined: repeat work with a loop, not with calls that multiply"
        raise self.limit(message, hint)

    @contextmanager
    def recovering(self, *unbound: ast.Node) -> Iterator[None]:
        """Goes on after a fault. The names in `unbound` then exist, but using one says nothing."""
        try:
            yield
        except RefusedError:
            self.frame.has_faults = True
            for pattern in unbound:
                for node in ast.walk(pattern):
                    if isinstance(node, ast.Name):
                        self.bind(node, None, "refused")


def escaped(text: str) -> str:
    """`text` as part of a check's message."""
    return text.replace("{", "{{").replace("}", "}}")
