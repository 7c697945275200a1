"""The instructions chosen for each opcode give its meaning, bit for bit, on every machine."""

import itertools
import math
from functools import partial

import numpy as np
import pytest
from backend.cases import COUNT, ELEMS, assert_same, expected, operands, operations
from backend.rig import CPUS, Rig, assemble, undefined_symbols

from klc.compiler.lane import Write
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


BODIES = [every_opcode, constant_operands, through_narrow_floats]


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("lanes", [1, 2, 16])
def test_results(machine, lanes, body):
    check(machine, lanes, body)


@pytest.mark.parametrize("arch", CPUS)
@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("lanes", [1, 16])
def test_objects_need_no_library(arch, lanes, body):
    rig, _ = over_everything(arch, lanes, body)
    assert not undefined_symbols(artefacts.object_code(rig.plan(), rig.target))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
@pytest.mark.parametrize("body", BODIES)
def test_ptx_assembles(arch, body):
    ptx = over_everything(arch, 2, body)[0].code()
    assert ".extern" not in ptx
    assemble(ptx, arch)
