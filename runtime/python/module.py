"""A program as a Python module, whose only public attributes are its kernels."""

from __future__ import annotations

from pathlib import Path
from types import ModuleType

from klc.lang.phrases import listed
from klc.runtime.code.unit import Unit
from klc.runtime.python.kernel import Kernel


class Module(ModuleType):
    """The kernels of one file, by name."""

    def __init__(self, name: str, unit: Unit) -> None:
        kernels = {kernel: Kernel(unit, kernel) for kernel in unit.signatures}
        entries = [f"The KL kernels of {name}.", *(each.__doc__ or "" for each in kernels.values())]
        super().__init__(name, "\n\n".join(entries))
        vars(self).update(kernels, __all__=list(kernels), __unit__=unit)

    def __getattr__(self, name: str) -> Kernel:
        kernels = listed(vars(self)["__all__"])
        raise AttributeError(f"{self.__name__} has no kernel {name!r}; it has {kernels}")

    def __repr__(self) -> str:
        return f"<KL module {self.__name__!r}: {', '.join(vars(self)['__all__'])}>"

    def __reduce__(self) -> tuple[object, ...]:
        return Module, (self.__name__, vars(self)["__unit__"])


def module_for(unit: Unit) -> Module:
    return Module(Path(unit.bundle.root.path).stem, unit)
