"""Turns `if c { x[i] = v }` into `x[i] = v if c else x[i]`, where each iteration owns `x[i]`.

Only AVX-512 has masked stores of narrow elements, or of a record's fields, and AMD's AVX2 makes
those of wide ones slowly. A GPU writes each at the price of a whole sector.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.passes.cost import cost
from klc.compiler.passes.selects import with_selects
from klc.compiler.passes.sink_stores import with_overwritten_last
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.loops import accesses_in, axis_facts, is_in_bounds, tiles_in
from klc.lang.analysis.dependence import keeps_to_itself
from klc.lang.analysis.places import is_plain_access
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Forall, If, Load, Store
from klc.lang.ir.traverse import contains, defined_in, find


def store_always(loop: Forall, context: Scheduling) -> Forall:
    branches = tuple(op for op in loop.body if isinstance(op, If) and not contains((op,), Forall))
    places = {(op.buffer, op.index): op for op in find(branches, Store)}
    always = {(type(op), op.buffer, op.index) for op in loop.body if isinstance(op, Load | Store)}

    policy, target = context.policy, context.target
    is_quick = not target.is_gpu and cost(branches) <= policy.quick_body
    # Such a branch becomes a select, which is not written back if no lane changes.
    is_select = [op.otherwise for op in branches] == [()] and cost(branches) <= policy.cheap_step

    def is_chosen(store: Store) -> bool:
        is_narrow = store.buffer.elem.size <= policy.narrow_store
        is_field = not context.geometry.is_adjacent(store, loop.indices[-1])
        is_read = (Load, store.buffer, store.index) in always
        is_cheap = is_read if is_field else is_quick and (is_read or is_select)
        pays = (is_narrow or is_cheap) and not target.has_mask_registers
        return context.choose("store_always", store.access.span, SWITCH, pays, regroups=False)

    builder = Builder()
    for place, store in places.items():
        if (Store, *place) not in always and _owns(loop, store) and is_chosen(store):
            builder.emit(replace(store, value=builder.load(*place, store.access)))
    if not builder.ops:
        return loop
    return replace(loop, body=with_selects(with_overwritten_last((*builder.ops, *loop.body))))


def _owns(loop: Forall, store: Store) -> bool:
    """Whether the element exists, and no other iteration touches it, whatever the conditions."""
    local = defined_in(loop.body)
    ops = tuple(op for op in accesses_in(loop.body) if op.buffer is store.buffer)
    return (
        store.buffer not in tiles_in(loop.body)
        and all(map(is_plain_access, ops))
        and all(local.isdisjoint(at.values()) for op in ops for at in op.index)
        and is_in_bounds(store, axis_facts(loop))
        and keeps_to_itself(replace(loop, body=ops), lambda state: state is store.buffer)
    )
