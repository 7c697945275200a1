"""Finds the form of a call that the general path has made, and writes the script for that form."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from operator import attrgetter, itemgetter
from types import NoneType

import numpy as np

from klc.compiler.abi.assembler import real_bits
from klc.compiler.abi.binder import GREATEST_WORD, LEAST_WORD
from klc.compiler.abi.script import CallForm, ScriptAction
from klc.lang.elements import Elem, int_range
from klc.lang.signature import Parameter, concrete
from klc.runtime.call.arguments import Arguments, stream_handle
from klc.runtime.call.binding import BoundCall
from klc.runtime.call.retention import retain
from klc.runtime.call.staging import must_wait
from klc.runtime.entry.adapters import Adapter, ExpectedArray, adapter_for
from klc.runtime.entry.dispatch import Dispatcher
from klc.runtime.entry.script import Loans, Script
from klc.runtime.untraced import Untraced

_INTEGERS, _FLOATS = (int, np.integer), (float, np.floating)
_COMPLEX = complex, np.complexfloating
_CONSTANTS = (NoneType, str, Elem, type, np.dtype, np.bool_, *_INTEGERS, *_FLOATS)


def _is_constant(value: object) -> bool:
    """Whether it means the same in every call, as PyTorch's dtypes and devices do too."""
    return isinstance(value, _CONSTANTS) or type(value).__module__ == "torch"


