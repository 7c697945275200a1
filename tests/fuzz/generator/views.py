"""Draws subscripts that give a wanted shape, and that stay in range or have a mode that helps."""

import numpy as np

from fuzz.elements import INTEGERS, WORDS, cast, wide
from fuzz.tree.expressions import (
    CLAMPED,
    PADDED,
    SCALAR,
    WRAPPED,
    Formula,
    Literal,
    Slice,
    sizes,
    whole,
)

_HINTS = ("unchecked({})", 'cache({}, "streaming")', 'cache({}, "keep")', 'cache({}, "global")')


def number(value):
    return Literal("i64", (), value, False)


def length(extent):
    return Formula("i64", (), str(extent), lambda: np.full(SCALAR, extent.size), (), True)


def linear(index, factor, offset):
    if (factor, offset) == (1, 0):
        return index
    template = f"({factor} * {{}} + {offset})".replace("(1 * ", "(")
    return Formula("i64", (), template, lambda at: factor * at + offset, (index,), True)


def mirrored(index, extent):
    return Formula(
        "i64", (), f"({extent} - 1 - {{}})", lambda at: extent.size - 1 - at, (index,), True
    )


def below(operand, extent):
    """Any integer, brought into `0..extent`."""
    working = wide(operand.elem) if extent.is_constant else "i64"
    template = f"({{}} % {extent})" if operand.elem != "u64" else f"(i64({{}}) % {extent})"
    working = "i64" if operand.elem == "u64" else working

    def wrap(values):
        return cast(working, values) % extent.size

    return Formula(working, operand.shape, template, wrap, (operand,), True)


class Views:
    """The part of `Expressions` that subscripts."""

    def view(self, place, shape, depth, is_written=False):
        """`place` at `shape`, or None if it has too few axes."""
        draft, source = self.draft, place.shape
        if not source:
            return None if shape else place.select()
        if source == shape and draft.chance(0.9 if draft.is_plain else 0.5):
            return (
                place.variable
                if shape == place.variable.shape and not is_written
                else place.select()
            )
        groups = self._groups(source, shape, may_gather=depth > 0 and not is_written)
        if groups is None:
            return None
        pairs = list(zip(source, groups, strict=True))
        fits = all(self._fits(*pair) for pair in pairs)
        mode = "{}"
        if not fits or draft.chance(0.04 if draft.is_plain else 0.15):
            may_clamp = not is_written and 0 not in sizes(place.variable.shape)
            redirected = draft.random.choice([CLAMPED, WRAPPED])
            mode = redirected if may_clamp and draft.chance(0.5) else PADDED
        elif draft.chance(0.1):
            mode = draft.random.choice(_HINTS)
        if mode in (CLAMPED, WRAPPED) and place.is_writable and source != place.variable.shape:
            mode = PADDED
        is_free = mode in (PADDED, CLAMPED, WRAPPED)
        return place.select([self._part(*pair, depth, is_free) for pair in pairs], mode)

    def _groups(self, source, shape, may_gather):
        """Shares out the wanted axes, in order, among those of the source."""
        random = self.draft.random
        if len(shape) > len(source):
            spare = len(shape) - len(source) + 1
            return [shape[:spare], *((each,) for each in shape[spare:])] if may_gather else None
        tries = [sorted(random.sample(range(len(source)), len(shape))) for _ in range(3)]
        axes = max(
            tries, key=lambda axes: sum(source[a] == e for a, e in zip(axes, shape, strict=True))
        )
        return [(shape[axes.index(a)],) if a in axes else () for a in range(len(source))]

    def _fits(self, extent, wanted):
        if len(wanted) == 1:
            return wanted[0].size <= extent.size
        return extent.size > 0 or (not wanted and any(e == extent for _, e in self.scope.indices))

    def _part(self, extent, wanted, depth, is_free):
        if not wanted:
            return self._any_index(extent, depth) if is_free else self.index(extent, depth)
        if len(wanted) > 1:
            at = self.tensor(self.draft.elem(INTEGERS), wanted, depth - 1)
            return at if is_free else below(at, extent)
        return self._any_slice(wanted[0]) if is_free else self._slice(extent, wanted[0])

    def index(self, extent, depth):
        """A scalar in `0..extent`."""
        draft = self.draft
        own = [(index, e) for index, e in self.scope.indices if e == extent]
        shorter = [(index, e) for index, e in self.scope.indices if 0 < e.size <= extent.size]
        if (own and draft.chance(0.85)) or extent.size == 0:
            index, _ = draft.random.choice(own)
            return mirrored(index, extent) if draft.chance(0.15) else index
        if shorter and draft.chance(0.5):
            index, known = draft.random.choice(shorter)
            factor = 2 if 2 * known.size <= extent.size and draft.chance(0.5) else 1
            return linear(
                index, factor, min(draft.random.randrange(3), extent.size - factor * known.size)
            )
        if depth > 0 and draft.chance(0.7):
            return below(self.tensor(draft.elem(INTEGERS), (), depth - 1), extent)
        return draft.random.choice([number(min(1, extent.size - 1)), mirrored(number(0), extent)])

    def _any_index(self, extent, depth):
        if self.scope.indices and self.draft.chance(0.7):
            own = [index for index, known in self.scope.indices if known == extent]
            index = self.draft.random.choice(own or [index for index, _ in self.scope.indices])
            return linear(index, 1, self.draft.random.randint(-2, 2))
        if depth <= 0:
            return number(self.draft.random.randint(-1, 2))
        return self.tensor(self.draft.elem(WORDS), (), depth - 1)

    def _any_slice(self, wanted):
        random = self.draft.random
        start = number(random.randint(-2, 2))
        if self.scope.indices and self.draft.chance(0.3):
            start = linear(random.choice(self.scope.indices)[0], 1, random.randint(-2, 1))
        return Slice(start, wanted, random.choice([1, 1, 1, 2]))

    def _slice(self, extent, wanted):
        draft, room = self.draft, extent.size - wanted.size
        if extent == wanted:
            backwards = Slice(mirrored(number(0), extent), extent, -1, "::-1")
            return backwards if draft.chance(0.1 if draft.is_plain else 0.4) else whole(extent)
        if extent.text == f"2 * {wanted}":
            start = draft.random.randrange(2) if wanted.size else 0
            return Slice(number(start), wanted, 2, f"{start}::2")
        starts = [index for index, known in self.scope.indices if known.size <= room + 1]
        if starts and draft.chance(0.6):
            return Slice(draft.random.choice(starts), wanted)
        step = draft.random.choice([k for k in (1, 1, 2, 3) if k * wanted.size <= extent.size])
        return Slice(
            number(min(draft.random.randrange(3), extent.size - step * wanted.size)), wanted, step
        )

    def gather(self, place, shape, depth):
        """One axis by a tensor of `shape`, and the others by scalars."""
        if not place.shape or 0 in sizes(place.shape):
            return None
        axis = self.draft.random.randrange(len(place.shape))
        at = below(self.tensor(self.draft.elem(INTEGERS), shape, depth - 1), place.shape[axis])
        return place.select(
            [at if k == axis else self.index(e, 0) for k, e in enumerate(place.shape)]
        )
