"""What a plan compiles to. `host` is the CPU that runs its entry."""

from __future__ import annotations

from klc.compiler.abi.targets import TARGETS, Target
from klc.compiler.lane.matrices import StartProduct
from klc.compiler.lane.ops import Plan
from klc.compiler.llvm import emit, toolchain
from klc.lang.ir.traverse import contains


def object_code(plan: Plan, host: Target) -> bytes:
    """A relocatable object with no undefined symbols."""
    return toolchain.object_code(host, emit.host_module(plan, host))


def assembly(plan: Plan, host: Target) -> str:
    """The same code as `object_code`, to be read."""
    return toolchain.assembly(host, emit.host_module(plan, host))


def ptx(plan: Plan) -> str:
    """Empty for a CPU plan."""
    return toolchain.assembly(_gpu_of(plan), emit.device_module(plan)) if plan.target.is_gpu else ""


def llvm_text(plan: Plan, host: Target) -> str:
    """The optimised IR that does the work: for a GPU plan, that of its launches."""
    if plan.target.is_gpu:
        return toolchain.optimised(_gpu_of(plan), emit.device_module(plan))
    return toolchain.optimised(host, emit.host_module(plan, host))


def _gpu_of(plan: Plan) -> Target:
    """Code that starts no warpgroup product can run on later GPUs too."""
    is_portable = not any(contains(launch.body, StartProduct) for launch in plan.launches)
    return TARGETS[plan.target.portable_arch or plan.target.arch] if is_portable else plan.target