class FormReader:
    """The form of one call. `key` is equal for calls of one form, and None if it has no script."""

    def __init__(
        self,
        call: BoundCall,
        arguments: Arguments,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> None:
        self._call, self._arguments, self._args, self._kwargs = call, arguments, args, kwargs
        self._scalars = [each for each in call.signature.parameters if each.shape is None]
        self._adapters: dict[str, Adapter] = {}
        self._given: dict[Adapter, list[str]] = {}
        """The caller's arrays, by who reads them."""
        self._constants = {
            keyword: value
            for keyword, value in kwargs.items()
            if value is None or keyword == "device" or keyword in arguments.generics
        }
        self.key = self._find_key() if self._is_direct() and self._find_adapters() else None

    def _is_direct(self) -> bool:
        """Whether the call ran on the caller's own arrays, with nothing to do around it."""
        call, values = self._call, self._arguments.values
        given = (each.name.partition(".")[0] for each in self._scalars)
        numbers = [values[name] for name in given if name in values]
        if (
            call.device == "sim"
            or call.views.keys() != call.arrays.keys()
            or not all(isinstance(number, (*_INTEGERS, *_FLOATS, *_COMPLEX)) for number in numbers)
            or not all(map(_is_constant, self._constants.values()))
        ):
            return False
        if call.place.gpu is None:
            return True
        # Which allocator suits a given stream depends on the stream that is current.
        if self._arguments.stream is not None and any(a.is_new for a in call.arrays.values()):
            return False
        # Waiting, and ordering the streams of two frameworks, are done in Python.
        return not must_wait(call) and len({array.framework for array in call.arrays.values()}) == 1

    def _find_adapters(self) -> bool:
        made: dict[type[Adapter], Adapter] = {}
        for name, array in self._call.arrays.items():
            if (kind := adapter_for(array.value, array.framework)) is None:
                return False
            adapter = made.setdefault(kind, kind(array.framework, array.gpu))
            self._adapters[name] = adapter
            if not array.is_new:
                self._given.setdefault(adapter, []).append(name)
        return True

    def _find_key(self) -> Hashable:
        call, values = self._call, self._arguments.values
        return (
            len(self._args),
            *((keyword, type(value)) for keyword, value in self._kwargs.items()),
            *map(repr, self._constants.values()),
            *((name, type(value)) for name, value in values.items()),
            *(view.elem for view in call.views.values()),
            call.place.gpu,
            *(each.mode([values[name] for name in names]) for each, names in self._given.items()),
        )

    # The script

    def write(
        self, dispatcher: Dispatcher, loans: Loans, pack: type[tuple[object, ...]] | None
    ) -> CallForm:
        """`pack` is the type of the value, if there are several results."""
        positional, keywords = len(self._args), len(self._kwargs)
        script, contract = Script(loans, positional + 2 * keywords), dispatcher.contract
        call, signature = self._call, self._call.signature

        by_keyword = self._match_keywords(script, dispatcher)
        sources = self._find_arguments(script, by_keyword)
        for names in self._given.values():
            for name in names:
                self._read_array(script, name, sources[name], contract.places[name])
        for scalar in self._scalars:
            source = sources.get(scalar.name.partition(".")[0])
            self._read_scalar(script, scalar, source, contract.places[scalar.name])
        for adapter, names in self._given.items():
            arrays = [call.arrays[name].value for name in names]
            adapter.begin(script, [sources[name] for name in names], arrays)
        given = {name: sources[name] for names in self._given.values() for name in names}
        stream = self._read_stream(script, by_keyword, dispatcher.stream)

        script.add(ScriptAction.BIND, detail=loans.memory(contract.parameters.code))
        for result in signature.results:
            if (name := result.name) not in sources:
                sources[name] = self._adapters[name].allocate(
                    script,
                    call.views[name].elem,
                    place=contract.result_extents[name],
                    batch=contract.places[result.batch] if result.batch else 0,
                    named=len(result.axes),
                )
                self._read_array(script, name, sources[name], contract.places[name])
        script.add(ScriptAction.BIND, detail=loans.memory(contract.results.code))
        script.add(ScriptAction.SELECT)

        for adapter, names in self._given.items():
            if written := [sources[name] for name in names if name in call.written]:
                adapter.mark_written(script, written)
        script.add(ScriptAction.LAUNCH, place=dispatcher.stream)
        if stream is not None and call.place.gpu is not None:
            script.call(Untraced(partial(_retain, call.place.gpu)), stream, *given.values())
        results = [sources[result.name] for result in signature.results]
        returned = results[0] if results else Script.NONE
        if pack:
            returned = script.call(partial(tuple.__new__, pack), script.tuple_of(results))
        steps, dispatch = script.steps(), loans.memory(dispatcher.table)
        return CallForm(0, positional, keywords, steps, returned, dispatch)

    def _match_keywords(self, script: Script, dispatcher: Dispatcher) -> dict[str, int]:
        """Checks the keywords, and the constants that some of them pass. Gives each one's value."""
        first, count = 1 + len(self._args), len(self._kwargs)
        sources = {keyword: first + index for index, keyword in enumerate(self._kwargs)}
        for keyword, source in sources.items():
            script.require_equal(source + count, keyword)
        for keyword, value in self._constants.items():
            if isinstance(value, _FLOATS):
                # By its bits, since -0.0 equals 0.0 and a NaN equals nothing.
                bits, kind = real_bits(float(value)), type(value)
                fields = {"place": dispatcher.spare, "low": bits, "high": bits}
                script.add(ScriptAction.READ_REAL, sources[keyword], kind, **fields)
            else:
                script.require_equal(sources[keyword], value)
        return sources

    def _find_arguments(self, script: Script, by_keyword: Mapping[str, int]) -> dict[str, int]:
        """The object for each parameter and output that the caller gave."""
        outs, items = self._kwargs.get("out"), []
        if isinstance(outs, tuple):
            script.require_equal(script.call(len, by_keyword["out"], on=type(outs)), len(outs))
            for index, array in enumerate(outs):
                items.append(script.call(itemgetter(index), by_keyword["out"]))
                if array is None:
                    script.require_equal(items[-1], None)
        sources = {}
        for name, position in self._arguments.positions.items():
            if isinstance(position, tuple):
                sources[name] = items[position[1]]
            else:
                sources[name] = by_keyword[position] if isinstance(position, str) else 1 + position
            if name not in self._arguments.values:
                script.require_equal(sources.pop(name), None)
        return sources

    def _read_array(self, script: Script, name: str, source: int, place: int) -> None:
        call = self._call
        example, elem = call.arrays[name].value, call.views[name].elem
        expected = ExpectedArray(example, elem, name in call.written, place)
        self._adapters[name].read(script, source, expected)

    def _read_scalar(
        self, script: Script, scalar: Parameter, source: int | None, place: int
    ) -> None:
        """Takes the numbers that the binder converts just as `fitted` does."""
        elem = concrete(scalar.elem, self._call.generics)
        if source is None:
            default = self._call.extents.values[scalar.name]
            if elem is Elem.U64:
                default, elem = Elem.I64.constant(default), Elem.I64
            source = script.call(partial(type(default), default))
            value: object = default
        else:
            name, _, part = scalar.name.partition(".")
            value = self._arguments.values[name]
            if part:
                getter = attrgetter({"re": "real", "im": "imag"}[part])
                source, value = script.call(getter, source, on=type(value)), getter(value)
        kind = type(value)
        if isinstance(value, _INTEGERS) or not elem.is_float:
            low, high = _integers_for(elem)
            fields = {"place": place, "low": low, "high": min(high, GREATEST_WORD)}
            script.add(ScriptAction.READ_INTEGER, source, kind, **fields)
        if elem.is_float:
            fields = {"place": place, "low": LEAST_WORD, "high": GREATEST_WORD}
            script.add(ScriptAction.READ_REAL, source, kind, **fields)

    def _read_stream(self, script: Script, by_keyword: Mapping[str, int], place: int) -> int | None:
        """Gives the handle that `stream=` passed, if it passed one."""
        if self._arguments.stream is not None:
            kind = type(self._kwargs["stream"])
            handle = script.call(stream_handle, by_keyword["stream"], on=kind)
            script.add(ScriptAction.READ_INTEGER, handle, place=place, high=GREATEST_WORD)
            return handle
        if self._call.place.gpu is not None:
            next(iter(self._adapters.values())).read_stream(script, place)
        return None


def _integers_for(elem: Elem) -> tuple[int, int]:
    """The range that a script takes. For a float it is what an `f64` holds, to round only once."""
    if elem.is_float:
        return -(2**53), 2**53
    return (0, 1) if elem is Elem.BOOL else int_range(elem)


def _retain(gpu: int, stream: int, *arrays: object) -> None:
    retain(gpu, stream, arrays)
