"""Which architecture a device's code is made for."""

from __future__ import annotations

from typing import Literal, TypeAlias

from klc.lang.errors import DeviceError
from klc.runtime.devices import cuda
from klc.runtime.host import host_arch

Device: TypeAlias = Literal["cpu", "cuda", "sim"]

SIMULATED_ARCH = "sm_90"
OLDEST_GPU_ARCH = "sm_80"


def arch_for(target: Device) -> str:
    """What this machine has. With no GPU, `cuda` means code that runs on any."""
    if target != "cuda":
        return host_arch() if target == "cpu" else SIMULATED_ARCH
    try:
        return cuda.gpu(0).arch
    except DeviceError:
        return OLDEST_GPU_ARCH
