"""What the runtime asks of the compiler, and what it gets back. Importing this loads no LLVM.

The compiler looks at one example call, and records each property that it relied on as a guard.
The code then serves every call whose slots satisfy the guards.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from klc.compiler.abi.slots import Address, Slot, Slots
from klc.lang.elements import Elem
from klc.lang.formula import Formula, variables_in
from klc.lang.signature import Generics

ADDRESS_MODULUS = 64
"""Guards see an address only modulo this."""


@dataclass(frozen=True)
class Request:
    kernel: str
    """A kernel's name, or a test's key in `Program.tests`."""
    generics: Generics
    device: Literal["cpu", "cuda"]
    arch: str
    """A key of `klc.compiler.abi.targets.TARGETS`."""
    host_arch: str
    """The CPU that runs the entry. The same as `arch` on the CPU."""
    batch_ranks: Mapping[str, int] = field(default_factory=dict)
    """How many axes each batch has, once neighbours that step evenly are merged. At least 1."""
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each result that is the very same view as some parameters, those parameters."""
    example: Slots = field(default_factory=dict)
    """Slots of the call to tune for. Nothing is assumed of a slot that is left out."""
    granted: Formula = True
    """The `when` of some `@schedule`, to take as true where the example cannot tell."""

    def at_any_address(self) -> Request:
        """The same request, for code that assumes nothing of where the tensors lie."""
        rest: Slots = {
            slot: value for slot, value in self.example.items() if not isinstance(slot, Address)
        }
        return replace(self, example=rest)


@dataclass(frozen=True)
class Site:
    """A check that can fail at run time."""

    key: int
    """Positive, and derived from the other fields, so it is unique across modules."""
    message: str
    """A `str.format` template with one `{}` for each value that the failure records."""
    file: str
    line: int
    column: int
    width: int
    source_line: str


@dataclass(frozen=True)
class LaunchInfo:
    symbol: str
    """The function's name in the PTX."""
    label: str
    """The `@trace` label, or else the kernel's name."""
    threads: int
    """Threads in a GPU block."""
    shared_bytes: int = 0
    """The dynamic shared memory of one."""
    tensor_maps: int = 0
    """How many of its parameters are tensor maps. They come last."""


@dataclass(frozen=True)
class Variant:
    """Native code for one class of calls. `klc.compiler.abi.entry` says how to call it."""

    slots: tuple[tuple[Slot, Elem], ...]
    """The entry's argument block, in order."""
    needs: tuple[Formula, ...]
    """Guards without which the code is wrong."""
    prefers: tuple[Formula, ...]
    """Guards without which the compiler would have chosen other code."""
    launches: tuple[LaunchInfo, ...]
    sites: tuple[Site, ...]
    object_code: bytes
    """A relocatable object with no undefined symbols, which defines `abi.entry.ENTRY`."""
    ptx: str
    """Empty on the CPU."""

    @property
    def guards(self) -> tuple[Formula, ...]:
        """All of them, first those that most often tell it from another variant."""
        return self.prefers + self.needs

    @property
    def is_for_some_addresses(self) -> bool:
        variables = (variable for guard in self.guards for variable in variables_in(guard))
        return any(isinstance(variable, Address) for variable in variables)

    def standing_before(self, fallback: Variant) -> Variant:
        """This code, for only those calls that `fallback`, its request at any address, serves too.

        The two give the same bits, but code for any other request may not. Where variants are
        compiled ahead, addresses may therefore choose between such a pair and nothing else.
        """
        needs, prefers = self.needs + fallback.needs, self.prefers + fallback.prefers
        return replace(
            self, needs=tuple(dict.fromkeys(needs)), prefers=tuple(dict.fromkeys(prefers))
        )


class AliasRefusedError(Exception):
    """The compiler cannot prove that `result` may overwrite `parameter` in place."""

    def __init__(self, result: str, parameter: str) -> None:
        super().__init__(result, parameter)
        self.result = result
        self.parameter = parameter
