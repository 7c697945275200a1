"""Decides whether `vmap` needs a call for each slice, or can add its axis to the kernel's `*B`."""

from __future__ import annotations

from collections.abc import Collection
from functools import lru_cache

from klc.compiler.abi.build import COMPILING
from klc.lang.elements import Elem
from klc.lang.machine import Machine
from klc.lang.signature import GenericChoice
from klc.runtime.arrays.view import Shape
from klc.runtime.python.kernel import Kernel, unit_of
from klc.runtime.transforms.abstract import AbstractCall


def joined_shapes(
    kernel: Kernel, call: AbstractCall, mapped: Collection[str], size: int
) -> dict[str, Shape] | None:
    """The shapes that the `mapped` tensors take in one call for all `size` slices, if there is one.

    `call` is that of one slice. The new axis comes first, in the results too.
    """
    signature = call.signature
    changing = [
        t for t in signature.tensors.values() if t.name in mapped or signature.is_written(t)
    ]
    batch, *others = {tensor.batch for tensor in changing}
    if batch is None or others or batch in signature.names_checked:
        return None
    generics = tuple(
        (n, v if isinstance(v, Elem | float | str) else int(v)) for n, v in call.generics.items()
    )
    if not _is_separable(kernel, generics, batch):
        return None
    shapes = {}
    for name in mapped:
        shape = call.tensors[name].shape
        missing = len(call.extents.shape_of(signature.tensors[name])) - len(shape)
        shapes[name] = (size, *(1,) * missing, *shape)
    return shapes


@lru_cache(maxsize=256)
def _is_separable(
    kernel: Kernel, generics: tuple[tuple[str, GenericChoice], ...], batch: str
) -> bool:
    with COMPILING:
        from klc.lang.analysis.separability import is_separable

        program = unit_of(kernel).program
        return is_separable(program.instantiate(kernel.__name__, dict(generics), Machine()), batch)
