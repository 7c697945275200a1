"""A whole random program: one kernel, the sizes to call it with, and what it must give."""

import dataclasses
import functools
import re
from dataclasses import dataclass

import numpy as np

from fuzz.elements import FLOATS, STORED, cast, held
from fuzz.tree.declarations import DECLARATIONS
from fuzz.tree.expressions import LEAD, SCALAR, Extent, Frame, Name, sizes
from fuzz.tree.operators import USER_OPERATORS
from fuzz.tree.statements import Call, Statement, braced, run
from fuzz.tree.sums import Estimate, RoundedSum

_AWKWARD = (np.nan, np.inf, -np.inf, -0.0, 1e-40, 1e-310, 3e9, -1e19, 1e30, 65520.0, 0.1, 1e-7)


@dataclass(frozen=True)
class Parameter:
    variable: Name
    role: str
    """`in`, `mut`, `result` or `atomic`, which is a result too."""
    seed: int
    values: str = "any"
    """`small` whole numbers have exact sums. `moderate` numbers have sums that only round."""
    is_batched: bool = False

    @property
    def is_result(self):
        return self.role in ("result", "atomic")

    def __str__(self):
        elem, shape = self.variable.elem, ", ".join(e.text for e in self.variable.shape)
        elem = f"atomic[{elem}]" if self.role == "atomic" else elem
        shape = f"[{'*' * self.is_batched}{shape}]" if shape else ""
        return f"{'mut ' * (self.role == 'mut')}{self.variable}: {elem}{shape}"

    @property
    def repeated_axis(self):
        """An axis along which an input does not vary, so that its stride can be zero."""
        axis = self.seed % 16
        return axis if self.role == "in" and axis < len(self.variable.shape) else None

    def initial(self):
        elem, shape = self.variable.elem, sizes(self.variable.shape)
        if self.is_result:
            return np.zeros(shape, held(elem))
        varying = [1 if axis == self.repeated_axis else size for axis, size in enumerate(shape)]
        return np.broadcast_to(self._values(elem, varying), shape)

    def _values(self, elem, shape):
        random = np.random.default_rng(self.seed)
        if elem == "bool":
            return np.asarray(random.random(shape) < random.choice([0.02, 0.5, 0.5, 0.98]))
        if self.values == "small":
            return cast(elem, random.integers(-3, 4, shape))
        if self.values == "moderate":
            return np.asarray(cast(elem, _moderate(random, shape)))
        values = random.integers(-9 * (elem[0] != "u"), 10, shape)
        is_awkward = random.random(shape) < random.choice([0, 0, 0.001, 0.1, 0.7])
        if elem in FLOATS:
            values = values + random.choice([0, 1]) * random.standard_normal(shape)
            return np.asarray(
                cast(elem, np.where(is_awkward, random.choice(_AWKWARD, shape), values))
            )
        edges = (1 << random.choice([7, 8, 15, 16, 31, 32, 63], shape)) - random.integers(
            0, 2, shape
        )
        anything = random.integers(-(2**63), 2**63 - 1, shape)
        return cast(elem, np.where(is_awkward, np.where(values % 2, edges, anything), values))


def _moderate(random, shape):
    """Equal terms make a plain running sum drift, and mixed signs make it cancel."""
    match random.integers(4):
        case 0:
            return np.full(shape, 0.1)
        case 1:
            return random.uniform(0.5, 1, shape)
        case 2:
            return random.uniform(0.5, 1, shape) * random.choice([-1, 1], shape)
    return np.exp2(random.uniform(-8, 8, shape))


