"""Draws a corpus case's arguments, and checks and times one side of it."""

from __future__ import annotations

import importlib
import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

import klc
from benchmarks import corpus
from benchmarks.corpus import SETS, SPELLING, CorpusRow
from benchmarks.corpus.cases import SCALES, Case
from benchmarks.probes.timing import TimedCall, median_seconds, timed_once
from benchmarks.results import Measurement
from klc.lang.elements import Elem
from klc.lang.formula import evaluate
from klc.lang.signature import ConstGeneric, Signature, concrete
from klc.runtime.python.kernel import internals

TOLERANCES = {
    torch.bfloat16: (2**-6, 2**-3),
    torch.float32: (2e-4, 2e-2),
    torch.float64: (1e-9, 1e-7),
}
"""For KL and for its peers, which may round between steps, or multiply in TF32."""
ROUNDS = 3
PEER_FLIPS = 10
"""A peer that is taken for wrong flatters KL, so it may have this many times the wrong elements."""

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


def source_of(name: str) -> Path:
    return Path(corpus.__file__).with_name(f"{name}.kl")


@cache
def kernels(name: str) -> klc.Module:
    return klc.load(source_of(name))


@cache
def cases(name: str) -> dict[str, Case]:
    module = importlib.import_module(f"benchmarks.corpus.{name}")
    return {kernel: each for kernel, each in vars(module).items() if isinstance(each, Case)}


def rows(sets: tuple[str, ...] = SETS) -> list[CorpusRow]:
    found = []
    for name in sets:
        for kernel, case in cases(name).items():
            others = (each for each in dir(kernels(name)) if each.startswith(kernel + SPELLING))
            offered = {"eager": True, "compile": case.compiles, "numba": case.numba}
            peers = tuple(peer for peer, is_offered in offered.items() if is_offered)
            found.append(CorpusRow(name, kernel, (kernel, *others), peers))
    return found


