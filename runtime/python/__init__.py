"""Kernels as Python sees them: callables, modules and imports."""
