"""The binder by itself, on far more signatures and layouts than there is time to compile."""

import ctypes
import random
from collections import Counter

import numpy as np
import pytest
from native.signatures import RandomSignature

from klc.compiler.abi.assembler import Assembler, FrameWord, real_bits
from klc.compiler.abi.binder import BinderOp, Sharing, TensorRecord
from klc.compiler.abi.contract import Contract
from klc.compiler.abi.targets import TARGETS
from klc.compiler.llvm import toolchain
from klc.compiler.native.binder import run_binder
from klc.compiler.native.tensors import describe_tensor
from klc.compiler.native.words import NativeModule
from klc.lang.elements import Elem
from klc.lang.formula import OPERATORS, evaluate
from klc.lang.signature import concrete
from klc.runtime.arrays.view import ArrayView
from klc.runtime.call.shapes import solve
from klc.runtime.call.slots import flatten
from klc.runtime.code.unit import unit_from_text
from klc.runtime.entry.dispatch import PYTHON_RULES
from klc.runtime.errors import Misfit
from klc.runtime.host import host_arch
from klc.runtime.native.loader import Image

RECORD_WORDS = ctypes.sizeof(TensorRecord) // 8


class Frame:
    def __init__(self):
        target = TARGETS[host_arch()]
        module = NativeModule(target)
        module.publish(run_binder, describe_tensor)
        self._image = Image(toolchain.object_code(target, str(module), optimise=False))
        self.words = np.zeros(4096, np.int64)

    def _call(self, routine, *arguments):
        kind = ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + len(arguments)))
        return kind(self._image.symbols[routine.name])(*arguments)

    def describe(self, place, view):
        shape, strides = np.array(view.shape, np.int64), np.array(view.strides, np.int64)
        axes = len(shape), shape.ctypes.data, strides.ctypes.data
        record = self.words[place:].ctypes.data
        assert not self._call(describe_tensor, record, view.address, view.elem.size, *axes, 1)

    def run(self, code):
        program = np.frombuffer(code, np.int64).copy()
        return self._call(run_binder, program.ctypes.data, self.words.ctypes.data)


@pytest.fixture(scope="module")
def frame():
    return Frame()


def random_view(chance, address, elem, shape):
    """Its elements are distinct, in any order of axes, with gaps and reversals."""
    strides, step = [0] * len(shape), elem.size
    axes = list(reversed(range(len(shape))))
    if chance.random() < 0.3:
        chance.shuffle(axes)
    for axis in axes:
        step *= chance.choice([1, 1, 1, 1, 2])
        strides[axis] = step * chance.choice([1, 1, 1, 1, -1])
        step *= max(shape[axis], 1)
    return ArrayView(address, elem, tuple(shape), tuple(strides))


@pytest.mark.parametrize("gives_constant", [True, False])
def test_it_accepts_what_python_does_and_finds_the_same_slots(frame, gives_constant):
    chance, tally = random.Random(gives_constant), Counter()
    drawn = {f"g{number}": RandomSignature.draw(chance) for number in range(60)}
    unit = unit_from_text("".join(each.source(name) for name, each in drawn.items()))
    given = {"K": 2} if gives_constant else {}
    for name, signature in unit.signatures.items():
        contract = Contract(signature, given, PYTHON_RULES, on_gpu=False)
        for _ in range(25):
            shapes, numbers = drawn[name].draw_call(chance)
            case, views = (signature.text, shapes, numbers), {}

            def describe(tensor, shape, views=views, places=contract.places):
                address, elem = (1 + len(views)) << 40, concrete(tensor.elem, {})
                views[tensor.name] = random_view(chance, address, elem, shape)
                frame.describe(places[tensor.name], views[tensor.name])

            frame.words[:] = chance.getrandbits(63)
            for tensor, shape in shapes.items():
                describe(signature.tensors[tensor], shape)
            frame.words[contract.places["k"]] = numbers["k"]
            frame.words[contract.places["s"]] = real_bits(numbers["s"])
            known = {"k": numbers["k"], "s": Elem.F16.constant(numbers["s"]), **given}
            try:
                extents = solve(signature, shapes, known)
            except Misfit:
                assert frame.run(contract.parameters.code), case
                assert not given or None in drawn[name].outcomes(shapes, numbers), case
                tally["refused"] += 1
                continue

            seen = [
                extents.values[each]
                for each in (*drawn[name].dimensions, "B")
                if each in extents.values
            ]
            outcomes = drawn[name].outcomes(shapes, numbers | {"K": extents.values["K"]})
            assert (seen, extents.shape_of(signature.results[1])) in outcomes, case
            assert not frame.run(contract.parameters.code), case
            for result in signature.results:
                describe(result, extents.shape_of(result))
            assert not frame.run(contract.results.code), case

            slots, ranks = flatten(signature, extents, views)
            slots |= {"K": extents.values["K"], "s": int(np.float16(known["s"]).view(np.uint16))}
            selector = contract.selector([], list(slots), ranks, {})
            assert not frame.run(selector.code), case
            assert dict(zip(slots, frame.words[selector.slots :], strict=False)) == slots, case
            tally["accepted"] += 1
    assert min(tally["accepted"], tally["refused"]) > 300


