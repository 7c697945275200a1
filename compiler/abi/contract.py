"""Generates the binder's programs for a kernel, from the binding plan in its signature."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import combinations
from typing import NamedTuple

from klc.compiler.abi.assembler import Assembler, BinderValue, ContractRule, FrameWord, Refusal
from klc.compiler.abi.binder import (
    MAX_RANK,
    NARROW_FLOATS,
    BatchRecord,
    BinderOp,
    Filling,
    Sharing,
    TensorRecord,
)
from klc.compiler.abi.slots import Address, BatchExtent, Slot, Stride
from klc.lang.elements import Elem
from klc.lang.formula import Formula, names_in
from klc.lang.signature import (
    EXTENT_LIMIT,
    BindingStep,
    BroadcastBatch,
    CheckExtent,
    CheckRequirement,
    ComputeExtent,
    Generics,
    NamedAxis,
    Parameter,
    Signature,
    SolveFor,
    TakeDefault,
    Term,
    concrete,
    numbers_in,
)


class CallerRules(NamedTuple):
    """Where the contracts of Python and C differ."""

    narrow_floats_as: Elem
    """The type in which a scalar of a float type narrower than `f64` arrives."""
    batch_rank: int | None
    """The most axes that a batch may have once merged. It is then padded to so many."""
    may_share_memory: bool
    """Whether a written tensor may be interleaved with another, and a result be a parameter."""


class BinderProgram(NamedTuple):
    code: bytes
    refusals: Sequence[Refusal]
    """For each instruction."""


class Selector(NamedTuple):
    """A program that refuses the calls which some code does not serve, and lists its slots."""

    code: bytes
    slots: int
    """Where in the frame it leaves them."""
    frame_size: int


def _words_in(record: type[ctypes.Structure]) -> int:
    return ctypes.sizeof(record) // 8


def _all(conditions: Iterable[Formula]) -> Formula:
    start: Formula = True
    return reduce(lambda together, condition: ("and", together, condition), conditions, start)


class Contract:
    """The frame and the programs for calls with these types, and these `const` generics given.

    A caller describes the parameters and runs `parameters`. That leaves the shapes of the results
    in the frame, so it may now allocate them. It describes those, runs `results`, and then runs
    the `selector` of each piece of code until one accepts.
    """

    def __init__(
        self, signature: Signature, generics: Generics, rules: CallerRules, on_gpu: bool
    ) -> None:
        self._signature, self._generics = signature, generics
        self._rules, self._on_gpu = rules, on_gpu
        self.places: dict[str, int] = {}
        """Where in the frame each tensor's record, batch's record and scalar's word is."""
        self.result_extents: dict[str, int] = {}
        """Where each result's named extents are, outermost first."""
        self._scalar_bits: dict[Slot, FrameWord] = {}
        self._sharing: dict[tuple[str, str], FrameWord] = {}
        """For each result, and each parameter that it may be."""

        constants = numbers_in(generics)
        self._assembler = Assembler(1, constants)
        self._is_known: dict[str, BinderValue] = dict.fromkeys(constants, True)
        self._lay_out()
        self.parameters = self._bind_parameters()
        self._assembler = Assembler(self._assembler.frame_size, self._assembler.values)
        self.results = self._bind_results()
        self.values: Mapping[str, BinderValue] = self._assembler.values
        self.frame_size = self._assembler.frame_size

    def reserve(self) -> int:
        """A word of the frame for the caller's own use. Ask before making any selector."""
        self.frame_size += 1
        return self.frame_size - 1

    def selector(
        self,
        guards: Iterable[Formula],
        slots: Sequence[Slot],
        batch_ranks: Mapping[str, int],
        aliases: Mapping[str, tuple[str, ...]],
    ) -> Selector:
        """For code that was compiled with these `batch_ranks` and `aliases`."""
        words = self._slot_words(batch_ranks)
        assembler = Assembler(self.frame_size, {**self._assembler.values, **words})
        for batch, rank in batch_ranks.items():
            least = 1 if self._rules.batch_rank else rank
            assembler.bound(self._batch_field(batch, "merged_rank"), least, rank)
        for (result, parameter), sharing in self._sharing.items():
            is_same = parameter in aliases.get(result, ())
            assembler.check(("==" if is_same else "<", sharing, Sharing.SAME_VIEW))
        for guard in guards:
            assembler.check(guard)
        first = assembler.reserve(len(slots))
        for target, slot in enumerate(slots, first):
            value = self._scalar_bits.get(slot) or assembler.values[slot]
            assembler.emit(BinderOp.COPY, value, target=target)
        return Selector(assembler.program(), first, assembler.frame_size)

    # The frame

    def _lay_out(self) -> None:
        reserve, signature = self._assembler.reserve, self._signature
        for batch in dict.fromkeys(tensor.batch for tensor in signature.tensors.values()):
            if batch:
                self.places[batch] = reserve(_words_in(BatchRecord))
            for tensor in self._carriers(batch):
                self.places[tensor.name] = reserve(_words_in(TensorRecord))
        for result in signature.results:
            self.result_extents[result.name] = reserve(len(result.axes))

    def _carriers(self, batch: str | None) -> list[Parameter]:
        return [tensor for tensor in self._signature.tensors.values() if tensor.batch == batch]

    def _field(self, tensor: str, field: str, index: int = 0) -> FrameWord:
        return FrameWord(self.places[tensor] + getattr(TensorRecord, field).offset // 8 + index)

    def _batch_field(self, batch: str, field: str, index: int = 0) -> FrameWord:
        return FrameWord(self.places[batch] + getattr(BatchRecord, field).offset // 8 + index)

    def _extent(self, axis: NamedAxis) -> FrameWord:
        named = len(self._signature.tensors[axis.tensor].axes)
        return self._field(axis.tensor, "shape", named - 1 - axis.position)

    def _slot_words(self, batch_ranks: Mapping[str, int]) -> dict[Slot, FrameWord]:
        words: dict[Slot, FrameWord] = {}
        for batch, rank in batch_ranks.items():
            for axis in range(rank):
                extent = self._batch_field(batch, "merged_shape", rank - 1 - axis)
                words[BatchExtent(batch, axis)] = extent
        for name, tensor in self._signature.tensors.items():
            words[Address(name)] = self._field(name, "data")
            leading = batch_ranks[tensor.batch] if tensor.batch else 0
            strides = [self._field(name, "strides", k) for k in range(len(tensor.axes))]
            strides += [self._field(name, "batch_strides", k) for k in range(leading)]
            words |= {Stride(name, axis): word for axis, word in enumerate(reversed(strides))}
        return words

    # The programs

    def _because(self, rule: ContractRule, *subjects: object) -> Assembler:
        self._assembler.refusal = Refusal(rule, subjects)
        return self._assembler

    def _bind_parameters(self) -> BinderProgram:
        for parameter in self._signature.parameters:
            if parameter.shape is None:
                self._receive(parameter)
            else:
                self._admit(parameter)
        for step in self._signature.plan:
            self._take(step)
        return BinderProgram(self._assembler.program(), self._assembler.refusals)

    def _bind_results(self) -> BinderProgram:
        for result in self._signature.results:
            self._admit(result)
            if result.batch:
                self._require_filling(result, result.batch, Filling.EXACT)
            for axis in result.axes:
                expected = FrameWord(self.result_extents[result.name] + axis.position)
                self._because("extent", axis).check(("==", self._extent(axis), expected))
        for step in self._signature.plan:
            if isinstance(step, BroadcastBatch):
                self._merge(step.batch)
        self._require_own_memory()
        return BinderProgram(self._assembler.program(), self._assembler.refusals)

    def _receive(self, scalar: Parameter) -> None:
        """Gives a scalar its bits, and the value that the kernel will see in them."""
        name, elem, assembler = scalar.name, concrete(scalar.elem, self._generics), self._assembler
        self.places[name] = assembler.reserve()
        bits = value = FrameWord(self.places[name], elem.is_float)
        if elem in NARROW_FLOATS:
            arrived = self._rules.narrow_floats_as
            if elem is not arrived:
                bits = assembler.emit(
                    BinderOp.NARROW, self._widened(bits, arrived), NARROW_FLOATS.index(elem)
                )
            if name in self._signature.names_checked:
                value = self._widened(bits, elem)
        self._scalar_bits[name], assembler.values[name], self._is_known[name] = bits, value, True

    def _widened(self, bits: FrameWord, elem: Elem) -> FrameWord:
        if elem is Elem.F64:
            return bits
        return self._assembler.emit(BinderOp.WIDEN, bits, NARROW_FLOATS.index(elem), is_real=True)

    def _admit(self, tensor: Parameter) -> None:
        if self._on_gpu:
            misalignment = self._field(tensor.name, "misalignment")
            self._because("alignment", tensor.name).bound(misalignment, 0, 0)
        named, rank = len(tensor.axes), self._field(tensor.name, "rank")
        self._because("rank", tensor.name).bound(rank, named, MAX_RANK if tensor.batch else named)

    def _take(self, step: BindingStep) -> None:
        match step:
            case BroadcastBatch(batch, tensors):
                self._broadcast(batch, [self._signature.tensors[name] for name in tensors])
            case SolveFor():
                self._solve(step)
            case TakeDefault(name, None):
                self._because("generic", name).check(self._is_known.get(name, False))
            case TakeDefault(name, default) if default is not None:
                self._bind(name, ("==", self._is_known.get(name, False), False), default)
                self._is_known[name] = True
            case CheckExtent(axis):
                expected = self._integer(axis.term, Refusal("extent", (axis,)))
                self._assembler.check(("==", self._extent(axis), expected))
            case CheckRequirement(term):
                self._require_signed(term)
                self._because("requirement", term).check(term.formula)
            case ComputeExtent(axis):
                extent = self._integer(axis.term, Refusal("extent", (axis,)))
                target = self.result_extents[axis.tensor] + axis.position
                stored = self._assembler.emit(
                    BinderOp.COPY, self._within_word(extent), target=target
                )
                self._assembler.bound(stored, 0, EXTENT_LIMIT - 1)

    def _integer(self, term: Term, refusal: Refusal) -> BinderValue:
        self._require_signed(term)
        self._assembler.refusal = refusal
        return self._assembler.integer(term.formula)

    def _within_word(self, extent: BinderValue) -> BinderValue:
        return extent if isinstance(extent, FrameWord) else min(max(extent, -1), EXTENT_LIMIT)

    def _require_signed(self, term: Term) -> None:
        """A `u64` from 2^63 on would look negative."""
        for scalar in self._signature.parameters:
            is_named = scalar.name in names_in(term.formula)
            if is_named and concrete(scalar.elem, self._generics) is Elem.U64:
                self._because("overflow", term).bound(self._scalar_bits[scalar.name], 0)

    def _solve(self, step: SolveFor) -> None:
        name, axis, is_known = step.name, step.axis, self._is_known
        others = sorted(names_in(axis.term.formula) - {name})
        if is_known.get(name) is True or not all(other in is_known for other in others):
            return
        self._require_signed(axis.term)
        assembler = self._because("solution", step)
        conditions = [("==", is_known.get(name, False), False), ("!=", step.slope, 0)]
        applies = assembler.evaluate(_all([*conditions, *map(is_known.__getitem__, others)]))
        # Any remainder shows when the axis is checked.
        root = assembler.integer(("//", ("-", self._extent(axis), step.offset), step.slope))
        self._bind(name, applies, root)
        is_known[name] = assembler.evaluate(("or", is_known.get(name, False), applies))
        if name in self._signature.dimensions and root != self._extent(axis):
            assembler.bound(assembler.values[name], 0, EXTENT_LIMIT - 1)

    def _bind(self, name: str, applies: Formula, value: BinderValue) -> None:
        """Until it is known, a name holds 0."""
        values, applies = self._assembler.values, self._assembler.evaluate(applies)
        if applies is True:
            values[name] = value
        elif applies is not False or name not in values:
            values[name] = self._assembler.evaluate(
                ("+", values.get(name, 0), ("*", value, applies))
            )

    def _broadcast(self, batch: str, tensors: Sequence[Parameter]) -> None:
        self._assembler.emit(BinderOp.COPY, 0, target=self._batch_field(batch, "rank").index)
        for tensor in tensors:
            assembler = self._because("broadcast", tensor.name)
            operands = self.places[batch], self.places[tensor.name], len(tensor.axes)
            assembler.bound(assembler.emit(BinderOp.BROADCAST, *operands), 1, 1)
        length = self._assembler.values[batch] = self._batch_field(batch, "length")
        self._is_known[batch] = True
        self._because("batch length", batch).bound(length, 0, EXTENT_LIMIT - 1)
        for tensor in tensors:
            if tensor.mutable:
                self._require_filling(tensor, batch, Filling.LACKS_ONES)

    def _require_filling(self, tensor: Parameter, batch: str, loosest: Filling) -> None:
        assembler = self._because("stretching", tensor.name)
        operands = self.places[batch], self.places[tensor.name], len(tensor.axes)
        assembler.bound(assembler.emit(BinderOp.FILLING, *operands), high=loosest)

    def _merge(self, batch: str) -> None:
        assembler, limit = self._because("batch rank", batch), self._rules.batch_rank
        operands = self.places[batch], len(self._carriers(batch)), limit or 1
        rank = self._batch_field(batch, "merged_rank").index
        merged = assembler.emit(BinderOp.MERGE, *operands, target=rank)
        assembler.bound(merged, high=limit or MAX_RANK)

    def _require_own_memory(self) -> None:
        signature, places = self._signature, self.places
        written = [name for name, each in signature.tensors.items() if signature.is_written(each)]
        for name in written:
            assembler = self._because("distinctness", name)
            assembler.bound(assembler.emit(BinderOp.IS_DISTINCT, places[name]), 1, 1)
        for earlier, later in combinations(signature.tensors, 2):
            if earlier in written or later in written:
                name, other = (later, earlier) if later in written else (earlier, later)
                assembler = self._because("overlap", name, other)
                sharing = assembler.emit(BinderOp.SHARING, places[name], places[other])
                loosest = Sharing.INTERLEAVED if self._rules.may_share_memory else Sharing.APART
                if self._rules.may_share_memory and self._may_be(name, other):
                    self._sharing[name, other], loosest = sharing, Sharing.SAME_VIEW
                assembler.bound(sharing, high=loosest)

    def _may_be(self, name: str, other_name: str) -> bool:
        """Whether the first tensor is a result that might overwrite the second in place."""
        signature, generics = self._signature, self._generics
        tensor, other = signature.tensors[name], signature.tensors[other_name]
        return (
            tensor in signature.results
            and not signature.is_written(other)
            and concrete(tensor.elem, generics) is concrete(other.elem, generics)
        )
