"""The native services that compiled kernels call, and the way into them from Python."""
