"""Finds the framework of an array, without importing any that the user has not."""

from __future__ import annotations

import sys

import numpy as np

from klc.runtime.arrays.numpy import NUMPY
from klc.runtime.arrays.view import Framework


def framework_of(array: object) -> Framework:
    """NumPy's is the last resort: it takes buffers, and refuses all else."""
    if isinstance(array, np.ndarray):
        return NUMPY
    if _is_instance(array, "torch", "Tensor"):
        from klc.runtime.arrays.torch import TORCH

        return TORCH
    if _is_instance(array, "cupy", "ndarray"):
        from klc.runtime.arrays.cupy import CUPY

        return CUPY
    if _is_instance(array, "jax", "Array"):
        from klc.runtime.arrays.jax import jax_framework

        return jax_framework(array)
    if hasattr(array, "__dlpack__"):
        from klc.runtime.arrays.dlpack import DLPACK

        return DLPACK
    return NUMPY


def _is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
