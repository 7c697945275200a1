"""Draws an expression of a wanted type and shape. A leaf may add a parameter to the kernel."""

import math
from functools import partial

import numpy as np

from fuzz import elements
from fuzz.elements import BINARY, COMPARISONS, FLOATS, INTEGERS, STORED, WORDS, WORKING, cast, wide
from fuzz.generator.erased import Erased
from fuzz.generator.folds import Folds
from fuzz.generator.idioms import Idioms
from fuzz.generator.orders import Orders
from fuzz.generator.scope import BUDGET, merged, place_of, stretched
from fuzz.generator.views import Views, length
from fuzz.tree.expressions import (
    LEAD,
    ONE,
    Comprehension,
    Formula,
    Literal,
    Name,
    Rearranged,
    along,
    listed,
    sizes,
    volume,
)

_FLOAT_LITERALS = (1.0, 2.0, 0.0, -0.0, 0.5, -1.5, 0.1, 3.0, 7.0, 100.0, math.inf, math.nan)
_INTEGER_LITERALS = (1, 2, 0, 3, 4, 7, 10, 31, 32, 64, 100, -1, -2, -7)
_MOST_INPUTS = 4
_LARGEST_LANE_TILE = 40


def converted(operand, elem):
    if operand.elem == elem:
        return operand
    return Formula(elem, operand.shape, f"{elem}({{}})", partial(cast, elem), (operand,))


def infix(name):
    return f"{name}({{}}, {{}})" if name.isalpha() else f"({{}} {name} {{}})"


def _working_in(elem, function):
    return lambda *values: function(*(cast(elem, each) for each in values))


