"""Follows a signature's binding plan in Python, and says in words why a call does not fit.

Extents meet only arithmetic and comparisons here, so PyTorch's symbolic integers can pass through.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from klc.lang.elements import Number
from klc.lang.formula import Formula, evaluate, names_in
from klc.lang.signature import (
    EXTENT_LIMIT,
    BindingStep,
    BroadcastBatch,
    CheckExtent,
    CheckRequirement,
    ComputeExtent,
    NamedAxis,
    Parameter,
    Signature,
    SolveFor,
    TakeDefault,
    Term,
)
from klc.runtime.arrays.view import Shape
from klc.runtime.errors import Misfit, shown, spelled


@dataclass(frozen=True)
class CallExtents:
    values: Mapping[str, Number]
    """Dimensions, whole batch lengths, scalar parameters and `const` generics."""
    batches: Mapping[str, Shape]
    """The caller's axes that each batch stands for, once broadcast."""

    def shape_of(self, parameter: Parameter) -> Shape:
        named: list[Any] = [evaluate(term.formula, self.values) for term in parameter.shape or ()]
        return (*(self.batches[parameter.batch] if parameter.batch else ()), *named)


def solve(
    signature: Signature, shapes: Mapping[str, Shape], known: Mapping[str, Number]
) -> CallExtents:
    """Binds the dimensions, given each tensor parameter's shape and the numbers passed."""
    for parameter in signature.parameters:
        if parameter.shape is not None:
            _check_rank(parameter, shapes[parameter.name])
    solver = _ShapeSolver(signature, shapes, known)
    for step in signature.plan:
        solver.take(step)
    return CallExtents(solver.values, solver.batches)


def _check_rank(parameter: Parameter, shape: Shape) -> None:
    named = len(parameter.axes)
    if len(shape) < named or (len(shape) > named and not parameter.batch):
        raise Misfit(
            f"`{parameter.name}` must have shape {parameter.shape_text}, with "
            f"{'at least ' if parameter.batch else ''}{named} "
            f"{'axis' if named == 1 else 'axes'}, but has shape {spelled(shape)}"
        )


def _is_too_long(extent: Number) -> bool:
    """A symbolic one is checked when the call is made. To ask now would narrow its range."""
    return isinstance(extent, int) and extent >= EXTENT_LIMIT


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


class _ShapeSolver:
    def __init__(
        self, signature: Signature, shapes: Mapping[str, Shape], known: Mapping[str, Number]
    ) -> None:
        self._signature, self._shapes = signature, shapes
        self.values = dict(known)
        self.batches: dict[str, Shape] = {}
        self._origins: dict[str, str] = {}
        """The tensor that each solved name came from."""

    def take(self, step: BindingStep) -> None:
        match step:
            case BroadcastBatch(batch, tensors):
                self.batches[batch] = self._broadcast(batch, tensors)
                self._bind_dimension(batch, math.prod(self.batches[batch]))
            case SolveFor():
                self._solve(step)
            case TakeDefault(name, None) if name not in self.values:
                raise Misfit(f"no argument tells the generic `{name}`; pass it by name")
            case TakeDefault(name, value) if value is not None:
                self.values.setdefault(name, value)
            case CheckExtent(axis) if self._value(axis.term) != self._extent(axis):
                raise Misfit(
                    f"{self._expectation(axis)}{self._where(axis.term, axis.tensor)}, "
                    f"but has shape {spelled(self._shapes[axis.tensor])}"
                )
            case CheckRequirement(term) if not self._value(term):
                raise Misfit(f"requires `{term.text}`, which is false{self._where(term)}")
            case ComputeExtent(NamedAxis(result, _, term)):
                value = self._value(term)
                if isinstance(value, bool | float) or value < 0 or _is_too_long(value):
                    raise Misfit(
                        f"the result `{result}` would have the extent `{term.text}` = "
                        f"{shown(value)}{self._where(term)}, and an extent must be a whole number "
                        "that is not negative and is below 2^48"
                    )

    def _broadcast(self, batch: str, tensors: Sequence[str]) -> Shape:
        leading = {name: self._shapes[name][: self._first_named(name)] for name in tensors}
        whole: Shape = ()
        for name, own in leading.items():
            pairs = list(zip(_padded(whole, len(own)), _padded(own, len(whole)), strict=True))
            if any(left != right and 1 not in (left, right) for left, right in pairs):
                raise Misfit(
                    f"`{name}` has {spelled(own)} for `*{batch}`, which does not "
                    f"broadcast with the {spelled(whole)} of the arguments before it"
                )
            whole = tuple(right if left == 1 else left for left, right in pairs)
        for name, own in leading.items():
            if self._signature.tensors[name].mutable and _padded(own, len(whole)) != whole:
                raise Misfit(
                    f"`{name}` is `mut`, so it cannot stretch from {spelled(own)} "
                    f"to the {spelled(whole)} of `*{batch}`"
                )
        return whole

    def _solve(self, step: SolveFor) -> None:
        name, axis = step.name, step.axis
        if names_in(axis.term.formula) - self.values.keys() != {name}:
            return
        slope = self._value(axis.term, step.slope)
        if slope == 0:
            return
        rest = self._extent(axis) - self._value(axis.term, step.offset)
        root, is_dimension = rest // slope, name in self._signature.dimensions
        if rest % slope or (is_dimension and root < 0):
            raise Misfit(
                f"{self._expectation(axis)}, but no whole, non-negative `{name}` makes "
                f"`{axis.term.text}` equal its extent {self._extent(axis)}"
            )
        self.values[name], self._origins[name] = root, axis.tensor
        if is_dimension:
            self._bind_dimension(name, root)

    def _bind_dimension(self, name: str, value: Number) -> None:
        if _is_too_long(value):
            raise Misfit(f"`{name}` is {shown(value)}, and a dimension must be below 2^48")
        self.values[name] = value

    def _value(self, term: Term, part: Formula | None = None) -> Number:
        try:
            return evaluate(term.formula if part is None else part, self.values)
        except (OverflowError, TypeError):
            raise Misfit(f"cannot work out `{term.text}`{self._where(term)}") from None

    def _first_named(self, tensor: str) -> int:
        return len(self._shapes[tensor]) - len(self._signature.tensors[tensor].axes)

    def _extent(self, axis: NamedAxis) -> int:
        return self._shapes[axis.tensor][self._first_named(axis.tensor) + axis.position]

    def _expectation(self, axis: NamedAxis) -> str:
        return f"`{axis.tensor}` must have shape {self._signature.tensors[axis.tensor].shape_text}"

    def _where(self, term: Term, culprit: str | None = None) -> str:
        """The values of the names in `term`, and the arguments that they came from."""
        parts = []
        for name in sorted(names_in(term.formula) & self.values.keys()):
            origin = self._origins.get(name, culprit)
            note = "" if origin == culprit else f" (from `{origin}`)"
            parts.append(f"{name} = {shown(self.values[name])}{note}")
        return f" with {', '.join(parts)}" if parts else ""
