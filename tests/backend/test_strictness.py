"""The simulator refuses each thing that a GPU leaves undefined, and accepts its near miss."""

from dataclasses import replace

import numpy as np
import pytest
from backend.rig import SITE, Rig, i64

from klc.compiler.lane import ops as lane
from klc.compiler.sim import simulate
from klc.lang.elements import Elem
from klc.lang.errors import InternalError
from klc.lang.ir.ops import If, Opcode
from klc.lang.ir.values import TRUE, Value, constant

WARP = constant(Elem.U32, -1)


@pytest.fixture
def rig():
    return Rig("sim", threads=64)


def refuses(rig, reason, blocks=1):
    with pytest.raises(InternalError, match=reason):
        rig.run(blocks)


@pytest.mark.parametrize("space", ["shared", "global"])
@pytest.mark.parametrize("order", ["write read", "read write", "write write", "update read"])
@pytest.mark.parametrize(
    ("barrier", "distance", "is_safe"),
    [
        (None, 0, True),
        (None, 1, False),
        ("warp", 1, True),
        ("warp", 32, False),
        ("block", 32, True),
    ],
)
def test_accesses_by_two_threads_need_a_barrier(rig, space, order, barrier, distance, is_safe):
    memory = lane.Shared("tile", 512) if space == "shared" else rig.area(np.zeros(64, np.int64))

    def access(kind, index):
        if kind == "read":
            rig.read(memory, Elem.I64, index)
        elif kind == "write":
            rig.write(memory, index, index)
        else:
            rig.make(lane.Update, Elem.I64, "add", rig.place(memory, Elem.I64, index), (index,))

    first, second = order.split()
    access(first, rig.worker)
    if barrier:
        rig.emit(lane.Barrier(barrier, WARP))
    access(second, rig.compute(Opcode.XOR, rig.worker, i64(distance)))
    if is_safe:
        assert rig.run() is None
    else:
        refuses(rig, f"the {first} by thread .* from the {second} by")


@pytest.mark.parametrize("writer", [0, 30, 63])
def test_a_write_races_with_any_other_reader(rig, writer):
    shared = lane.Shared("total", 8)
    rig.read(shared, Elem.I64, 0)
    rig.branch(
        rig.compute(Opcode.EQ, rig.worker, i64(writer)), lambda: rig.write(shared, 0, i64(1))
    )
    refuses(rig, "races")


def test_one_write_can_race_with_itself(rig):
    rig.write(lane.Shared("total", 8), 0, rig.worker)
    refuses(rig, "races")


def test_a_race_may_be_intended(rig):
    place = replace(rig.place(lane.Shared("total", 8), Elem.I64, 0), unordered=True)
    rig.emit(lane.Write(place, rig.worker, 1))
    assert rig.run() is None


def test_no_barrier_orders_two_blocks(rig):
    rig.emit(lane.Barrier("block"))
    rig.write(rig.area(np.zeros(64, np.int64)), rig.worker, rig.number)
    refuses(rig, "block 1 .* block 0", blocks=2)


@pytest.mark.parametrize(
    "space", [lane.Shared("s", 504), lane.Private("p", 504), lane.Table("t", Elem.I64, (0,) * 63)]
)
def test_bounds(rig, space):
    rig.read(space, Elem.I64, rig.worker)
    refuses(rig, "spans bytes 0 to 512, outside 0 to 504")


def test_alignment(rig):
    place = lane.Location(rig.area(np.zeros(8, np.int32)).memory, i64(8), i64(4), 16)
    rig.make(lane.Read, Elem.I32, place, lanes=4)
    refuses(rig, "not aligned to 16")


def test_read_only_memory(rig):
    rig.write(rig.area(np.zeros(64, np.int64), read_only=True), rig.worker, rig.worker)
    refuses(rig, "read-only")


@pytest.mark.parametrize(
    "op",
    [
        lane.Barrier("block"),
        lane.Barrier("warp", WARP),
        lane.Ballot(Value(Elem.U32), TRUE, WARP),
        lane.Shuffle(Value(Elem.BOOL), TRUE, constant(Elem.I32, 0), WARP),
    ],
)
def test_every_member_must_arrive(rig, op):
    rig.branch(rig.compute(Opcode.LT, rig.worker, i64(40)), lambda: rig.emit(op))
    rig.write(rig.area(np.zeros(64, np.int64)), rig.worker, rig.worker)
    refuses(rig, "does not reach")


def test_a_shuffle_does_not_wait_for_threads_that_have_ended(rig):
    area, op = (
        rig.area(np.zeros(64, np.int64)),
        lane.Shuffle(Value(Elem.I64), rig.worker, constant(Elem.I32, 3), WARP),
    )

    def shuffle():
        rig.emit(op)
        rig.write(area, rig.worker, op.result)

    rig.branch(rig.compute(Opcode.LT, rig.worker, i64(40)), shuffle)
    rig.run(1)
    assert list(area.array) == [3] * 32 + [35] * 8 + [0] * 24


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ("send send receive", "repeats another"),
        ("receive send", "never sent"),
        ("send read receive", "before it has received"),
        ("send", "still being sent"),
        ("fail send receive", "may be waiting"),
    ],
)
def test_mail_is_sent_once_and_received_before_it_is_read(steps, reason):
    rig, inbox = Rig("sim", cluster=2), lane.Shared("inbox", 8)
    place = rig.place(inbox, Elem.I64, 0)
    peer = rig.cast(rig.compute(Opcode.XOR, rig.number, i64(1)), Elem.I32)
    ops = {
        "send": lane.Send(place, rig.number, peer),
        "receive": lane.Receive(inbox),
        "read": lane.Read(Value(Elem.I64), place),
        "fail": If(rig.compute(Opcode.EQ, rig.number, i64(0)), (lane.Fail(SITE, ()),), ()),
    }
    rig.ops.extend(ops[step] for step in steps.split())
    refuses(rig, reason, blocks=2)


@pytest.mark.parametrize("space", [lane.Shared("s", 4), lane.Private("p", 4)])
def test_unset_memory_is_poison(rig, space):
    seen = rig.area(np.zeros(64, np.float32))
    rig.write(seen, rig.worker, rig.read(space, Elem.F32, 0))
    rig.run()
    assert np.isnan(seen.array).all()


@pytest.mark.parametrize(("size", "is_released"), [(504, False), (512, True)])
def test_scratch_has_bounds_and_an_end(rig, size, is_released):
    rig.write(rig.area(np.empty(0)), rig.worker, rig.worker)
    plan = rig.plan()
    (arena,) = plan.inputs
    host = (lane.Reserve(arena, i64(size)), *[lane.Release()] * is_released, *plan.body)
    with pytest.raises(InternalError, match="outside"):
        simulate(replace(plan, inputs={}, body=host), {})


def test_no_block_is_sent_to_before_it_has_begun(monkeypatch):
    monkeypatch.setattr("klc.compiler.lane.passes.await_peers_late", lambda body: body)
    rig = Rig("sim", cluster=2)
    inbox = lane.Shared("inbox", 8)
    rig.emit(lane.Send(rig.place(inbox, Elem.I64, 0), rig.number, constant(Elem.I32, 0)))
    refuses(rig, "before it has awaited its peers", blocks=2)
