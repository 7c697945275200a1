"""Floats that are `f32` only by default, and what happens when one meets an `f64`.

A `const` has been computed in `f64` too, and gives those digits. Any other such value has lost
them, and gets a warning. An expression is `f32` by default if nothing that it names is *firm*: a
float type narrower than `f64`, or a value that the program gave such a type.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

from klc.lang.check.model.context import Context
from klc.lang.check.model.items import (
    ElemKind,
    Item,
    Scalar,
    ScalarOperand,
    Tensor,
    Variable,
    leaves,
    map_leaves,
    shaped_like,
)
from klc.lang.check.model.wording import source_text
from klc.lang.diagnostics import Diagnostic, Label
from klc.lang.elements import Elem, real
from klc.lang.ir.values import Buffer, Value
from klc.lang.syntax import ast

_Typed = TypeVar("_Typed", Scalar, Tensor)

DOUBLED: dict[ElemKind, Elem] = {Elem.F32: Elem.F64, Elem.C64: Elem.C128}
"""Each type that a value can take by default, and what it would take beside an `f64`."""


def note_use(cx: Context, item: Item) -> None:
    """Counts the item that a name stands for, if it is firm."""
    cx.firm_uses += any(map(_is_firm, leaves(item)))


def marked(item: Item, is_defaulted: bool) -> Item:
    """`item`, with each `f32` in it said to have that type by default, or not to."""

    def mark(leaf: Item) -> Item:
        if not isinstance(leaf, Scalar | Tensor) or leaf.is_defaulted == is_defaulted:
            return leaf
        return replace(leaf, is_defaulted=is_defaulted) if leaf.kind in DOUBLED else leaf

    return map_leaves(mark, item)


def made_firm(operand: _Typed) -> _Typed:
    """For a value whose type the program has now written."""
    is_firm = not operand.is_defaulted and operand.digits is None
    return operand if is_firm else replace(operand, is_defaulted=False, digits=None)


def could_gain_digits(item: Item) -> bool:
    return any(isinstance(leaf, Scalar | Tensor) and leaf.kind in DOUBLED for leaf in leaves(item))


def with_digits(constant: Item, doubled: Item) -> Item:
    """A constant that also holds what it came to when floats were `f64` by default."""

    def paired(leaf: Item, other: Item) -> Item:
        match leaf, other:
            case Scalar(), Scalar() if other.kind is DOUBLED.get(leaf.kind):
                return replace(leaf, is_defaulted=True, digits=other.value)
            case Tensor(), Tensor(origin=Buffer() as table) if (
                other.kind is DOUBLED.get(leaf.kind) and other.shape == leaf.shape
            ):
                return replace(leaf, is_defaulted=True, digits=table)
        return leaf

    ours, theirs = list(leaves(constant)), list(leaves(doubled))
    return (
        shaped_like(constant, map(paired, ours, theirs)) if len(ours) == len(theirs) else constant
    )


def in_full(item: Item) -> Item:
    """A constant as it is when floats are `f64` by default."""

    def full(leaf: Item) -> Item:
        match leaf:
            case Scalar(digits=Value() as value):
                return Scalar(value, leaf.is_static)
            case Tensor(digits=Buffer() as table):
                return Tensor(leaf.name, table.shape, table.elem, table)
        return leaf

    return map_leaves(full, item)


def full_operands(*operands: ScalarOperand) -> list[ScalarOperand] | None:
    """The operands with all their digits, if some have more and none is just an `f32`."""
    full = [
        Scalar(each.digits, each.is_static) if isinstance(each, Scalar) and each.digits else each
        for each in operands
    ]
    gains = any(new is not old for new, old in zip(full, operands, strict=True))
    return full if gains and not any(_is_narrow(each.kind) for each in full) else None


def widest(cx: Context, scalar: Scalar, target: Elem, at: ast.Node) -> Value:
    """The value to convert to `target`. Warns if it lacks digits that `target` would hold."""
    if target not in DOUBLED.values():
        return scalar.value
    number = scalar.value.constant
    is_round = isinstance(number, float) and Elem.BF16.constant(number) == number
    if scalar.is_defaulted and scalar.digits is None and not is_round:
        message = f"a value that is `{scalar.kind}` only by default becomes `{target}` here"
        label = Label(at.span, "it has about 7 digits, not 16")
        hint = (
            f"where `{source_text(at)}` gets its float from integers and literals, cast one of "
            "them with `f64(...)`; or say that `f32` is meant, with `f32(...)`"
        )
        cx.warnings.append(Diagnostic("lost-precision", message, (label,), hint, "warning"))
    return scalar.digits or scalar.value


def _is_narrow(kind: ElemKind) -> bool:
    return isinstance(kind, Elem) and real(kind).is_float and real(kind) is not Elem.F64


def _is_firm(item: Item) -> bool:
    if isinstance(item, Scalar | Tensor | Variable):
        elem = item.kind if isinstance(item, Scalar) else item.elem
        return _is_narrow(elem) and not item.is_defaulted
    return isinstance(item, Elem) and _is_narrow(item)