class Expressions(Views, Folds, Orders, Erased, Idioms):
    def __init__(self, scope):
        self.scope, self.draft = scope, scope.draft

    def tensor(self, elem, shape, depth):
        """A scalar if `shape` is empty."""
        if depth <= 0:
            return self.leaf(elem, shape, 0)
        forms = {self.leaf: 4, self.conversion: 1.5}
        if elem == wide(elem):
            forms |= {self.binary: 8, self.unary: 1.5, self.choice: 2}
            forms |= {self.comparison: 16} if elem == "bool" else {self.call: 0.6, self.bits: 1}
            forms |= {} if elem == "bool" else {self.record_field: 0.3}
            forms |= {self.complex_part: 0.8} if elem in FLOATS else {}
        if self.scope.level != "function":
            forms |= {self.lazy_view: 0.8, self.guarded_read: 0.5}
            forms |= {self.counting: 4 if elem in ("i64", "bool") else 1}
            if shape:
                forms |= {self.rearrangement: 1.5, self.comprehension: 1}
                forms |= {self.reordering: 1, self.paired_gather: 0.2, self.sorting: 0.2}
                forms |= {self.optional_tensor: 0.2, self.special_loop: 0.4, self.convenience: 0.6}
            if elem == wide(elem):
                forms |= {self.reduction: 1.5 if self.scope.level == "lane" else 4}
                forms |= {self.scan: 2, self.product: 0.4, self.ragged_reduction: 0.5}
        return self.draft.weighted(forms)(elem, shape, depth) or self.tensor(elem, shape, depth)

    def operand(self, elem, shape, depth):
        """Something that broadcasts to `shape`."""
        if not shape or self.draft.chance(0.55):
            return self.tensor(elem, shape, depth)
        if len(shape) > 1 and self.draft.chance(0.5):
            column = self.tensor(elem, shape[:-1], depth)
            template = "{}[" + ":, " * len(column.shape) + "None]"
            return Rearranged(
                elem, (*column.shape, ONE), template, lambda v: v[..., None], (column,)
            )
        return self.tensor(elem, shape[self.draft.random.randint(1, len(shape)) :], depth)

    def may_hold(self, shape):
        is_small = all(each.is_constant for each in shape) and volume(shape) <= _LARGEST_LANE_TILE
        return is_small or self.scope.level != "lane"

    def literal(self, elem, is_typed=True):
        if elem in FLOATS:
            return Literal(elem, (), self.draft.random.choice(_FLOAT_LITERALS), is_typed)
        if elem == "bool":
            return Literal(elem, (), self.draft.random.randrange(2))
        low, high = elements.extremes(elem)
        numbers = [each for each in (*_INTEGER_LITERALS, low, high) if each >= low]
        return Literal(elem, (), self.draft.random.choice(numbers), is_typed)

    def leaf(self, elem, shape, depth):
        draft, scope = self.draft, self.scope
        inputs = [each.variable for each in draft.parameters if each.role == "in"]
        shared = [] if scope.level == "function" else list(map(place_of, inputs))
        places = scope.places + shared
        unread = [place for place in scope.places if place.variable.name in draft.unread]
        alike = [place for place in places if place.shape == shape]
        if draft.is_plain and scope.level != "function":
            known = {extent for _, extent in scope.indices}.union(shape)
            places = [place for place in places if known.issuperset(place.shape)]
        if not shape and scope.indices and draft.chance(0.15):
            return converted(draft.random.choice(scope.indices)[0], elem)
        if scope.level != "function" and not shape and draft.chance(0.04):
            return converted(length(draft.random.choice(draft.dimensions)), elem)
        is_crowded = len(inputs) >= _MOST_INPUTS or scope.level == "function"
        for pool, chance in (
            (unread, 0.8),
            (alike, 0.5),
            (places, 0.3),
            *[(places, 1)] * 3 * is_crowded,
        ):
            if pool and draft.chance(chance):
                place = draft.random.choice(pool)
                read = self.gather if shape and depth > 0 and draft.chance(0.15) else self.view
                if found := read(place, shape, depth):
                    draft.unread.discard(place.variable.name)
                    return converted(found, elem)
        return (
            self.literal(elem) if scope.level == "function" else self._new_input(elem, shape, depth)
        )

    def _new_input(self, elem, shape, depth):
        draft = self.draft
        around = tuple(extent for _, extent in self.scope.indices if draft.chance(0.8))
        source = [*around[max(0, len(around) + len(shape) - 3) :], *shape]
        source = source if volume(source) <= BUDGET else [*shape]
        if source and draft.chance(0.15):
            axis = draft.random.randrange(len(source))
            source[axis] = stretched(source[axis], *draft.random.choice([(1, 1), (1, 2), (2, 0)]))
        if not shape and draft.chance(0.2):
            source.reverse()
        place = place_of(draft.parameter("in", elem, tuple(source)))
        return self.view(place, shape, depth)

    def counting(self, elem, shape, depth):
        """Arithmetic on indices and extents alone, which the compiler reasons about."""
        draft, scope = self.draft, self.scope
        if shape and draft.chance(0.7):
            axis = draft.random.randrange(len(shape))
            spare = len(shape) - 1 - axis
            template = f"broadcast(arange({shape[axis]})[:{', None' * spare}], {listed(shape)})"
            values = along(LEAD + axis, shape[axis].size, LEAD + len(shape))
            found = Formula("i64", shape, template, lambda: values, ())
        elif scope.indices and draft.chance(0.8):
            found = draft.random.choice(scope.indices)[0]
        else:
            found = length(draft.random.choice(draft.dimensions))
        if found.shape != shape:
            return None
        for _ in range(depth + 1):
            found = converted(found, draft.random.choice(["i64"] * 5 + [*WORDS, "u8", "i16"]))
            working = wide(found.elem)
            others = [
                self.literal(working, False),
                converted(self.counting("i64", (), -1), working),
            ]
            name = draft.random.choice(elements.operators(working))
            operands = found, draft.random.choice(others)
            function = _working_in(working, BINARY[name])
            found = Formula(
                working, shape, infix(name), function, operands[:: draft.random.choice([1, 1, -1])]
            )
        if elem == "bool":
            name, limit = draft.random.choice(list(COMPARISONS)), self.counting(found.elem, (), 0)
            return Formula(elem, shape, infix(name), COMPARISONS[name], (found, limit))
        return converted(found, elem)

    def conversion(self, elem, shape, depth):
        return converted(self.tensor(self.draft.elem(), shape, depth - 1), elem)

    def _pair(self, elem, shape, depth):
        """Two operands that meet in `elem`, and whose shapes broadcast to `shape`."""
        draft = self.draft
        first = self.tensor(
            draft.elem([each for each in STORED if wide(each) == elem]), shape, depth - 1
        )
        if elem != "bool" and draft.chance(0.25):
            second = self.literal(elem, is_typed=False)
        else:
            others = [each for each in STORED if elements.holds(elem, each)]
            others += INTEGERS if elem in FLOATS else ()
            second = self.operand(
                draft.elem(others) if first.elem == elem and draft.chance(0.3) else elem,
                shape,
                depth - 1,
            )
        return (second, first) if draft.chance(0.3) else (first, second)

    def binary(self, elem, shape, depth):
        name = self.draft.random.choice(elements.operators(elem))
        if elem in FLOATS and self.draft.chance(0.03):
            name = self.draft.random.choice(["//", "%"])
        template = infix(name)
        if elem == "bool" and not shape:
            template = infix(name).replace("&", "and").replace("|", "or")
        return Formula(
            elem, shape, template, _working_in(elem, BINARY[name]), self._pair(elem, shape, depth)
        )

    def comparison(self, elem, shape, depth):
        name, working = self.draft.random.choice(list(COMPARISONS)), self.draft.elem(WORKING)
        function = _working_in(working, COMPARISONS[name])
        return Formula(elem, shape, infix(name), function, self._pair(working, shape, depth))

    def unary(self, elem, shape, depth):
        table = elements.FLOAT_UNARY if elem in FLOATS else elements.INTEGER_UNARY
        if elem == "bool":
            table = {"~" if shape else "not ": np.invert}
        name, function = self.draft.random.choice(list(table.items()))
        source = self.draft.elem([each for each in STORED if wide(each) == elem])
        operand = self.tensor(source, shape, depth - 1)
        return Formula(elem, shape, f"({name}({{}}))", _working_in(elem, function), (operand,))

    def bits(self, elem, shape, depth):
        """A shift, or a float from its bits. The other way would show the payload of a NaN."""
        if elem in FLOATS:
            operand = self.tensor(f"u{elements.bits(elem)}", shape, depth - 1)
            return Formula(
                elem, shape, f"bitcast({elem}, {{}})", lambda v: v.view(STORED[elem]), (operand,)
            )
        name = self.draft.random.choice(list(elements.SHIFTS))
        count = self.operand(self.draft.elem(WORDS), shape, depth - 1)
        count = self.literal("i32", is_typed=False) if self.draft.chance(0.5) else count
        operands = self.tensor(elem, shape, depth - 1), count
        return Formula(elem, shape, infix(name), elements.SHIFTS[name], operands)

    def choice(self, elem, shape, depth):
        first = self.tensor(elem, shape, depth - 1)
        if self.draft.chance(0.3 if shape else 0.7) and self.may_hold(shape):
            operands = (
                self.tensor("bool", (), depth - 1),
                first,
                self.tensor(elem, shape, depth - 1),
            )
            return Formula(elem, shape, "({1} if {0} else {2})", np.where, operands)
        operands = (
            self.operand("bool", shape, depth - 1),
            first,
            self.operand(elem, shape, depth - 1),
        )
        return Formula(elem, shape, "where({}, {}, {})", np.where, operands)

    def guarded_read(self, elem, shape, depth):
        """A read that is out of range wherever its result is not wanted."""
        source = self.scope.extents(1)
        if not source or elem != wide(elem):
            return None
        table, at = self.draft.parameter("in", elem, source), self.tensor("i64", shape, depth - 1)

        def read(values, at):
            row = values.reshape(-1)
            return np.append(row, row.dtype.type(0))[np.where((at >= 0) & (at < row.size), at, -1)]

        template = f"where(in_bounds({{0}}, {{1}}), {{0}}[{{1}}], {elem}(0))"
        return Rearranged(elem, shape, template, read, (table, at))

    def lazy_view(self, elem, shape, depth):
        """A subscript of something computed."""
        draft, source = self.draft, list(shape)
        if len(shape) < 3 and (not shape or draft.chance(0.4)):
            at = draft.random.randint(0, len(shape))
            source[at:at] = self.scope.extents(1, shape)
        elif draft.chance(0.5):
            source[-1] = stretched(source[-1], *draft.random.choice([(1, 2), (2, 0)]))
        if not source or not self.scope.affords(source):
            return None
        base = self.tensor(elem, tuple(source), depth - 1)
        return self.view(place_of(base), shape, depth - 1)

    def rearrangement(self, elem, shape, depth):
        random, rank = self.draft.random, len(shape)
        match random.choice(["permute", "permute", "reshape", "broadcast", "list"]):
            case "permute" if rank > 1:
                order = random.sample(range(rank), rank) if rank > 2 else [1, 0]
                operand = self.tensor(
                    elem, tuple(shape[order.index(k)] for k in range(rank)), depth - 1
                )
                template = "transpose({})" if rank == 2 else f"permute({{}}, {tuple(order)})"
                axes = [*range(LEAD), *(LEAD + axis for axis in order)]
                return Rearranged(elem, shape, template, lambda v: v.transpose(axes), (operand,))
            case "reshape" if rank > 1:
                operand = self.tensor(
                    elem, random.choice([shape[::-1], (merged(shape),)]), depth - 1
                )
                template = f"reshape({{}}, {listed(shape)})"
                return Rearranged(
                    elem,
                    shape,
                    template,
                    lambda v: v.reshape(v.shape[:LEAD] + sizes(shape)),
                    (operand,),
                )
            case "broadcast":
                operand = self.operand(elem, shape, depth - 1)
                return Formula(
                    elem, shape, f"broadcast({{}}, {listed(shape)})", lambda v: v, (operand,)
                )
            case "list" if shape[0].is_constant and shape[0].size <= 4:
                items = tuple(self.tensor(elem, shape[1:], depth - 2) for _ in range(shape[0].size))
                template = f"[{', '.join(['{}'] * len(items))}]"
                return Rearranged(
                    elem, shape, template, lambda *v: np.stack(np.broadcast_arrays(*v), LEAD), items
                )
        return None

    def comprehension(self, elem, shape, depth):
        scope = self.scope
        if scope.axes + len(shape) > LEAD:
            return None
        indices = [Name("i64", (), self.draft.name("c")) for _ in shape]
        inner = scope.inner(
            level="lane", axes=scope.axes + len(shape), repeats=scope.repeats * volume(shape)
        )
        inner.indices += zip(indices, shape, strict=True)
        body = type(self)(inner).tensor(elem, (), depth - 1)
        return Comprehension(elem, shape, tuple(index.name for index in indices), body)
