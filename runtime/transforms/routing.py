"""Hands a call to the framework that is following its arrays, if one is."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from klc.runtime.python.kernel import Kernel


def followed_call(
    kernel: Kernel, args: Sequence[object], kwargs: Mapping[str, object]
) -> Sequence[Any] | None:
    """The results, or None if the call is the runtime's to make or to refuse."""
    values = (*args, *kwargs.values())
    if tensors := _instances(values, "torch", "Tensor"):
        from klc.runtime.arrays.torch import is_eager, is_followed

        if is_followed(tensors):
            from klc.runtime.transforms.torch_call import call_operator

            return call_operator(kernel, args, kwargs, is_eager(tensors))
    elif _instances(values, "jax.core", "Tracer"):
        from klc.runtime.transforms.jax_call import call_traced

        return call_traced(kernel, args, kwargs)
    return None


def _instances(values: Sequence[object], module: str, name: str) -> list[object]:
    kind = getattr(sys.modules.get(module), name, ())
    return [value for value in values if isinstance(value, kind)]
