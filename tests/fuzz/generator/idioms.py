"""Draws loops that need a special proof or domain, and the small conveniences of the language."""

import numpy as np

from fuzz.elements import BINARY, FLOATS, cast, wide
from fuzz.tree.expressions import LEAD, SCALAR, Formula, Rearranged, sizes, volume

_LARGEST = 5000


def _red_black(values):
    rows, columns = np.indices(values.shape[-2:])
    above = np.concatenate([np.zeros_like(values[..., :1, :]), values[..., :-1, :]], -2)
    return np.where((rows + columns) % 2 == 1, above, values)


def _compressed(mask, values):
    mask, values = np.broadcast_arrays(mask, values)
    order = np.argsort(~mask, -1, stable=True)
    return np.take_along_axis(np.where(mask, values, np.zeros_like(values)), order, -1)


# By rank. The functions are among the declarations.
_LOOPS = {
    1: {"by_chunks({}, 3)": lambda v: v, "by_chunks({}, 50)": lambda v: v},
    2: {
        "lower_triangle({})": np.tril,
        "red_black({})": _red_black,
        "through_lane_tiles({})": lambda v: v[..., ::-1],
    },
}


class Idioms:
    """The part of `Expressions` that is written in those ways."""

    def _is_affordable(self, shape):
        return self.may_hold(shape) and volume(shape) * self.scope.repeats <= _LARGEST

    def special_loop(self, elem, shape, depth):
        if len(shape) not in _LOOPS or not self._is_affordable(shape):
            return None
        form = self.draft.random.choice(list(_LOOPS[len(shape)].items()))
        return Rearranged(elem, shape, *form, (self.tensor(elem, shape, depth - 1),))

    def convenience(self, elem, shape, depth):
        forms = [self._greatest_of_three, self._kept_axis, self._compression, self._search]
        forms += [self._outer_product, self._identity, self._turned] * (len(shape) == 2)
        return self.draft.random.choice(forms)(elem, shape, depth)

    def _greatest_of_three(self, elem, shape, depth):
        if elem != wide(elem) or elem == "bool":
            return None
        operands = (
            self.tensor(elem, shape, depth - 1),
            *(self.operand(elem, shape, 0) for _ in "bc"),
        )
        greater = BINARY["max"]
        return Formula(
            elem, shape, "max({}, {}, {})", lambda a, b, c: greater(greater(a, b), c), operands
        )

    def _kept_axis(self, elem, shape, depth):
        if elem != wide(elem) or elem in (*FLOATS, "bool") or 0 in sizes(shape):
            return None
        axis, operand = self.draft.random.randrange(len(shape)), self.tensor(elem, shape, depth - 1)
        template = f"({{0}} - min({{0}}, axis = {axis}, keepdims = true))"
        return Formula(
            elem, shape, template, lambda v: v - v.min(LEAD + axis, keepdims=True), (operand,)
        )

    def _compression(self, elem, shape, depth):
        if len(shape) > 1 or not self._is_affordable(shape):
            return None
        operands = self.tensor("bool", shape, depth - 1), self.tensor(elem, shape, depth - 1)
        return Formula(elem, shape, "compress({}, {}).0", _compressed, operands)

    def _search(self, elem, shape, depth):
        table, right = sorted(self.draft.random.choices(range(-9, 9), k=6)), self.draft.chance(0.5)

        def places(values):
            return cast(elem, np.searchsorted(table, values, "right" if right else "left"))

        template = f"{elem}(searchsorted(i32({table}), {{}}, right = {str(right).lower()}))"
        return Formula(elem, shape, template, places, (self.tensor("i32", shape, depth - 1),))

    def _outer_product(self, elem, shape, depth):
        if elem != wide(elem) or elem == "bool":
            return None
        operands = tuple(self.tensor(elem, (extent,), depth - 1) for extent in shape)
        return Rearranged(
            elem, shape, "outer({}, {})", lambda a, b: a[..., None] * b[..., None, :], operands
        )

    def _identity(self, elem, shape, _depth):
        if shape[0] != shape[1]:
            return None
        ones = cast(elem, np.eye(shape[0].size).reshape(*SCALAR, *sizes(shape)))
        return Formula(elem, shape, f"{elem}(eye({shape[0]}))", lambda: ones, ())

    def _turned(self, elem, shape, depth):
        operand = self.tensor(elem, shape[::-1], depth - 1)
        is_solved = shape[0].is_constant and shape[0].size > 0
        template = f"reshape({{}}, (-1, {shape[0]})).T" if is_solved else "({}).T"
        return Rearranged(elem, shape, template, lambda v: v.swapaxes(-1, -2), (operand,))
