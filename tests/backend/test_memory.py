"""Reads and writes of every shape touch exactly the lanes that are on."""

import ctypes
import itertools
import mmap

import numpy as np
import pytest
from backend.rig import Rig, assemble, executable, i64, undefined_symbols

from klc.compiler.lane import ops as lane
from klc.compiler.llvm import artefacts
from klc.lang.elements import Elem
from klc.lang.ir.arithmetic import storage
from klc.lang.ir.ops import Opcode
from klc.lang.ir.values import constant
from klc.runtime.host import archs_within, host_arch

SIZES = [Elem.U8, Elem.BF16, Elem.F32, Elem.I64]
STRIDES = [1, -1, 2, 3, 7, "variable", "scattered"]
MASKS = [None, "scalar", "vector"]
TASKS = 4


def lane_masks(lanes):
    """For each task: none, all, the first half, and a ragged choice."""
    each = np.arange(lanes)
    return np.array([each < 0, each >= 0, each < lanes / 2, each % 3 == 1])


def copies(machine, elem, lanes, cache=None):
    """Each task reads and writes in every way. Gives the rig, and (area, wanted) pairs."""
    rig, random = Rig(machine), np.random.default_rng(0)
    row = 8 * lanes
    data = random.integers(1, 100, (TASKS, row)).astype(storage(elem))
    source, masks = rig.area(data, read_only=True), lane_masks(lanes)
    scattered = random.permutation(row)[:lanes]
    row_start = rig.compute(Opcode.MUL, rig.number, i64(row * elem.size))
    variable = rig.read(rig.area(np.array([5 * elem.size])), Elem.I64, 0)
    offsets = rig.read(rig.area(scattered * elem.size), Elem.I64, 0, lanes)
    mask_area, checks = rig.area(masks), []

    for stride, masking in itertools.product(STRIDES, MASKS):
        first, step, align = row_start, variable, elem.size
        positions = 5 * np.arange(lanes)
        if stride == "scattered":
            first, step, positions = rig.compute(Opcode.ADD, row_start, offsets), i64(0), scattered
        elif stride != "variable":
            positions = stride * np.arange(lanes) + (lanes - 1) * (stride < 0)
            first = rig.compute(Opcode.ADD, row_start, i64(positions[0] * elem.size))
            step = i64(stride * elem.size)
            align = min(lanes * elem.size, 16) if abs(stride) == 1 else elem.size
        mask, is_on = None, np.ones_like(masks)
        if masking == "vector":
            mask, is_on = rig.read(mask_area, Elem.BOOL, rig.number, lanes), masks
        elif masking == "scalar":
            mask = rig.compute(Opcode.LT, rig.number, i64(2))
            is_on[2:] = False

        gathered, spread = rig.area(np.ones_like(masks, data.dtype)), rig.area(np.zeros_like(data))
        place = lane.Location(source.memory, first, step, align)
        rig.write(gathered, rig.number, rig.make(lane.Read, elem, place, mask, cache, lanes=lanes))
        whole = rig.make(lane.Read, elem, place, lanes=lanes)
        rig.emit(
            lane.Write(lane.Location(spread.memory, first, step, align), whole, lanes, mask, cache)
        )
        written = np.zeros_like(data)
        written[:, positions] = data[:, positions] * is_on
        checks += [(gathered, written[:, positions]), (spread, written)]
    return rig, checks


@pytest.mark.parametrize(
    ("elem", "lanes", "cache"),
    [
        (Elem.U8, 32, None),
        (Elem.BF16, 8, "streaming"),
        (Elem.F32, 1, "keep"),
        (Elem.F32, 16, "global"),
        (Elem.I64, 2, None),
    ],
    ids=str,
)
def test_strides_and_masks(machine, elem, lanes, cache):
    rig, checks = copies(machine, elem, lanes, cache)
    rig.run(TASKS)
    for area, wanted in checks:
        np.testing.assert_array_equal(area.array, wanted)


