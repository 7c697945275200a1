"""Remembers the calls that the general path accepted, so that native code can replay their like.

`klc.compiler.abi.records` says what makes two calls alike.
"""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple

from klc.compiler.abi.records import MAX_LEAVES, Kind, Record
from klc.compiler.abi.slots import Address, Slots
from klc.lang.elements import FLOAT_FORMATS, Elem, int_range
from klc.lang.formula import names_in
from klc.runtime.arrays.numpy import AlignedEmpty
from klc.runtime.native.executable import Executable, Failure, slot_bits
from klc.runtime.native.interpreter import KINDS, can_read, native_function, table
from klc.runtime.native.readers import cupy_stream

MAX_RECORDS = 64


@dataclass(frozen=True, eq=False)
class Fresh:
    """A result that the call allocated. `allocate()` gives another like `example`."""

    allocate: Callable[[], object]
    example: object


Place = int | str | tuple[str, int] | Fresh
"""A position, a keyword, an item of a keyword's tuple, or no argument at all."""


class Tensor(NamedTuple):
    """It spans the bytes from `low` up to `high`, counted from its first element."""

    place: Place
    written: bool
    low: int
    high: int


@dataclass(frozen=True)
class Replay:
    """A call that ran directly on the caller's arrays."""

    executable: Executable
    slots: Slots
    tensors: Mapping[str, Tensor]
    scalars: Mapping[str, Place]
    """The scalar arguments that no shape and no `requires` names."""
    results: tuple[str, ...]
    pack: Callable[..., object] | None
    """Makes one value of several results."""
    fail: Callable[[Failure], object]
    """Raises the error for a failed check."""
    stream: int | None = None
    """On a GPU, None stands for the framework's current stream."""


class _Rule(NamedTuple):
    leaf: int
    origin: int
    mask: int
    low: int
    high: int
    inside: bool = True


class _Patch(NamedTuple):
    slot: int
    leaf: int
    size: int = 0
    precision: int = 0
    min_exponent: int = 0


_ALL, _MAGNITUDE = -1, 2**63 - 1


class Memo:
    """`entry` does what `general` does, and does it quickly for calls like those remembered."""

    def __init__(self, general: Callable[..., Any]) -> None:
        self.entry = self._general = general
        self._records: list[tuple[bytes, object]] = []
        self._was_called = False

    def remember(self, args: Sequence[object], kwargs: Mapping[str, object], call: Replay) -> None:
        # A kernel that is called only once should not pay for the native code.
        if not self._was_called:
            self._was_called = True
            return
        leaves = _Leaves(args, kwargs, call)
        if not leaves.read():
            return
        # Nothing watches the contents of an array that stands for a number.
        arrays = leaves.of_kind(Kind.NUMPY, Kind.TORCH, Kind.FOREIGN)
        if set(arrays) != {leaves.at(tensor.place) for tensor in call.tensors.values()}:
            return
        if call.executable.gpu and call.stream is None and (cupy := leaves.of_kind(Kind.FOREIGN)):
            # Two frameworks may move to different streams, which Python must then order.
            if leaves.of_kind(Kind.TORCH):
                return
            call = replace(call, stream=cupy_stream(leaves.objects[cupy[0]]))
        self._records.insert(0, _record(leaves, call))
        del self._records[MAX_RECORDS:]
        if self.entry is self._general:
            self.entry = native_function("fast_entry", (self._general, self._records))


def _flattened(thing: object) -> Iterator[object]:
    yield thing
    if type(thing) is tuple:
        for item in thing:
            yield from _flattened(item)


class _Leaves:
    """One call as the native entry sees it."""

    def __init__(self, args: Sequence[object], kwargs: Mapping[str, object], call: Replay) -> None:
        self.fresh = [t.place for t in call.tensors.values() if isinstance(t.place, Fresh)]
        self.keywords = tuple(kwargs)
        self._arguments = (*args, *kwargs.values())
        self.objects: list[Any] = [None]
        self._starts: dict[Place, int] = {}
        places: list[Place] = [*range(len(args)), *kwargs, *self.fresh]
        examples = [result.example for result in self.fresh]
        for place, thing in zip(places, [*self._arguments, *examples], strict=True):
            self._starts[place] = len(self.objects)
            self.objects += _flattened(thing)
        self.key = [len(args), len(kwargs), *map(id, kwargs)]

    def read(self) -> bool:
        """Completes `key`, `fresh_key` and `values`, if native code can."""
        if len(self.objects) > MAX_LEAVES or not can_read(self.objects):
            return False
        describe, given = (
            native_function("describe_for_python"),
            len(self.objects) - len(self.fresh),
        )
        first = array("q", describe(*self._arguments))
        second = array("q", describe(*self.objects[given:]))
        self.key += first[given - 1 :]
        self.fresh_key = second[len(self.fresh) :]
        self.values = [0, *first[: given - 1], *second[: len(self.fresh)]]
        return len(self.values) == len(self.objects)

    def at(self, place: Place) -> int:
        if isinstance(place, tuple):
            return self._starts[place[0]] + 1 + place[1]
        return self._starts[place]

    def of_kind(self, *kinds: Kind) -> list[int]:
        return [leaf for leaf, thing in enumerate(self.objects) if KINDS[type(thing)] in kinds]


