"""A strict GPU in NumPy: it runs a CUDA plan on host memory, and refuses what a GPU may get wrong.

Misaligned and out-of-bounds accesses, races, and barriers that a thread skips all raise
`InternalError`. Memory that was never written reads as NaN or -1.
"""

from klc.compiler.sim.host import simulate

__all__ = ["simulate"]
