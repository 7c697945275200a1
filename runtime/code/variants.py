"""Finds code for a call: in memory, in the `.klm`, in the disk cache, or from the compiler.

Nothing here knows what code is specialised on. It only evaluates the guards that come with it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Literal, NamedTuple

from klc.compiler.abi.build import COMPILING, compile_simulation, compile_variant
from klc.compiler.abi.slots import Address, Slots
from klc.compiler.abi.targets import TARGETS
from klc.compiler.abi.variant import ADDRESS_MODULUS, AliasRefusedError, Request, Variant
from klc.lang.errors import InternalError
from klc.lang.formula import Formula, evaluate
from klc.lang.signature import Generics, Signature
from klc.runtime.call.binding import Call
from klc.runtime.code import cache, codec
from klc.runtime.code.unit import Unit
from klc.runtime.devices import cuda, failures
from klc.runtime.devices.host import archs_within
from klc.runtime.errors import Misfit
from klc.runtime.native.executable import CpuExecutable, Failure

if TYPE_CHECKING:
    from klc.runtime.native.gpu import GpuExecutable


class Code(NamedTuple):
    """Code that is ready to run, and the calls that it is for."""

    guards: tuple[Formula, ...]
    run: Callable[..., Failure | None]
    """Takes the slots, and on a GPU the stream."""
    executable: CpuExecutable | GpuExecutable | None
    """None in the simulator."""


def request_of(
    signature: Signature,
    generics: Generics,
    arch: str,
    host: str,
    ranks: Mapping[str, int],
    aliases: Mapping[str, tuple[str, ...]],
    slots: Slots,
) -> Request:
    example = {
        slot: value % ADDRESS_MODULUS if isinstance(slot, Address) else value
        for slot, value in slots.items()
    }
    device: Literal["cpu", "cuda"] = "cuda" if TARGETS[arch].is_gpu else "cpu"
    return Request(signature.name, generics, device, arch, host, ranks, aliases, example)


def request_key(request: Request) -> str:
    """Equal for requests that differ only in their example."""
    choices = (request.generics, request.batch_ranks, request.aliases)
    parts = [f"{name}={value}" for chosen in choices for name, value in sorted(chosen.items())]
    return " ".join([request.kernel, request.arch, request.host_arch, *parts])


def holds(guards: Iterable[Formula], slots: Slots) -> bool:
    return all(evaluate(guard, slots) for guard in guards)


class Store:
    """The code of one kernel."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._known: dict[tuple[object, ...], list[Code]] = {}

    def code_for(self, call: Call, request: Request) -> Code:
        key = (call.device, call.place.gpu, request_key(request))
        if code := self._in_memory(key, request.example):
            return code
        with COMPILING:
            if code := self._in_memory(key, request.example):
                return code
            try:
                code = (
                    self._simulated(request)
                    if call.device == "sim"
                    else self._native(call, request)
                )
            except AliasRefusedError as refusal:
                raise Misfit(
                    f"the output for `{refusal.result}` is `{refusal.parameter}` itself, but this "
                    "kernel may read an element after writing over it; pass another array"
                ) from None
            if not holds(code.guards, request.example):
                raise InternalError(f"{request.kernel}: the guards refuse the call they came from")
            self._known.setdefault(key, []).append(code)
            return code

    def _in_memory(self, key: tuple[object, ...], slots: Slots) -> Code | None:
        return next((code for code in self._known.get(key, ()) if holds(code.guards, slots)), None)

    def _simulated(self, request: Request) -> Code:
        simulation = compile_simulation(self._unit.program, request)
        failures.register(simulation.sites)
        return Code(simulation.guards, simulation.run, None)

    def _native(self, call: Call, request: Request) -> Code:
        variant, guards = self._prebuilt(request) or self._cached(request)
        failures.register(variant.sites)
        executable: CpuExecutable | GpuExecutable
        if call.place.gpu is None:
            executable = CpuExecutable(variant)
        else:
            from klc.runtime.native.gpu import GpuExecutable

            device = cuda.gpu(call.place.gpu)
            functions = device.load(variant.ptx, [launch.symbol for launch in variant.launches])
            executable = GpuExecutable(variant, device.native, functions)
        return Code(guards, executable.run, executable)

    def _prebuilt(self, request: Request) -> tuple[Variant, tuple[Formula, ...]] | None:
        """The module's first variant that is tuned for the call, or else its last that is right.

        The guards given with it say just that, so earlier calls never sway the choice.
        """
        variants = [
            variant
            for arch, host in product(archs_within(request.arch), archs_within(request.host_arch))
            for variant in self._unit.prebuilt.get(
                request_key(replace(request, arch=arch, host_arch=host)), ()
            )
        ]
        ranked = [(each, each.needs + each.prefers) for each in variants]
        ranked += [(each, each.needs) for each in reversed(variants)]
        passed_over: list[Formula] = []
        for variant, guards in ranked:
            if holds(guards, request.example):
                return variant, (*guards, *passed_over)
            passed_over.append(_not_all(guards))
        return None

    def _cached(self, request: Request) -> tuple[Variant, tuple[Formula, ...]]:
        key = f"{self._unit.bundle.fingerprint} {request_key(request)}"
        for entry in cache.read(key):
            variant = codec.decode_variant(entry)
            if holds(guards := variant.needs + variant.prefers, request.example):
                return variant, guards

        variant = compile_variant(self._unit.program, request)
        guards = variant.needs + variant.prefers
        cache.write(key, codec.encode_variant(variant), name=cache.digest(guards))
        return variant, guards


def _not_all(guards: Iterable[Formula]) -> Formula:
    together: Formula = True
    for guard in guards:
        together = ("and", together, guard)
    return ("==", together, False)
