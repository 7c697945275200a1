"""Follows `@schedule`: finds the line that applies to each statement, and notes what it sets."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from klc.compiler.abi.targets import Target
from klc.compiler.schedule.assumptions import Assumptions
from klc.compiler.schedule.vocabulary import fault_of, review
from klc.lang.advice import Advice, Option, Setting, ignored, spelled
from klc.lang.diagnostics import Diagnostic
from klc.lang.phrases import listed
from klc.lang.source import Span


def is_meant_for(advice: Advice, target: Target) -> bool:
    names = "cuda" if target.is_gpu else "cpu", target.arch, target.portable_arch
    return advice.target is None or advice.target.value in names


class Adviser:
    def __init__(self, advice: Sequence[Advice], target: Target, assumptions: Assumptions) -> None:
        self._advice, self._target = advice, target
        first: dict[Span, Advice] = {}
        for each in advice:
            is_open = each.statement not in first and is_meant_for(each, target)
            if is_open and assumptions.holds(each.when):
                first[each.statement] = each
        self.applying = sorted(first.values(), key=lambda each: -each.statement.start)
        """At most one line for each statement, and an inner statement's before an outer one's."""
        self._offered: dict[Setting, dict[Option, None]] = defaultdict(dict)
        """The options of all the choices that each setting has met."""

    def advised(self, name: str, span: Span, options: Sequence[Option]) -> Option | None:
        """The option that is asked for there, if any. A caller overrides what it calls."""
        met = [setting for setting in self._settings_over(span) if setting.name == name]
        for setting in met:
            self._offered[setting] |= dict.fromkeys(options)
        return next((each.value for each in met if _is_among(each.value, options)), None)

    def warnings(self) -> Iterator[Diagnostic]:
        """Once all is chosen. Of a line that was inlined several times, one use is enough."""
        followed = {_written(s.span) for s in self._offered if _is_among(s.value, self._offered[s])}
        found = [warning for each in self._advice for warning in review(each)]
        for setting in (setting for each in self.applying for setting in each.settings):
            if not fault_of(setting):
                found.append(self._unfollowed(setting))
        unique = {_written(warning.span): warning for warning in found}
        return (warning for place, warning in unique.items() if place not in followed)

    def _settings_over(self, span: Span) -> Iterator[Setting]:
        if span.called_from and self.applying:
            yield from self._settings_over(span.called_from)
        for each in self.applying:
            if each.covers(span):
                yield from each.settings

    def _unfollowed(self, setting: Setting) -> Diagnostic:
        name, value, span = setting
        where = f"in this code for {self._target.arch}"
        if options := self._offered.get(setting):
            hint = f"it can be {listed(map(spelled, options), 'or')}"
            return ignored(span, f"`{name}` cannot be `{spelled(value)}` {where}", hint)
        hint = "`klc inspect` prints each statement's choices; `target` and `when` limit a line"
        return ignored(span, f"this statement has no choice `{name}` {where}", hint)


def _is_among(value: Option, options: Iterable[Option]) -> bool:
    """To Python, `true` is 1."""
    return any(type(each) is type(value) and each == value for each in options)


def _written(span: Span) -> tuple[str, int]:
    return span.source.path, span.start