def test_a_formula_has_its_exact_value_or_is_said_to_overflow(frame):
    chance, tally = random.Random(0), Counter()
    edges = [0, 1, -1, 2, 3, -7, 8, 2**31, 2**62, 2**63 - 1, -(2**63)]

    def draw(depth):
        if not depth:
            return chance.choice(["a", "b", chance.choice(edges[:8])])
        return chance.choice(list(OPERATORS)), draw(depth - 1), draw(chance.randrange(depth))

    def fits(formula, values):
        parts = formula[1:] if isinstance(formula, tuple) else ()
        return -(2**63) <= evaluate(formula, values) < 2**63 and all(fits(p, values) for p in parts)

    for _ in range(3000):
        formula, values = draw(2), {"a": chance.choice(edges), "b": chance.choice(edges)}
        frame.words[1:3] = values["a"], values["b"]
        valued, checked = (Assembler(3, {"a": FrameWord(1), "b": FrameWord(2)}) for _ in range(2))
        result = valued.emit(BinderOp.COPY, valued.evaluate(formula))
        checked.check(formula)
        if outcome := frame.run(valued.program()):
            assert outcome < 0 and not fits(formula, values), (formula, values)
        else:
            assert frame.words[result.index] == evaluate(formula, values), (formula, values)
            assert (frame.run(checked.program()) == 0) == bool(evaluate(formula, values)), formula
        tally[outcome < 0] += 1
    assert tally[True] > 50


def test_conditions_on_floats_are_pythons(frame):
    numbers = [0.0, -0.0, 1e-310, 0.5, -2.0, 3.0, np.inf, np.nan]
    for operator in ("+", "-", "*", "min", "max"):
        for test in ("<", "<=", "==", "!="):
            formula = test, (operator, "x", "n"), "y"
            assembler = Assembler(
                4, {"x": FrameWord(1, True), "y": FrameWord(2, True), "n": FrameWord(3)}
            )
            assembler.check(formula)
            for x, y, n in ((x, y, n) for x in numbers for y in numbers for n in (0, 3)):
                frame.words[1:4] = real_bits(x), real_bits(y), n
                holds = evaluate(formula, {"x": x, "y": y, "n": n})
                assert (frame.run(assembler.program()) == 0) == holds, (formula, x, y, n)


def test_its_tests_of_overlap_are_sound_and_know_the_usual_views(frame):
    chance, tally = random.Random(0), Counter()
    assembler = Assembler(1 + 2 * RECORD_WORDS, {})
    sharing = assembler.emit(BinderOp.SHARING, 1, 1 + RECORD_WORDS).index
    is_distinct = assembler.emit(BinderOp.IS_DISTINCT, 1).index

    def compare(first, second):
        frame.describe(1, first)
        frame.describe(1 + RECORD_WORDS, second)
        assert not frame.run(assembler.program())
        return Sharing(frame.words[sharing])

    def draw():
        shape = [chance.choice([0, 1, 2, 2, 2, 3, 3]) for _ in range(chance.randint(0, 3))]
        strides = [chance.choice([0, 1, 2, 2, 3, 4, -2, -8, 8, 8, 16, 16]) for _ in shape]
        elem = chance.choice([Elem.U8, Elem.U16])
        return ArrayView(100 + chance.randint(0, 8), elem, tuple(shape), tuple(strides))

    def touched(view):
        starts = [view.address + np.dot(index, view.strides) for index in np.ndindex(view.shape)]
        return [int(start) + byte for start in starts for byte in range(view.elem.size)]

    for _ in range(4000):
        first, second = draw(), draw()
        found, own = compare(first, second), touched(first)
        if found in (Sharing.APART, Sharing.INTERLEAVED):
            assert set(own).isdisjoint(touched(second)), (first, second)
        if found is Sharing.SAME_VIEW and first.elem is second.elem:
            assert first.identity == second.identity
        assert not frame.words[is_distinct] or len(set(own)) == len(own), first
        tally[found] += 1
    assert min(tally[each] for each in Sharing) > 0 and tally[Sharing.INTERLEAVED] > 100

    def view(array):
        return ArrayView(array.ctypes.data, Elem.F32, array.shape, array.strides)

    x = np.zeros((4, 6, 8), np.float32)
    for first, second in [
        (x[..., ::2], x[..., 1::2]),
        (x[..., :3], x[..., 3:]),
        (x[:, 4:], x[::-1, :4]),
        (x[..., 0].T, x[..., 1]),
    ]:
        assert compare(view(first), view(second)) is Sharing.INTERLEAVED
        assert frame.words[is_distinct]
