"""From the shapes of a call's arguments to its dimensions, and to the shapes of its results.

Extents meet only arithmetic and comparisons here, so PyTorch's symbolic integers can pass through.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from klc.lang.elements import Number
from klc.lang.formula import evaluate, names_in
from klc.lang.signature import EXTENT_LIMIT, ConstGeneric, Parameter, Signature, Term
from klc.runtime.arrays.view import Shape
from klc.runtime.errors import Misfit, spelled


@dataclass(frozen=True)
class Extents:
    values: Mapping[str, Number]
    """Dimensions, whole batch lengths, scalar parameters and `const` generics."""
    batches: Mapping[str, Shape]
    """The caller's axes that each batch stands for, once broadcast."""

    def shape_of(self, parameter: Parameter) -> Shape:
        named: list[Any] = [evaluate(term.formula, self.values) for term in parameter.shape or ()]
        return (*(self.batches[parameter.batch] if parameter.batch else ()), *named)


class _Axis(NamedTuple):
    """A named axis of an argument."""

    parameter: Parameter
    term: Term
    extent: int


def solve(
    signature: Signature, shapes: Mapping[str, Shape], known: Mapping[str, Number]
) -> Extents:
    """Binds the dimensions, given each tensor parameter's shape and the numbers passed."""
    axes: list[_Axis] = []
    for parameter in signature.parameters:
        if parameter.name in shapes:
            axes += _named_axes(parameter, shapes[parameter.name])
    batches = _broadcast(signature, shapes)
    values = {**known, **{name: math.prod(shape) for name, shape in batches.items()}}
    origins = _solve_axes(signature, axes, values)

    for parameter, term, extent in axes:
        if evaluate(term.formula, values) != extent:
            raise Misfit(
                f"`{parameter.name}` must have shape {declared_shape(parameter)}"
                f"{_where(term, values, origins, parameter)}, "
                f"but has shape {spelled(shapes[parameter.name])}"
            )
    for term in signature.requires:
        if not evaluate(term.formula, values):
            raise Misfit(f"requires `{term.text}`, which is false{_where(term, values, origins)}")
    for name in signature.dimensions:
        if values[name] >= EXTENT_LIMIT:
            raise Misfit(f"`{name}` is {values[name]}, and a dimension must be below 2^48")
    for result in signature.results:
        for term in result.shape or ():
            value = evaluate(term.formula, values)
            if isinstance(value, bool | float) or not 0 <= value < EXTENT_LIMIT:
                raise Misfit(
                    f"the result `{result.name}` would have the extent `{term.text}` = {value}"
                    f"{_where(term, values, origins)}, and an extent must be a whole number "
                    "that is not negative and is below 2^48"
                )
    return Extents(values, batches)


def names_checked(signature: Signature) -> set[str]:
    """The names that some shape or `requires` depends on."""
    terms = [term for each in signature.parameters + signature.results for term in each.shape or ()]
    return {name for term in (*terms, *signature.requires) for name in names_in(term.formula)}


def declared_shape(parameter: Parameter) -> str:
    batch = [f"*{parameter.batch}"] if parameter.batch else []
    return spelled([*batch, *(term.text for term in parameter.shape or ())])


def _named_axes(parameter: Parameter, shape: Shape) -> list[_Axis]:
    terms = parameter.shape or ()
    batch_rank = len(shape) - len(terms)
    if batch_rank < 0 or (batch_rank and not parameter.batch):
        raise Misfit(
            f"`{parameter.name}` must have shape {declared_shape(parameter)}, with "
            f"{'at least ' if parameter.batch else ''}{len(terms)} "
            f"{'axis' if len(terms) == 1 else 'axes'}, but has shape {spelled(shape)}"
        )
    return [_Axis(parameter, *pair) for pair in zip(terms, shape[batch_rank:], strict=True)]


def _broadcast(signature: Signature, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    batches: dict[str, Shape] = {}
    carriers = [
        (parameter, parameter.batch, shape[: len(shape) - len(parameter.shape or ())])
        for parameter in signature.parameters
        if parameter.batch and (shape := shapes.get(parameter.name)) is not None
    ]
    for parameter, batch, own in carriers:
        so_far = batches.get(batch, ())
        pairs = list(
            zip(
                (1,) * (len(own) - len(so_far)) + so_far,
                (1,) * (len(so_far) - len(own)) + own,
                strict=True,
            )
        )
        if any(left != right and 1 not in (left, right) for left, right in pairs):
            raise Misfit(
                f"`{parameter.name}` has {spelled(own)} for `*{batch}`, which does not "
                f"broadcast with the {spelled(so_far)} of the arguments before it"
            )
        batches[batch] = tuple(right if left == 1 else left for left, right in pairs)
    for parameter, batch, own in carriers:
        full = batches[batch]
        if parameter.mutable and (1,) * (len(full) - len(own)) + own != full:
            raise Misfit(
                f"`{parameter.name}` is `mut`, so it cannot stretch from {spelled(own)} "
                f"to the {spelled(full)} of `*{batch}`"
            )
    return batches


def _solve_axes(
    signature: Signature, axes: list[_Axis], values: dict[str, Number]
) -> dict[str, Parameter]:
    """Completes `values`. Gives the parameter that each newly bound name came from."""
    origins: dict[str, Parameter] = {}

    def propagate() -> None:
        bound = None
        while bound != len(values):
            bound = len(values)
            # A name that stands alone goes first: it can be read off, and never misfits.
            for axis in sorted(axes, key=lambda axis: not isinstance(axis.term.formula, str)):
                unknown = names_in(axis.term.formula) - values.keys()
                if len(unknown) == 1:
                    (name,) = unknown
                    if (
                        root := _root(axis, name, values, name in signature.dimensions)
                    ) is not None:
                        values[name], origins[name] = root, axis.parameter

    propagate()
    for generic in signature.generics:
        if isinstance(generic, ConstGeneric) and generic.name not in values:
            if generic.default is None:
                raise Misfit(f"no argument tells the generic `{generic.name}`; pass it by name")
            values[generic.name] = generic.default
            propagate()
    for name in signature.dimensions:
        if name not in values:
            # Every extent that holds it multiplies it by 0.
            values[name] = 0
            propagate()
    return origins


def _root(axis: _Axis, name: str, values: Mapping[str, Number], is_extent: bool) -> Number | None:
    """The value of `name` that gives the axis its extent, or None if the axis does not tell."""
    at_0, at_1, at_2 = (evaluate(axis.term.formula, {**values, name: n}) for n in range(3))
    slope = at_1 - at_0
    if slope == 0 or at_2 - at_1 != slope:
        return None
    root, remainder = (axis.extent - at_0) // slope, (axis.extent - at_0) % slope
    if remainder or (is_extent and root < 0):
        raise Misfit(
            f"`{axis.parameter.name}` must have shape {declared_shape(axis.parameter)}, but no "
            f"whole, non-negative `{name}` makes `{axis.term.text}` equal its extent {axis.extent}"
        )
    return root


def _where(
    term: Term,
    values: Mapping[str, Number],
    origins: Mapping[str, Parameter],
    culprit: Parameter | None = None,
) -> str:
    """The values of the names in `term`, and the arguments that they came from."""
    parts = [
        f"{name} = {values[name]}"
        + (f" (from `{origins[name].name}`)" if origins.get(name, culprit) is not culprit else "")
        for name in sorted(names_in(term.formula))
    ]
    return f" with {', '.join(parts)}" if parts else ""
