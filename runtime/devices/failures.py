"""Turns failure records into `KernelError`s.

A GPU reports late, perhaps during another kernel's call, so sites are known process-wide.
"""

from __future__ import annotations

from collections.abc import Iterable
from string import Formatter

from klc.compiler.abi.variant import Site
from klc.runtime.devices import cuda
from klc.runtime.errors import LocatedKernelError
from klc.runtime.native.executable import Failure

_sites: dict[int, Site] = {}


def register(sites: Iterable[Site]) -> None:
    _sites.update({site.key: site for site in sites})


def report(failure: Failure | None) -> None:
    if failure is not None:
        key, *values = failure
        site = _sites[key]
        count = sum(field is not None for _, field, _, _ in Formatter().parse(site.message))
        raise LocatedKernelError(site, values[:count])


def synchronize() -> None:
    """Waits for every GPU that kernels have run on. Raises `KernelError` if a check failed."""
    for device in cuda.opened_gpus():
        device.call("cuCtxSynchronize")
        report(device.services.take_failure())
