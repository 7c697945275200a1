"""Describes a finished call to the native memo, if repeating it takes no more than its slots."""

from __future__ import annotations

from collections.abc import Callable

from klc.runtime.call.arguments import Arguments
from klc.runtime.call.binding import Call
from klc.runtime.call.execution import Prepared
from klc.runtime.call.shapes import names_checked
from klc.runtime.call.staging import must_wait
from klc.runtime.devices import failures
from klc.runtime.native.memo import Fresh, Replay, Tensor


def replay_of(
    call: Call, arguments: Arguments, ran: Prepared, pack: Callable[..., object] | None
) -> Replay | None:
    if ran.code.executable is None or call.views.keys() != call.arrays.keys():
        return None
    if call.place.gpu is not None:
        # Results are allocated on a given stream, and arguments kept alive for it, in Python.
        if arguments.stream is not None:
            return None
        # Waiting, and ordering the streams of two frameworks, are done in Python.
        if must_wait(call) or len({array.framework for array in call.arrays.values()}) > 1:
            return None

    signature, written = call.signature, call.written
    tensors = {
        name: Tensor(
            Fresh(array.allocator, array.value) if array.allocator else arguments.positions[name],
            name in written,
            *call.views[name].reach,
        )
        for name, array in call.arrays.items()
    }
    checked = names_checked(signature)
    scalars = {
        name: position
        for name, position in arguments.positions.items()
        if name not in tensors and name not in checked
    }
    return Replay(
        executable=ran.code.executable,
        slots=ran.slots,
        tensors=tensors,
        scalars=scalars,
        results=tuple(result.name for result in signature.results),
        pack=pack,
        fail=failures.report,
        stream=arguments.stream,
    )
