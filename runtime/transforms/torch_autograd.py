"""What a kernel's operator does at PyTorch's autograd layer.

`register_autograd` would not do: its gradients work under no transform of `torch.func`, and
cannot go with a `mut` parameter.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch._functorch.utils import enable_single_level_autograd_function

from klc.lang.errors import CompileError
from klc.runtime.arrays.torch import refuse_tangent
from klc.runtime.errors import Misfit, about, argument_error
from klc.runtime.python.kernel import Kernel, internals
from klc.runtime.transforms.backward import Backward, backward_of


class _Recipe(NamedTuple):
    """How to get the gradients of some arguments."""

    backward: Backward
    operator: Callable[..., Any]


class AutogradRule:
    """Stands before `overload`, and links its results to the operator of the kernel's gradient."""

    def __init__(
        self, kernel: Kernel, overload: Any, operator_of: Callable[[Kernel], Callable[..., Any]]
    ) -> None:
        self.replacement: Callable[..., Any] | None = None
        """What the user has registered instead."""
        self._kernel, self._signature = kernel, internals(kernel).signature
        self._overload, self._operator_of = overload, operator_of
        self._recipe = cache(self._recipe_or_refusal)
        # This names the `grad_fn` of a result.
        self._node: Any = type(self._signature.name.partition(".")[0], (_Node,), {})

    def call(self, keys: Any, /, *args: Any, **generics: object) -> object:
        parameters = self._signature.parameters
        tensors = {p.name: v for p, v in zip(parameters, args, strict=False) if torch.is_tensor(v)}
        wrt = [name for name in tensors if tensors[name].requires_grad and torch.is_grad_enabled()]
        try:
            self._refuse_lost_derivatives(tensors, wrt)
        except Misfit as fault:
            raise argument_error(self._signature, fault) from None
        if self.replacement:
            return self.replacement(keys, *args, **generics)
        if not wrt:
            return self._below(keys, args, generics)

        given = [
            v.clone() if p.mutable and v is not None else v
            for p, v in zip(parameters, args, strict=False)
        ]
        # Each transform of `torch.func` comes back to this layer, and needs the mode to be on.
        with torch.set_grad_enabled(torch._C._are_functorch_transforms_active()):
            returned = self._below(keys, args, generics)
        # `Function.apply` would pass through all those transforms by itself.
        with enable_single_level_autograd_function():
            return self._linked(returned, wrt, given, generics)

    def linked(self, returned: Any, args: Sequence[Any], generics: Mapping[str, object]) -> Any:
        """The results of a call that was made without the operator, as part of autograd's graph."""
        pairs = zip(self._signature.parameters, args, strict=False)
        wrt = [each.name for each, value in pairs if getattr(value, "requires_grad", False)]
        return self._linked(returned, wrt, args, generics)

    def _linked(
        self, returned: Any, wrt: list[str], args: Sequence[Any], generics: Mapping[str, object]
    ) -> Any:
        results = as_tuple(returned)
        if not (wrt and any(map(_is_continuous, results))):
            return returned
        single_level: Any = super(torch.autograd.Function, self._node)
        results = single_level.apply(_ForwardCall(self._recipe(*wrt), generics, results), *args)
        return results if len(results) > 1 else results[0]

    def _below(self, keys: Any, args: Sequence[object], generics: Mapping[str, object]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            below = keys & torch._C._after_autograd_keyset
            return self._overload.redispatch(below, *args, **generics)

    def _recipe_or_refusal(self, *wrt: str) -> _Recipe | CompileError:
        """As with PyTorch's own operators, the lack of a gradient matters once it is needed.

        Its operator is registered now, since a backward graph from PyTorch's cache is not traced.
        """
        try:
            backward = backward_of(self._kernel, wrt)
        except CompileError as refusal:
            return refusal
        return _Recipe(backward, self._operator_of(backward.kernel))

    def _refuse_lost_derivatives(self, tensors: Mapping[str, Any], wrt: Sequence[str]) -> None:
        """PyTorch takes an operator to have no tangent, and its writes to change no gradient."""
        for name, tensor in tensors.items():
            with about(name):
                refuse_tangent(tensor)
        for name in tensors if wrt else ():
            if self._signature.tensors[name].mutable and _is_continuous(tensors[name]):
                raise Misfit(
                    f"`{wrt[0]}` requires grad, and autograd cannot follow the write to `{name}`; "
                    "pass `.detach()`, or call the kernel under `torch.no_grad()` or in a "
                    "`torch.autograd.Function`"
                )


class _ForwardCall(NamedTuple):
    recipe: _Recipe | CompileError
    generics: Mapping[str, object]
    results: tuple[Any, ...]


class _Node(torch.autograd.Function):  # type: ignore[misc]
    """Puts a call that has been made already into autograd's graph."""

    @staticmethod
    def forward(ctx: Any, call: _ForwardCall, *args: object) -> tuple[Any, ...]:
        ctx.recipe, ctx.generics = call.recipe, call.generics
        if isinstance(call.recipe, _Recipe):
            kept = [*call.recipe.backward.kept(call.results), *args]
            ctx.scalars = [None if torch.is_tensor(value) else value for value in kept]
            ctx.save_for_backward(*(value if torch.is_tensor(value) else None for value in kept))
        return call.results

    @staticmethod
    def backward(ctx: Any, *adjoints: object) -> tuple[Any, ...]:
        if isinstance(ctx.recipe, CompileError):
            raise CompileError(ctx.recipe.diagnostics)
        backward, operator = ctx.recipe
        pairs = zip(ctx.saved_tensors, ctx.scalars, strict=True)
        kept = [scalar if tensor is None else tensor for tensor, scalar in pairs]
        gradients = iter(as_tuple(operator(*backward.seeded(adjoints), *kept, **ctx.generics)))
        arguments = zip(kept[len(backward.takes) :], ctx.needs_input_grad[1:], strict=True)
        return None, *(
            next(gradients).sum_to_size(value.shape) if is_needed else None
            for value, is_needed in arguments
        )


def _is_continuous(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def as_tuple(returned: Any) -> tuple[Any, ...]:
    if returned is None:
        return ()
    return returned if isinstance(returned, tuple) else (returned,)