@dataclass(frozen=True)
class Program:
    dimensions: tuple[Extent, ...]
    batch: tuple[int, ...]
    """The caller's axes that `*B` stands for."""
    is_plain: bool
    """Whether its arrays are to be contiguous, as most real ones are."""
    declared: tuple[Parameter, ...]
    body: tuple[Statement, ...]
    has_equations: bool = False
    """Whether it has parameters from whose extents a call must solve for its dimensions."""

    @functools.cached_property
    def rounds(self):
        """Whether it has a result that depends on the order of a sum."""
        return any(isinstance(statement, RoundedSum) for statement in self.body)

    @functools.cached_property
    def parameters(self):
        """Those that the body uses, after one that binds each dimension."""
        words = set(re.findall(r"\w+", braced(self.body)))
        used = [each for each in self.declared if each.variable.name in words]
        words.update(re.findall(r"\w+", " ".join(map(str, used))))
        binders = self._equations() if self.has_equations else {}
        for extent in (each for each in self.dimensions if each.text in words):
            found = (each for each in used if self._binds(each, extent))
            binders.setdefault(extent, next(found, _binder(extent, extent)))
        return list(dict.fromkeys([*binders.values(), *used]))

    def _equations(self):
        """As in `m: u8[M + N], n: u8[2 * N + 1]`, where the first waits for the second."""
        *earlier, last = named = [each for each in self.dimensions if each.text != "B"]
        pairs = zip(earlier, named[1:], strict=True)
        extents = {a: Extent(f"{a} + {b}", a.size + b.size) for a, b in pairs}
        extents[last] = Extent(f"2 * {last} + 1", 2 * last.size + 1)
        return {dimension: _binder(dimension, extent) for dimension, extent in extents.items()}

    def _binds(self, parameter, extent):
        shape = parameter.variable.shape
        is_plain = all(each.text.isalnum() for each in shape)
        if parameter.is_result or not is_plain or extent not in shape:
            return False
        return parameter.is_batched if extent.text == "B" else "B" not in map(str, shape[1:])

    def __str__(self):
        parameters = self.parameters
        taken = ", ".join(str(each) for each in parameters if not each.is_result)
        given = ", ".join(str(each) for each in parameters if each.is_result)
        functions = {
            node.name: node.definition() for node in nodes(self.body) if isinstance(node, Call)
        }
        kernel = f"kernel main({taken}){f' -> ({given})' * bool(given)} {braced(self.body)}"
        operators = [op.definition.strip() for name, op in USER_OPERATORS.items() if name in kernel]
        own = "\n\n".join([*functions.values(), kernel])
        declarations = [text.strip() for name, text in DECLARATIONS.items() if name in own]
        return "\n\n".join([*operators, *declarations, own]) + "\n"

    def argument(self, parameter):
        with np.errstate(all="ignore"):
            return self._as_passed(parameter, parameter.initial())

    def evaluate(self):
        """Each parameter's values after the call: an array, or else an `Estimate`."""
        values = {extent.text: np.full(SCALAR, extent.size) for extent in self.dimensions}
        with np.errstate(all="ignore"):
            for each in self.parameters:
                values[each.variable.name] = np.expand_dims(
                    each.initial(), tuple(range(LEAD))
                ).copy()
            run(self.body, Frame(values))
            return {p: self._as_passed(p, values[p.variable.name]) for p in self.parameters}

    def _as_passed(self, parameter, values):
        """`values` in the type and shape that a caller sees."""
        shape = sizes(parameter.variable.shape)
        shape = self.batch + shape[1:] if parameter.is_batched else shape
        if isinstance(values, Estimate):
            return Estimate(*(each.reshape(shape) for each in values))
        return values.reshape(shape).astype(STORED[parameter.variable.elem], order="C")


def _binder(dimension, extent):
    """A parameter that is there only for its length."""
    variable = Name("u8", (extent,), dimension.text.lower())
    return Parameter(variable, "in", 15, is_batched=dimension.text == "B")


def children(node):
    """Each part of a node, with the key that it is held under."""
    if isinstance(node, tuple):
        return list(enumerate(node))
    if dataclasses.is_dataclass(node):
        return [(field.name, getattr(node, field.name)) for field in dataclasses.fields(node)]
    return []


def nodes(node):
    yield node
    for _, child in children(node):
        yield from nodes(child)
