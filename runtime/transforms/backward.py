"""Which values of a forward call its gradient takes, and in what order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from klc.lang.elements import Elem, real
from klc.lang.signature import Parameter, Signature, TypeGeneric, concrete
from klc.runtime.python.kernel import Kernel, internals

_Array = TypeVar("_Array")


class Backward(NamedTuple):
    """`seeds` and `takes` place the forward results whose adjoints, and whose values, it takes."""

    kernel: Kernel
    seeds: tuple[int, ...]
    takes: tuple[int, ...]

    def kept(self, results: Sequence[_Array]) -> list[_Array]:
        """The results that must be saved for it."""
        return [results[at] for at in self.takes]

    def seeded(self, adjoints: Sequence[_Array]) -> list[_Array]:
        """Its first arguments, given every result's adjoint. Then come `kept` and the call's."""
        return [adjoints[at] for at in self.seeds]


def backward_of(kernel: Kernel, wrt: Sequence[str]) -> Backward:
    """Raises `CompileError` if the kernel has no such gradient."""
    gradient = kernel.gradient(wrt)
    forward, backward = internals(kernel).signature, internals(gradient).signature
    seeds = [at for at, result in enumerate(forward.results) if _may_be_float(forward, result)]
    names = [result.name for result in forward.results]
    taken = backward.parameters[len(seeds) : -len(forward.parameters)]
    return Backward(gradient, tuple(seeds), tuple(names.index(each.name) for each in taken))


def _may_be_float(signature: Signature, result: Parameter) -> bool:
    if isinstance(result.elem, Elem):
        return real(result.elem).is_float
    name = result.elem.name
    allowed = {g.name: g.allowed for g in signature.generics if isinstance(g, TypeGeneric)}
    return any(real(concrete(result.elem, {name: elem})).is_float for elem in allowed[name])
