"""The checker. It elaborates a syntax tree into tensor IR, for one choice of generics.

Checking and lowering are one walk. Each expression evaluates to an *item* (`model.items`) while
its operations go to the builder, and calls are inlined (but see `walk.whole_calls`). A fault is
recorded and raises `RefusedError`, which the nearest statement catches, so one run finds them all.

Each package imports only those above it here:

    model      items, the state of an elaboration, modules, and the wording of faults
    operands   conversions, views, lazy tensors, joins, reductions and products
    walk       statements, expressions and calls: the one import cycle
    builtins   the built-in functions, which the walk finds through its context
    program    what gets elaborated, with which generics, and what is reported
"""
