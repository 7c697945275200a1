"""The corpus's scientific kernels as Numba's users write them: loops, `prange` and `fastmath`.

Each module has the name of its set, and a function for each case there that says `numba=True`.
"""
