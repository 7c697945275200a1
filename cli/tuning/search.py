"""Hill climbing: first over the `const` generics, then over one choice at a time, near to far."""

from __future__ import annotations

import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from klc.cli.tuning import lines
from klc.cli.tuning.lines import Edit, Settings
from klc.cli.tuning.statements import Lever, device_statements, levers
from klc.cli.tuning.trials import Rig
from klc.compiler.pipeline import applying_advice
from klc.lang.advice import Option, spelled
from klc.lang.errors import CompileWarning, Error
from klc.lang.signature import Generics, Signature
from klc.lang.source import Source
from klc.lang.syntax import ast

_LEAST_GAIN = 1.03
"""Less is taken for noise."""
_FARTHEST = 3
"""How many options away from the present one a move may go."""
_HOPELESS = 4
"""A candidate whose first call takes so many times the best one's is not timed."""
_LOADING_SECONDS = 0.05
"""What a first call may take beyond that, since it also loads the code."""


class Finding(NamedTuple):
    before: float
    after: float
    """Seconds for a call. With no gain they are equal, and the rest is empty."""
    consts: Generics
    lines: Mapping[int, str]
    """By the line of the statement that each goes above."""
    edits: Sequence[Edit]


class Search:
    def __init__(
        self, rig: Rig, signature: Signature, source: Source, tell: Callable[[str], None]
    ) -> None:
        self._rig, self._signature, self._source, self._tell = rig, signature, source, tell
        self._statements = device_statements(source, signature.name)
        self.tried = 0
        self.rejected: dict[str, str] = {}
        """Why each candidate failed."""
        self.is_exhausted = False

    def run(self, consts: Sequence[Generics], seconds: float) -> Finding:
        """Starts from the file as it is, with the first of `consts`."""
        deadline = time.perf_counter() + seconds
        self._tell("timing the file as it is")
        self._best = baseline = self._rig.trial(self._source, consts[0])
        began = time.perf_counter()
        self._best_seconds = self._first_seconds = self._rig.seconds(baseline)
        # The last race takes ten such timings.
        self._deadline = deadline - min(10 * (time.perf_counter() - began), seconds / 4)

        with warnings.catch_warnings(action="ignore", category=CompileWarning):
            for each in consts[1:]:
                if self._has_time():
                    label = " ".join(f"-D {name}={value}" for name, value in each.items())
                    self._challenge(label, self._source, each)
            self._climb()
        before = after = self._first_seconds
        if self._best is not baseline:
            self._tell("timing the best again")
            before, after = self._rig.race(baseline, self._best, rounds=5)
        if before < _LEAST_GAIN * after:
            return Finding(before, before, {}, {}, ())
        placed = {self._line_of(n): text for n, text in self._lines(self._settings).items()}
        return Finding(before, after, self._best.consts, placed, self._edits(self._settings))

    def _lines(self, settings: Settings) -> dict[int, str]:
        """For the statements where other lines of the file would not give these settings."""
        return {
            number: lines.line(self._heading, own)
            for number in range(len(self._statements))
            if (own := _of_statement(settings, number)) != _of_statement(self._inherited, number)
        }

    def _edits(self, settings: Settings) -> list[Edit]:
        return lines.edits(self._statements, self._heading, self._lines(settings))

    def _climb(self) -> None:
        self._heading = lines.heading(self._signature, self._rig.request(self._best.consts))
        bare = lines.edited(self._source, lines.edits(self._statements, self._heading, {}))
        # What the call gets from lines with other headings, which the search leaves alone.
        self._inherited = self._settings_in(bare)
        self._settings = self._settings_in(self._source)
        attempts: Counter[tuple[Lever, Option]] = Counter()
        moves = dict(self._moves())
        while moves and self._has_time():
            # A move that has been tried from an earlier best waits behind fresh ones.
            lever, option = move = min(moves, key=lambda each: moves[each] + 2 * attempts[each])
            del moves[move]
            attempts[move] += 1
            settings = {**self._settings, lever: option}
            label = f"line {self._line_of(lever.statement)}: {lever.name} = {spelled(option)}"
            source = lines.edited(self._source, self._edits(settings))
            if self._challenge(label, source, self._best.consts):
                states = levers(device_statements(source, self._signature.name), self._best.choices)
                # One choice may do away with another.
                self._settings = {
                    key: value
                    for key, value in settings.items()
                    if key in states and value in states[key].taken
                }
                moves = dict(self._moves())
        self.is_exhausted = not moves

    def _line_of(self, statement: int) -> int:
        return ast.without_attributes(self._statements[statement]).span.line

    def _settings_in(self, source: Source) -> dict[Lever, Option]:
        """Those of the lines above the kernel's own statements that apply to this call."""
        program, request = self._rig.unit(source).program, self._rig.request(self._best.consts)
        statements = device_statements(source, self._signature.name)
        numbers = {ast.without_attributes(each).span: n for n, each in enumerate(statements)}
        return {
            Lever(numbers[advice.statement], setting.name): setting.value
            for advice in applying_advice(program, request)
            if advice.statement in numbers
            for setting in advice.settings
        }

    def _moves(self) -> Iterator[tuple[tuple[Lever, Option], int]]:
        """Each change of one setting, and how far it goes."""
        statements = device_statements(self._best.source, self._signature.name)
        for lever, (taken, options) in levers(statements, self._best.choices).items():
            here = options.index(taken[0])
            for position, option in enumerate(options):
                distance = 1 if isinstance(option, str) else max(abs(position - here), 1)
                is_new = (option,) != taken and self._settings.get(lever) != option
                if is_new and distance <= _FARTHEST:
                    yield (lever, option), distance

    def _has_time(self) -> bool:
        return time.perf_counter() < self._deadline or not self.tried

    def _challenge(self, label: str, source: Source, consts: Generics) -> bool:
        """Tries a candidate. Gives whether it is now the best."""
        self.tried += 1
        self._tell(f"{self._first_seconds / self._best_seconds:.2f}x so far; trying {label}")
        try:
            trial = self._rig.trial(source, consts)
            is_hopeless = trial.first_call > _HOPELESS * self._best.first_call + _LOADING_SECONDS
            if is_hopeless or self._rig.seconds(trial) > self._best_seconds:
                return False
            held, challenged = self._rig.race(self._best, trial, rounds=3)
        except (Error, MemoryError) as error:
            self.rejected[label] = str(error).partition("\n")[0] or "it ran out of memory"
            return False
        wins = held >= _LEAST_GAIN * challenged
        self._best, self._best_seconds = (trial, challenged) if wins else (self._best, held)
        return wins


def _of_statement(settings: Settings, number: int) -> dict[str, Option]:
    return {lever.name: value for lever, value in settings.items() if lever.statement == number}
