"""The choices of generics that a declaration is checked with."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from klc.lang.check.model import limits
from klc.lang.check.model.context import Context
from klc.lang.check.model.items import Callee
from klc.lang.check.walk import generics, headers
from klc.lang.elements import Elem, wide
from klc.lang.signature import ABSENT, PRESENT, GenericChoice
from klc.lang.syntax import ast

PROBES = 4, 32, 1, 2, 3
"""A `const` with no default takes each in turn. Only what is wrong with all of them is a fault."""

_USUAL = Elem.F32, Elem.I64, Elem.I32


def of_types(cx: Context, node: Callee, every_type: bool) -> list[dict[str, GenericChoice]]:
    """The choices of types to check a declaration with, the most usual first."""
    options: dict[str, Sequence[GenericChoice]] = {
        generic.name.name: _candidates(node, generic, generics.allowed(cx, generic))
        for generic in node.generics
        if isinstance(generic, ast.TypeParameter)
    }
    options |= {each.name.name: (PRESENT, ABSENT) for each in node.parameters if each.is_optional}
    usual = {name: elems[0] for name, elems in options.items()}
    if not every_type:
        return [usual]
    if math.prod(map(len, options.values())) <= limits.TYPE_CHOICES:
        return [
            dict(zip(options, each, strict=True)) for each in itertools.product(*options.values())
        ]
    return [usual, *(usual | {name: elem} for name, elems in options.items() for elem in elems[1:])]


def of_values(node: Callee) -> list[dict[str, int]]:
    """The choices to try for the `const` generics that have no default."""
    free = [
        g.name.name for g in node.generics if isinstance(g, ast.ConstParameter) and not g.default
    ]
    return [dict.fromkeys(free, probe) for probe in PROBES] if free else [{}]


def _candidates(node: Callee, generic: ast.TypeParameter, allowed: Sequence[Elem]) -> list[Elem]:
    """The types to try for a generic. In a function, one that no tensor decides is wide."""
    in_tensors = {
        generics.element_name(each, True) for each in headers.tensor_types(node.parameters)
    }
    if isinstance(node, ast.Function) and generic.name.name not in in_tensors:
        allowed = [elem for elem in allowed if elem is wide(elem) or wide(elem) not in allowed]
    return sorted(allowed, key=lambda elem: _USUAL.index(elem) if elem in _USUAL else len(_USUAL))
