"""Draws reductions, scans, products and plane operations whose results are exact in any order."""

import math
from functools import partial

import numpy as np

from fuzz.elements import FLOATS, INTEGERS, STORED, WORDS, WORKING, cast, wide
from fuzz.generator.scope import stretched
from fuzz.generator.views import below
from fuzz.tree import folds
from fuzz.tree.expressions import LEAD, Formula, PlaneOperation, Rearranged, constant, sizes
from fuzz.tree.operators import USER_OPERATORS

_REDUCTIONS = {"+": "sum", "*": "prod", "min": "min", "max": "max", "|": "any", "&": "all"}
_SCANS = {"+": "cumsum", "*": "cumprod"}
_SHUFFLES = {"xor": np.bitwise_xor, "up": np.subtract, "down": np.add}


def _axes_last(values, axes):
    """`values` with `axes` merged into one, at the end."""
    count = math.prod(values.shape[LEAD + axis] for axis in axes)
    moved = np.moveaxis(values, [LEAD + axis for axis in axes], range(-len(axes), 0))
    return moved.reshape(*moved.shape[: -len(axes)], count)


def _parts(name, elem, values):
    """What the operator combines. An odd factor keeps every element's say in the result."""
    values = cast(elem, values)
    return (values | 1, values) if name == "compose" else (values,)


def _call(function, name, options):
    if name == "compose":
        return f"{function}(compose, ({{0}} | 1, {{0}}){options}).1"
    builtins = _REDUCTIONS if function == "reduce" else _SCANS
    if name in builtins:
        return f"{builtins[name]}({{}}{options})"
    return f"{function}({name}, {{}}{options})"


