"""Calls that PyTorch or JAX follows: to trace them, differentiate them or map them over an axis."""
