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
from fuzz.tree.expressions import volume
from klc.compiler import pipeline


class _NeedsOtherCode(BaseException):
    pass


class Trial:
    """The programs of a case share a source, so each is one more call of the same kernel."""

    refusals = ("lane-tile-size",)
    """Only the compiler can say whether a lane must hold a tensor."""

    def __init__(self, case):
        self.case = case
        self.calls = [Invocation(program, number) for number, program in enumerate(case)]
        self._source = str(case[0])

    @classmethod
    def draw(cls, chance, longest, themes=tuple(THEMES)):
        return cls(draw_case(chance, longest, themes))

    def turns(self, _route):
        """How many times as often as others this program takes a route that most skip.

        A sum's bits show which code was picked, and a large one has the most code to pick from.
        """
        program = self.case[0]
        if not program.rounds:
            return 1
        return math.inf if volume(program.dimensions[:2]) > BUDGET else 5

    def run(self, device, route="kl"):
        try:
            # klc warns when it has had to go round a fault of LLVM's.
            with warnings.catch_warnings():
                warnings.filterwarnings("error", category=RuntimeWarning, module="klc")
                return self._run(open_kernel(self._source, device, route), route)
        except klc.CompileError as error:
            code = next(each.code for each in error.diagnostics if each.severity == "error")
            return Outcome("refused" if code in self.refusals else code, str(error))
        except BuildError as error:
            is_refused = any(code in str(error) for code in self.refusals)
            return Outcome("refused" if is_refused else "BuildError", str(error))
        except (klc.Error, StatusError) as error:
            return Outcome(type(error).__name__, f"{error}\n{traceback.format_exc()}")

    def _run(self, kernel, route):
        if route != "kl":
            # A module has no code for most other layouts.
            packed = [Invocation(self.case[0], 0, is_packed=True)] * (route == "klm")
            calls, compiling = [*packed, *self.calls], _compiling(times=0)
        elif self.case[0].rounds:
            # Code that is stretched to other calls need not round as theirs would.
            calls, compiling = self.calls[:1], contextlib.nullcontext()
        else:
            calls, compiling = self.calls, _compiling(times=1)
        outcome = Outcome("uncovered")
        with compiling:
            for call in calls:
                with contextlib.suppress(_NeedsOtherCode):
                    if (outcome := self._check(call, kernel)).is_failure:
                        return outcome._replace(detail=f"{call.name}, {outcome.detail}")
        return outcome

    def _check(self, call, kernel):
        return call.compare(kernel)

    def __str__(self):
        """The source, after comments that say how it is called."""
        return "".join(map(str, self.calls)) + self._source


class RecklessTrial(Trial):
    """Strips what keeps subscripts in range. A check may then fail, but no access may stray."""

    refusals = (*Trial.refusals, "index-out-of-range", "negative-index")

    def __init__(self, case):
        super().__init__(case)
        unwrapped = re.sub(r" % ([MNKB])\)", r" % (\1 + 2) - 1)", self._source)
        modes = r"(?:clamped|unchecked|padded)\((\w+)(?:, \w+\(1\))?\)"
        self._source = re.sub(modes, r"\1", unwrapped)

    def turns(self, route):
        return int(route == "kl")

    def _check(self, call, kernel):
        return call.contain(kernel)


def _compiling(times):
    """Lets the compiler run so many times. Its code then serves every call for which it is right.

    A compiled module does the same: it runs code wherever that is right, even if it is not tuned.
    """
    plan, plans = pipeline.plan, []

    def rationed(*arguments):
        if len(plans) == times:
            raise _NeedsOtherCode
        plans.append(replace(plan(*arguments), prefers=()))
        return plans[-1]

    return mock.patch.object(pipeline, "plan", rationed)
