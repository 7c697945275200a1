"""PyTorch tensors. This is imported only once the user has passed one."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from klc.lang.elements import Elem, plain
from klc.runtime.arrays.numpy import AlignedEmpty
from klc.runtime.arrays.view import DTYPE_NAMES, ArrayView, Framework, Placement, Shape, elem_named
from klc.runtime.errors import Misfit
from klc.runtime.python.untraced import Untraced

_HUGE_PAGES_FROM = 4 << 20
"""From this size NumPy advises huge pages, which PyTorch's allocator does not."""


def dtype_of(elem: Elem) -> Any:
    return getattr(torch, DTYPE_NAMES[plain(elem)])


def elem_of(tensor: Any) -> Elem:
    return elem_named(str(tensor.dtype).removeprefix("torch."))


class Torch(Framework):
    out_of_memory = (MemoryError, torch.cuda.OutOfMemoryError)

    def gpu_of(self, array: Any) -> int | None:
        if array.is_cuda and torch.version.hip is None:
            return int(array.device.index)
        if not array.is_cpu:
            raise Misfit(f"is on {array.device}, but KL runs on the CPU and on NVIDIA GPUs")
        return None

    def current_stream(self, gpu: int) -> int | None:
        return int(torch.cuda.current_stream(gpu).cuda_stream)

    def view(self, array: Any, place: Placement) -> ArrayView:
        if array.requires_grad and torch.is_grad_enabled():
            raise Misfit(
                "requires grad, and a kernel would cut it from the graph; pass `.detach()`, "
                "or call the kernel under `torch.no_grad()` or in a `torch.autograd.Function`"
            )
        if array.layout is not torch.strided or array.is_nested:
            raise Misfit("is sparse or nested; pass a dense tensor")
        if array.is_neg():
            raise Misfit("is a lazily negated view; pass `.resolve_neg()`")
        elem = elem_of(array)
        strides = tuple(step * elem.size for step in array.stride())
        return ArrayView(_address_of(array), elem, tuple(array.shape), strides, True, array)

    def allocator(self, elem: Elem, shape: Shape, place: Placement) -> Callable[[], Any]:
        dtype, size = dtype_of(elem), math.prod(shape) * elem.size
        if place.gpu is None:
            if size >= _HUGE_PAGES_FROM:
                return Untraced(partial(_on_huge_pages, shape, dtype, size))
            return partial(torch.empty, shape, dtype=dtype, device=torch.device("cpu"))
        device = torch.device("cuda", place.gpu)
        empty = partial(torch.empty, shape, dtype=dtype, device=device)
        if place.stream == self.current_stream(place.gpu):
            return empty
        if place.stream == 0:
            return partial(_on_stream, empty, torch.cuda.default_stream(device))
        return partial(_on_stream, empty, torch.cuda.ExternalStream(place.stream, device))

    def mark_written(self, array: Any) -> None:
        torch.autograd.graph.increment_version(array)


TORCH = Torch()


def _address_of(tensor: Any) -> int:
    has_memory = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    try:
        address = tensor.data_ptr() if has_memory else 0
    except RuntimeError:
        address = 0
    if not address and tensor.numel():
        raise Misfit(
            "is a traced or wrapped tensor with no memory of its own; "
            "under `torch.compile`, call `kernel.as_torch_op()`"
        )
    return int(address)


def _on_huge_pages(shape: Shape, dtype: Any, size: int) -> Any:
    storage = torch.from_numpy(AlignedEmpty((size,), np.dtype(np.uint8))()).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape)


def _on_stream(empty: Callable[[], Any], stream: Any) -> Any:
    """PyTorch reuses memory in the order of the stream that it was taken on."""
    with torch.cuda.stream(stream):
        return empty()
