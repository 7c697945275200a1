"""Kernels as Python sees them: callables, modules, imports and PyTorch operators."""
