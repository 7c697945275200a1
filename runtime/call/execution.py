"""Runs a bound call on its device."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from klc.compiler.abi.slots import Slots
from klc.runtime.arrays.view import ArrayView, Placement
from klc.runtime.call.binding import BoundCall
from klc.runtime.call.slots import flatten
from klc.runtime.call.staging import staged
from klc.runtime.code.variants import CodeStore, LoadedCode, request_of
from klc.runtime.devices import cuda, failures
from klc.runtime.devices.architectures import arch_for
from klc.runtime.host import host_arch


class Prepared(NamedTuple):
    code: LoadedCode
    slots: Slots
    place: Placement
    views: Mapping[str, ArrayView]

    def launch(self) -> None:
        stream = () if self.place.gpu is None else (self.place.stream,)
        failures.report(self.code.run(self.slots, *stream))


@contextmanager
def prepared(store: CodeStore, call: BoundCall) -> Iterator[Prepared]:
    """The call with its data on the device and its code loaded, to launch once or more."""
    gpu = call.place.gpu
    arch = arch_for(call.device) if gpu is None else cuda.gpu(gpu).arch
    with staged(call) as views:
        slots, ranks = flatten(call.signature, call.extents, views)
        request = request_of(
            call.signature, call.generics, arch, host_arch(), ranks, call.aliases, slots
        )
        code = store.code_for(request, call.device, gpu)
        for name in call.written:
            if not (array := call.arrays[name]).is_new:
                array.framework.mark_written(array.value)
        yield Prepared(code, slots, call.place, views)
