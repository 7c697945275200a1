"""The standard library, in KL. `from klc.stdlib import nn` gives the kernels of `nn.kl`."""

from klc.runtime.python.importer import install as _install

_install(f"{__name__}.")
