"""What is known of a call from the types and shapes of its tensors, before they have memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from klc.lang.binding import parts_by_name, with_real_scalars, without_absent
from klc.lang.elements import Elem, Number
from klc.lang.signature import ConstGeneric, Generics, Parameter, Signature, concrete, numbers_in
from klc.runtime.arrays.view import Shape, elem_named
from klc.runtime.call.generics import choose_types, given_generics
from klc.runtime.call.shapes import CallExtents, solve
from klc.runtime.errors import Misfit, about, argument_error


class AbstractTensor(NamedTuple):
    elem: Elem
    shape: Shape


class AbstractCall(NamedTuple):
    """Its extents may be a framework's symbolic integers."""

    signature: Signature
    tensors: Mapping[str, AbstractTensor]
    """Of the parameters."""
    generics: Generics
    extents: CallExtents

    @property
    def results(self) -> list[AbstractTensor]:
        return [
            AbstractTensor(concrete(result.elem, self.generics), self.extents.shape_of(result))
            for result in self.signature.results
        ]


def abstract_call(
    signature: Signature,
    arrays: Mapping[str, tuple[str, Shape]],
    scalars: Mapping[str, Any],
    generics: Mapping[str, object],
) -> AbstractCall:
    """Raises `ArgumentError` if the call does not fit.

    Each of `arrays` is the name of a dtype, and a shape. A scalar may be left to its default.
    """
    presence = signature.presence(arrays)
    signature = without_absent(signature, presence)
    try:
        tensors = {}
        for name, (dtype, shape) in arrays.items():
            with about(name):
                tensors[name] = AbstractTensor(elem_named(dtype), shape)
        given = given_generics(signature, generics)
        elems = {name: tensor.elem for name, tensor in tensors.items()}
        samples = {name: [_sample(value)] for name, value in scalars.items()}
        types = choose_types(signature, given, elems, samples, hints={})
        known = {**_defaults(signature.parameters), **scalars, **numbers_in(given)}
        for each in signature.parameters:
            if each.shape is None and concrete(each.elem, types).is_complex:
                known |= parts_by_name(each.name, known[each.name])
        extents = solve(signature, {name: each.shape for name, each in tensors.items()}, known)
    except Misfit as fault:
        raise argument_error(signature, fault) from None
    solved = {
        g.name: extents.values[g.name] for g in signature.generics if isinstance(g, ConstGeneric)
    }
    chosen = {**presence, **given, **types, **solved}
    return AbstractCall(with_real_scalars(signature, types), tensors, chosen, extents)


def _defaults(parameters: tuple[Parameter, ...]) -> dict[str, Number]:
    return {each.name: each.default for each in parameters if each.default is not None}


def _sample(number: Any) -> Any:
    """Only its kind matters, and a symbolic float is no `float` but has its methods."""
    return 0.0 if hasattr(number, "hex") else number
