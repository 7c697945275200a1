"""Checks that a plan keeps the rules in `ops`, so that a faulty lowering is caught at once."""

from __future__ import annotations

from collections.abc import Iterable
from types import UnionType

from klc.compiler.lane import engine, matrices
from klc.compiler.lane import ops as lane
from klc.lang.elements import Elem
from klc.lang.ir import ops
from klc.lang.ir.ops import Op
from klc.lang.ir.traverse import definitions, find
from klc.lang.ir.values import Value
from klc.lang.ir.verifier import Verifier, check_types, require

_ANYWHERE = (
    ops.Compute | ops.Declare | ops.Get | ops.Set | ops.If | ops.For | ops.While
    | lane.Read | lane.Fail | lane.Poll
)  # fmt: skip
_ON_HOST = _ANYWHERE | lane.Run | lane.Reserve | lane.Release | lane.Fetch | engine.MapTensor
_IN_LAUNCH = _ANYWHERE | lane.Write | lane.Update | lane.Permute | lane.Pick | lane.Vote | ops.Print
_IN_TASK = _IN_LAUNCH | lane.Prefetch
_IN_THREAD = (
    _IN_LAUNCH
    | lane.Shuffle | lane.Ballot | lane.Barrier | lane.AwaitPeers | lane.Send | lane.Receive
    | matrices.CopyAsync | matrices.AwaitCopies | matrices.ReadMatrices | matrices.WarpProduct
    | matrices.StartProduct | matrices.AwaitProducts | matrices.FenceShared
    | engine.LoadBox | engine.StoreBox | engine.AwaitStores | engine.InitBarrier | engine.Arrive
    | engine.AwaitPhase | engine.TradeRegisters | engine.Baton | lane.Opaque
)  # fmt: skip


def verify_plan(plan: lane.Plan) -> None:
    _LaneVerifier(_ON_HOST, [*plan.inputs, plan.workers, plan.failure]).block(plan.body, None)
    for run in find(plan.body, lane.Run):
        launch = run.launch
        require(launch in plan.launches, "the plan does not list this launch", run)
        parameters = launch.captures + launch.tensor_maps
        types = [[value.elem for value in values] for values in (run.args, parameters)]
        require(types[0] == types[1], "the arguments are not the captures", run)
        given = [*parameters, launch.number, launch.worker]
        _LaneVerifier(_IN_THREAD if plan.target.is_gpu else _IN_TASK, given).block(launch.body, run)


class _LaneVerifier(Verifier):
    def __init__(self, allowed: UnionType, given: Iterable[Value]) -> None:
        super().__init__(given)
        self._allowed = allowed

    def check(self, op: Op, parent: Op | None) -> None:
        require(isinstance(op, self._allowed), "this worker cannot run it", op)
        check_types(op)
        is_even = all(value.lanes.bit_count() == 1 for value in definitions(op))
        require(is_even, "lanes are not a power of two", op)
        match op:
            case ops.Compute():
                _require_lanes(op.result.lanes, op.args, op)
            case ops.Declare(initial=value) | ops.Set(value=value):
                _require_lanes(op.cell.lanes, [value], op)
            case ops.If(condition=value) | ops.While(condition=value) | ops.For(count=value):
                _require_lanes(1, [value], op)
            case lane.Read():
                _check_access(op, op.result.lanes)
            case lane.Write():
                _check_access(op, op.lanes)
                _require_lanes(op.lanes, [op.value], op)
            case lane.Update():
                _require_lanes(1, [op.place.offset, *op.args], op)
            case lane.Permute():
                lanes = sum(source.lanes for source in op.sources)
                is_inside = all(0 <= each < lanes for each in op.pattern)
                require(is_inside and len(op.pattern) == op.result.lanes, "a wrong pattern", op)
            case lane.Shuffle() | lane.Send():
                _require_lanes(1, [op.value], op)


def _require_lanes(lanes: int, values: Iterable[Value], op: Op) -> None:
    require(all(value.lanes in (1, lanes) for value in values), "lanes differ", op)


def _check_access(op: lane.Read | lane.Write, lanes: int) -> None:
    place = op.place
    require(place.offset.elem is place.stride.elem is Elem.I64, "an offset is not an i64", op)
    require(op.mask is None or op.mask.elem is Elem.BOOL, "a mask is not a bool", op)
    _require_lanes(lanes, filter(None, [place.offset, op.mask]), op)
    _require_lanes(1, [place.stride], op)
    is_read_only = isinstance(place.memory, lane.Table) or place.is_read_only_global
    require(not (op.effect.writes and is_read_only), "a write to read-only memory", op)
