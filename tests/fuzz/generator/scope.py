"""What a random program may use at one point, so that it is well typed, free of races and quick."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field, replace

from fuzz.elements import STORED, WORKING
from fuzz.tree.expressions import Expression, Extent, Name, Subscript, constant, volume, whole
from fuzz.tree.program import Parameter

BUDGET = 560_000
"""How often one expression may be evaluated. Sums of that many small numbers are exact in f32."""

_TINY = (0, 1, 1, 2, 3, 3, 4, 5, 7, 8, 9, 13, 16, 17, 31, 32, 33)
_MEDIUM = (48, 63, 64, 65, 77, 100, 128, 130, 255, 256, 257, 300, 512, 513, 1000, 1024, 1185, 2050)
_LARGE = (4096, 4099, 8192, 8200, 16_400, 20_000, 32_768, 40_001, 65_536, 70_001, 140_000, 270_003)
_LONGEST_IN_A_LANE = 300
"""The simulator takes a step for each iteration of a serial loop."""
_CONSTANTS = (2, 2, 3, 3, 4, 4, 5, 8, 16, 33)


def draw_lengths(random):
    """Of the three dimensions. The first is the one that may be long."""
    scales = {
        (_TINY, _TINY): 3,
        (_MEDIUM, _TINY + _MEDIUM[:12]): 3,
        (_MEDIUM[8:], _MEDIUM[4:14]): 1,
        (_LARGE, (1, 2, 2, 3, 4, 5, 9, 17, 70)): 3,
    }
    first, others = random.choices(list(scales), list(scales.values()))[0]
    return [random.choice(first), *random.choices(others, k=2)]


@dataclass(frozen=True)
class Place:
    """A variable, or the part of it that an iteration owns."""

    variable: Name
    fixed: tuple[Expression | None, ...]
    is_writable: bool = False

    @property
    def elem(self):
        return self.variable.elem

    @property
    def shape(self):
        pairs = zip(self.variable.shape, self.fixed, strict=True)
        return tuple(extent for extent, index in pairs if index is None)

    def select(self, parts=None, mode="{}"):
        """Subscripts the axes that are not fixed. By default it takes all of each."""
        rest = iter(map(whole, self.shape) if parts is None else parts)
        parts = tuple(next(rest) if index is None else index for index in self.fixed)
        shape = tuple(extent for part in parts for extent in part.shape)
        return Subscript(self.elem, shape, self.variable, parts, mode)

    def narrowed(self, indices):
        """Fixes more axes, numbered among those that are free."""
        free = itertools.count()
        fixed = (indices.get(next(free)) if index is None else index for index in self.fixed)
        return replace(self, fixed=tuple(fixed))


def place_of(variable, is_writable=False):
    return Place(variable, (None,) * len(variable.shape), is_writable)


class Draft:
    """What belongs to the whole program while it is drawn."""

    def __init__(self, random, lengths):
        self.random = random
        self.parameters = []
        self.unread = set()
        self.is_plain = self.chance(0.4)
        """Whether to prefer whole, contiguous tensors, which take the compiler's fastest paths."""
        self._bias = defaultdict(lambda: random.choice([0.1, 1, 1, 5]))
        self._numbers = itertools.count()
        self.elems = [random.choice(WORKING), *random.choices(list(STORED), k=2)]
        names = random.sample("MNKB", 3)
        self.dimensions = tuple(map(Extent, names, lengths))
        self.batch = self._factors(lengths[names.index("B")]) if "B" in names else ()
        self.share_defined = 0.3
        """Of reductions and scans, the share whose operator the program defines."""
        self.tile_extents = ()
        """If there are any, loop bodies work on small tensors with only these extents."""

    def favour(self, **weights):
        """Makes the methods of these names more or less likely to be picked."""
        self._bias.update(weights)

    def _factors(self, size):
        factors = [k for k in range(1, 12) if size % k == 0]
        factor = factors[int(self.random.random() * len(factors))]
        return self.random.choice([(size,), (factor, size // factor), (size // factor, 1, factor)])

    def chance(self, probability):
        return self.random.random() > 1 - probability

    def weighted(self, weights):
        """Picks a method. Each program has its own favourites, so rare forms also come together."""
        biased = [weight * self._bias[form.__name__] for form, weight in weights.items()]
        return self.random.choices(list(weights), biased)[0]

    def name(self, prefix):
        return f"{prefix}_{next(self._numbers)}"

    def elem(self, among=tuple(STORED)):
        """Mostly one of a few, so that values meet without casts."""
        usual = [elem for elem in self.elems if elem in among]
        return self.random.choice(usual if usual and self.chance(0.75) else among)

    def parameter(self, role, elem, shape, values="any"):
        variable = Name(elem, shape, self.name("x" if role == "in" else "y"))
        is_batched = bool(shape) and shape[0].text == "B"
        seed = self.random.getrandbits(16)
        self.parameters.append(Parameter(variable, role, seed, values, is_batched))
        return variable


@dataclass
class Scope:
    draft: Draft
    level: str = "device"
    """`device`, `group`, `lane` or `function`."""
    places: list[Place] = field(default_factory=list)
    indices: list[tuple[Name, Extent]] = field(default_factory=list)
    """Immutable integers, each known to lie below an extent."""
    sinks: list = field(default_factory=list)
    """Each draws an update of something that the iterations share."""
    jumps: tuple[str, ...] = ()
    returns: str | None = None
    has_planes: bool = False
    """Whether every lane of a plane gets here."""
    axes: int = 0
    repeats: int = 1
    nesting: int = 0

    def inner(self, **changes):
        lists = {"places": [*self.places], "indices": [*self.indices], "sinks": [*self.sinks]}
        return replace(self, **lists | {"nesting": self.nesting + 1, "has_planes": False} | changes)

    def affords(self, shape):
        return self.repeats * volume(shape) <= BUDGET

    def extents(self, count, beside=(), constant_only=False):
        """Up to `count` extents, as many as fit in the budget along with those `beside` them."""
        draft, chosen = self.draft, ()
        known = [extent for place in self.places for extent in place.shape]
        for _ in range(count):
            pool = [constant(draft.random.choice(_CONSTANTS))]
            if not constant_only:
                pool += [*draft.dimensions, *draft.dimensions, draft.dimensions[0], *known[-3:]]
            if draft.tile_extents and self.level != "device":
                pool = draft.tile_extents
            pool = [extent for extent in pool if self.affords((*beside, *chosen, extent))]
            if self.level == "lane":
                pool = [each for each in pool if volume((*chosen, each)) <= _LONGEST_IN_A_LANE]
            chosen += (draft.random.choice(pool),) if pool else ()
        return chosen


def merged(shape):
    size = math.prod(extent.size for extent in shape)
    flat = Extent(" * ".join(map(str, shape)), size)
    return constant(size) if flat.is_constant else flat


def stretched(extent, factor, extra):
    text = f"{factor} * {extent} + {extra}".removeprefix("1 * ").removesuffix(" + 0")
    size = factor * extent.size + extra
    return constant(size) if extent.is_constant else Extent(text, size)
