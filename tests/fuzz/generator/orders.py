"""Draws the functions that move elements about: `concat` and its kin, and sorting."""

import numpy as np

from fuzz.elements import INTEGERS
from fuzz.generator.views import below
from fuzz.tree.expressions import LEAD, Rearranged, constant, sizes, volume

_LARGEST_SORT = 5000


def _order(values, axis, descending):
    """Stable in both directions."""
    if not descending:
        return np.argsort(values, axis, stable=True)
    backwards = np.argsort(np.flip(values, axis), axis, stable=True)
    return values.shape[axis] - 1 - np.flip(backwards, axis)


def _alike(*values):
    """With the same lanes."""
    lanes = np.broadcast_shapes(*(each.shape[:LEAD] for each in values))
    return [np.broadcast_to(each, lanes + each.shape[LEAD:]) for each in values]


class Orders:
    """The part of `Expressions` that reorders."""

    def reordering(self, elem, shape, depth):
        random = self.draft.random
        axis, k = random.randrange(len(shape)), random.choice([-33, -2, -1, 0, 1, 3])
        at, cut = LEAD + axis, min(abs(k), shape[axis].size)
        before = ":, " * axis
        forms = {
            f"flip({{}}, {axis})": lambda v: np.flip(v, at),
            f"roll({{}}, {k}, axis = {axis})": lambda v: np.roll(v, k, at),
        }
        if len(shape) > 1:
            forms[f"tril({{}}, {k})"] = lambda v: np.tril(v, k)
            forms[f"triu({{}}, {k})"] = lambda v: np.triu(v, k)
        operand = self.tensor(elem, shape, depth - 1)
        if cut and self.draft.chance(0.4):

            def join(a, b):
                a, b = _alike(a, b)
                return np.concatenate([np.split(a, [-cut], at)[1], np.split(b, [-cut], at)[0]], at)

            template = f"concat(({{}}[{before}-{cut}:], {{}}[{before}:-{cut}]), axis = {axis})"
            operands = operand, self.tensor(elem, shape, depth - 1)
            return Rearranged(elem, shape, template, join, operands)
        return Rearranged(elem, shape, *random.choice(list(forms.items())), (operand,))

    def paired_gather(self, elem, shape, depth):
        """A matrix, subscripted by two tensors."""
        source = tuple(constant(self.draft.random.randint(1, 5)) for _ in range(2))
        table = self.draft.parameter("in", elem, source)
        rows = below(self.tensor(self.draft.elem(INTEGERS), shape, depth - 1), source[0])
        columns = below(self.tensor(self.draft.elem(INTEGERS), shape[-1:], depth - 1), source[1])

        def read(values, i, j):
            j = j.reshape(j.shape[:LEAD] + (1,) * (len(shape) - 1) + j.shape[-1:])
            return values.reshape(sizes(source))[i, j]

        return Rearranged(elem, shape, "{}[{}, {}]", read, (table, rows, columns))

    def sorting(self, elem, shape, depth):
        draft = self.draft
        fits = self.may_hold(shape) and (self.scope.level != "lane" or len(shape) == 1)
        if not fits or volume(shape) * self.scope.repeats > _LARGEST_SORT:
            return None
        axis, gives_order = draft.random.randrange(len(shape)), elem == "i64" and draft.chance(0.7)
        operand = self.tensor(draft.elem() if gives_order else elem, shape, depth - 1)
        descending = draft.chance(0.5)
        options = f"axis = {axis}" + ", descending = true" * descending
        template = f"{'argsort' if gives_order else 'sort'}({{}}, {options})"
        if descending and draft.chance(0.7):
            template = f"topk({{}}, {shape[axis]}, axis = {axis}).{int(gives_order)}"

        def sort(values):
            order = _order(values, LEAD + axis, descending)
            return order if gives_order else np.take_along_axis(values, order, LEAD + axis)

        return Rearranged(elem, shape, template, sort, (operand,))
