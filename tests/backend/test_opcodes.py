"""The instructions chosen for each opcode give its meaning, bit for bit, on every machine."""

import itertools
import math
from functools import partial

import numpy as np
import pytest
from backend.cases import COUNT, ELEMS, assert_same, expected, operands, operations
from backend.rig import Rig, assemble, undefined_symbols

from klc.compiler.lane.ops import Write
from klc.compiler.llvm import artefacts
from klc.lang.elements import Elem, int_range
from klc.lang.ir.arithmetic import encode, evaluate, storage
from klc.lang.ir.ops import Opcode
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import constant

THREADS = 128


def over_everything(machine, lanes, write_body):
    """A rig whose body runs for each run of `lanes` among `COUNT` elements, and its checks."""
    rig = Rig(machine, threads=THREADS)
    position = Poly.of(rig.number)
    if rig.target.is_gpu:
        position = position * THREADS + Poly.of(rig.worker)
    index, outputs = rig.index(position), []

    def read(elem):
        return [rig.read(rig.area(array, True), elem, index, lanes) for array in operands(elem)]

    def keep(value, wanted, what, inputs):
        area = rig.area(np.zeros(COUNT, storage(value.elem)))
        rig.emit(Write(rig.place(area, value.elem, index, lanes), value, lanes))
        outputs.append((area, wanted, value.elem, what, inputs))

    write_body(rig, read, keep)
    return rig, outputs


def check(machine, lanes, write_body):
    rig, outputs = over_everything(machine, lanes, write_body)
    assert rig.run(COUNT // lanes // (THREADS if rig.target.is_gpu else 1)) is None
    for area, wanted, *description in outputs:
        assert_same(area.array, wanted(), *description)


def every_opcode(rig, read, keep):
    for elem in ELEMS:
        args = read(elem)
        for opcode, arity, result in operations(elem):
            value = rig.compute(opcode, *args[:arity], elem=result)
            wanted = partial(expected, opcode, arity, elem, result)
            keep(value, wanted, f"{opcode} from {elem} to {result}", operands(elem)[:arity])


def constant_operands(rig, read, keep):
    """These get instructions of their own."""
    for elem in Elem.F32, Elem.F64, Elem.I32, Elem.U32, Elem.I64, Elem.U64:
        opcodes, numbers = (Opcode.MIN, Opcode.MAX), (0.0, -0.0, 1.5, -math.inf, math.nan)
        if elem.is_int:
            opcodes = Opcode.FLOORDIV, Opcode.MOD
            numbers = 0, -1, 7, 8, -3, int_range(elem)[0] or 1 << 8 * elem.size - 1
        value, array = read(elem)[0], operands(elem)[0]
        for opcode, number in itertools.product(opcodes, map(elem.constant, numbers)):
            wanted = partial(evaluate, opcode, [array, encode([number], elem)], elem, elem)
            found = rig.compute(opcode, value, constant(elem, number))
            keep(found, wanted, f"{opcode} of {elem} and {number}", [array])


def through_narrow_floats(rig, read, keep):
    """LLVM may do these in the narrow type, where it is apt to call a library."""
    for elem in Elem.F16, Elem.BF16:
        args = [rig.cast(value, Elem.F32) for value in read(elem)]
        arrays = [evaluate(Opcode.CAST, [array], elem, Elem.F32) for array in operands(elem)]
        for opcode, arity, result in operations(Elem.F32):
            if result is Elem.F32:
                wide = evaluate(opcode, arrays[:arity], result, result)
                wanted = partial(evaluate, Opcode.CAST, [wide], result, elem)
                found = rig.cast(rig.compute(opcode, *args[:arity]), elem)
                keep(found, wanted, f"{opcode} by way of {elem}", arrays[:arity])


def narrowing_and_widening(rig, read, keep):
    """These use instructions that have a fixed number of lanes."""
    cases = [(Opcode.MAX, 2, elem, elem) for elem in (Elem.F32, Elem.F64)]
    for narrow in Elem.F8E4M3, Elem.BF16:
        cases += [(Opcode.CAST, 1, narrow, Elem.F32), (Opcode.CAST, 1, Elem.F32, narrow)]
    for opcode, arity, source, result in cases:
        value = rig.compute(opcode, *read(source)[:arity], elem=result)
        wanted = partial(expected, opcode, arity, source, result)
        keep(value, wanted, f"{opcode} from {source} to {result}", operands(source)[:arity])


BODIES = [every_opcode, constant_operands, through_narrow_floats]


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("lanes", [1, 8])
def test_results(machine, lanes, body):
    if machine == "sim":
        pytest.skip("the simulator computes with the very functions that give the expected results")
    check(machine, 16 if (machine, lanes) == ("x86-64-v4", 8) else lanes, body)


@pytest.mark.parametrize("lanes", [2, 32])
def test_vectors_narrower_and_wider_than_a_register(machine, lanes):
    check(machine, lanes, narrowing_and_widening)


@pytest.mark.parametrize("body", BODIES)
def test_avx512_objects_need_no_library(body):
    rig, _ = over_everything("x86-64-v4", 16, body)
    assert not undefined_symbols(artefacts.object_code(rig.plan(), rig.target))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
@pytest.mark.parametrize("body", BODIES)
def test_ptx_assembles(arch, body):
    ptx = over_everything(arch, 2, body)[0].code()
    assert ".extern" not in ptx
    assemble(ptx, arch)
