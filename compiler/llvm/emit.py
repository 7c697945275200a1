"""A plan as LLVM IR text, before optimisation. This loads no LLVM."""

from __future__ import annotations

from klc.compiler.abi.entry import ENTRY
from klc.compiler.abi.targets import Target
from klc.compiler.lane.ops import Plan
from klc.compiler.llvm import cpu, gpu
from klc.compiler.llvm.writer import LLVMModule


def host_module(plan: Plan, host: Target, entry: str = ENTRY) -> str:
    """The entry, and for a CPU plan its tasks. Only `entry` is visible outside the module."""
    module = LLVMModule(host)
    on_host = () if plan.target.is_gpu else plan.launches
    tasks = {launch: cpu.write_task(module, launch) for launch in on_host}
    cpu.write_entry(module, plan, entry, tasks)
    return str(module)


def device_module(plan: Plan) -> str:
    """A kernel for each launch of a GPU plan."""
    module = LLVMModule(plan.target)
    for launch in plan.launches:
        gpu.write_kernel(module, launch)
    return str(module)
