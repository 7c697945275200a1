"""One C function: a kernel, a choice of its generics, and the variants that serve it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from klc.compiler.abi.slots import Address, Slot, Stride
from klc.compiler.abi.variant import ADDRESS_MODULUS, Request, Variant
from klc.lang.binding import with_real_scalars, without_absent
from klc.lang.elements import Elem, Number
from klc.lang.errors import Error
from klc.lang.signature import ABSENT, BroadcastBatch, Generics, Parameter, Signature, concrete

GENERAL_BATCH_RANK = 4
"""How many axes of a batch, once those that step evenly are merged, the general variant takes."""


class ExportError(Error):
    """The kernels cannot be written as C functions, or cannot be linked."""


@dataclass(frozen=True)
class CFunction:
    """Those that differ only in which optional tensors are absent share a name, and a symbol."""

    name: str
    declared: Signature
    generics: Generics

    @cached_property
    def signature(self) -> Signature:
        return with_real_scalars(without_absent(self.declared, self.generics), self.generics)

    @property
    def arguments(self) -> tuple[Parameter, ...]:
        """Those of the C function."""
        return with_real_scalars(self.declared, self.generics).parameters + self.declared.results

    @property
    def absent(self) -> list[str]:
        return [each.name for each in self.arguments if self.generics.get(each.name) == ABSENT]

    @property
    def batches(self) -> list[str]:
        return [step.batch for step in self.signature.plan if isinstance(step, BroadcastBatch)]

    def elem(self, argument: Parameter) -> Elem:
        return concrete(argument.elem, self.generics)

    def example(self, *, aligned: bool) -> dict[Slot, Number]:
        """Neighbours on each last axis touch, and rows may be aligned. No size is known."""
        slots: dict[Slot, Number] = {}
        for tensor in self.signature.tensors.values():
            rank = len(tensor.shape or ()) + bool(tensor.batch)
            strides: list[Slot] = [Stride(tensor.name, axis) for axis in range(rank)]
            if aligned:
                slots |= dict.fromkeys([Address(tensor.name), *strides], ADDRESS_MODULUS)
            slots |= dict.fromkeys(strides[-1:], self.elem(tensor).size)
        return slots


@dataclass(frozen=True)
class Compiled:
    """A variant, whose entry has been renamed to `symbol`."""

    symbol: str
    variant: Variant
    request: Request


def identifier(text: str) -> str:
    """`text` with only the characters that C allows in a name."""
    cleaned = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")
    return cleaned if cleaned[:1].isalpha() else f"kl_{cleaned}"


def control_name(prefix: str, on_gpu: bool) -> str:
    """The one function that is not a kernel."""
    return f"{prefix}_synchronize" if on_gpu else f"{prefix}_set_num_threads"


def functions(
    prefix: str, signature: Signature, choices: Sequence[Generics]
) -> Iterator[CFunction]:
    """One function for each choice of generics, named after those in which the choices differ."""
    for generics in choices:
        named = [(each.name, generics[each.name]) for each in signature.generics]
        varying = [v for name, v in named if any(each[name] != v for each in choices)]
        name = identifier("_".join([prefix, signature.name, *map(str, varying)]))
        yield CFunction(name, signature, generics)
