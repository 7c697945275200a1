"""Statements of a random program. Each prints as lines of KL, and runs for all lanes at once."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fuzz.elements import cast, held
from fuzz.tree.expressions import (
    LEAD,
    SCALAR,
    Expression,
    Extent,
    Frame,
    Name,
    Rearranged,
    Subscript,
    listed,
    sizes,
    with_rank,
)


class Statement:
    pass


def braced(body):
    return "{\n" + textwrap.indent("".join(f"{each}\n" for each in body), "    ") + "}"


def run(body, frame):
    for statement in body:
        if frame.mask.any():
            statement.run(frame)


@dataclass(frozen=True)
class Declare(Statement):
    keyword: str
    name: str
    initial: Expression

    def __str__(self):
        annotation = "" if self.initial.shape else f": {self.initial.elem}"
        return f"{self.keyword} {self.name}{annotation} = {self.initial}"

    def run(self, frame):
        value = self.initial.value(frame)
        if self.keyword == "var":
            value = np.broadcast_to(value, frame.mask.shape + value.shape[LEAD:])
        frame.values[self.name] = value.copy()


def _pending_write(target, value, frame):
    """The array, the elements that the running lanes write, and their values."""
    array, rank = frame.values[target.base.name], len(target.shape)
    index, inside = target.locate(frame, array)
    shape = frame.mask.shape + sizes(target.shape)
    writes = np.broadcast_to(with_rank(frame.mask, rank) & inside, shape)
    values = cast(target.elem, with_rank(value.value(frame), rank))
    values, *index = (np.broadcast_to(each, shape)[writes] for each in (values, *index))
    return array, tuple(index), values


@dataclass(frozen=True)
class Assign(Statement):
    targets: tuple[Subscript, ...]
    values: tuple[Expression, ...]

    def __str__(self):
        return f"{listed(self.targets)} = {listed(self.values)}"

    def run(self, frame):
        pairs = zip(self.targets, self.values, strict=True)
        for array, index, values in [_pending_write(*pair, frame) for pair in pairs]:
            array[index] = values


@dataclass(frozen=True)
class Update(Statement):
    """A compound assignment, an atomic or a reduction: lanes that meet take turns."""

    template: str
    function: Callable
    target: Subscript
    operand: Expression

    def __str__(self):
        return self.template.format(self.target, self.operand)

    def run(self, frame):
        self.function.at(*_pending_write(self.target, self.operand, frame))


@dataclass(frozen=True)
class Scatter(Statement):
    """Writes that may collide, and agree if they do."""

    target: Subscript

    def __str__(self):
        return f"{self.target} = {self.target.elem}({self.target.parts[0]})"

    def run(self, frame):
        array, index, values = _pending_write(self.target, self.target.parts[0], frame)
        array[index] = values


@dataclass(frozen=True)
class Window(Statement):
    """Writes the part of a row between two bounds that are known only at run time."""

    FORMS: ClassVar = {
        "copy": "{row}[{w}_a:{w}_b] = {value}[{w}_a:{w}_b]",
        "scan": "{row}[{w}_a:{w}_b] = {row.elem}(cumsum({value}[{w}_a:{w}_b]))",
        "tile": "var {w} = {value}[{w}_a:{w}_b]\n{w} = {w}[::-1]\n{row}[{w}_a:{w}_b] = {w}",
    }

    name: str
    form: str
    target: Subscript
    ends: tuple[Expression, Expression]
    value: Expression

    def __str__(self):
        bounds = "let ({w}_a, {w}_b) = (min({0}, {1}), max({0}, {1}))\n" + self.FORMS[self.form]
        return bounds.format(*self.ends, w=self.name, row=self.target, value=self.value)

    def run(self, frame):
        merged = Rearranged(
            self.target.elem,
            self.target.shape,
            "",
            self._merge,
            (self.target, self.value, *self.ends),
        )
        Assign((self.target,), (merged,)).run(frame)

    def _merge(self, old, new, *ends):
        at, start, stop = np.arange(old.shape[-1]), np.minimum(*ends), np.maximum(*ends)
        inside = (start[..., None] <= at) & (at < stop[..., None])
        if self.form == "scan":
            new = np.where(inside, new, 0).cumsum(-1)
        elif self.form == "tile":
            mirror = np.where(inside, (start + stop - 1)[..., None] - at, 0)
            new = np.take_along_axis(*np.broadcast_arrays(new, mirror), -1)
        return np.where(inside, cast(self.target.elem, new), old)


@dataclass(frozen=True)
class If(Statement):
    condition: Expression
    then: tuple[Statement, ...]
    otherwise: tuple[Statement, ...] = ()

    def __str__(self):
        otherwise = f" else {braced(self.otherwise)}" if self.otherwise else ""
        return f"if {self.condition} {braced(self.then)}{otherwise}"

    def run(self, frame):
        holds, before = self.condition.value(frame).copy(), frame.mask
        frame.mask = before & holds
        run(self.then, frame)
        after_then, frame.mask = frame.mask, before & ~holds
        run(self.otherwise, frame)
        frame.mask = frame.mask | after_then


@dataclass(frozen=True)
class Jump(Statement):
    keyword: str
    result: Expression | None = None

    def __str__(self):
        return self.keyword if self.result is None else f"return {self.result}"

    def run(self, frame):
        if self.keyword == "break":
            frame.broken = frame.broken | frame.mask
        elif self.keyword == "continue":
            frame.continued = frame.continued | frame.mask
        elif self.result is not None:
            np.copyto(frame.values["return"], self.result.value(frame), where=frame.mask)
        frame.mask = np.zeros_like(frame.mask)


def _repeat(body, frame, goes_on):
    """Runs `body` while any lane `goes_on(trip)`."""
    outer, done, trip = (frame.broken, frame.continued), np.zeros_like(frame.mask), 0
    while frame.mask.any():
        holds = goes_on(trip)
        done |= frame.mask & ~holds
        frame.mask, frame.broken, frame.continued = frame.mask & holds, False, False
        run(body, frame)
        done |= frame.broken
        frame.mask, trip = frame.mask | frame.continued, trip + 1
    frame.mask, (frame.broken, frame.continued) = done, outer


@dataclass(frozen=True)
class For(Statement):
    index: str
    start: Expression
    stop: Expression
    step: int
    body: tuple[Statement, ...]
    header: str = "for {index} in {start}..{stop} step {step}"

    def __str__(self):
        return f"{self.header.format(**vars(self))} {braced(self.body)}"

    def run(self, frame):
        start, stop = self.start.value(frame).copy(), self.stop.value(frame).copy()

        def goes_on(trip):
            index = frame.values[self.index] = start + trip * self.step
            return index < stop if self.step > 0 else index > stop

        _repeat(self.body, frame, goes_on)


@dataclass(frozen=True)
class While(Statement):
    """With a counter of its own, so that it ends."""

    counter: str
    limit: int
    condition: Expression
    body: tuple[Statement, ...]

    def __str__(self):
        body = braced((f"{self.counter} += 1", *self.body))
        test = f"{self.condition} and {self.counter} < {self.limit}"
        return f"var {self.counter} = 0\nwhile {test} {body}"

    def run(self, frame):
        def goes_on(trip):
            frame.values[self.counter] = np.full(SCALAR, trip + 1)
            return self.condition.value(frame) & (trip < self.limit)

        _repeat(self.body, frame, goes_on)


@dataclass(frozen=True)
class Parallel(Statement):
    """`elementwise`, `parallel` or a parallel `sweep`: free of races, they all mean the same."""

    header: str
    counters: tuple[str, ...]
    shape: tuple[Extent, ...]
    indices: tuple[tuple[str, Expression], ...]
    """What the header names, in terms of counters that start from zero."""
    body: tuple[Statement, ...]

    def __str__(self):
        return f"{self.header} {braced(self.body)}"

    def run(self, frame):
        inner = frame.spread(self.counters, self.shape)
        for name, index in self.indices:
            inner.values[name] = index.value(inner)
        run(self.body, inner)


@dataclass(frozen=True)
class Call(Expression):
    """A scalar function, mapped over its arguments. It is defined where it is called."""

    name: str
    parameters: tuple[Name, ...]
    body: tuple[Statement, ...]
    arguments: tuple[Expression, ...]

    def __str__(self):
        return f"{self.name}({', '.join(map(str, self.arguments))})"

    def definition(self):
        parameters = ", ".join(f"{each}: {each.elem}" for each in self.parameters)
        return f"fn {self.name}({parameters}) -> {self.elem} {braced(self.body)}"

    def compute(self, frame):
        rank = len(self.shape)
        values = np.broadcast_arrays(*(with_rank(a.value(frame), rank) for a in self.arguments))
        lanes = (values[0].size, *SCALAR[1:])
        bound = {p.name: v.reshape(lanes) for p, v in zip(self.parameters, values, strict=True)}
        result = np.zeros(lanes, held(self.elem))
        run(self.body, Frame(bound | {"return": result}, np.ones(lanes, bool), 1))
        return result.reshape(values[0].shape)
