"""A kernel as a Python callable.

The general path below checks a call, finds its code and runs it. It then teaches the fast entry
the call's form, and later calls of that form, whatever their shapes, do not come back to Python.
"""

from __future__ import annotations

import inspect
import itertools
import sys
from collections import namedtuple
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

from klc.compiler.abi.build import COMPILING
from klc.lang.environment import default_float_mode
from klc.lang.phrases import listed
from klc.lang.signature import Signature, gradient_key
from klc.runtime.call.arguments import sort_arguments
from klc.runtime.call.binding import bind
from klc.runtime.call.execution import prepared
from klc.runtime.code.unit import Unit
from klc.runtime.code.variants import CodeStore
from klc.runtime.devices.threads import apply_thread_setting
from klc.runtime.entry.hook import with_entry_hook
from klc.runtime.errors import Misfit, argument_error
from klc.runtime.transforms.routing import followed_call
from klc.runtime.untraced import Untraced

if TYPE_CHECKING:
    from klc.runtime.entry.fast_entry import FastEntry

KERNELS: WeakValueDictionary[str, Kernel] = WeakValueDictionary()
"""By serial number. It is text, since `torch.compile` may take an integer for a variable."""
_serials = itertools.count()


@with_entry_hook
class Kernel:
    """Call it with arrays and numbers. `out=`, `device=`, `stream=` and generics go by name."""

    def __init__(self, unit: Unit, name: str) -> None:
        self._unit = unit
        self._signature = unit.signature(name)
        self._store = CodeStore(unit)
        self._gradients: dict[str, Kernel] = {}
        self._pack = _results_type(tuple(result.name for result in self._signature.results))
        self._was_called = False
        self._entry: FastEntry | None = None
        self._untraced_call = Untraced(self._general_call)
        self._serial = str(next(_serials))
        KERNELS[self._serial] = self
        self.__name__ = self.__qualname__ = name
        self.__doc__ = f"{self._signature.text}\n\n{self._signature.doc}".strip()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # `torch.compile` traces this method, and nothing else of the general path.
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            from klc.runtime.transforms.torch_call import call_operator

            if (results := call_operator(self, args, kwargs)) is not None:
                return self._returned(results)
        return self._untraced_call(*args, **kwargs)

    def gradient(self, wrt: str | Sequence[str] | None = None) -> Kernel:
        """The kernel that takes `d_NAME` for each float result, and then this one's parameters.

        It gives `d_NAME` for each parameter in `wrt`: by default, every float tensor.
        """
        names = [wrt] if isinstance(wrt, str) else list(wrt or ())
        known = [each.name for each in self._signature.parameters]
        if wrt is not None and not (names and all(name in known for name in names)):
            message = f"`wrt` is {wrt!r}, and must name some of {listed(known)}"
            raise argument_error(self._signature, Misfit(message))
        key = gradient_key(self.__name__, names)
        return self._gradients.get(key) or self._gradients.setdefault(key, Kernel(self._unit, key))

    def as_torch_op(self) -> Callable[..., Any]:
        """This kernel as a PyTorch custom operator, to which `register_autograd` applies."""
        from klc.runtime.transforms.torch_op import operator_for

        return operator_for(self).definition

    def __repr__(self) -> str:
        return f"<{self._signature.text} from {self._signature.file}:{self._signature.line}>"

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickled, (self._unit, self.__name__)

    def __getattr__(self, name: str) -> inspect.Signature:
        # As a property, it would also be found on the class, and spoil the class's own signature.
        if name != "__signature__":
            raise AttributeError(f"a kernel has no attribute {name!r}", name=name, obj=self)
        from klc.runtime.python.introspection import python_signature

        return python_signature(self._signature)

    def _fast_entry(self) -> FastEntry:
        if self._entry is None:
            # The import is under the lock too: a child forked during it would wait for ever.
            with COMPILING:
                from klc.runtime.entry.fast_entry import FastEntry

                self._entry = self._entry or FastEntry(self, self._store, self._pack)
        return self._entry

    def _general_call(self, /, *args: object, **kwargs: object) -> Any:
        signature = self._signature
        apply_thread_setting()
        with default_float_mode():
            try:
                if (followed := followed_call(self, args, kwargs)) is not None:
                    return self._returned(followed)
                arguments = sort_arguments(signature, args, kwargs)
                call = bind(signature, arguments)
                with prepared(self._store, call) as ready:
                    ready.launch()
            except Misfit as fault:
                raise argument_error(signature, fault) from None
            # A kernel that is called only once should not pay for the fast entry.
            if self._was_called:
                self._fast_entry().learn(call, arguments, args, kwargs)
            self._was_called = True

        results = [
            array.framework.finish(array.value) if array.is_new else array.value
            for array in (call.arrays[result.name] for result in signature.results)
        ]
        return self._returned(results)

    def _returned(self, results: Sequence[object]) -> Any:
        if self._pack:
            return self._pack(*results)
        return results[0] if results else None


class Internals(NamedTuple):
    signature: Signature
    store: CodeStore


def internals(kernel: Kernel) -> Internals:
    """For the rest of the runtime. Methods would become part of what users can rely on."""
    return Internals(kernel._signature, kernel._store)


def unit_of(kernel: Kernel) -> Unit:
    return kernel._unit


@lru_cache(maxsize=256)
def _unpickled(unit: Unit, name: str) -> Kernel:
    """A worker gets the same kernel with every task, and should load its code once."""
    return Kernel(unit, name)


def _results(names: tuple[str, ...], *arrays: object) -> object:
    pack = _results_type(names)
    assert pack is not None
    return pack(*arrays)


@cache
def _results_type(names: tuple[str, ...]) -> type[Any] | None:
    """The named tuple for the results, if there are several."""
    if len(names) < 2:
        return None

    def reduce(results: tuple[object, ...]) -> tuple[object, ...]:
        return _results, (names, *results)

    pack = namedtuple("Results", names, rename=True)  # type: ignore[misc]
    pack.__reduce__ = reduce  # type: ignore[method-assign,assignment]
    return pack
