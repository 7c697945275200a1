"""Runs one program on one device, and says how that differs from what NumPy makes of it."""

import contextlib
import math
import re
import traceback
import warnings
from dataclasses import replace
from unittest import mock

import klc
from fuzz.exported import StatusError
from fuzz.generator.programs import THEMES, draw_case
from fuzz.generator.scope import BUDGET
from fuzz.invocation import Invocation
from fuzz.outcome import Outcome
from fuzz.routes import BuildError, open_kernel
from fuzz.steering import Steering, is_unwieldy
from fuzz.tree.expressions import volume
from klc.compiler import pipeline


class _NeedsOtherCode(BaseException):
    pass


class _Unwieldy(BaseException):
    pass


class Trial:
    """The programs of a case share a source, so each is one more call of the same kernel."""

    refusals = ("lane-tile-size",)
    """Only the compiler can say whether a lane must hold a tensor."""

    def __init__(self, case, steering):
        self.case, self.steering = case, steering
        self.calls = [Invocation(program, number) for number, program in enumerate(case)]
        self._source = str(case[0])

    @classmethod
    def draw(cls, chance, longest, themes=tuple(THEMES), steered=0.5):
        """`steered` is the probability that the scheduler's choices are random too."""
        case = draw_case(chance, longest, themes)
        return cls(case, Steering.draw(chance) if chance.random() < steered else Steering())

    def turns(self, _route):
        """How many times as often as others this program takes a route that most skip.

        A sum's bits show which code was picked, and a large one has the most code to pick from.
        """
        program = self.case[0]
        if not program.rounds:
            return 1
        return math.inf if volume(program.dimensions[:2]) > BUDGET else 5

    def run(self, device, route="kl"):
        is_steered = route == "kl" and self.steering.share > 0
        return self._outcome(device, route)._replace(is_steered=is_steered)

    def _outcome(self, device, route):
        try:
            # klc warns when it has had to go round a fault of LLVM's.
            with warnings.catch_warnings():
                warnings.filterwarnings("error", category=RuntimeWarning, module="klc")
                return self._run(device, route)
        except _Unwieldy:
            return Outcome("unwieldy")
        except klc.CompileError as error:
            code = next(each.code for each in error.diagnostics if each.severity == "error")
            return Outcome("refused" if code in self.refusals else code, str(error))
        except BuildError as error:
            is_refused = any(code in str(error) for code in self.refusals)
            return Outcome("refused" if is_refused else "BuildError", str(error))
        except (klc.Error, StatusError) as error:
            return Outcome(type(error).__name__, f"{error}\n{traceback.format_exc()}")

    def _run(self, device, route):
        if route != "kl":
            built = open_kernel(self._source, device, route)
            kernel = twin = _Planned(built, Steering(), most_plans=0)
            # A module has no code for most other layouts.
            calls = [Invocation(self.case[0], 0, is_packed=True)] * (route == "klm") + self.calls
        elif self.case[0].rounds:
            # Code that is stretched to other calls need not round as theirs would.
            kernel, calls = self._steered(device, self.steering), self.calls[:1]
            twin = self._steered(device, self.steering.twin())
        else:
            kernel = twin = self._steered(device, self.steering, most_plans=1)
            calls = self.calls
        outcome = Outcome("uncovered")
        for call in calls:
            with contextlib.suppress(_NeedsOtherCode):
                if (outcome := self._check(call, kernel, twin)).is_failure:
                    return outcome._replace(detail=f"{call.name}, {outcome.detail}")
        return outcome

    def _steered(self, device, steering, most_plans=None):
        # The comment keeps code that was steered otherwise from being found in a cache.
        kernel = open_kernel(f"{self._source}# {steering}\n", device, "kl")
        return _Planned(kernel, steering, most_plans)

    def _check(self, call, kernel, twin):
        return call.compare(kernel, twin)

    def __str__(self):
        """The source, after comments that say how it is called."""
        return "".join(map(str, self.calls)) + self._source


class RecklessTrial(Trial):
    """Strips what keeps subscripts in range. A check may then fail, but no access may stray."""

    refusals = (*Trial.refusals, "index-out-of-range", "negative-index")

    def __init__(self, case, steering):
        super().__init__(case, steering)
        unwrapped = re.sub(r" % ([MNKB])\)", r" % (\1 + 2) - 1)", self._source)
        modes = r"(?:clamped|wrapped|unchecked|padded)\(([a-z]\w*)(?:, \w+\(1\))?\)"
        # With no mode, a leading minus would count from the end, and change a slice's extent.
        self._source = re.sub(r"\(-(\d+)\)", r"(0 - \1)", re.sub(modes, r"\1", unwrapped))

    def turns(self, route):
        return int(route == "kl")

    def _check(self, call, kernel, _twin):
        return call.contain(kernel)


class _Planned:
    """A kernel whose plans are steered, and perhaps rationed.

    A rationed plan serves every call for which it is right, even if it is not tuned for it, as
    those of a compiled module do.
    """

    def __init__(self, kernel, steering, most_plans):
        self._kernel, self._steering, self._plans_left = kernel, steering, most_plans
        self._real_plan = pipeline.plan

    def __getattr__(self, name):
        return getattr(self._kernel, name)

    def __call__(self, arguments, outputs):
        with mock.patch.object(pipeline, "plan", self._plan):
            return self._kernel(arguments, outputs)

    def _plan(self, program, request):
        if self._plans_left == 0:
            raise _NeedsOtherCode
        plan = self._real_plan(program, request, self._steering.chooser())
        if self._steering.share and is_unwieldy(plan):
            raise _Unwieldy
        if self._plans_left is None:
            return plan
        self._plans_left -= 1
        return replace(plan, prefers=())
