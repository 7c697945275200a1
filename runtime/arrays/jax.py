"""JAX arrays, which never change. This is imported only once the user has passed one."""

from __future__ import annotations

from functools import cache
from typing import Any

import jax
import jax.dlpack

from klc.compiler.abi.structures import DL_CPU
from klc.lang.elements import Elem
from klc.runtime.arrays.dlpack import DLPack, Exported
from klc.runtime.arrays.view import HOST, ArrayView, Placement, Shape
from klc.runtime.errors import Misfit


def require_width(elem: Elem) -> None:
    if jax.dtypes.canonicalize_dtype(elem.dtype) != elem.dtype:
        raise Misfit(
            f"is {elem}, which JAX would narrow to 32 bits; "
            'first call `jax.config.update("jax_enable_x64", True)`'
        )


class Jax(DLPack):
    """The arrays of one JAX device. To DLPack all CPU devices are one, so this tells them apart."""

    def __init__(self, device: Any) -> None:
        self._device = device

    def gpu_of(self, array: Any) -> int | None:
        if isinstance(array, jax.core.Tracer):
            raise Misfit(
                "is a scalar, and is being traced by JAX; make it static, or in the kernel "
                "declare it as a tensor with no axes, such as `f32[]`"
            )
        if array.is_deleted():
            raise Misfit("has been deleted, or donated to a computation")
        return super().gpu_of(array)

    def view(self, array: Any, place: Placement) -> ArrayView:
        # JAX's capsule does not say that it is read-only.
        return super().view(array, place)._replace(writable=False)

    def empty(self, elem: Elem, shape: Shape, place: Placement) -> Any:
        require_width(elem)
        return super().empty(elem, shape, place)

    def finish(self, array: Any) -> Any:
        if isinstance(array, Exported):
            return jax.dlpack.from_dlpack(array)
        number = self._device.local_hardware_id if self._device.platform == "cpu" else 0
        return jax.dlpack.from_dlpack(Exported(self.result_view(array, HOST), (DL_CPU, number)))


_on_device = cache(Jax)


def jax_framework(array: Any) -> Jax:
    """A tracer has no device, and `gpu_of` refuses it, as it does an array on several."""
    devices = () if isinstance(array, jax.core.Tracer) else array.sharding.device_set
    return _on_device(next(iter(devices), None))
