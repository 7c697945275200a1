"""Control flow, moves across lanes and threads, atomics, failure and printing."""

import ctypes
import math

import numpy as np
import pytest
from backend.rig import SITE, Rig, assemble, bit_lengths, i64

from klc.compiler.lane import ops as lane
from klc.lang.elements import Elem
from klc.lang.ir.arithmetic import storage
from klc.lang.ir.ops import Opcode, Print
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import FALSE, TRUE, constant

WARP = constant(Elem.U32, -1)


def test_a_divergent_loop_gives_each_lane_its_own_count(machine):
    rig, area = bit_lengths(machine, np.arange(64, dtype=np.int32))
    rig.run(2)
    assert area.array.tolist() == [number.bit_length() for number in range(64)]


def test_a_loop_stops_at_its_count_or_when_told(machine):
    rig = Rig(machine)
    area, total, running = rig.area(np.zeros(8, np.int64)), rig.declare(i64(0)), rig.declare(TRUE)
    with rig.loop(rig.compute(Opcode.SUB, rig.number, i64(1)), running=running) as k:
        rig.set(total, rig.compute(Opcode.ADD, rig.get(total), k))
        rig.branch(rig.compute(Opcode.EQ, k, i64(3)), lambda: rig.set(running, FALSE))
    rig.write(area, rig.number, rig.get(total))
    rig.run(8)
    assert area.array.tolist() == [0, 0, 0, 1, 3, 6, 6, 6]


@pytest.mark.parametrize("lanes", [2, 32])
def test_permute_pick_and_vote(machine, lanes):
    rig, random, checks = Rig(machine), np.random.default_rng(1), []

    def keep(value, wanted):
        checks.append((rig.area(np.zeros_like(wanted, storage(value.elem))), wanted))
        rig.write(checks[-1][0], 0, value)

    for elem in Elem.BOOL, Elem.BF16, Elem.F32, Elem.F64:
        data = random.integers(0, 2 if elem is Elem.BOOL else 999, 3 * lanes).astype(storage(elem))
        area, choice = rig.area(data), random.integers(0, lanes, lanes, np.int32)
        parts = tuple(rig.read(area, elem, k, lanes) for k in range(3))
        for sources in parts[:1], parts[:2], parts, (parts[0], rig.read(area, elem, lanes)):
            pattern = random.integers(0, sum(source.lanes for source in sources), 4)
            keep(rig.make(lane.Permute, elem, sources, tuple(pattern), lanes=4), data[pattern])
        for count in 1, lanes:
            chosen = rig.read(rig.area(choice), Elem.I32, 0, count)
            keep(rig.make(lane.Pick, elem, parts[0], chosen, lanes=count), data[choice[:count]])
    for flags in np.arange(lanes) < np.array([[0], [1], [lanes]]):
        mask = rig.read(rig.area(flags), Elem.BOOL, 0, lanes)
        keep(rig.make(lane.Vote, Elem.BOOL, "any", mask), [flags.any()])
        keep(rig.make(lane.Vote, Elem.BOOL, "all", mask), [flags.all()])
        keep(rig.make(lane.Vote, Elem.U64, "bits", mask), [2 ** flags.sum() - 1])
    rig.run()
    for area, wanted in checks:
        np.testing.assert_array_equal(area.array, wanted)


def contended(machine, elem, count):
    """Each of `count` tasks updates the same few elements. Gives the rig and its areas."""
    rig = Rig(machine)
    cells = rig.area(np.array([0, 50, 0, 0, 0], elem.dtype))
    tickets, mine = rig.area(np.zeros(count, elem.dtype)), rig.cast(rig.number, elem)
    zero, one = constant(elem, 0), constant(elem, 1)

    def update(kind, at, *args):
        return rig.make(lane.Update, elem, kind, rig.place(cells, elem, at), args)

    rig.write(tickets, rig.number, update("add", 0, one))
    update("min", 1, rig.compute(Opcode.ADD, mine, one))
    update("max", 2, mine)
    update("swap", 3, one)
    won = rig.compute(Opcode.EQ, update("cas", 4, zero, rig.compute(Opcode.ADD, mine, one)), zero)
    winners = rig.area(np.zeros(count, bool))
    rig.write(winners, rig.number, won)
    return rig, cells, tickets, winners


@pytest.mark.parametrize("elem", [Elem.I32, Elem.U64, Elem.F32, Elem.F64], ids=str)
def test_atomics_lose_no_update(machine, elem):
    rig, cells, tickets, winners = contended(machine, elem, 5000)
    rig.run(5000)
    (winner,) = winners.array.nonzero()[0]
    assert cells.array.tolist() == [5000, 1, 4999, 1, winner + 1]
    assert sorted(tickets.array) == list(range(5000))


def test_float_atomics_order_zeros_and_keep_nan(machine):
    rig = Rig(machine)
    cells = rig.area(np.array([0.0, -0.0, 1.0, math.nan], np.float32))
    for at, (kind, number) in enumerate(
        [("min", -0.0), ("max", 0.0), ("max", math.nan), ("min", 1)]
    ):
        place = rig.place(cells, Elem.F32, at)
        rig.make(lane.Update, Elem.F32, kind, place, (constant(Elem.F32, number),))
    rig.run()
    assert str(cells.array.tolist()) == "[-0.0, 0.0, nan, nan]"


def test_fast_code_still_gives_infinities(machine):
    rig = Rig(machine)
    area = rig.area(np.float32([0, math.inf, 4, -1] * 2))
    with rig.fast_math():
        root = rig.compute(Opcode.SQRT, rig.read(area, Elem.F32, 0, 8))
        rig.write(area, 0, rig.compute(Opcode.DIV, constant(Elem.F32, 1), root))
    rig.run()
    np.testing.assert_allclose(area.array, [math.inf, 0, 0.5, math.nan] * 2, rtol=1e-6)