class CorpusWork:
    """A row's random arguments, and its peer's results for them in `float64`."""

    def __init__(self, row: CorpusRow, device: str, scale: str) -> None:
        self.row, self.device, self.case = row, device, cases(row.set)[row.kernel]
        self.signature: Signature = internals(getattr(kernels(row.set), row.kernel))[0]
        self._mutable = [each.name for each in self.signature.parameters if each.mutable]
        self._types = {"T": Elem.BF16 if device == "cuda" else Elem.F32}
        declared = *self.signature.generics, *self.signature.parameters
        self.values: dict[str, Any] = {
            each.name: default
            for each in declared
            if (default := getattr(each, "default", None)) is not None
        }
        for name, given in self.case.given.items():
            if not callable(given):
                self.values[name] = given[SCALES.index(scale)] if type(given) is tuple else given
        self.checked: dict[str, TimedCall] = {}
        torch.manual_seed(0)
        for each in self.signature.parameters:
            if each.shape is not None:
                self.values[each.name] = self._drawn(each.name)

    def _drawn(self, name: str) -> torch.Tensor:
        tensor = self.signature.tensors[name]
        extents = [*filter(None, [tensor.batch]), *(term.formula for term in tensor.shape)]
        shape = torch.Size(evaluate(each, self.values) for each in extents)
        elem = concrete(tensor.elem, self._types)
        maker = self.case.given.get(name, lambda it: torch.randn(it.shape))
        with torch.device(self.device):
            drawn = maker(SimpleNamespace(shape=shape, **self.values))
        assert drawn.shape == shape, f"`{name}` was drawn as {drawn.shape}, not {shape}"
        return drawn.to(getattr(torch, elem.dtype.name)).contiguous()

    def _fresh(self) -> dict[str, Any]:
        return self.values | {name: self.values[name].clone() for name in self._mutable}

    def call(self, side: str) -> TimedCall:
        """On its own copies of the `mut` arguments. `side` is a peer, or one of the spellings."""
        if side == "compile":
            torch.compiler.reset()
            return _bound(self.case.peer, self._fresh(), partial(torch.compile, dynamic=False))
        if side == "eager":
            return _bound(self.case.peer, self._fresh())
        if side == "numba":
            module = importlib.import_module(f"benchmarks.corpus.with_numba.{self.row.set}")
            return _bound(getattr(module, self.row.kernel), self._fresh_arrays())
        return self.call_of(getattr(kernels(self.row.set), side))

    def call_of(self, kernel: klc.Kernel) -> TimedCall:
        arguments = self.arguments()
        mutable = [arguments[name] for name in self._mutable]
        return lambda: (*_several(kernel(**arguments)), *mutable)

    def arguments(self) -> dict[str, Any]:
        """A kernel's, by name."""
        values = self._fresh_arrays() if self.device == "cpu" else self._fresh()
        consts = (each for each in self.signature.generics if isinstance(each, ConstGeneric))
        return {each.name: values[each.name] for each in (*consts, *self.signature.parameters)}

    def _fresh_arrays(self) -> dict[str, Any]:
        return {
            n: each.numpy() if torch.is_tensor(each) else each for n, each in self._fresh().items()
        }

    @cached_property
    def reference(self) -> list[torch.Tensor]:
        widened = {
            name: each.double() if torch.is_tensor(each) and each.is_floating_point() else each
            for name, each in self._fresh().items()
        }
        return self._tensors(_bound(self.case.peer, widened)())

    def bytes_moved(self) -> int:
        """Each input read once and each output written once."""
        outputs = *self.signature.results, *(self.signature.tensors[name] for name in self._mutable)
        written = zip(outputs, self.reference, strict=True)
        read = (each.nbytes for each in self.values.values() if torch.is_tensor(each))
        return sum(read) + sum(concrete(o.elem, self._types).size * r.numel() for o, r in written)

    def failure(self, returned: object, is_peer: bool) -> str:
        """A float may be off by the tolerance, times its size plus the root mean square."""
        results, case = self._tensors(returned), self.case
        tensors = (each for each in (*self.values.values(), *results) if torch.is_tensor(each))
        loosest = max(TOLERANCES.get(each.dtype, (0, 0))[is_peer] for each in tensors)
        for number, (result, exact) in enumerate(zip(results, self.reference, strict=True)):
            if result.shape != exact.shape:
                return (
                    f"output {number} has the shape {list(result.shape)}, not {list(exact.shape)}"
                )
            if exact.is_floating_point():
                size = exact.abs().nan_to_num_(0, 0)
                allowed = size.add_(size.norm() / size.numel() ** 0.5).mul_(case.slack * loosest)
                result = result.double()
                is_right = ((result - exact).abs_() <= allowed) | (result == exact)
            else:
                is_right = result.long() == exact.long()
            wrong = is_right.numel() - int(is_right.sum())
            if wrong > math.floor(case.flips * (PEER_FLIPS if is_peer else 1) * exact.numel()):
                return f"wrong: {wrong} of the {exact.numel()} elements of output {number}"
        return ""

    def _tensors(self, returned: object) -> list[torch.Tensor]:
        return [torch.as_tensor(each, device=self.device) for each in _several(returned)]


def _several(returned: object) -> tuple[Any, ...]:
    if returned is None:
        return ()
    return returned if isinstance(returned, tuple) else (returned,)


def _bound(
    peer: Callable[..., Any], values: Mapping[str, Any], wrap: Callable[..., Any] = lambda f: f
) -> TimedCall:
    return partial(wrap(peer), *(values[name] for name in inspect.signature(peer).parameters))


work_for = lru_cache(maxsize=1)(CorpusWork)
"""The sides of a row come one after another, and share its data."""


def bytes_moved(row: CorpusRow, device: str, scale: str) -> int:
    return work_for(row, device, scale).bytes_moved()


def fill_cache(row: CorpusRow, side: str, device: str, scale: str) -> None:
    CorpusWork(row, device, scale).call(side)()
    if device == "cuda":
        # Other processes are doing the same.
        torch.cuda.empty_cache()


def checked_time(row: CorpusRow, side: str, device: str, scale: str, budget: float) -> Measurement:
    work = work_for(row, device, scale)
    call = work.call(side)
    returned, first_call = timed_once(call, device)
    failure = work.failure(returned, is_peer=side in row.peers)
    del returned
    if device == "cpu":
        work.checked[side] = call
    return Measurement(median_seconds(call, device, budget), None, first_call, failure)


def time_in_turns(row: CorpusRow, sides: list[str], scale: str, budget: float) -> dict[str, float]:
    """Each checked side's best median over a few more rounds, so that a busy spell hurts none."""
    checked = work_for(row, "cpu", scale).checked
    calls = {side: checked[side] for side in sides if side in checked}
    rounds = [
        [median_seconds(call, "cpu", budget) for call in calls.values()] for _ in range(ROUNDS)
    ]
    return dict(zip(calls, map(min, zip(*rounds, strict=True)), strict=True))
