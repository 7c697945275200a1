"""PyTorch tensors. This is imported only once the user has passed one."""

from __future__ import annotations

import ctypes
import math
import mmap
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

from klc.lang.elements import Elem, plain
from klc.runtime.arrays.view import DTYPE_NAMES, ArrayView, Framework, Placement, Shape, elem_named
from klc.runtime.errors import Misfit

HUGE_PAGES_FROM = 4 << 20
"""From this size NumPy advises huge pages, which PyTorch's allocator does not."""

_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)

# PyTorch has no public way to ask who is watching a thread's operators.
TRANSFORM_PROBES: tuple[Callable[[], object], ...] = (
    partial(operator.contains, vars(forward_ad).items(), ("_current_level", 0)),
    partial(getattr, _python_dispatch, "_is_in_torch_dispatch_mode"),
    torch._C._len_torch_dispatch_stack,
    torch._C._is_tracing,
)
"""Unless one gives a true value, no tensor has a tangent and no tracer is at work.

They are for the fast entry, and run no Python.
"""
_PLAIN_KEYS = reduce(
    operator.or_,
    (
        torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)).raw_repr()
        for device in ("CPU", "CUDA")
        for name in (device, f"Autograd{device}", f"Autocast{device}", "ADInplaceOrView")
    ),
)
"""Any other dispatch key of a tensor asks for more, as to batch it or to negate it first."""
_TRACING_MODES = (torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE)
_FOLLOWS_ONLY = (
    "but PyTorch can follow a call only if its arrays are all tensors, its scalars are all "
    "numbers, and it has no `out=` or `stream=`"
)


def dtype_of(elem: Elem) -> Any:
    return getattr(torch, DTYPE_NAMES[plain(elem)])


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def is_followed(tensors: Sequence[Any]) -> bool:
    """Whether PyTorch must see a call with these tensors, to differentiate, trace or wrap it."""
    return (
        (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        or any(tensor.is_meta or _is_wrapper(tensor) for tensor in tensors)
        or torch._C._are_functorch_transforms_active()
        or _is_traced()
    )


def is_eager(tensors: Sequence[Any]) -> bool:
    """Whether nothing but autograd's reverse mode could tell an operator from a plain call."""
    return not (
        any(torch._C._dispatch_keys(tensor).raw_repr() & ~_PLAIN_KEYS for tensor in tensors)
        or torch.overrides.has_torch_function(tensors)
        or torch._C._are_functorch_transforms_active()
        or any(probe() for probe in TRANSFORM_PROBES)
        or _is_traced()
    )


def refuse_tangent(tensor: Any) -> None:
    # Inside an operator autograd has had its say, and asking for a tangent can fail an assertion.
    if torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality):
        return
    if forward_ad.unpack_dual(tensor).tangent is not None:
        raise Misfit(
            "has a forward-mode tangent, which a kernel would drop; "
            "call the kernel in a `torch.autograd.Function` that defines `jvp`"
        )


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
            raise Misfit(f"requires grad, {_FOLLOWS_ONLY}; to cut the graph, pass `.detach()`")
        if array.layout is not torch.strided or array.is_nested:
            raise Misfit("is sparse or nested; pass a dense tensor")
        if array.is_conj():
            raise Misfit("is a lazily conjugated view; pass `.resolve_conj()`")
        if array.is_neg():
            raise Misfit("is a lazily negated view; pass `.resolve_neg()`")
        if _is_traced():
            raise Misfit(f"is being traced, {_FOLLOWS_ONLY}")
        refuse_tangent(array)
        elem = elem_named(dtype_name(array.dtype))
        strides = tuple(step * elem.size for step in array.stride())
        layout = ArrayView(0, elem, tuple(array.shape), strides, True, array)
        return layout._replace(address=_address_of(array, layout.reach[1]))

    def empty(self, elem: Elem, shape: Shape, place: Placement) -> Any:
        dtype, size = dtype_of(elem), math.prod(shape) * elem.size
        if place.gpu is None:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
            if size >= HUGE_PAGES_FROM:
                _advise_huge_pages(_address_of(tensor, size), size)
            return tensor
        device = torch.device("cuda", place.gpu)
        if place.stream == self.current_stream(place.gpu):
            return torch.empty(shape, dtype=dtype, device=device)
        # PyTorch reuses memory in the order of the stream that it was taken on.
        with torch.cuda.stream(_stream_at(place.stream, device)):
            return torch.empty(shape, dtype=dtype, device=device)

    def memory_of(self, array: Any) -> object:
        # `set_` and `.data =` part a tensor from its storage.
        return array.untyped_storage()

    def mark_written(self, array: Any) -> None:
        torch.autograd.graph.increment_version(array)


TORCH = Torch()


def _is_traced() -> bool:
    """Whether operators are being recorded in a graph, which would lack a plain call."""
    if torch._C._is_tracing():
        # Such a trace calls a `torch.autograd.Function` again. In one, forward gradients are off.
        return bool(torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    is_exporting = torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    return is_exporting or any(map(torch._C._get_dispatch_mode, _TRACING_MODES))


def _is_wrapper(tensor: Any) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _address_of(tensor: Any, span: int) -> int:
    """The address of the first element, from which the tensor's storage must hold `span` bytes."""
    if not span:
        return 0
    offset = tensor.storage_offset() * tensor.element_size()
    try:
        address = offset if _is_wrapper(tensor) else tensor.data_ptr()
    except RuntimeError:
        address = offset
    # With no memory, a view's address is its offset from null.
    if address in (0, offset):
        raise Misfit(
            f"has no memory of its own: either its storage was freed, or it is wrapped, "
            f"{_FOLLOWS_ONLY}"
        )
    if offset + span > tensor.untyped_storage().nbytes():
        raise Misfit("reaches past the end of its storage, which has been shrunk")
    return int(address)


def _advise_huge_pages(start: int, size: int) -> None:
    _madvise(start - start % mmap.PAGESIZE, size + start % mmap.PAGESIZE, mmap.MADV_HUGEPAGE)


def _stream_at(handle: int, device: Any) -> Any:
    if handle == 0:
        return torch.cuda.default_stream(device)
    return torch.cuda.ExternalStream(handle, device)
