"""Calling kernels: arguments, dispatch, caches and devices."""
