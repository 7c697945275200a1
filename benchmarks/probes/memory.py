"""The most memory that a KL call holds beside its arguments and its result."""

from __future__ import annotations

import ctypes
import re
from pathlib import Path

import torch

from benchmarks.probes.sides import as_tensor, calls
from benchmarks.probes.timing import TimedCall
from benchmarks.probes.workload import Workload, workload
from benchmarks.results import KL, Measurement
from benchmarks.rows import SuiteRow


def largest_input(row: SuiteRow, device: str) -> Measurement:
    return Measurement(max(tensor.nbytes for tensor in workload(row, device).tensors))


def temporary_bytes(row: SuiteRow, device: str) -> Measurement:
    # A small call loads the compiler. A full one might leave its scratch behind for reuse.
    calls(KL, Workload(row.scaled(1 / 64), device))[0]()
    (call,) = calls(KL, workload(row, device))
    return Measurement(max(0, _on_gpu(call) if device == "cuda" else _on_cpu(call)))


def _on_cpu(call: TimedCall) -> int:
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _peak_resident()
    result = as_tensor(call())
    return _peak_resident() - before - result.nbytes


def _peak_resident() -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def _on_gpu(call: TimedCall) -> int:
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    before, _ = torch.cuda.mem_get_info()
    result = as_tensor(call())
    # Scratch taken in stream order stays with its pool until the next synchronisation.
    after, _ = torch.cuda.mem_get_info()
    return before - after - result.nbytes
