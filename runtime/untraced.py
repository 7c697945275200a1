"""Hides our Python from `torch.compile`, which traces all that a compiled function calls.

It would take seconds over the compiler, and run our own uses of NumPy on PyTorch.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


class Untraced:
    """Calls `function`. PyTorch may be imported later, or never."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._is_hidden = False

    # As a method, it would have the tensors in its frame, and be traced itself.
    @property
    def __call__(self) -> Callable[..., Any]:
        if not self._is_hidden and "torch._dynamo" in sys.modules:
            self._function = sys.modules["torch"].compiler.disable(self._function)
            self._is_hidden = True
        return self._function
