"""A kernel as a PyTorch custom operator.

Its shape function is the runtime's own solver, run on PyTorch's symbolic integers.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

import torch
from torch._library.autograd import make_autograd_impl

from klc.compiler.abi.build import COMPILING
from klc.lang.elements import Elem
from klc.lang.signature import ConstGeneric, Parameter, Signature
from klc.runtime.arrays.torch import dtype_name, dtype_of, is_eager
from klc.runtime.cache import digest
from klc.runtime.errors import argument_error
from klc.runtime.python.kernel import Kernel, internals, unit_of
from klc.runtime.transforms.abstract import AbstractCall, abstract_call
from klc.runtime.transforms.batching import joined_shapes
from klc.runtime.transforms.torch_autograd import AutogradRule, as_tuple

OPERATORS: dict[str, TorchOperator] = {}
_library = torch.library.Library("klc", "FRAGMENT")


def operator_for(kernel: Kernel, device: str | None = None) -> TorchOperator:
    """The operator that calls `kernel` with `device=`."""
    # PyTorch caches compiled graphs by the names of their operators.
    identity = digest(unit_of(kernel).bundle.fingerprint, kernel.__name__, device)
    name = f"{re.sub(r'[^A-Za-z0-9]+', '_', kernel.__name__)}_{identity[:12]}"
    with COMPILING:
        if name not in OPERATORS:
            OPERATORS[name] = TorchOperator(kernel, device, name)
    return OPERATORS[name]


class TorchOperator:
    """Registers `torch.ops.klc.NAME`, with all that PyTorch may ask of it."""

    def __init__(self, kernel: Kernel, device: str | None, name: str) -> None:
        self.name = name
        self._kernel, self._signature = kernel, internals(kernel).signature
        self._options = {"device": device} if device else {}
        self._has_tensors = any(each.shape is not None for each in self._signature.parameters)

        self._mutated = [each.name for each in self._signature.parameters if each.mutable]
        definition = torch.library.custom_op(
            f"klc::{name}", self._run, mutates_args=self._mutated, schema=_schema(self._signature)
        )
        definition.register_fake(self._empty_results)
        definition.register_vmap(self._mapped)
        definition.register_autograd = partial(self._replace_gradient, definition.register_autograd)

        self.definition: Callable[..., Any] = definition
        self._overload = getattr(torch.ops.klc, name).default
        self._autograd = AutogradRule(
            kernel, self._overload, lambda gradient: operator_for(gradient, device).call
        )
        for key in ("AutogradCPU", "AutogradCUDA", "AutogradMeta"):
            _library.impl(name, self._autograd.call, key, with_keyset=True)

    def call(self, *args: object, **generics: object) -> object:
        """As the operator does. PyTorch's dispatcher would take most of a small call's time."""
        if torch.compiler.is_compiling() or not is_eager([*filter(torch.is_tensor, args)]):
            return self.definition(*args, **generics)
        return self.call_eagerly(*args, **generics)

    def call_eagerly(self, *args: object, **generics: object) -> object:
        """The same, for a caller who knows that the call `is_eager`."""
        if not torch.is_grad_enabled():
            return self._run(*args, **generics)
        if self._mutated or self._autograd.replacement:
            return self._overload(*args, **generics)
        with torch.no_grad():
            returned = self._run(*args, **generics)
        return self._autograd.linked(returned, args, generics)

    def _run(self, *args: object, **generics: object) -> object:
        arguments = self._by_name(args)
        if not self._has_tensors:
            arguments["out"] = self._empty_results(*args, **generics)
        results = self._kernel(**arguments, **generics, **self._options)
        return tuple(results) if isinstance(results, tuple) else results

    def _empty_results(self, *args: object, **generics: object) -> object:
        return _returned(_empty(self._abstract(args, generics), args))

    def _mapped(
        self, info: Any, axes: Sequence[int | None], /, *args: Any, **generics: object
    ) -> tuple[object, int | None]:
        """The rule for `vmap`. It gives results whose first axis is the mapped one."""
        signature, size = self._signature, info.batch_size
        arguments = dict(zip((each.name for each in signature.parameters), args, strict=False))
        mapped = {
            name: value.movedim(axis, 0)
            for (name, value), axis in zip(arguments.items(), axes, strict=True)
            if axis is not None
        }
        for each in signature.parameters:
            if each.mutable and arguments.get(each.name) is not None and each.name not in mapped:
                raise argument_error(
                    signature, f"`{each.name}` is `mut`, so `vmap` must map it too"
                )

        def call(tensors: dict[str, Any]) -> Any:
            return self._overload(*{**arguments, **tensors}.values(), **generics)

        one = self._abstract([mapped.get(n, v) for n, v in arguments.items()], generics, mapped)
        if shapes := joined_shapes(self._kernel, one, mapped, size):
            results = call({name: mapped[name].view(shapes[name]) for name in mapped})
        elif size == 0:
            results = _returned(_empty(one, args, leading=(0,)))
        else:
            slices = [call({name: mapped[name][at] for name in mapped}) for at in range(size)]
            columns = zip(*map(as_tuple, slices), strict=True)
            results = _returned([torch.stack(column) for column in columns])
        return results, 0 if signature.results else None

    def _replace_gradient(
        self,
        register: Callable[..., None],
        backward: Callable[..., Any],
        /,
        *,
        setup_context: Callable[..., None] | None = None,
    ) -> None:
        """Registers the user's, whose `setup_context` gets the generics only if it asks for them.

        PyTorch would pass them always, as `keyword_only_inputs`.
        """
        if setup_context is not None:
            wanted = inspect.signature(setup_context).parameters.values()
            if not any(p.name == "keyword_only_inputs" or p.kind is p.VAR_KEYWORD for p in wanted):
                setup_context = partial(_without_generics, setup_context)
        register(backward, setup_context=setup_context)
        self._autograd.replacement = make_autograd_impl(self._overload, self.definition)

    def _by_name(self, args: Sequence[object]) -> dict[str, Any]:
        pairs = zip(self._signature.parameters, args, strict=False)
        return {parameter.name: value for parameter, value in pairs if value is not None}

    def _abstract(
        self, args: Sequence[object], generics: dict[str, object], sliced: Container[str] = ()
    ) -> AbstractCall:
        """The tensors that are `sliced` are taken without their first axis."""
        tensors, scalars = {}, {}
        for name, value in self._by_name(args).items():
            if torch.is_tensor(value):
                shape = value.shape[1:] if name in sliced else value.shape
                tensors[name] = dtype_name(value.dtype), tuple(shape)
            else:
                scalars[name] = value
        return abstract_call(self._signature, tensors, scalars, generics)


def _without_generics(
    setup_context: Callable[..., None], /, keyword_only_inputs: object = None, **rest: object
) -> None:
    setup_context(**rest)


def _empty(call: AbstractCall, args: Sequence[Any], leading: tuple[int, ...] = ()) -> list[Any]:
    device = next((value.device for value in args if torch.is_tensor(value)), None)
    return [
        torch.empty((*leading, *shape), dtype=dtype_of(elem), device=device)
        for elem, shape in call.results
    ]


def _returned(results: Sequence[object]) -> object:
    if len(results) > 1:
        return tuple(results)
    return results[0] if results else None


def _schema(signature: Signature) -> str:
    """What has a default in KL is optional here, and None stands for that default."""
    parts = []
    for index, parameter in enumerate(signature.parameters):
        if not any(later.is_required for later in signature.parameters[index:]):
            parts.append(f"{_schema_type(parameter, index)}? {parameter.name}=None")
        else:
            mark = "?" if parameter.optional else ""
            parts.append(f"{_schema_type(parameter, index)}{mark} {parameter.name}")
    if signature.generics:
        parts.append("*")
    for generic in signature.generics:
        kind = "Scalar" if isinstance(generic, ConstGeneric) else "str"
        parts.append(f"{kind}? {generic.name}=None")
    results = ", ".join("Tensor" for _ in signature.results)
    return f"({', '.join(parts)}) -> {results if len(signature.results) == 1 else f'({results})'}"


def _schema_type(parameter: Parameter, index: int) -> str:
    if parameter.shape is not None:
        return f"Tensor(a{index}!)" if parameter.mutable else "Tensor"
    # PyTorch's integer types stop at 2^63 - 1.
    if not isinstance(parameter.elem, Elem) or parameter.elem in (Elem.U64, Elem.C64, Elem.C128):
        return "Scalar"
    if parameter.elem.is_float:
        return "float"
    return "SymInt" if parameter.elem.is_int else "bool"
