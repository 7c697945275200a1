"""The native services that compiled kernels call."""
