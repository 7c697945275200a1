"""Which of the supported CPUs this process runs on. It asks NumPy, so that LLVM stays unloaded."""

from __future__ import annotations

import os
import platform
from functools import cache
from importlib import import_module
from pathlib import Path

from klc.compiler.abi.targets import TARGETS
from klc.lang.errors import DeviceError

_X86_FEATURES = {
    "x86-64-v3": ("AVX", "AVX2", "F16C", "FMA3"),
    "x86-64-v4": ("AVX2", "AVX512F", "AVX512BW", "AVX512CD", "AVX512DQ", "AVX512VL"),
}
_WANTED = {feature for features in _X86_FEATURES.values() for feature in features}


def host_arch() -> str:
    """The CPU to generate code for: the best that runs here, unless `KLC_CPU_ARCH` says less."""
    best = _detected_arch()
    chosen = os.environ.get("KLC_CPU_ARCH") or best
    if chosen not in archs_within(best):
        raise DeviceError(
            f"KLC_CPU_ARCH is {chosen!r}, but this CPU runs only {', '.join(archs_within(best))}"
        )
    return chosen


@cache
def archs_within(arch: str) -> tuple[str, ...]:
    """The architectures whose code runs on `arch`, best first."""
    family = [name for name, target in TARGETS.items() if target.family == TARGETS[arch].family]
    older = [name for name in family[: family.index(arch)] if not TARGETS[name].has_warpgroups]
    return (arch, *reversed(older))


@cache
def _detected_arch() -> str:
    system, machine = platform.system(), platform.machine()
    if system == "Linux" and machine == "aarch64":
        return "aarch64"
    if system != "Linux" or machine != "x86_64":
        raise DeviceError(f"KL runs on Linux on x86-64-v3 or aarch64, not {system} on {machine}")
    present = _features_from_numpy() or _features_from_linux()
    for arch, features in reversed(_X86_FEATURES.items()):
        if all(present[feature] for feature in features):
            return arch
    raise DeviceError("KL needs an x86-64-v3 CPU, and this one lacks AVX2, FMA or F16C")


def _features_from_numpy() -> dict[str, bool] | None:
    """What the processor itself says, or None if NumPy's private table of that has changed."""
    try:
        table = import_module("numpy._core._multiarray_umath").__cpu_features__
        return {feature: bool(table[feature]) for feature in _WANTED}
    except (ImportError, AttributeError, LookupError, TypeError):
        return None


def _features_from_linux() -> dict[str, bool]:
    """What the kernel says. Under an emulator that describes the host, so it comes second."""
    with Path("/proc/cpuinfo").open() as lines:
        flags = next((line.upper().split() for line in lines if line.startswith("flags")), [])
    return {feature: feature.replace("FMA3", "FMA") in flags for feature in _WANTED}
