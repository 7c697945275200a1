"""Draws what the checker erases: complex numbers, records, passed functions, optional tensors."""

import numpy as np

from fuzz.elements import BINARY
from fuzz.tree.expressions import LEAD, Formula, Rearranged

# Each gives the real and the imaginary part, rounded as the language rounds them.
_COMPLEX = {
    "(complex({}, {}) * complex({}, {}))": lambda a, b, c, d: (a * c - b * d, a * d + b * c),
    "(complex({}, {}) - conj(complex({}, {})))": lambda a, b, c, d: (a - c, b + d),
    "(complex({}, {}) * {} / {})": lambda a, b, c, d: (a * c / d, b * c / d),
    "where(complex({0}, {1}) != {2}, complex({3}, {0}), -complex({1}, {2}))": lambda a, b, c, d: (
        np.where((a != c) | (b != 0), d, -b),
        np.where((a != c) | (b != 0), a, -c),
    ),
}


class Erased:
    """The part of `Expressions` that goes through those types and back."""

    def complex_part(self, elem, shape, depth):
        random = self.draft.random
        (template, parts), side = random.choice(list(_COMPLEX.items())), random.randrange(2)
        operands = tuple(self.tensor(elem, shape, max(depth - 1 - k, 0)) for k in range(4))
        if not (shape and self.may_hold(shape) and self.draft.chance(0.4)):
            text = template + (".re", ".im")[side]
            return Formula(elem, shape, text, lambda *values: parts(*values)[side], operands)

        def reversed_all(*values):
            part = parts(*values)[side]
            return np.flip(part, tuple(range(LEAD, part.ndim)))

        text = f"flipped_copy({template})" + (".re", ".im")[side]
        return Rearranged(elem, shape, text, reversed_all, operands)

    def record_field(self, elem, shape, depth):
        operands = self.tensor(elem, shape, depth - 1), self.operand(elem, shape, depth - 1)
        name = self.draft.random.choice(["min", "max"])
        text = f"updated_pair(Pair({{}}, second = {{}}), {name}).first"
        return Formula(elem, shape, text, BINARY[name], operands)

    def optional_tensor(self, elem, shape, depth):
        first = self.tensor(elem, shape, depth - 1)
        if self.draft.chance(0.5):
            return Formula(elem, shape, "given_or({})", lambda value: value, (first,))
        operands = first, self.tensor(elem, shape, depth - 1)
        return Formula(elem, shape, "given_or({}, {})", lambda _, value: value, operands)
