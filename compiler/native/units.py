"""Compiles each service to an object of its own, for the Python runtime."""

from __future__ import annotations

from klc.compiler.abi.build import Service
from klc.compiler.abi.targets import TARGETS
from klc.compiler.llvm import toolchain
from klc.compiler.native import affinity, cpu, cuda, entry, objects, pool, xla
from klc.compiler.native.words import NativeModule, NativeSymbol

PUBLIC: dict[Service, tuple[NativeSymbol, ...]] = {
    "cpu": (
        cpu.run_on_cpu,
        cpu.on_interrupt,
        cpu.INTERRUPT,
        pool.POOL,
        pool.forget_workers,
        affinity.usable_cpus,
    ),
    "cuda": (cuda.run_on_gpu, cuda.prepare_gpu),
    "entry": (entry.fast_entry, objects.INTERPRETER),
    "xla": (xla.xla_on_cpu, xla.xla_on_gpu, xla.XLA_CALLS),
}


def build(service: Service, arch: str) -> bytes:
    family = TARGETS[arch].family
    baseline = next(target for target in TARGETS.values() if target.family == family)
    module = NativeModule(baseline)
    module.publish(*PUBLIC[service])
    # Optimising would treble the time to compile, for a few nanoseconds a call.
    return toolchain.object_code(baseline, str(module), optimise=False)
