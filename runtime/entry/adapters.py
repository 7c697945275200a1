"""For each framework, the steps by which a script reads its arrays and makes new ones.

Each must decline whatever the framework's own class in `klc.runtime.arrays` would refuse.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from klc.compiler.abi.binder import GREATEST_WORD
from klc.compiler.abi.script import NUMPY_WARN_ON_WRITE, NUMPY_WRITEABLE, ScriptAction
from klc.compiler.abi.structures import DL_CPU, DL_CUDA, DLTensor
from klc.compiler.abi.type_codes import dlpack_code
from klc.lang.elements import Elem
from klc.runtime.arrays.numpy import NUMPY
from klc.runtime.arrays.view import HOST, Framework, Placement, Shape
from klc.runtime.entry.interpreter import knows_numpy, knows_torch
from klc.runtime.entry.script import Script
from klc.runtime.untraced import Untraced


class ExpectedArray(NamedTuple):
    """An array like `example`, whose record is at `place` in the frame."""

    example: Any
    elem: Elem
    is_written: bool
    place: int


class Adapter:
    """By itself, it goes through the framework's class, in Python."""

    def __init__(self, framework: Framework, gpu: int | None) -> None:
        self._framework, self._gpu = framework, gpu

    def mode(self, arrays: Sequence[Any]) -> object:
        """What else decides its steps for a call with these arrays."""
        return None

    def begin(self, script: Script, sources: Sequence[int], arrays: Sequence[Any]) -> None:
        """Checks the caller's arrays, once they have been read, and the framework's state."""

    def read(self, script: Script, source: int, expected: ExpectedArray) -> None:
        kind = type(expected.example)
        view = script.call(partial(self._framework.view, place=HOST), source, on=kind)
        script.require_equal(script.call(attrgetter("elem"), view), expected.elem)
        if expected.is_written:
            script.require_equal(script.call(attrgetter("writable"), view), True)
        _read_layout(script, view, "address", expected)

    def read_stream(self, script: Script, place: int) -> None:
        """Puts the framework's current stream there."""
        raise NotImplementedError

    def allocate(self, script: Script, elem: Elem, **shape: int) -> int:
        """A new result. `shape` holds the fields that say where its shape is."""
        return self._allocate(script, elem, shape, self._allocator(elem))

    def mark_written(self, script: Script, sources: Sequence[int]) -> None:
        """Tells the framework that these arrays of the caller's change."""

    def _allocator(self, elem: Elem) -> Callable[[Shape], object]:
        framework, gpu = self._framework, self._gpu

        def allocate(shape: Shape) -> object:
            place = HOST if gpu is None else Placement(gpu, framework.current_stream(gpu) or 0)
            return framework.empty(elem, shape, place)

        return Untraced(allocate)

    def _allocate(
        self,
        script: Script,
        elem: Elem,
        shape: dict[str, int],
        usual: Callable[[Shape], object],
        up_to: int = GREATEST_WORD,
    ) -> int:
        """By `usual` for up to so many bytes, and by the framework's class for more."""
        small, large = map(script.loans.object, (usual, self._allocator(elem)))
        fields = {"function": small, "detail": large, "high": up_to, "size": elem.size, **shape}
        return script.add(ScriptAction.NEW_ARRAY, Script.NONE, None, **fields)


def _read_layout(script: Script, source: int, address: str, expected: ExpectedArray) -> None:
    layout = script.call(attrgetter(address, "shape", "strides"), source)
    script.add(ScriptAction.READ_LAYOUT, layout, place=expected.place, size=expected.elem.size)


class NumpyAdapter(Adapter):
    def read(self, script: Script, source: int, expected: ExpectedArray) -> None:
        kind, elem = type(expected.example), expected.elem
        if not issubclass(kind, np.ndarray):
            source = script.call(np.asarray, script.call(memoryview, source, on=kind))
        elif kind is not np.ndarray:
            return super().read(script, source, expected)
        script.add(
            ScriptAction.READ_NUMPY,
            source,
            np.ndarray,
            place=expected.place,
            size=elem.size,
            detail=script.loans.object(elem.dtype),
            low=NUMPY_WRITEABLE if expected.is_written else 0,
            high=NUMPY_WRITEABLE | NUMPY_WARN_ON_WRITE if expected.is_written else 0,
        )
        return None

    def allocate(self, script: Script, elem: Elem, **shape: int) -> int:
        fields = {"detail": script.loans.object(elem.dtype), "size": elem.size, **shape}
        return script.add(ScriptAction.NEW_NUMPY, Script.NONE, None, **fields)


