"""Sorts the Python arguments of a call by what each one is for."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from klc.lang.phrases import counted, listed
from klc.lang.signature import Signature
from klc.runtime.devices.architectures import Device
from klc.runtime.errors import Misfit, shown, text_of

OPTIONS = ("out", "device", "stream")

Position: TypeAlias = int | str | tuple[str, int]
"""Where a value stood in the call: its index, its keyword, or its index in `out=(...)`."""


@dataclass(frozen=True)
class Arguments:
    values: Mapping[str, object]
    """By the name of a parameter, or of a result for what `out=` gave. Defaults are left out."""
    positions: Mapping[str, Position]
    """Also of each `None` that leaves out an optional tensor."""
    generics: Mapping[str, object]
    device: Device | None
    gpu: int | None
    """The number in `device="cuda:1"`."""
    stream: int | None


def sort_arguments(
    signature: Signature, args: Sequence[object], kwargs: Mapping[str, object]
) -> Arguments:
    names = [parameter.name for parameter in signature.parameters]
    if len(args) > len(names):
        raise Misfit(f"takes {counted(len(names), 'argument')}, but got {len(args)}")
    values = dict(zip(names, args, strict=False))
    positions: dict[str, Position] = {name: index for index, name in enumerate(values)}
    generics = {}
    for name, value in kwargs.items():
        if name in values:
            raise Misfit(f"got `{name}` twice, by position and by name")
        if name in names:
            values[name], positions[name] = value, name
        elif any(generic.name == name for generic in signature.generics):
            generics[name] = value
        elif name not in OPTIONS:
            is_result = any(result.name == name for result in signature.results)
            hint = "; to receive that result, use `out=`" if is_result else ""
            raise Misfit(f"has no parameter or generic `{name}`{hint}")
    required = [each.name for each in signature.parameters if each.is_required]
    if missing := [name for name in required if name not in values]:
        raise Misfit(f"needs {listed(missing)}")

    optional = {each.name for each in signature.parameters if each.optional}
    values = {
        name: value for name, value in values.items() if value is not None or name not in optional
    }
    for result, (position, array) in zip(
        signature.results, _outs(signature, kwargs.get("out")), strict=False
    ):
        if array is not None:
            values[result.name], positions[result.name] = array, position
    device, gpu = parse_device(kwargs.get("device"))
    return Arguments(values, positions, generics, device, gpu, stream_handle(kwargs.get("stream")))


def parse_device(device: object) -> tuple[Device | None, int | None]:
    """The kind and number of a device, given as text or as something that prints as that."""
    if device is None:
        return None, None
    match text := text_of(device):
        case "cpu" | "cuda" | "sim":
            return text, None
    if numbered := re.fullmatch(r"cuda:([0-9]{1,9})", text):
        return "cuda", int(numbered[1])
    raise Misfit(f'`device` must be "cpu", "cuda", "cuda:N" or "sim", but got {shown(device)}')


def _outs(signature: Signature, out: object) -> list[tuple[Position, object]]:
    if out is None:
        return []
    outs: list[tuple[Position, object]] = [("out", out)]
    if isinstance(out, tuple):
        outs = [(("out", index), array) for index, array in enumerate(out)]
    if len(outs) != len(signature.results):
        raise Misfit(
            f"has {counted(len(signature.results), 'result')}, but `out` holds {len(outs)}; "
            "several go in a tuple"
        )
    return outs


def stream_handle(stream: Any) -> int | None:
    """The `CUstream` of a stream from PyTorch, CuPy or cuda-python, or of a plain number."""
    if stream is None:
        return None
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if hasattr(handle, "__cuda_stream__"):
        handle = handle.__cuda_stream__()[1]
    if type(handle).__name__ == "CUstream":
        handle = int(handle)
    if type(handle) is not int or not 0 <= handle < 2**64:
        raise Misfit(f"`stream` must be a CUDA stream or its handle, but got {shown(stream)}")
    return handle