@pytest.mark.parametrize("elem", SIZES, ids=str)
def test_avx512_objects_need_no_library(elem):
    rig, _ = copies("x86-64-v4", elem, 16)
    assert not undefined_symbols(artefacts.object_code(rig.plan(), rig.target))


@pytest.mark.parametrize("cache", [None, "streaming", "keep", "global"])
def test_ptx_assembles(cache):
    assemble(copies("sm_80", Elem.BF16, 8, cache)[0].code(), "sm_80")


@pytest.mark.parametrize("align", [1, 2, 4, 8])
def test_an_access_needs_only_the_alignment_that_it_states(machine, align):
    rig, data = Rig(machine), np.arange(80, dtype=np.uint8)
    source, copy = rig.area(data, read_only=True), rig.area(np.zeros_like(data))
    place = lane.Location(source.memory, i64(align), i64(4), align)
    value = rig.make(lane.Read, Elem.I32, place, lanes=16)
    rig.emit(lane.Write(lane.Location(copy.memory, i64(align), i64(4), align), value, 16))
    rig.run()
    np.testing.assert_array_equal(copy.array, data * ((data >= align) & (data < align + 64)))


def test_any_byte_reads_as_true_and_is_stored_as_one(machine):
    rig = Rig(machine)
    area = rig.area(np.array([0, 1, 2, 128], np.uint8))
    rig.write(area, 0, rig.read(area, Elem.BOOL, 0, 4))
    rig.run()
    assert area.array.tolist() == [0, 1, 1, 1]


def test_tables_private_memory_and_a_stride_of_zero(machine):
    rig = Rig(machine)
    which, result = rig.area(np.array([2])), rig.area(np.zeros(8, np.float32))
    table, private = lane.Table("t", Elem.F32, (1.5, 2.5, 3.5)), lane.Private("p", 1 << 14)
    index = rig.read(which, Elem.I64, 0)
    with rig.loop(1 << 9) as k:
        rig.emit(lane.Write(rig.place(private, Elem.F32, k, 8), constant(Elem.F32, 0), 8))
    one = lane.Location(table, rig.compute(Opcode.MUL, index, i64(4)), i64(0), 4)
    rig.write(private, index, rig.make(lane.Read, Elem.F32, one, lanes=4))
    rig.write(result, 0, rig.read(private, Elem.F32, 1, 8))
    rig.run()
    assert result.array.tolist() == [3.5] * 4 + [0] * 4


@pytest.mark.parametrize("arch", archs_within(host_arch()))
@pytest.mark.parametrize("elem", SIZES, ids=str)
def test_nothing_past_the_last_lane_is_touched(arch, elem):
    pages = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    guard = np.frombuffer(pages, np.uint8).ctypes.data + mmap.PAGESIZE
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), mmap.PAGESIZE, 0) == 0
    pages[: mmap.PAGESIZE] = b"\1" * mmap.PAGESIZE

    rig = Rig(arch)
    end = rig.area(np.empty(0)).memory
    ramp = rig.make(lane.Permute, Elem.I64, tuple(map(i64, range(16))), tuple(range(16)), lanes=16)
    three = rig.compute(Opcode.LT, ramp, rig.compute(Opcode.ADD, rig.number, i64(3)))
    for stride, (count, mask) in itertools.product((1, 2, 3, 9), [(3, three), (16, None)]):
        start = -((count - 1) * stride + 1) * elem.size
        place = lane.Location(end, i64(start), i64(stride * elem.size), elem.size)
        wide = rig.cast(rig.make(lane.Read, elem, place, mask, lanes=16), Elem.F32)
        rig.emit(lane.Write(place, rig.cast(rig.compute(Opcode.NEG, wide), elem), 16, mask))
    assert executable(rig.plan()).run({"arena": guard}) is None
    assert pages[: mmap.PAGESIZE].count(1) < mmap.PAGESIZE
