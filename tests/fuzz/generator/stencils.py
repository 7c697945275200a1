"""Draws a chain of lazy stencils, each of which reads the one before at several offsets."""

from functools import reduce

from fuzz.elements import BINARY, FLOATS, WORKING
from fuzz.generator.expressions import infix
from fuzz.generator.views import linear
from fuzz.tree.expressions import (
    CLAMPED,
    PADDED,
    Comprehension,
    Formula,
    Name,
    Subscript,
    constant,
    listed,
    whole,
)
from fuzz.tree.statements import Assign, Declare, Parallel

_PLAIN = "{}"


def draw_chain(statements):
    """Over a whole tensor, or over each of its rows in a group.

    A plain stage reads out of range at the edges, so the result takes only what does not need that.
    """
    draft, random = statements.draft, statements.draft.random
    elem = draft.elem(WORKING)
    shape = draft.dimensions[: random.choice([1, 2, 2])]
    if not statements.scope.affords(shape):
        shape = shape[:1]
    shape = shape[:: random.choice([1, -1])]
    source, result = draft.parameter("in", elem, shape), draft.parameter("result", elem, shape)
    rows = (Name("i64", (), "row"),) if len(shape) == 2 and draft.chance(0.4) else ()
    row = shape[len(rows) :]
    indices = [Name("i64", (), name) for name in "ij"[: len(row)]]

    modes = random.choice([[_PLAIN], [PADDED], [CLAMPED], [_PLAIN, PADDED, CLAMPED]])
    stage = Subscript(elem, row, source, (*rows, *map(whole, row))) if rows else source
    body, margin = [], 0
    for _ in range(random.choice([2, 3, 4, 6, 7, 9, *([12, 16] if len(row) == 1 else [])])):
        mode, radius = random.choice(modes), random.choice([1, 1, 1, 2])
        margin += radius if margin or mode == _PLAIN else 0
        taps = [_tap(stage, indices, mode, at) for at in _offsets(random, len(row), radius)]
        total = reduce(lambda a, b: _combined(random, a, b), taps)
        stage = Name(elem, row, draft.name("t"))
        names = tuple(index.name for index in indices)
        body.append(Declare("let", stage.name, Comprehension(elem, row, names, total)))

    if margin or draft.chance(0.3):
        target = Subscript(elem, (), result, (*rows, *indices))
        copy = Assign((target,), (Subscript(elem, (), stage, tuple(indices)),))
        body.append(_loop("elementwise", indices, row, margin, (copy,)))
    else:
        body.append(Assign((Subscript(elem, row, result, (*rows, *map(whole, row))),), (stage,)))
    return (_loop("parallel", rows, shape[:1], 0, tuple(body)),) if rows else tuple(body)


def _offsets(random, rank, radius):
    """Two to four of the points of a star."""
    arms = [
        tuple(step * (k == axis) for k in range(rank))
        for axis in range(rank)
        for step in (-radius, radius)
    ]
    points = [(0,) * rank, *arms]
    return random.sample(points, random.randint(2, min(4, len(points))))


def _tap(stage, indices, mode, offsets):
    parts = tuple(linear(index, 1, by) for index, by in zip(indices, offsets, strict=True))
    return Subscript(stage.elem, (), stage, parts, mode if any(offsets) else _PLAIN)


def _combined(random, a, b):
    name = random.choice(["+", "+", "+", "-", "max" if a.elem in FLOATS else "^"])
    return Formula(a.elem, (), infix(name), BINARY[name], (a, b))


def _loop(keyword, indices, extents, margin, body):
    """Over all but `margin` positions at each end of each extent."""
    counters = [Name("i64", (), f"{index}_count") for index in indices]
    ranges = [f"{margin}..{extent} - {margin}" if margin else extent for extent in extents]
    return Parallel(
        f"{keyword} {listed(indices)} in {listed(ranges)}",
        tuple(counter.name for counter in counters),
        tuple(constant(max(0, extent.size - 2 * margin)) for extent in extents),
        tuple((i.name, linear(k, 1, margin)) for i, k in zip(indices, counters, strict=True)),
        body,
    )
