"""Reductions, scans and plane operations in NumPy. Each works along the last axis."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fuzz.elements import BINARY, extremes, held
from fuzz.tree.operators import USER_OPERATORS

PLANE = 32


class Monoid(NamedTuple):
    """An exactly associative operator on tuples of arrays, so any bracketing is right."""

    combine: Callable
    identity: tuple

    def scan(self, parts, reverse=False, exclusive=False):
        """By doubling the distance, which needs few NumPy calls at any length."""
        length = parts[0].shape[-1]
        if exclusive:
            parts = self._moved(parts, 1, reverse)
        for distance in (1 << k for k in range(max(length - 1, 0).bit_length())):
            moved = self._moved(parts, distance, reverse)
            parts = self.combine(parts, moved) if reverse else self.combine(moved, parts)
        return parts

    def reduce(self, parts):
        while parts[0].shape[-1] != 1:
            parts = (
                self._padded(parts, 0, 2 - parts[0].shape[-1] % 2) if _is_ragged(parts) else parts
            )
            parts = self.combine([p[..., ::2] for p in parts], [p[..., 1::2] for p in parts])
        return [part[..., 0] for part in parts]

    def _moved(self, parts, distance, reverse):
        if reverse:
            return [part[..., distance:] for part in self._padded(parts, 0, distance)]
        return [part[..., :-distance] for part in self._padded(parts, distance, 0)]

    def _padded(self, parts, before, after):
        def filler(part, value, count):
            return np.full((*part.shape[:-1], count), value, part.dtype)

        return [
            np.concatenate([filler(part, value, before), part, filler(part, value, after)], -1)
            for part, value in zip(parts, self.identity, strict=True)
        ]


def _is_ragged(parts):
    length = parts[0].shape[-1]
    return length == 0 or length % 2


def monoid(name, elem):
    if name in USER_OPERATORS:
        return Monoid(USER_OPERATORS[name].combine, USER_OPERATORS[name].identity)
    if name in ("min", "max"):
        identity = extremes(elem)[name == "min"]
    else:
        identity = ~held(elem).type(0) if name == "&" else int(name == "*")
    return Monoid(lambda a, b: (BINARY[name](a[0], b[0]),), (identity,))


def position(find, values):
    """`argmax` or `argmin`."""
    return find(values, -1) if values.shape[-1] else np.full(values.shape[:-1], -1)


def by_plane(operation, *operands):
    """Lanes past the end are absent, so the last plane is simply shorter."""
    length = operands[0].shape[-1]
    whole = length - length % PLANE
    rows = operands[0].shape[:-1]
    planes = [operand[..., :whole].reshape(*rows, whole // PLANE, PLANE) for operand in operands]
    parts = [np.broadcast_to(operation(*planes), planes[0].shape).reshape(*rows, whole)]
    if whole < length:
        rest = [operand[..., whole:] for operand in operands]
        parts.append(np.broadcast_to(operation(*rest), rest[0].shape))
    return np.concatenate(parts, -1)


def lane_numbers(values):
    return np.arange(values.shape[-1])


def shuffled(values, source, absent=None):
    is_present = (source >= 0) & (source < values.shape[-1])
    source = np.where(is_present, source, lane_numbers(values) if absent is None else absent)
    return np.take_along_axis(values, np.broadcast_to(source, values.shape), -1)


def ballot(votes):
    return (votes << lane_numbers(votes)).sum(-1, keepdims=True).astype(np.uint32)
