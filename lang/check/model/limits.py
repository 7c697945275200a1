"""How large a program may be. Past a limit it is refused at once, with the code `program-limit`."""

from klc.lang import signature

RANK = 16
CALL_DEPTH = 64
IMPORT_DEPTH = 64
NESTING = 256
"""Blocks inside blocks, once calls are inlined. Each early exit nests what follows it."""
INLINED_EXPRESSIONS = 250_000
INLINED_CALLS = 25_000
"""Both in one kernel."""
STACKED_RESHAPES = 4
"""In one view, with other views between them. Each multiplies the size of an index."""
TUPLE_ITEMS = 1024
"""Those of nested tuples included."""
CONSTANT_BITS = signature.CONSTANT_BITS
"""An untyped constant is below 2 to this power."""
EVALUATION_STEPS = 1_000_000
"""Operations run to find the value of one constant."""
TYPE_CHOICES = 256
"""Past this many combinations of a declaration's types, each generic is varied alone."""
GRADIENT_ORDER = 4
"""Each gradient of a gradient multiplies the code."""