class TorchAdapter(Adapter):
    """DLPack says nothing of autograd, tracers or lazy negation, so the script asks about those."""

    def mode(self, arrays: Sequence[Any]) -> object:
        return any(tensor.requires_grad for tensor in arrays)

    def begin(self, script: Script, sources: Sequence[int], arrays: Sequence[Any]) -> None:
        from klc.runtime.arrays.torch import TRANSFORM_PROBES

        torch, needs_no_grad = sys.modules["torch"], self.mode(arrays)
        for probe in TRANSFORM_PROBES:
            script.require_false(probe)
        if needs_no_grad:
            script.require_false(torch.is_grad_enabled)
        for source, array in zip(sources, arrays, strict=True):
            script.require_false(torch.Tensor.is_neg, source)
            if array.is_complex():
                script.require_false(torch.Tensor.is_conj, source)
            if not needs_no_grad:
                script.require_false(attrgetter("requires_grad"), source)

    def read(self, script: Script, source: int, expected: ExpectedArray) -> None:
        elem, device = expected.elem, DL_CPU if self._gpu is None else DL_CUDA
        model = DLTensor(0, device, self._gpu or 0, 0, dlpack_code(elem), 8 * elem.size, 1)
        script.add(
            ScriptAction.READ_TORCH,
            source,
            type(expected.example),
            place=expected.place,
            size=elem.size,
            detail=script.loans.memory(model),
            function=script.loans.object(sys.modules["torch"].Tensor.storage_offset),
        )

    def read_stream(self, script: Script, place: int) -> None:
        script.add(ScriptAction.READ_TORCH_STREAM, place=place, detail=self._gpu or 0)

    def allocate(self, script: Script, elem: Elem, **shape: int) -> int:
        from klc.runtime.arrays.torch import HUGE_PAGES_FROM, dtype_of

        torch = sys.modules["torch"]
        device = torch.device("cpu") if self._gpu is None else torch.device("cuda", self._gpu)
        # This is quicker than `torch.empty`, which needs keywords.
        empty = torch.empty(0, dtype=dtype_of(elem), device=device).new_empty
        up_to = HUGE_PAGES_FROM - 1 if self._gpu is None else GREATEST_WORD
        return self._allocate(script, elem, shape, empty, up_to)

    def mark_written(self, script: Script, sources: Sequence[int]) -> None:
        torch = sys.modules["torch"]
        public = torch.autograd.graph.increment_version
        script.call(getattr(torch._C, "_increment_version", public), script.tuple_of(sources))


class CupyAdapter(Adapter):
    def mode(self, arrays: Sequence[Any]) -> object:
        """Whether a new array is on the right GPU without being told."""
        return sys.modules["cupy"].cuda.runtime.getDevice() == self._gpu

    def read(self, script: Script, source: int, expected: ExpectedArray) -> None:
        kind = script.call(attrgetter("dtype", "device.id"), source, on=type(expected.example))
        script.require_equal(kind, (expected.elem.dtype, self._gpu))
        _read_layout(script, source, "data.ptr", expected)

    def read_stream(self, script: Script, place: int) -> None:
        stream = script.call(partial(sys.modules["cupy"].cuda.get_current_stream, self._gpu))
        handle = script.call(attrgetter("ptr"), stream)
        script.add(ScriptAction.READ_INTEGER, handle, place=place, high=GREATEST_WORD)

    def allocate(self, script: Script, elem: Elem, **shape: int) -> int:
        if not self.mode(()):
            return super().allocate(script, elem, **shape)
        empty = partial(sys.modules["cupy"].ndarray, dtype=elem.dtype)
        return self._allocate(script, elem, shape, empty)


def adapter_for(array: object, framework: Framework) -> type[Adapter] | None:
    """None for an array that only the general path can take."""
    if framework is NUMPY:
        return NumpyAdapter if knows_numpy() else Adapter
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and type(array) in (torch.Tensor, torch.nn.Parameter) and knows_torch():
        return TorchAdapter
    return CupyAdapter if cupy and type(array) is cupy.ndarray else None
