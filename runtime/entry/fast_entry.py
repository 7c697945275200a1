"""One kernel's native entry, and the forms of call that it has learnt."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from klc.compiler.abi.assembler import NotNativeError
from klc.compiler.abi.build import COMPILING
from klc.lang.elements import Elem
from klc.runtime.call.arguments import Arguments
from klc.runtime.call.binding import BoundCall
from klc.runtime.code.variants import CodeStore
from klc.runtime.entry.dispatch import Dispatcher
from klc.runtime.entry.forms import FormReader
from klc.runtime.entry.hook import IS_SUPPORTED
from klc.runtime.entry.interpreter import install_entry
from klc.runtime.entry.script import Loans


class FastEntry:
    """Makes the calls of `kernel` natively where it can. The kernel must keep it alive."""

    def __init__(
        self, kernel: Callable[..., Any], store: CodeStore, pack: type[tuple[object, ...]] | None
    ) -> None:
        self._kernel, self._general = kernel, kernel.__call__  # type: ignore[operator]
        self._store, self._pack = store, pack
        self._loans = Loans()
        self._forms: dict[Hashable, Dispatcher | None] = {}
        self._dispatchers: dict[Hashable, Dispatcher] = {}

    def learn(
        self,
        call: BoundCall,
        arguments: Arguments,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> None:
        """Takes on the form of a call that the general path made, and all the code now loaded."""
        if not IS_SUPPORTED or (form := FormReader(call, arguments, args, kwargs)).key is None:
            return
        loaded = self._store.loaded(call.device, call.place.gpu)
        if form.key in self._forms:
            dispatcher = self._forms[form.key]
            if dispatcher is None or dispatcher.has_seen(loaded):
                return
        with COMPILING:
            if dispatcher := self._dispatcher_for(call, arguments):
                dispatcher.update(loaded)
                if form.key not in self._forms:
                    self._add(form, dispatcher)
            self._forms[form.key] = dispatcher

    def _dispatcher_for(self, call: BoundCall, arguments: Arguments) -> Dispatcher | None:
        generics = {
            name: value
            for name, value in call.generics.items()
            if isinstance(value, Elem | str) or arguments.generics.get(name) is not None
        }
        key = call.place.gpu, repr(generics)
        if key not in self._dispatchers:
            try:
                self._dispatchers[key] = Dispatcher(call.signature, generics, call.place.gpu)
            except NotNativeError:
                return None
        return self._dispatchers[key]

    def _add(self, form: FormReader, dispatcher: Dispatcher) -> None:
        written = form.write(dispatcher, self._loans, self._pack)
        hook = install_entry(self._kernel, self._general)
        written.next = hook.first_form
        hook.first_form = self._loans.memory(written)
