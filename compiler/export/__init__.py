"""Kernels as C functions."""
