"""Draws whole programs. A theme steers one towards code that chance alone would seldom write."""

import math
from collections.abc import Callable
from random import Random
from typing import NamedTuple

from fuzz.generator.scope import Draft, Scope, draw_lengths
from fuzz.generator.statements import Statements
from fuzz.generator.stencils import draw_chain
from fuzz.generator.sums import draw_sum
from fuzz.tree.expressions import constant
from fuzz.tree.program import Program

_QUICK = 20_000
_STREAMED = ([65_536, 128, 2], [8192, 1024, 2])
"""So large that a `.klm` has tuned code for them, and that a CPU's stores go round its caches."""


def _anything(top):
    draft = top.draft
    top.scope.jumps = ("return",) * draft.chance(0.15)
    body = top.block(draft.random.choice([0, 0, 1, 1, 2, 3]))
    body += tuple(top.parallel() if draft.chance(0.6) else top.result())
    return body + top.reveal()


def _small_tiles(top):
    draft = top.draft
    draft.is_plain = draft.chance(0.85)
    draft.elems = draft.elems[:1]
    draft.tile_extents = tuple(map(constant, draft.random.choices([2, 3, 4, 4, 4, 8], k=2)))
    draft.favour(product=15, scan=8, rearrangement=3, reduction=1, leaf=0.5, counting=0.1)
    draft.favour(jump=0.2, branch=0.3, window=0.3, plane=0.3)
    return tuple(top.parallel()) + top.reveal()


def _defined_operators(top):
    top.draft.share_defined = 0.9
    top.draft.favour(reduction=8, scan=8, ragged_reduction=4)
    return _anything(top)


def _rounded_sum(top):
    top.draft.is_plain = top.draft.chance(0.8)
    return draw_sum(top)


def _lengths_of_sums(random):
    if random.random() < 0.04:
        return random.choice(_STREAMED)
    if random.random() < 0.3:
        return [random.choice([4099, 8192, 8200]), random.choice([1, 2, 3, 17]), 2]
    return draw_lengths(random)


def _lengths_of_chains(random):
    """Mostly with room for an interior."""
    return [length + 40 * (random.random() < 0.85) for length in draw_lengths(random)]


class Theme(NamedTuple):
    draw_body: Callable
    weight: int
    allowance: float = 1
    """How much longer than usual its source may be."""
    draw_lengths: Callable = draw_lengths


THEMES = {
    "anything": Theme(_anything, 50),
    "tiles": Theme(_small_tiles, 22),
    "operators": Theme(_defined_operators, 10),
    "stencils": Theme(draw_chain, 6, allowance=2.5, draw_lengths=_lengths_of_chains),
    "sums": Theme(_rounded_sum, 12, draw_lengths=_lengths_of_sums),
}


def draw_case(random, longest, themes=tuple(THEMES)):
    """Programs with the same source and different sizes.

    Compile time follows the length of the source, which is about `longest` characters at most.
    """
    choices = [THEMES[name] for name in themes]
    [theme] = random.choices(choices, [each.weight for each in choices])
    while True:
        seed, lengths = random.getrandbits(64), theme.draw_lengths(random)
        first = _draw_program(theme, seed, lengths)
        if len(source := str(first)) <= longest * theme.allowance:
            break
    if lengths in _STREAMED:
        return (first,)
    nearby = [[max(0, n + random.choice([0, 0, -1, 1, 4, n])) for n in lengths] for _ in range(2)]
    unrelated = [draw_lengths(random) for _ in range(3)]
    quick = [each for each in unrelated if math.prod(each) <= _QUICK]
    others = (
        _draw_program(theme, seed, each)
        for each in [*nearby[: 1 + (max(lengths) < _QUICK)], *quick]
    )
    return (first, *(each for each in others if str(each) == source))


def _draw_program(theme, seed, lengths):
    draft = Draft(Random(seed), lengths)
    has_equations = draft.chance(0.15)
    body = theme.draw_body(Statements(Scope(draft)))
    parameters = tuple(draft.parameters)
    return Program(draft.dimensions, draft.batch, draft.is_plain, parameters, body, has_equations)
