"""A call of a kernel as a primitive of JAX, which becomes a call of XLA's foreign functions.

Shapes are known when it is lowered, so its code is chosen then, and only addresses are left open.
"""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.interpreters.xla import apply_primitive

from klc.compiler.abi.slots import Address, Slots
from klc.compiler.abi.variant import ADDRESS_MODULUS
from klc.lang.binding import without_absent
from klc.lang.elements import Number
from klc.lang.environment import default_float_mode
from klc.lang.signature import Generics
from klc.runtime.arrays.view import ArrayView
from klc.runtime.cache import digest
from klc.runtime.call.slots import flatten
from klc.runtime.code.variants import holds, request_of
from klc.runtime.devices import cuda
from klc.runtime.devices.architectures import arch_for
from klc.runtime.devices.threads import apply_thread_setting
from klc.runtime.entry import xla
from klc.runtime.host import host_arch
from klc.runtime.native.executable import Executable
from klc.runtime.python.kernel import Kernel, internals, unit_of
from klc.runtime.transforms.abstract import AbstractCall, abstract_call
from klc.runtime.transforms.batching import joined_shapes

_TARGET = "klc_call"
_XLA_ALIGNMENT = 16
"""What every buffer of XLA has. Most have `ADDRESS_MODULUS`."""


@dataclass(frozen=True)
class StaticCall:
    """All of a call but its tensors."""

    kernel: Kernel
    scalars: Mapping[str, Number] = field(compare=False)
    generics: Generics = field(compare=False)
    spelling: str = field(init=False)
    """Calls are compared by this, since `0.0 == -0.0`."""

    def __post_init__(self) -> None:
        numbers = (f"{name}={value}" for name, value in {**self.scalars, **self.generics}.items())
        vars(self)["spelling"] = f"{self.kernel.__name__}({', '.join(numbers)})"

    def __repr__(self) -> str:
        return self.spelling

    @property
    def operands(self) -> list[str]:
        parameters = without_absent(internals(self.kernel).signature, self.generics).parameters
        return [each.name for each in parameters if each.shape is not None]

    def on(self, arrays: Sequence[Any]) -> AbstractCall:
        """Takes anything with a dtype and a shape for each of `operands`."""
        pairs = zip(self.operands, arrays, strict=True)
        tensors = {name: (array.dtype.name, array.shape) for name, array in pairs}
        return abstract_call(internals(self.kernel).signature, tensors, self.scalars, self.generics)


def _result_types(*operands: Any, call: StaticCall) -> list[Any]:
    """Under `shard_map` the operands all vary over the same axes, and so do the results."""
    model = operands[0]
    whole = model.sharding.update(spec=jax.sharding.PartitionSpec())
    return [
        model.update(shape=shape, dtype=elem.dtype, weak_type=False, sharding=whole)
        for elem, shape in call.on(operands).results
    ]


def _mapped(
    arrays: Sequence[Any], axes: Sequence[int | None], *, call: StaticCall
) -> tuple[list[Any], list[int]]:
    """The rule for `vmap`. It gives results whose first axis is the mapped one."""
    operands = dict(zip(call.operands, arrays, strict=True))
    mapped = {
        name: jax.numpy.moveaxis(array, axis, 0)
        for (name, array), axis in zip(operands.items(), axes, strict=True)
        if axis is not None
    }

    def with_tensors(tensors: Mapping[str, Any]) -> Any:
        return CALL.bind(*{**operands, **tensors}.values(), call=call)

    size = next(iter(mapped.values())).shape[0]
    slices = {name: jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for name, x in mapped.items()}
    one = call.on([*{**operands, **slices}.values()])
    if shapes := joined_shapes(call.kernel, one, mapped, size):
        results = with_tensors({name: mapped[name].reshape(shapes[name]) for name in mapped})
    else:
        results = jax.lax.map(with_tensors, mapped)
    return results, [0] * len(results)


def _lowered(context: Any, *operands: Any, call: StaticCall, on_gpu: bool) -> Any:
    abstract = call.on(context.avals_in)
    source = unit_of(call.kernel).bundle.fingerprint
    key = int(digest(source, call.spelling, abstract.tensors)[:15], 16)
    gpus = (
        [each.local_hardware_id for each in jax.local_devices(backend="cuda")] if on_gpu else [None]
    )
    apply_thread_setting()
    with default_float_mode():
        for gpu in gpus:
            _offer_code(key, call.kernel, abstract, gpu)
    _register_handler(on_gpu)
    return jax.ffi.ffi_lowering(_TARGET)(context, *operands, key=np.int64(key))


def _offer_code(key: int, kernel: Kernel, call: AbstractCall, gpu: int | None) -> None:
    signature, store = call.signature, internals(kernel).store
    tensors = dict(zip(signature.tensors, [*call.tensors.values(), *call.results], strict=True))
    arch = arch_for("cpu") if gpu is None else cuda.gpu(gpu).arch

    def code_at(address: int) -> tuple[Executable, Slots]:
        views = {name: ArrayView.packed(address, *tensor) for name, tensor in tensors.items()}
        slots, ranks = flatten(signature, call.extents, views)
        request = request_of(signature, call.generics, arch, host_arch(), ranks, {}, slots)
        executable = store.code_for(request, "cpu" if gpu is None else "cuda", gpu).executable
        assert executable is not None
        return executable, slots

    tuned, slots = code_at(ADDRESS_MODULUS)
    worst: Slots = {**slots, **{Address(name): _XLA_ALIGNMENT for name in tensors}}
    code = {_XLA_ALIGNMENT: tuned}
    if not holds(tuned.variant.needs, worst):
        code = {ADDRESS_MODULUS: tuned, _XLA_ALIGNMENT: code_at(_XLA_ALIGNMENT)[0]}
    xla.offer(key, code, slots, list(tensors))


@cache
def _register_handler(on_gpu: bool) -> None:
    capsule = jax.ffi.pycapsule(ctypes.c_void_p(xla.handler(on_gpu)))
    jax.ffi.register_ffi_target(_TARGET, capsule, platform="CUDA" if on_gpu else "cpu")


CALL = Primitive("kl_call")
"""Takes the tensor parameters in order, and a `StaticCall` as `call`."""
CALL.multiple_results = True
CALL.def_impl(partial(apply_primitive, CALL))
CALL.def_abstract_eval(_result_types)
batching.primitive_batchers[CALL] = _mapped
mlir.register_lowering(CALL, partial(_lowered, on_gpu=False), platform="cpu")
mlir.register_lowering(CALL, partial(_lowered, on_gpu=True), platform="cuda")
