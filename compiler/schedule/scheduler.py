"""The scheduler's steps, in order."""

from __future__ import annotations

from klc.compiler.abi.targets import TARGETS
from klc.compiler.abi.variant import Request
from klc.compiler.lane.ops import Plan
from klc.compiler.schedule.assumptions import Assumptions
from klc.compiler.schedule.batches import expand_batches
from klc.compiler.schedule.context import Context
from klc.compiler.schedule.distribute.grids import distribute
from klc.compiler.schedule.distribute.residency import place_scalars
from klc.compiler.schedule.geometry import Geometry
from klc.compiler.schedule.lower.host import lower_host
from klc.lang.ir.ops import Assume, Kernel
from klc.lang.ir.values import Value


def schedule(kernel: Kernel, request: Request) -> Plan:
    """The plan for calls like the request's. `kernel` has been through all the passes."""
    target, assumptions = TARGETS[request.arch], Assumptions(request.example)
    kernel, batch_extents = expand_batches(kernel, request.batch_ranks)
    for value in (*kernel.dimensions, *kernel.parameters):
        if isinstance(value, Value):
            assumptions.slot(value, batch_extents.get(value, value.name))
    for op in kernel.body:
        if isinstance(op, Assume):
            assumptions.facts.assume(op.condition)
    context = Context(target, assumptions, Geometry(kernel, target, assumptions))
    body = distribute(kernel.body, context)
    body = place_scalars(body, kernel.span, launches_stop_at_failure=not target.is_gpu)
    return lower_host(kernel.name, body, context)