def _overlap_rules(leaves: _Leaves, call: Replay) -> Iterator[_Rule]:
    """Arrays that were apart must be apart. Those that were not must lie just as they did."""
    given = [tensor for tensor in call.tensors.values() if not isinstance(tensor.place, Fresh)]
    for one, other in combinations(given, 2):
        if not (one.written or other.written):
            continue
        leaf, origin = leaves.at(one.place), leaves.at(other.place)
        distance = leaves.values[leaf] - leaves.values[origin]
        low, high = other.low - one.high + 1, other.high - one.low - 1
        if low <= distance <= high:
            yield _Rule(leaf, origin, _ALL, distance, distance)
        else:
            yield _Rule(leaf, origin, _ALL, low, high, inside=False)


def _freedom(leaves: _Leaves, leaf: int, elem: Elem) -> _Rule | None:
    """The values of a scalar that native code converts just as Python does, if this is one."""
    kind = KINDS[type(leaves.objects[leaf])]
    if kind is Kind.INTEGER and elem.is_int:
        low, high = int_range(elem)
        rule = _Rule(leaf, 0, _ALL, low, min(high, 2**63 - 1))
    elif kind is Kind.FLOAT and elem.is_float:
        rule = _Rule(leaf, 0, _MAGNITUDE, 0, slot_bits(FLOAT_FORMATS[str(elem)].largest, Elem.F64))
    else:
        return None
    return rule if rule.low <= leaves.values[leaf] & rule.mask <= rule.high else None


def _scalar_patch(slot: int, leaf: int, elem: Elem) -> _Patch:
    if not elem.is_float or elem is Elem.F64:
        return _Patch(slot, leaf)
    form = FLOAT_FORMATS[str(elem)]
    return _Patch(slot, leaf, elem.size, form.precision, form.min_exponent)


def _quickened(allocate: Callable[[], object]) -> Callable[[], object]:
    if isinstance(allocate, AlignedEmpty):
        return native_function("aligned_array", (allocate.padded, allocate.view))
    return allocate


def _record(leaves: _Leaves, call: Replay) -> tuple[bytes, object]:
    executable, variant = call.executable, call.executable.variant
    guarded = set().union(*map(names_in, variant.needs + variant.prefers))
    numbers = {
        leaf: _Rule(leaf, 0, _ALL, leaves.values[leaf], leaves.values[leaf])
        for leaf in leaves.of_kind(Kind.FLOAT, Kind.INTEGER)
    }
    patches = []
    for slot, (name, elem) in enumerate(variant.slots):
        if isinstance(name, Address):
            patches.append(_Patch(slot, leaves.at(call.tensors[name.tensor].place)))
        elif isinstance(name, str) and name in call.scalars and name not in guarded:
            leaf = leaves.at(call.scalars[name])
            if rule := _freedom(leaves, leaf, elem):
                numbers[leaf] = rule
                patches.append(_scalar_patch(slot, leaf, elem))

    written = {
        leaves.at(tensor.place)
        for tensor in call.tensors.values()
        if tensor.written and not isinstance(tensor.place, Fresh)
    }
    allocators = [_quickened(result.allocate) for result in leaves.fresh]
    columns = {
        "key": leaves.key,
        "slots": executable.pack(call.slots),
        "allocators": map(id, allocators),
        "fresh_key": leaves.fresh_key,
        "versioned": written.intersection(leaves.of_kind(Kind.TORCH)),
        "results": (leaves.at(call.tensors[name].place) for name in call.results),
    }
    tables = {name: table(zip(column)) for name, column in columns.items()}
    tables["rules"] = table([*numbers.values(), *_overlap_rules(leaves, call)])
    tables["patches"] = table(patches)

    report = call.fail

    def fail(status: int, failure_record: int) -> None:
        report(executable.outcome(status, failure_record))

    record = Record(
        executable=ctypes.addressof(executable.native),
        pack=id(call.pack),
        fail=id(fail),
        ordinal=-1,
        **{name: words.buffer_info()[0] for name, words in tables.items()},
    )
    if gpu := executable.gpu:
        record.pending, record.stream = gpu.native.failure, call.stream or 0
        if call.stream is None and leaves.of_kind(Kind.TORCH):
            record.ordinal = gpu.ordinal

    # The key knows these by their addresses, so they must live on. The arrays must not.
    known = [leaves.objects[leaf] for leaf in leaves.of_kind(Kind.CONSTANT)]
    known += [leaves.objects[leaf].dtype for leaf in leaves.of_kind(Kind.NUMPY)]
    return bytes(record), (tables, allocators, call.pack, fail, leaves.keywords, known)
