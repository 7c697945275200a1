"""Names the hardware and the software that a run used."""

from __future__ import annotations

import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

PACKAGES = ("kl-lang", "llvmlite", "numpy", "numba", "torch", "triton", "cupy-cuda13x")


def describe(device: str, threads: int) -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    facts = {"CPU": model[1] if model else platform.machine(), "threads": str(threads)}
    if device == "cuda":
        import torch

        facts["GPU"] = torch.cuda.get_device_name()
    facts["Python"] = platform.python_version()
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    return facts
