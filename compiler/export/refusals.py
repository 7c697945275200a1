"""Words the binder's refusals for C, and emits the code that writes those messages."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from hashlib import sha256
from itertools import groupby
from typing import NamedTuple

from klc.compiler.abi.assembler import FrameWord, Refusal
from klc.compiler.abi.binder import BatchRecord, TensorRecord
from klc.compiler.abi.contract import BinderProgram, Contract
from klc.compiler.export.function import GENERAL_BATCH_RANK
from klc.compiler.export.status import say, say_shape
from klc.compiler.native.words import Routine, StructView, Word, when
from klc.lang.formula import names_in
from klc.lang.signature import NamedAxis, Signature, SolveFor, Term


class _ShapeAt(NamedTuple):
    record: type[TensorRecord | BatchRecord]
    place: int


_MessageParts = tuple[str | FrameWord | _ShapeAt, ...]


def refusal_writer(signature: Signature, contract: Contract, program: BinderProgram) -> Routine:
    """`write(status, frame, outcome)`, for what the binder gave. Functions that agree share one."""
    cases: list[tuple[int, int, _MessageParts]] = []
    first = 1
    for refusal, run in groupby(program.refusals):
        last = first + len(list(run)) - 1
        cases.append((first, last, _message(signature, contract, refusal)))
        if term := _term_of(refusal):
            cases.append((-last, -first, (f"`{term.text}` overflows",)))
        first = last + 1
    name = sha256(repr(cases).encode()).hexdigest()[:16]
    return Routine(f"kl.refuse.{name}", 3, partial(_write, cases))


def _write(
    cases: Sequence[tuple[int, int, _MessageParts]], status: Word, frame: Word, outcome: Word
) -> None:
    for low, high, message in cases:
        with when((low <= outcome) & (outcome <= high)):
            for part in message:
                if isinstance(part, _ShapeAt):
                    record = StructView(part.record, frame + 8 * part.place)
                    say_shape(status, record.shape + 8 * (record.rank - 1), record.rank, -1)
                else:
                    say(status, part if isinstance(part, str) else frame[part.index])


def _term_of(refusal: Refusal) -> Term | None:
    match refusal.subjects:
        case [Term() as term] | [NamedAxis(term=term)] | [SolveFor(axis=NamedAxis(term=term))]:
            return term
    return None


def _message(signature: Signature, contract: Contract, refusal: Refusal) -> _MessageParts:
    def expectation(tensor: str) -> str:
        return f"`{tensor}` must have shape {signature.tensors[tensor].shape_text}"

    def actual(tensor: str) -> _MessageParts:
        return ", but has shape ", _ShapeAt(TensorRecord, contract.places[tensor])

    def values(term: Term) -> _MessageParts:
        parts: list[str | FrameWord] = []
        for name in sorted(names_in(term.formula)):
            value, label = contract.values[name], f"{', ' if parts else ' with '}{name} = "
            if not isinstance(value, FrameWord):
                parts.append(f"{label}{value}")
            elif not value.is_real:
                parts += [label, value]
        return tuple(parts)

    match refusal.rule, *refusal.subjects:
        case "alignment", tensor:
            return (f"`{tensor}` is not aligned to its elements, as a GPU needs",)
        case "rank", tensor:
            return expectation(tensor), *actual(tensor)
        case "broadcast", tensor:
            batch = signature.tensors[tensor].batch
            rule = f"`{tensor}` must broadcast with the arguments before it over `*{batch}`"
            return rule, *actual(tensor)
        case "batch length", batch:
            return (f"the length of `*{batch}` overflows",)
        case "stretching", tensor:
            batch = str(signature.tensors[tensor].batch)
            whole = _ShapeAt(BatchRecord, contract.places[batch])
            rule = f"`{tensor}` is written, so its shape must start with "
            return rule, whole, f" for `*{batch}`", *actual(tensor)
        case "solution", SolveFor(name, axis):
            rule = f"{expectation(axis.tensor)} for some `{name}` from 0 up to 2^48"
            return rule, *actual(axis.tensor)
        case "extent", NamedAxis(tensor, _, term):
            return expectation(tensor), *values(term), *actual(tensor)
        case "requirement", Term() as term:
            return f"requires `{term.text}`, which is false", *values(term)
        case "overflow", Term() as term:
            return (f"`{term.text}` overflows",)
        case "batch rank", batch:
            return (
                f"`*{batch}` has more than {GENERAL_BATCH_RANK} axes that do not step evenly into "
                "each other; pass contiguous tensors",
            )
        case "distinctness", tensor:
            return (f"`{tensor}` is written, but its elements may share their memory",)
        case "overlap", tensor, other:
            return (f"`{tensor}` is written, but overlaps `{other}`",)
    # The rest only compute, or concern generics, which an export has chosen.
    return ()
