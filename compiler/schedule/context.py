"""What the two stages that decide, distribution and layout, share."""

from __future__ import annotations

from klc.compiler.abi.targets import TARGETS
from klc.compiler.abi.variant import Request
from klc.compiler.lane.ops import Note
from klc.compiler.schedule.adviser import Adviser
from klc.compiler.schedule.assumptions import Assumptions
from klc.compiler.schedule.batches import expand_batches
from klc.compiler.schedule.choices import Choices, Chooser
from klc.compiler.schedule.geometry import Geometry
from klc.compiler.schedule.policy import Policy
from klc.compiler.schedule.size_branches import decide_size_branches
from klc.compiler.schedule.small_extents import fix_small_extents
from klc.lang.elements import Elem
from klc.lang.ir.ops import Assume, KernelIR
from klc.lang.ir.values import Value
from klc.lang.source import Span


class Scheduling:
    """The scheduling of one kernel, for calls like the request's."""

    def __init__(self, kernel: KernelIR, request: Request, chooser: Chooser) -> None:
        self.kernel, batch_extents = expand_batches(kernel, request.batch_ranks)
        """Its batches have the axes that they have in the call, and small extents their values."""
        self.target = TARGETS[request.arch]
        self.policy = Policy(self.target)
        self.assumptions = Assumptions(request.example, request.granted)
        for value in (*self.kernel.dimensions, *self.kernel.parameters):
            if isinstance(value, Value):
                self.assumptions.slot(value, batch_extents.get(value, value.name))
        self.adviser = Adviser(kernel.advice, self.target, self.assumptions)
        self.choices = Choices(self.kernel.body, chooser, self.adviser)
        self.choose = self.choices.choose
        self.kernel = fix_small_extents(self.kernel, self.assumptions, self.choices, self.policy)
        self.kernel = decide_size_branches(self.kernel, self.assumptions)
        for op in self.kernel.body:
            if isinstance(op, Assume):
                self.assumptions.facts.assume(op.condition)
        self.geometry = Geometry(self.kernel, self.target, self.assumptions)
        self.workers = Value(Elem.I64, "workers")
        """How many threads the CPU has, or multiprocessors the GPU."""
        self.notes: list[Note] = []

    def note(self, span: Span, text: str) -> None:
        self.notes.append(Note(span, text))