class Folds:
    """The part of `Expressions` that combines many elements."""

    def summand(self, elem, shape, depth):
        """For a float type, whole numbers from -3 to 3."""
        if elem not in FLOATS:
            return self.tensor(elem, shape, depth)
        if self.scope.level != "function" and self.draft.chance(0.4):
            variable = self.draft.parameter("in", elem, shape, "small")
            return Formula(elem, shape, "{}", lambda values: values, (variable,), True)
        return self._below(4, elem, shape, depth)

    def _below(self, limit, elem, shape, depth):
        """Whole numbers from 0 up to `limit`."""
        operand = below(self.tensor(self.draft.elem(INTEGERS), shape, depth - 1), constant(limit))
        return Formula(elem, shape, f"{elem}({{}})", partial(cast, elem), (operand,), True)

    def _folded(self, elem, shape, depth):
        """An operator that gives `elem`, and an operand for it."""
        draft = self.draft
        if elem == "bool":
            return draft.random.choice("&|"), self.tensor(elem, shape, depth)
        names = ["min", "max"] + ["+", "+", "+"] * (elem not in ("i32", "u32"))
        names += ["*"] * (elem in ("i64", "u64"))
        defined = [name for name, each in USER_OPERATORS.items() if elem in each.elems]
        name = draft.random.choice(defined if draft.chance(draft.share_defined) else names)
        if name in defined and (limit := USER_OPERATORS[name].operands_below):
            return name, self._below(limit, elem, shape, depth)
        if name == "+" and elem in WORDS:
            unsigned = ("u32", "u64")
            sources = [
                each for each in ("bool", *INTEGERS) if (each in unsigned) == (elem == "u64")
            ]
        else:
            is_builtin = name not in defined
            sources = [
                each for each in STORED if each == elem or (is_builtin and wide(each) == elem)
            ]
        draw = self.summand if name == "+" else self.tensor
        return name, draw(draft.elem(sources), shape, depth)

    def reduction(self, elem, shape, depth):
        draft = self.draft
        extra = self.scope.extents(
            draft.random.choice([1, 1, 1, 2][: 6 - 2 * len(shape)] or [0]), shape
        )
        if not extra:
            return None
        rank = len(shape) + len(extra)
        axes = sorted(draft.random.sample(range(rank), len(extra)))
        kept, reduced = iter(shape), iter(extra)
        source = tuple(next(reduced if axis in axes else kept) for axis in range(rank))
        options = f", axis = {axes[0] if len(axes) == 1 else tuple(axes)}" if shape else ""
        if elem == "i64" and (len(axes) == 1 or not shape) and draft.chance(0.25):
            find = draft.random.choice([np.argmax, np.argmin])
            operand = self.tensor(draft.elem(INTEGERS + FLOATS), source, depth - 1)
            template = f"{find.__name__}({{}}{options})"
            return Rearranged(
                elem,
                shape,
                template,
                lambda v: folds.position(find, _axes_last(v, axes)),
                (operand,),
            )
        name, operand = self._folded(elem, source, depth - 1)

        def reduce(values):
            return folds.monoid(name, elem).reduce(_parts(name, elem, _axes_last(values, axes)))[-1]

        return Rearranged(elem, shape, _call("reduce", name, options), reduce, (operand,))

    def ragged_reduction(self, elem, shape, depth):
        """Over a slice whose bounds come from data."""
        source = () if shape else self.scope.extents(1)
        if not source:
            return None
        name, operand = self._folded(elem, source, depth - 1)
        ends = [below(self.tensor("i64", (), 1), stretched(source[0], 1, 1)) for _ in range(2)]
        monoid, at = folds.monoid(name, elem), np.arange(source[0].size)

        def reduce(values, a, b):
            inside = (np.minimum(a, b)[..., None] <= at) & (at < np.maximum(a, b)[..., None])
            pairs = zip(_parts(name, elem, values), monoid.identity, strict=True)
            return monoid.reduce([np.where(inside, p, p.dtype.type(blank)) for p, blank in pairs])[
                -1
            ]

        if name == "compose":
            return None
        template = _call("reduce", name, "").replace("{}", "{0}[min({1}, {2}) : max({1}, {2})]")
        return Rearranged(elem, (), template, reduce, (operand, *ends))

    def scan(self, elem, shape, depth):
        draft = self.draft
        if elem == "bool" or not shape or not self.may_hold(shape):
            return None
        name, operand = self._folded(elem, shape, depth - 1)
        axis = draft.random.choice([len(shape) - 1, *range(len(shape))])
        flags = {"reverse": draft.chance(0.25), "exclusive": draft.chance(0.25)}
        options = f", axis = {axis}" + "".join(f", {flag} = true" for flag in flags if flags[flag])

        def scan(values):
            parts = _parts(name, elem, np.moveaxis(values, LEAD + axis, -1))
            return np.moveaxis(folds.monoid(name, elem).scan(parts, **flags)[-1], -1, LEAD + axis)

        return Rearranged(elem, shape, _call("scan", name, options), scan, (operand,))

    def product(self, elem, shape, depth):
        inner = self.scope.extents(1, shape)
        if elem == "bool" or len(shape) > 2 or not inner:
            return None
        split = 1 if len(shape) == 2 else self.draft.random.randint(0, len(shape))
        rows, columns = shape[:split], shape[split:]
        left = self.summand(elem, rows + inner, depth - 1)
        right = self.summand(elem, inner + columns, depth - 1)

        def multiply(a, b):
            result = (a if rows else a[..., None, :]) @ (b if columns else b[..., None])
            return result.reshape(result.shape[:LEAD] + sizes(shape)) + 0

        # Adding zero hides the sign of a zero, which does depend on the order.
        return Rearranged(elem, shape, "({} @ {} + 0)", multiply, (left, right))

    def plane_operation(self, depth):
        draft, random = self.draft, self.draft.random
        elem, distance = draft.elem(WORKING), random.choice([1, 2, 3, 5, 16, 31])

        def operation(template, function, *operands, gives=elem):
            return PlaneOperation(gives, (), f"plane_{template}", function, operands)

        match random.choice(["reduce", "reduce", "scan", "shuffle", "pick", "broadcast", "vote"]):
            case "reduce" | "scan" as kind:
                names = ["+"] + ["*"] * (elem in WORDS) + ["min", "max"] * (kind == "reduce")
                name, exclusive = random.choice(names), draft.chance(0.5)
                operand = (self.summand if name == "+" else self.tensor)(elem, (), depth)
                monoid, called = folds.monoid(name, elem), _REDUCTIONS[name] + "({})"
                if kind == "reduce":
                    return operation(called, lambda v: monoid.reduce([v])[0][..., None], operand)
                called = ("exclusive_" if exclusive else "inclusive_") + called
                return operation(called, lambda v: monoid.scan([v], False, exclusive)[0], operand)
            case "shuffle":
                name, source = random.choice(list(_SHUFFLES.items()))
                return operation(
                    f"shuffle_{name}({{}}, {distance})",
                    lambda v: folds.shuffled(v, source(folds.lane_numbers(v), distance)),
                    self.tensor(elem, (), depth),
                )
            case "pick":
                operands = self.tensor(elem, (), depth), self.tensor("i64", (), 1)
                return operation("shuffle({}, {})", folds.shuffled, *operands)
            case "broadcast":
                pick = partial(folds.shuffled, source=distance, absent=0)
                return operation(f"broadcast({{}}, {distance})", pick, self.tensor(elem, (), depth))
        votes = self.tensor("bool", (), depth)
        if draft.chance(0.4):
            return operation("ballot({})", folds.ballot, votes, gives="u32")
        vote = random.choice([np.any, np.all])
        return operation(
            f"{vote.__name__}({{}})", partial(vote, axis=-1, keepdims=True), votes, gives="bool"
        )
