"""Each operation declares its effect, and the analyses believe the declaration."""

from dataclasses import dataclass

import pytest

from klc.compiler.passes.dead_code import remove_dead_code
from klc.lang.analysis.effects import effects
from klc.lang.elements import Elem
from klc.lang.ir.ops import PURE, Access, Allocate, Atomic, Effect, Forall, Op, Print
from klc.lang.ir.poly import ONE
from klc.lang.ir.traverse import blocks
from klc.lang.ir.values import Buffer, Role, Value
from klc.lang.source import Source, Span

SPAN = Span(Source("test.kl", ""), 0, 0)
LOCAL = Buffer("local", Elem.I32, (), Role.LOCAL, SPAN)
RESULT = Buffer("result", Elem.I32, (), Role.RESULT, SPAN)


def declaring(declared):
    @dataclass(frozen=True, eq=False)
    class New(Op):
        buffer: Buffer

        effect = declared

    return New


def test_an_operation_that_declares_no_effect_is_an_error():
    with pytest.raises(TypeError, match="Silent does not declare"):

        class Silent(Op):
            pass


def test_a_new_write_is_seen_and_kept_unless_its_buffer_is_dead():
    fill = declaring(Effect(writes=True))
    block = Allocate(LOCAL), fill(LOCAL), fill(RESULT)
    assert effects(block).writes == {RESULT}
    assert remove_dead_code(block) == block[2:]


@pytest.mark.parametrize(
    ("declared", "is_kept"),
    [
        (PURE, False),
        (Effect(reads=True), False),
        (Effect(stops=True), True),
        (Effect(communicates=True), True),
    ],
)
def test_an_unused_operation_is_kept_for_its_effect(declared, is_kept):
    assert bool(remove_dead_code((declaring(declared)(RESULT),))) == is_kept


def test_an_atomic_load_writes_nothing_but_keeps_its_place():
    load = Atomic(Value(Elem.I32), "load", RESULT, (), (), Access(SPAN))
    assert not load.effect.writes and not effects((load,)).is_pure
    assert remove_dead_code((load,)) == (load,)


def test_a_kind_of_loop_inherits_its_effect_and_its_blocks():
    @dataclass(frozen=True, eq=False)
    class Special(Forall):
        pass

    body = (Print(("text",)),)
    loop = Special((Value(Elem.I64),), (ONE,), body, SPAN)
    assert blocks(loop) == (body,) and effects((loop,)).communicates
