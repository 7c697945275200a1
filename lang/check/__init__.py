"""The checker. It elaborates a syntax tree into tensor IR, for one choice of generics.

Checking and lowering are one walk. Each expression evaluates to an *item* (see `items`) while
its operations go to the builder, and every call is inlined. A fault is recorded and raises
`RefusedError`, which the nearest statement catches, so one run finds them all.

    survey, kernels          what gets elaborated, and with which generics
    statements, expressions  the walk
    calls                    inlining, with `generics` and `dimensions` to infer what is not given
    tensors, views           lazy values, and the index maps that end in one load or store
    builtin_*                the built-in functions
"""
