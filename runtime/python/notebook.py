"""The `%%kl` cell magic: compiles a cell, and defines its kernels as Python variables."""

from __future__ import annotations

from typing import Any

from klc.lang.errors import CompileError
from klc.runtime.code.unit import unit_from_text
from klc.runtime.python.module import module_for


def register(shell: Any) -> None:
    """Adds the magic to an IPython shell."""

    def kl(line: str, cell: str) -> None:
        """Compile this cell as KL. `%%kl` defines each kernel; `%%kl ops` one module, `ops`."""
        from IPython.core.error import UsageError

        name = line.strip()
        if name and not name.isidentifier():
            raise UsageError(f"%%kl takes one name for the module, or nothing; got {name!r}")
        try:
            # The blank line stands for `%%kl`, so that line numbers are the cell's.
            unit = unit_from_text("\n" + cell, "<cell>", include_dirs=["."])
        except CompileError as error:
            # IPython shows this kind without a traceback, and still fails the cell.
            raise UsageError(f"the cell does not compile\n\n{error}") from None
        module = module_for(unit)
        kernels = {kernel: getattr(module, kernel) for kernel in unit.signatures}
        shell.push({name: module} if name else kernels)

    shell.register_magic_function(kl, magic_kind="cell")
