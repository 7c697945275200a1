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
from klc.runtime import cache
from klc.runtime.code import codec
from klc.runtime.code.unit import Unit
from klc.runtime.devices import cuda, failures
from klc.runtime.devices.architectures import Device
from klc.runtime.errors import Misfit
from klc.runtime.host import archs_within
from klc.runtime.native.executable import CpuExecutable, Failure

if TYPE_CHECKING:
    from klc.runtime.native.gpu import GpuExecutable


GuardFormulas = tuple[Formula, ...]


class LoadedCode(NamedTuple):
    """Code that is ready to run, for calls that differ from `request` only in their slots."""

    request: Request
    guards: GuardFormulas
    rivals: tuple[GuardFormulas, ...]
    """The guards of code that takes precedence, whether it is loaded or not."""
    run: Callable[..., Failure | None]
    """Takes the slots, and on a GPU the stream."""
    executable: CpuExecutable | GpuExecutable | None
    """None in the simulator."""

    def serves(self, slots: Slots) -> bool:
        return holds(self.guards, slots) and not any(holds(each, slots) for each in self.rivals)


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


class _Found(NamedTuple):
    variant: Variant
    guards: GuardFormulas
    rivals: tuple[GuardFormulas, ...] = ()


class CodeStore:
    """The code of one kernel."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._by_key: dict[tuple[object, ...], list[LoadedCode]] = {}
        self._by_device: dict[tuple[Device, int | None], list[LoadedCode]] = {}

    def loaded(self, device: Device, gpu: int | None) -> list[LoadedCode]:
        """The code that is in memory for a device, oldest first."""
        return self._by_device.setdefault((device, gpu), [])

    def code_for(self, request: Request, device: Device, gpu: int | None) -> LoadedCode:
        key = (device, gpu, request_key(request))
        if code := self._in_memory(key, request.example):
            return code
        with COMPILING:
            if code := self._in_memory(key, request.example):
                return code
            try:
                code = self._simulated(request) if device == "sim" else self._native(request, gpu)
            except AliasRefusedError as refusal:
                raise Misfit(
                    f"the output for `{refusal.result}` is `{refusal.parameter}` itself, but this "
                    "kernel may read an element after writing over it; pass another array"
                ) from None
            if not code.serves(request.example):
                raise InternalError(f"{request.kernel}: the guards refuse the call they came from")
            self.loaded(device, gpu).append(code)
            self._by_key.setdefault(key, []).append(code)
            return code

    def _in_memory(self, key: tuple[object, ...], slots: Slots) -> LoadedCode | None:
        return next((code for code in self._by_key.get(key, ()) if code.serves(slots)), None)

    def _simulated(self, request: Request) -> LoadedCode:
        simulation = compile_simulation(self._unit.program, request)
        failures.register(simulation.sites)
        return LoadedCode(request, simulation.guards, (), simulation.run, None)

    def _native(self, request: Request, gpu: int | None) -> LoadedCode:
        variant, guards, rivals = self._prebuilt(request) or self._cached(request)
        failures.register(variant.sites)
        executable: CpuExecutable | GpuExecutable
        if gpu is None:
            executable = CpuExecutable(variant)
        else:
            from klc.runtime.native.gpu import GpuExecutable

            device = cuda.gpu(gpu)
            functions = device.load(variant.ptx, [launch.symbol for launch in variant.launches])
            executable = GpuExecutable(variant, device.services, functions)
        return LoadedCode(request, guards, rivals, executable.run, executable)

    def _prebuilt(self, request: Request) -> _Found | None:
        """The module's first variant that is tuned for the call, or else its last that is right.

        The guards and rivals given with it say just that, so earlier calls never sway the choice.
        """
        variants = [
            variant
            for arch, host in product(archs_within(request.arch), archs_within(request.host_arch))
            for variant in self._unit.prebuilt.get(
                request_key(replace(request, arch=arch, host_arch=host)), ()
            )
        ]
        ranked = [(each, each.guards) for each in variants]
        ranked += [(each, each.needs) for each in reversed(variants)]
        for rank, (variant, guards) in enumerate(ranked):
            if holds(guards, request.example):
                return _Found(variant, guards, tuple(rival for _, rival in ranked[:rank]))
        return None

    def _cached(self, request: Request) -> _Found:
        key = f"{self._unit.bundle.fingerprint} {request_key(request)}"
        for entry in cache.read(key):
            variant = codec.decode_variant(entry)
            if holds(variant.guards, request.example):
                return _Found(variant, variant.guards)

        variant = compile_variant(self._unit.program, request)
        cache.write(key, codec.encode_variant(variant), name=cache.digest(variant.guards))
        return _Found(variant, variant.guards)
