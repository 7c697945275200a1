"""Which architecture a device's code is made for."""

from __future__ import annotations

from klc.compiler.targets import TARGETS
from klc.lang.errors import DeviceError
from klc.runtime import cuda
from klc.runtime.arguments import Device
from klc.runtime.host import host_arch

SIMULATED_ARCH = "sm_90"
OLDEST_GPU_ARCH = "sm_80"


def arch_for(target: Device, arch: str | None = None) -> str:
    """Checks `arch` against `target`. None and `native` mean what this machine has."""
    if arch not in (None, "native"):
        fitting = [name for name, known in TARGETS.items() if known.is_gpu == (target != "cpu")]
        if arch not in fitting:
            raise DeviceError(
                f"{arch!r} is not an architecture for {target}; choose from {', '.join(fitting)}"
            )
        return arch
    if target != "cuda":
        return host_arch() if target == "cpu" else SIMULATED_ARCH
    try:
        return cuda.gpu(0).arch
    except DeviceError:
        return OLDEST_GPU_ARCH