def test_a_failure_is_recorded_and_stops_its_worker(machine):
    if machine == "aarch64":
        pytest.skip("the emulated runner does not return the record")
    rig = Rig(machine)
    after = rig.area(np.zeros(9, bool))
    fail = lane.Fail(SITE, (rig.number, i64(-5)))
    rig.branch(rig.compute(Opcode.EQ, rig.number, i64(6)), lambda: rig.emit(fail))
    rig.emit(lane.Poll())
    rig.write(after, rig.number, TRUE)
    assert rig.run(9)[:3] == (SITE.key, 6, -5)
    assert not after.array[6]


def printing(machine):
    rig = Rig(machine)
    numbers = {Elem.I32: -7, Elem.U64: -1, Elem.F32: 0.1, Elem.F64: -1e100, Elem.BOOL: True}
    values = [constant(elem, number) for elem, number in numbers.items()]
    nan = rig.compute(Opcode.NEG, rig.read(rig.area(np.array([math.nan])), Elem.F64, 0))
    rig.emit(Print(('100%s "é\\n" ', *(part for value in values for part in (value, " ")), nan)))
    rig.emit(Print((*[i64(1)] * 40, "\n")))
    return rig


def test_printing_is_the_same_everywhere(machine, capfd):
    if machine == "aarch64":
        pytest.skip("the emulated runner uses standard output for memory")
    printing(machine).run()
    ctypes.CDLL(None).fflush(None)
    wanted = '100%s "é\\n" -7 18446744073709551615 0.100000001 -1e+100 true nan' + "1" * 40 + "\n"
    assert capfd.readouterr().out == wanted


def across_threads(machine):
    """Clusters of two blocks of two warps. Gives the rig, and (area, wanted) pairs."""
    rig, thread, checks = Rig(machine, threads=64, cluster=2, resident=2), np.arange(256), []
    me = rig.compute(Opcode.ADD, rig.compute(Opcode.MUL, rig.number, i64(64)), rig.worker)

    def keep(value, wanted):
        checks.append((rig.area(np.zeros(256, value.elem.dtype)), wanted))
        rig.write(checks[-1][0], me, value)

    def flipped(value, bits, modulus):
        return rig.compute(Opcode.MOD, rig.compute(Opcode.XOR, value, i64(bits)), i64(modulus))

    own = rig.cast(rig.compute(Opcode.AND, rig.worker, i64(31)), Elem.I32)
    butterfly = rig.compute(Opcode.XOR, own, constant(Elem.I32, 5))
    indexed = rig.cast(flipped(rig.worker, 5, 32), Elem.I32)
    for elem, partner in (Elem.U8, indexed), (Elem.F32, butterfly), (Elem.F64, indexed):
        keep(rig.make(lane.Shuffle, elem, rig.cast(me, elem), partner, WARP), thread ^ 5)
    half = rig.cast(rig.compute(Opcode.AND, rig.worker, i64(16)), Elem.U32)
    members = rig.compute(Opcode.SHL, constant(Elem.U32, 0xFFFF), half)
    is_even = rig.compute(Opcode.EQ, flipped(me, 0, 2), i64(0))
    keep(rig.make(lane.Ballot, Elem.U32, is_even, members), 0x5555 << (thread & 16))

    for scope, distance in ("warp", 3), ("block", 40):
        shared = lane.Shared(scope, 64 * 8)
        rig.write(shared, rig.worker, me)
        rig.emit(lane.Barrier(scope, members if scope == "warp" else None))
        keep(rig.read(shared, Elem.I64, flipped(rig.worker, distance, 64)), thread ^ distance)
    inbox, peer = lane.Shared("inbox", 64 * 8), rig.cast(flipped(rig.number, 1, 2), Elem.I32)
    rig.emit(lane.Send(rig.place(inbox, Elem.I64, rig.worker), me, peer))
    rig.emit(lane.Receive(inbox))
    rig.emit(lane.Barrier("cluster"))
    keep(rig.read(inbox, Elem.I64, rig.worker), thread ^ 64)
    return rig, checks


def test_threads_exchange_values(gpu):
    rig, checks = across_threads(gpu)
    rig.run(4)
    for area, wanted in checks:
        np.testing.assert_array_equal(area.array, wanted)


def test_an_ordered_launch_may_wait_for_earlier_workers(machine):
    rig = Rig(machine, ordered=True)
    chain = rig.area(np.r_[1, np.zeros(20, np.int64)])
    before, after = (rig.place(chain, Elem.I64, rig.index(Poly.of(rig.number) + k)) for k in (0, 1))
    seen = rig.declare(i64(0))

    def is_unset():
        rig.set(seen, rig.make(lane.Update, Elem.I64, "load", before, ()))
        return rig.compute(Opcode.EQ, rig.get(seen), i64(0))

    rig.repeat(is_unset, lambda: rig.emit(lane.Poll()))
    rig.make(
        lane.Update, Elem.I64, "store", after, (rig.compute(Opcode.MUL, rig.get(seen), i64(2)),)
    )
    rig.run(20)
    assert chain.array.tolist() == [2**k for k in range(21)]


def test_ptx_assembles():
    assemble(across_threads("sm_90")[0].code(), "sm_90")
    assemble(printing("sm_80").code(), "sm_80")
    for elem in Elem.I32, Elem.F32, Elem.F64:
        assemble(contended("sm_80", elem, 1)[0].code(), "sm_80")
