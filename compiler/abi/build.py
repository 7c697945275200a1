"""What the runtime may ask the compiler to build. The first request loads the compiler."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple

from klc.compiler.abi.slots import Slots
from klc.compiler.abi.variant import Request, Site, Variant
from klc.lang.formula import Formula

if TYPE_CHECKING:
    from klc.lang.program import Program

COMPILING = threading.RLock()
"""The one lock around compiling. It is held across `fork`, so that no child inherits it taken."""
os.register_at_fork(
    before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release
)

Service = Literal["cpu", "cuda", "entry", "xla"]
"""The native services are compiled apart, so that a process pays only for those it uses: the
CPU's threads, scratch and Ctrl-C; a GPU's launches and scratch; the ways in from Python
and from XLA."""


class Simulation(NamedTuple):
    """A GPU's code for one class of calls, as the simulator runs it on host memory."""

    guards: tuple[Formula, ...]
    sites: tuple[Site, ...]
    run: Callable[[Slots], tuple[int, ...] | None]
    """Takes the slots. Gives the failure record from `SITE` on, or None."""


def compile_variant(program: Program, request: Request) -> Variant:
    from klc.compiler import pipeline

    return pipeline.compile_variant(program, request)


def advised_conditions(program: Program, request: Request) -> list[Formula]:
    from klc.compiler import pipeline

    return pipeline.advised_conditions(program, request)


def compile_simulation(program: Program, request: Request) -> Simulation:
    from klc.compiler import pipeline, sim

    plan = pipeline.plan(program, request)
    return Simulation(plan.needs + plan.prefers, plan.sites, partial(sim.simulate, plan))


def compile_service(service: Service, arch: str) -> bytes:
    """An object that runs on every CPU of the family of `arch`."""
    from klc.compiler.native import units

    return units.build(service, arch)
