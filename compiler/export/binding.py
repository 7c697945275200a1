"""Emits the code that checks one function's arguments, and flattens them to slots.

It does in native code what the runtime does in Python, from the same `Signature`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import combinations
from typing import Any

from klc.compiler.abi.slots import Address, BatchExtent, Stride
from klc.compiler.export import tensors as checks
from klc.compiler.export.formulas import Calculator, Value, constant
from klc.compiler.export.function import GENERAL_BATCH_RANK, Compiled, Function
from klc.compiler.export.scalars import Scalar
from klc.compiler.export.status import attempt, failing, refuse_if, say
from klc.compiler.native.words import View, Word, choose, local, stack, string, when, word
from klc.lang.elements import Elem
from klc.lang.formula import names_in
from klc.lang.signature import EXTENT_LIMIT, Parameter, Term


class Binding:
    """Constructing it emits the checks. The code returns from the function if one fails."""

    def __init__(
        self,
        function: Function,
        status: Word,
        pointers: Mapping[str, Word],
        scalars: Mapping[str, Scalar],
        device_type: int,
    ) -> None:
        self._function, self._status, self._scalars = function, status, scalars
        self._values: dict[str, Value] = {name: scalar.value for name, scalar in scalars.items()}
        for name, choice in function.generics.items():
            if not isinstance(choice, Elem):
                self._values[name] = constant(choice)
        self.tensors = {
            tensor.name: self._read(tensor, pointers[tensor.name], device_type)
            for tensor in function.tensors
        }
        self._merged = {name: self._bind_batch(name) for name in function.batches}
        self._bind_dimensions()
        self._check_conditions()
        self._check_overlap()

    def _read(self, tensor: Parameter, pointer: Word, device_type: int) -> View:
        elem, named = self._function.elem(tensor), len(tensor.shape or ())
        view = local(
            checks.Tensor,
            name=string(tensor.name),
            elem_name=string(str(elem)),
            code=checks.dlpack_code(elem),
            size=elem.size,
            named=named,
        )
        attempt(checks.read_tensor(self._status, view.address, pointer, device_type))
        with failing(view.rank < named if tensor.batch else view.rank != named):
            say(self._status, _expectation(tensor))
            checks.refuse_shape(self._status, view.address)
        return view

    def _carriers(self, batch: str) -> list[Parameter]:
        return [tensor for tensor in self._function.tensors if tensor.batch == batch]

    def _bind_batch(self, name: str) -> tuple[Word, Word]:
        """Gives the number of merged axes, and their table."""
        batch, carriers = local(checks.Batch, name=string(name), length=1), self._carriers(name)
        results, addresses = self._function.signature.results, stack(len(carriers))
        for position, tensor in enumerate(carriers):
            addresses[position] = address = self.tensors[tensor.name].address
            if tensor not in results:
                attempt(checks.broadcast(self._status, batch.address, address))
        for tensor in filter(self._function.is_written, carriers):
            address = self.tensors[tensor.name].address
            attempt(
                checks.check_unstretched(self._status, batch.address, address, tensor in results)
            )
        self._values[name] = batch.length

        table = stack((GENERAL_BATCH_RANK + 1) * (len(carriers) + 1))
        rank = checks.merge_axes(batch.address, addresses, len(carriers), table, GENERAL_BATCH_RANK)
        with failing(rank > GENERAL_BATCH_RANK):
            say(
                self._status, f"`*{name}` has more than {GENERAL_BATCH_RANK} axes that do not step "
            )
            say(self._status, "evenly into each other; pass contiguous tensors")
        return rank, table

    def _named_axes(self, tensor: Parameter) -> Iterator[tuple[Term, Word, Word]]:
        """Each one's declaration, extent and stride."""
        view, terms = self.tensors[tensor.name], tensor.shape or ()
        for position, term in enumerate(terms):
            axis = view.rank - len(terms) + position
            yield term, view.shape[axis], view.strides[axis]

    def _bind_dimensions(self) -> None:
        """Only finds candidates. Every extent is checked against them afterwards."""
        signature, values = self._function.signature, self._values
        axes = [
            (term.formula, extent)
            for tensor in signature.parameters
            if tensor.shape
            for term, extent, _ in self._named_axes(tensor)
        ]
        for formula, extent in axes:
            if isinstance(formula, str):
                values.setdefault(formula, extent)
        for name in signature.dimensions:
            if name in values:
                continue
            root, exact = word(0), Calculator()
            for formula, extent in reversed(axes):
                if names_in(formula) - values.keys() == {name}:
                    at_0, at_1 = (exact.integer(formula, {**values, name: word(n)}) for n in (0, 1))
                    root = choose(at_1 - at_0, exact.apply("//", extent - at_0, at_1 - at_0), root)
            values[name] = choose((root < 0) | (root >= EXTENT_LIMIT), 0, root)

    def _check_conditions(self) -> None:
        signature = self._function.signature
        for tensor in signature.parameters:
            self._check_shape(tensor)
        for term in signature.requires:
            with self._unless(term):
                say(self._status, f"requires `{term.text}`, which is false")
                self._say_values(term)
        for tensor in signature.results:
            self._check_shape(tensor)

    def _check_shape(self, tensor: Parameter) -> None:
        for term, extent, _ in self._named_axes(tensor) if tensor.shape else ():
            with self._unless(term, equals=extent):
                say(self._status, _expectation(tensor))
                self._say_values(term)
                checks.refuse_shape(self._status, self.tensors[tensor.name].address)

    @contextmanager
    def _unless(self, term: Term, equals: Word | None = None) -> Iterator[None]:
        exact = Calculator()
        value = exact.integer(term.formula, self._values)
        for name in sorted(names_in(term.formula) & self._unsigned()):
            exact.overflowed.set(exact.overflowed | (self._scalars[name].bits < 0))
        refuse_if(exact.overflowed, self._status, f"`{term.text}` overflows")
        with failing(value == 0 if equals is None else value != equals):
            yield

    def _unsigned(self) -> set[str]:
        """The scalars that may be too large for a signed word."""
        parameters = self._function.signature.parameters
        return {
            p.name for p in parameters if p.shape is None and self._function.elem(p) is Elem.U64
        }

    def _say_values(self, term: Term) -> None:
        separator = " with "
        for name in sorted(names_in(term.formula)):
            if isinstance(value := self._values[name], Word):
                say(self._status, f"{separator}{name} = ", value)
                separator = ", "

    def _check_overlap(self) -> None:
        written = [t.name for t in self._function.tensors if self._function.is_written(t)]
        for name in written:
            attempt(checks.check_distinct_elements(self._status, self.tensors[name].address))
        for earlier, later in combinations(self.tensors, 2):
            if earlier in written or later in written:
                pair = (later, earlier) if later in written else (earlier, later)
                attempt(checks.check_apart(self._status, *(self.tensors[n].address for n in pair)))

    @contextmanager
    def served_by(self, compiled: Compiled) -> Iterator[Word]:
        """A block that runs if the variant's guards hold. Yields its slots."""
        values: dict[Any, Value] = dict(self._values)
        fits = word(True)
        for name, (rank, table) in self._merged.items():
            fits &= rank <= compiled.batch_rank
            columns = [name, *(tensor.name for tensor in self._carriers(name))]
            for row in range(compiled.batch_rank):
                for column, owner in enumerate(columns):
                    axis = compiled.batch_rank - 1 - row
                    values[(Stride if column else BatchExtent)(owner, axis)] = table[
                        row * len(columns) + column
                    ]
        for tensor in self._function.tensors:
            values[Address(tensor.name)] = self.tensors[tensor.name].data
            first = compiled.batch_rank if tensor.batch else 0
            for axis, (_, _, stride) in enumerate(self._named_axes(tensor), first):
                values[Stride(tensor.name, axis)] = stride

        exact = Calculator()
        for guard in compiled.variant.needs:
            fits &= exact.integer(guard, values) != 0
        with when(fits & (exact.overflowed == 0)):
            slots = stack(len(compiled.variant.slots))
            for position, (slot, _) in enumerate(compiled.variant.slots):
                value = (
                    self._scalars[slot].bits
                    if isinstance(slot, str) and slot in self._scalars
                    else values[slot]
                )
                assert isinstance(value, Word)
                slots[position] = value
            yield slots


def _expectation(tensor: Parameter) -> str:
    axes = [f"*{tensor.batch}"] if tensor.batch else []
    axes += [term.text for term in tensor.shape or ()]
    return f"`{tensor.name}` must have shape [{', '.join(axes)}]"
