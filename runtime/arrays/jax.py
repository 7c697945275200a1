"""JAX arrays, which never change. This is imported only once the user has passed one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.dlpack

from klc.lang.elements import Elem
from klc.runtime.arrays.dlpack import DLPack, Exported
from klc.runtime.arrays.view import HOST, ArrayView, Placement, Shape
from klc.runtime.errors import Misfit


class Jax(DLPack):
    def gpu_of(self, array: Any) -> int | None:
        if isinstance(array, jax.core.Tracer):
            raise Misfit("is being traced by JAX; call the kernel outside `jit`, `grad` and `vmap`")
        return super().gpu_of(array)

    def view(self, array: Any, place: Placement) -> ArrayView:
        # JAX's capsule does not say that it is read-only.
        return super().view(array, place)._replace(writable=False)

    def allocator(self, elem: Elem, shape: Shape, place: Placement) -> Callable[[], Any]:
        if jax.dtypes.canonicalize_dtype(elem.dtype) != elem.dtype:
            raise Misfit(
                f"is {elem}, which JAX would narrow to 32 bits; "
                'first call `jax.config.update("jax_enable_x64", True)`'
            )
        return super().allocator(elem, shape, place)

    def finish(self, array: Any) -> Any:
        if not isinstance(array, Exported):
            array = Exported(self.result_view(array, HOST), None)
        return jax.dlpack.from_dlpack(array)


JAX = Jax()
