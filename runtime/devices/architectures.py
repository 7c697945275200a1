"""Which architecture a device's code is made for."""

from __future__ import annotations

from typing import Literal, TypeAlias

from klc.lang.errors import DeviceError
from klc.runtime.devices import cuda
from klc.runtime.host import archs_within, host_arch

Device: TypeAlias = Literal["cpu", "cuda", "sim"]

SIMULATED_ARCH = "sm_90a"
OLDEST_GPU_ARCH = "sm_80"


def arch_for(target: Device) -> str:
    """What this machine has. With no GPU, `cuda` means code that runs on any."""
    if target == "cpu":
        return host_arch()
    if target == "sim":
        return cuda.chosen_arch(archs_within(SIMULATED_ARCH), "the simulator")
    try:
        return cuda.gpu(0).arch
    except DeviceError:
        return OLDEST_GPU_ARCH
