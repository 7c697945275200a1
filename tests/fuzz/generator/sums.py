"""Draws a float sum that rounds, in one of the many ways that it can be written."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fuzz.elements import wide
from fuzz.tree.expressions import Extent, Formula, volume
from fuzz.tree.sums import PAIRWISE_DEPTH, RoundedSum

_LONGEST_SERIAL = 8200
"""Long enough for a plain running sum to drift, and short enough for the simulator."""
_LONGEST_COSTLY = 300
"""For a serial loop whose every step is a launch, or an update of a shared tensor."""


class Form(NamedTuple):
    template: str
    """Of the matrix of terms `{0}`, its extents `ROWS` and `COLUMNS`, and the result `{y}`."""
    shape: tuple[Extent, ...]
    function: Callable
    terms: int
    is_slow: bool = False
    depth: int = PAIRWISE_DEPTH


def draw_sum(statements):
    """Declares a matrix of terms, and sums it into a new result."""
    draft = statements.draft
    elem = draft.random.choice(["f32"] * 4 + ["f64", "f16", "bf16"])
    shape = draft.dimensions[:2]
    if statements.scope.affords(shape):
        shape = shape[:: draft.random.choice([1, -1, -1])]
        families = [
            _totals,
            _serial_totals,
            _serial_totals,
            _rows,
            _columns,
            _scaled,
            _scans_and_products,
        ]
    else:
        families = [_rows, _scaled, _scaled]
    choices = ([form for form in family(*shape) if not form.is_slow] for family in families)
    form = draft.random.choice(draft.random.choice([forms for forms in choices if forms]))
    [declared] = statements.declare("let", _terms(statements, elem, shape))
    draft.unread.discard(declared.name)

    template = form.template.replace("ROWS", str(shape[0])).replace("COLUMNS", str(shape[1]))
    template = template.replace("ELEM", wide(elem)).replace("SIMD", _simd(draft))
    target = draft.parameter("result", wide(elem), form.shape)
    terms = statements.scope.places[-1].variable
    return declared, RoundedSum(template, target, (terms,), form.function, form.terms, form.depth)


def _simd(draft):
    return f"simd {draft.random.choice([1, 2, 4, 16])} " if draft.chance(0.15) else ""


def _terms(statements, elem, shape):
    draft = statements.draft
    values = draft.parameter("in", elem, shape, "moderate")
    if draft.chance(0.6) or not statements.scope.affords(shape):
        return Formula(elem, shape, "{}", lambda each: each, (values,), True)
    if draft.chance(0.5):
        other = draft.parameter("in", elem, shape[draft.random.randrange(2) :], "moderate")
        return Formula(wide(elem), shape, "({} * {})", np.multiply, (values, other), True)
    operands = statements.operand("bool", shape, 1), values
    return Formula(elem, shape, "where({}, {}, 0)", lambda c, v: np.where(c, v, 0), operands, True)


def _nest(*lines):
    """Each line but the last opens a block."""
    *headers, innermost = lines
    return " ".join([*(f"{each}{{{{" for each in headers), innermost, *["}}"] * len(headers)])


_ROWS = "elementwise i in ROWS SIMD"
_COLUMNS = "elementwise j in COLUMNS SIMD"
_GROUPS = "parallel i in ROWS "
_STEPS = "for j in COLUMNS "
_UPDATE = "{y} += {0}[i, j]"


def _totals(rows, columns):
    form = partial(Form, shape=(), function=np.sum, terms=volume((rows, columns)))
    return [
        form("{y} = sum({0})"),
        form("{y} = mean({0})", function=lambda terms: terms.sum() / terms.size),
        form(_nest("elementwise (i, j) in (ROWS, COLUMNS) SIMD", _UPDATE)),
        form(_nest(_GROUPS, _COLUMNS, _UPDATE)),
        form(_nest(_GROUPS, "{y} += sum({0}[i])")),
    ]


def _serial_totals(rows, columns):
    """The updates of one total lie in a serial loop."""
    form = partial(Form, shape=(), function=np.sum, terms=volume((rows, columns)))
    inner = partial(form, is_slow=columns.size > _LONGEST_SERIAL)
    return [
        inner(_nest(_ROWS, "{y} += sum({0}[i])")),
        inner(_nest(_ROWS, _STEPS, _UPDATE)),
        inner(_nest(_GROUPS, _STEPS, _UPDATE)),
        inner(_nest(_ROWS, "var j = 0; while j < COLUMNS ", f"{_UPDATE}; j += 1")),
        # Here the order of the outer loop is the program's own.
        form(
            _nest(_STEPS, _ROWS, _UPDATE),
            is_slow=columns.size > _LONGEST_COSTLY,
            depth=PAIRWISE_DEPTH + columns.size,
        ),
    ]


def _rows(rows, columns):
    form = partial(Form, shape=(rows,), function=partial(np.sum, axis=1), terms=columns.size)
    updates = _nest(_COLUMNS, "total += {0}[i, j]")
    return [
        form("{y} = sum({0}, axis = 1)"),
        form(_nest(_GROUPS, "{y}[i] = sum({0}[i])")),
        form(_nest(_ROWS, "{y}[i] = sum({0}[i])"), is_slow=columns.size > _LONGEST_SERIAL),
        form(_nest(_GROUPS, f"var total = ELEM(0); {updates}; {{y}}[i] = total")),
    ]


def _columns(rows, columns):
    form = partial(Form, shape=(columns,), function=partial(np.sum, axis=0), terms=rows.size)
    return [
        form("{y} = sum({0}, axis = 0)"),
        form(_nest(_GROUPS, "{y} += {0}[i]")),
        form(_nest(_ROWS, "{y} += {0}[i]"), is_slow=columns.size > _LONGEST_COSTLY),
        form(_nest("parallel j in COLUMNS ", "{y}[j] = sum({0}[:, j])")),
    ]


def _scaled(rows, columns):
    """A wide result, whose alignment tempts the compiler to lay the sum out another way."""

    def scaled(terms):
        return terms * terms.sum(1, keepdims=True)

    form = partial(Form, shape=(rows, columns), function=scaled, terms=columns.size)
    return [
        form("{y} = {0} * sum({0}, axis = 1)[:, None]"),
        form(_nest(_GROUPS, "{y}[i] = {0}[i] * sum({0}[i])")),
    ]


def _scans_and_products(rows, columns):
    """Of these the manual promises only that they add in some order."""
    form = partial(Form, shape=(rows, columns), terms=columns.size, depth=columns.size)
    forward = partial(np.cumsum, axis=1)
    return [
        form("{y} = cumsum({0})", function=forward),
        form("{y} = cumsum({0}, reverse = true)", function=lambda t: forward(t[:, ::-1])[:, ::-1]),
        form(_nest(_GROUPS, "{y}[i] = cumsum({0}[i])"), function=forward),
        form(
            _nest(_GROUPS, "{y}[i] = {0}[i] @ {0}[i]"),
            shape=(rows,),
            function=lambda terms: (terms * terms).sum(1),
        ),
    ]
