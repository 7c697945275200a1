"""The order in which the shapes of a call's arguments bind its callee's dimensions.

The checker follows this order itself when it inlines a call. For a kernel, whose callers come
later, it writes the order down as the plan in its `Signature`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from klc.lang.elements import Number, real
from klc.lang.formula import linear_form, names_in
from klc.lang.signature import (
    ABSENT,
    BindingStep,
    BroadcastBatch,
    CheckExtent,
    CheckRequirement,
    ComputeExtent,
    ConstGeneric,
    Generics,
    NamedAxis,
    Parameter,
    Signature,
    SolveFor,
    TakeDefault,
    concrete,
)

_Extent = TypeVar("_Extent")


def propagate(
    extents: Iterable[_Extent], is_name: Callable[[_Extent], bool], solve: Callable[[_Extent], bool]
) -> None:
    """Offers each extent to `solve`, round after round, until it learns nothing from any.

    A name that stands alone goes first: it can be read off, and never misfits.
    """
    ordered = sorted(extents, key=lambda extent: not is_name(extent))
    # Unlike `any`, `sum` finishes each round.
    while sum(map(solve, ordered)):
        pass


def plan_binding(signature: Signature) -> tuple[BindingStep, ...]:
    """The steps that take any call from its shapes and numbers to the shapes of its results."""
    planner = _Planner(signature)
    planner.solve()
    for generic in signature.generics:
        if isinstance(generic, ConstGeneric):
            planner.default(TakeDefault(generic.name, generic.default))
    for name in signature.dimensions:
        # If a call leaves it open, every extent that holds it multiplies it by 0.
        planner.default(TakeDefault(name, 0))
    return (
        *planner.steps,
        *(CheckExtent(axis) for axis in planner.axes if axis not in planner.read_off),
        *map(CheckRequirement, signature.requires),
        *(ComputeExtent(axis) for result in signature.results for axis in result.axes),
    )


def without_absent(signature: Signature, generics: Generics) -> Signature:
    """The signature of the code for these generics, which knows nothing of an absent tensor."""
    kept = tuple(each for each in signature.parameters if generics.get(each.name) != ABSENT)
    if len(kept) == len(signature.parameters):
        return signature
    reduced = replace(signature, parameters=kept)
    return replace(reduced, plan=plan_binding(reduced))


def with_real_scalars(signature: Signature, generics: Generics) -> Signature:
    """The signature as code has it, with each complex scalar `z` as `z.re` and `z.im`."""

    def parts(parameter: Parameter) -> Iterator[Parameter]:
        elem, default = concrete(parameter.elem, generics), parameter.default
        if parameter.shape is not None or not elem.is_complex:
            yield parameter
            return
        for name, value in parts_by_name(parameter.name, 0 if default is None else default).items():
            yield Parameter(name, real(elem), None, default=None if default is None else value)

    parameters = tuple(part for each in signature.parameters for part in parts(each))
    if parameters == signature.parameters:
        return signature
    return replace(signature, parameters=parameters)


def parts_by_name(name: str, number: Number) -> dict[str, Number]:
    """The two real scalars that a complex one is passed as."""
    return {f"{name}.re": float(number.real), f"{name}.im": float(number.imag)}


class _Planner:
    """A name is *certain* once every call has a value for it, and *possible* once some call has.

    The two differ for a `const` that callers may leave out, and for the `N` of `k * N`.
    """

    def __init__(self, signature: Signature) -> None:
        parameters = signature.parameters
        batches = dict.fromkeys(each.batch for each in parameters if each.batch)
        self.axes = [axis for parameter in parameters for axis in parameter.axes]
        self.read_off: set[NamedAxis] = set()
        self.steps: list[BindingStep] = [
            BroadcastBatch(batch, tuple(each.name for each in parameters if each.batch == batch))
            for batch in batches
        ]
        self._certain = {*batches, *(each.name for each in parameters if each.shape is None)}
        self._possible = self._certain | {generic.name for generic in signature.generics}
        self._most_tries = len(signature.dimensions) + len(signature.generics)
        self._tries: Counter[SolveFor] = Counter()
        self._exhausted: set[SolveFor] = set()
        """Steps that would learn nothing if they were tried again now."""

    def solve(self) -> None:
        self._tries.clear()
        for solve in (self._solve_certainly, self._solve_possibly):
            propagate(self.axes, lambda axis: isinstance(axis.term.formula, str), solve)

    def default(self, step: TakeDefault) -> None:
        if step.name not in self._certain:
            self._certain.add(step.name)
            self._add(step, None)
            self.solve()

    def _solve_certainly(self, axis: NamedAxis) -> bool:
        for step in self._solutions(axis, self._certain):
            if isinstance(step.slope, int) and step.slope:
                if axis.term.formula == step.name and step.name not in self._possible:
                    self.read_off.add(axis)
                self._certain.add(step.name)
                self._add(step, axis)
                return True
        return False

    def _solve_possibly(self, axis: NamedAxis) -> bool:
        steps = [
            step
            for step in self._solutions(axis, self._possible)
            if step not in self._exhausted and self._tries[step] < self._most_tries
        ]
        for step in steps:
            self._add(step, axis)
        self._exhausted.update(steps)
        self._tries.update(steps)
        return bool(steps)

    def _solutions(self, axis: NamedAxis, known: set[str]) -> list[SolveFor]:
        """A step for each open name that the axis is linear in, and whose others are `known`."""
        names = names_in(axis.term.formula)
        return [
            SolveFor(name, axis, *form)
            for name in sorted(names - self._certain)
            if names - {name} <= known and (form := linear_form(axis.term.formula, name))
        ]

    def _add(self, step: SolveFor | TakeDefault, source: NamedAxis | None) -> None:
        self.steps.append(step)
        self._possible.add(step.name)
        self._exhausted -= {
            waiting
            for waiting in self._exhausted
            if waiting.axis != source
            and step.name in names_in(waiting.axis.term.formula) - {waiting.name}
        }
