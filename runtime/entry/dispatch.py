"""Offers the fast entry a kernel's loaded code, each piece behind the program of its guards."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from klc.compiler.abi.binder import table
from klc.compiler.abi.contract import CallerRules, Contract
from klc.compiler.abi.script import CodeCandidate, DispatchTable
from klc.compiler.abi.slots import Slot
from klc.lang.elements import Elem
from klc.lang.formula import Formula
from klc.lang.signature import Generics, Signature, numbers_in
from klc.runtime.code.variants import LoadedCode
from klc.runtime.devices import cuda, failures
from klc.runtime.entry.script import Loans
from klc.runtime.native.executable import Executable

PYTHON_RULES = CallerRules(narrow_floats_as=Elem.F64, batch_rank=None, may_share_memory=True)


class Dispatcher:
    """For the calls on one device with these types, and these `const` generics given."""

    def __init__(self, signature: Signature, generics: Generics, gpu: int | None) -> None:
        self.contract = Contract(signature, generics, PYTHON_RULES, on_gpu=gpu is not None)
        self.stream, self.spare = self.contract.reserve(), self.contract.reserve()
        """Words of the frame: for the call's stream, and for numbers that are only checked."""
        self.table = DispatchTable(
            frame_size=self.contract.frame_size,
            gpu_failure=0 if gpu is None else cuda.gpu(gpu).services.native.failure,
        )
        self._generics = generics
        self._loans = Loans()
        self._candidates: list[CodeCandidate] = []
        self._seen = 0

    def has_seen(self, loaded: list[LoadedCode]) -> bool:
        return self._seen == len(loaded)

    def update(self, loaded: list[LoadedCode]) -> None:
        """`loaded` is all the device's code, oldest first."""
        for code in loaded[self._seen :]:
            self._seen += 1
            if code.executable and self._agrees_with(code.request.generics):
                self._candidates.append(self._candidate(code, code.executable))
                # Calls that are under way keep to the older table.
                self.table.candidates = self._loans.memory(table(self._candidates))

    def _agrees_with(self, chosen: Generics) -> bool:
        """By their spelling, since `1 == 1.0` and `0.0 == -0.0`."""
        return all(repr(chosen[name]) == repr(value) for name, value in self._generics.items())

    def _candidate(self, code: LoadedCode, executable: Executable) -> CodeCandidate:
        request, loans = code.request, self._loans

        def selector(guards: Iterable[Formula], slots: list[Slot]) -> tuple[int, int]:
            made = self.contract.selector(guards, slots, request.batch_ranks, request.aliases)
            self.table.frame_size = max(self.table.frame_size, made.frame_size)
            return loans.memory(made.code), made.slots

        found: list[Formula] = [
            ("==", name, value)
            for name, value in numbers_in(request.generics).items()
            if name not in self._generics
        ]
        own, slots = selector(
            [*found, *code.guards], [slot for slot, _ in executable.variant.slots]
        )
        return CodeCandidate(
            selector=own,
            rivals=loans.memory(table(selector(guards, [])[0] for guards in code.rivals)),
            slots=slots,
            executable=loans.memory(executable.native),
            fail=loans.object(partial(_fail, executable)),
        )


def _fail(executable: Executable, status: int, record: int) -> None:
    failures.report(executable.outcome(status, record))
