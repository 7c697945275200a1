"""The verifier, uniformity and dead code on IR that is written by hand."""

from dataclasses import replace

import pytest

from klc.compiler.lane.ops import Global, Location, Read, Write
from klc.compiler.passes.dead_code import remove_dead_code
from klc.lang.analysis.uniformity import varying
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Access, Compute, If, KernelIR, Opcode, Print, Store
from klc.lang.ir.poly import Poly
from klc.lang.ir.printer import show_block
from klc.lang.ir.values import TRUE, Buffer, Dimension, Role, Value, constant
from klc.lang.ir.verifier import InvalidIRError, verify
from klc.lang.source import Source, Span

SPAN = Span(Source("hand.kl", " "), 0, 1)
N = Dimension("N")
ZERO, ONE = (constant(Elem.I64, number) for number in (0, 1))
X = Buffer("x", Elem.I64, (Poly.of(N),), Role.INPUT, SPAN)
NEGATE = Compute(Value(Elem.I64), Opcode.NEG, (N,))


@pytest.mark.parametrize(
    ("body", "rule"),
    [
        ((If(TRUE, (NEGATE,)), Print((NEGATE.result,))), "not visible"),
        ((NEGATE, NEGATE), "defined twice"),
        ((replace(NEGATE, result=Value(Elem.F32)),), "types differ"),
        ((Store(X, (Poly.of(0),), ONE, Access(SPAN)),), "read-only"),
    ],
)
def test_the_verifier_names_the_broken_rule(body, rule):
    kernel = KernelIR("f", (N,), (X,), (), (NEGATE, Print((NEGATE.result,))), SPAN)
    verify(kernel)
    with pytest.raises(InvalidIRError, match=rule):
        verify(replace(kernel, body=body))


def test_a_cell_varies_only_if_lanes_can_part_after_its_declaration():
    builder, lane = Builder(), Value(Elem.I64)
    outer, steady = builder.declare(ZERO), builder.declare(ZERO)
    with builder.loop(Poly.of(lane)) as step:
        inner = builder.declare(ZERO)
        builder.set(inner, step)
        builder.set(outer, ONE)
    builder.set(steady, N)
    after = builder.get(outer)
    assert varying(tuple(builder.ops), [lane]) == {lane, outer, after}


def test_lane_ir_loses_only_its_unused_reads():
    place = Location(Global("x", N, read_only=False), ZERO, constant(Elem.I64, 4), 4)
    used, unused = (Read(Value(Elem.F32, lanes=8), place) for _ in range(2))
    write = Write(place, used.result, 8)
    block = remove_dead_code((unused, used, If(TRUE, (NEGATE,)), write))
    assert block == (used, write)
    assert show_block(block).startswith('%0: f32x8 = read(place=location(memory=global(name="x"')


def test_vectors_that_cancel_give_a_scalar():
    builder, lane = Builder(), Value(Elem.I64, lanes=8)
    moved = builder.compute(Opcode.ADD, builder.compute(Opcode.ADD, N, lane), N)
    assert builder.compute(Opcode.SUB, moved, lane).lanes == 1


def test_nested_quotients_stay_small():
    builder, value = Builder(), N
    for _ in range(100):
        parts = (builder.relate(Opcode.FLOORDIV, Poly.of(value), divisor) for divisor in (3, 5))
        value = builder.compute(Opcode.ADD, *parts)
    assert Poly.of(value).size < 100
