"""Writes a script for the fast entry, and keeps alive all that it points to."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence

from klc.compiler.abi.binder import table
from klc.compiler.abi.script import ScriptAction, ScriptStep

_MAKING = (
    ScriptAction.CALL,
    ScriptAction.NEW_TUPLE,
    ScriptAction.NEW_NUMPY,
    ScriptAction.NEW_ARRAY,
)


class Loans:
    """What native code has the address of. It lives for as long as this does."""

    def __init__(self) -> None:
        self._things: list[object] = []

    def object(self, thing: object) -> int:
        self._things.append(thing)
        return id(thing)

    def memory(self, contents: bytes | ctypes.Structure) -> int:
        """The address of a structure, or of a copy of some bytes."""
        if isinstance(contents, bytes):
            words = (ctypes.c_int64 * (len(contents) // 8)).from_buffer_copy(contents)
            self._things.append(words)
            return ctypes.addressof(words)
        self._things.append(contents)
        return ctypes.addressof(contents)


class Script:
    """Objects go by their index in the list that `klc.compiler.abi.script` describes."""

    NONE = 0

    def __init__(self, loans: Loans, given: int) -> None:
        """`given` counts the arguments and the keywords."""
        self.loans = loans
        self._steps: list[ScriptStep] = []
        self._last_object = given

    def steps(self) -> int:
        """The address of their table."""
        return self.loans.memory(table(self._steps))

    def add(
        self, action: ScriptAction, source: int = NONE, exactly: type | None = None, **fields: int
    ) -> int:
        """Gives the object that the step makes, if it is one that does."""
        required = self.loans.object(exactly) if exactly else 0
        self._steps.append(ScriptStep(action, source, required, **fields))
        if action in _MAKING:
            self._last_object += 1
        return self._last_object

    def call(self, function: Callable[..., object], *sources: int, on: type | None = None) -> int:
        """The result of `function`. The first of `sources` must be of just the type `on`."""
        fields = {
            "function": self.loans.object(function),
            "detail": self.loans.memory(table(sources)),
        }
        return self.add(ScriptAction.CALL, sources[0] if on else self.NONE, on, **fields)

    def tuple_of(self, sources: Sequence[int]) -> int:
        return self.add(ScriptAction.NEW_TUPLE, detail=self.loans.memory(table(sources)))

    def require_equal(self, source: int, value: object) -> None:
        self.add(ScriptAction.REQUIRE_EQUAL, source, type(value), detail=self.loans.object(value))

    def require_false(self, question: Callable[..., object], *sources: int) -> None:
        self.add(ScriptAction.REQUIRE_FALSE, self.call(question, *sources))
