"""Turns `if c { x[i] = v }` into `x[i] = v if c else x[i]`, where each iteration owns `x[i]`.

A GPU has no masked vector store, and writes a narrow element at the price of a whole sector.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.loops import accesses_in, axis_facts, is_in_bounds
from klc.lang.analysis.dependence import keeps_to_itself
from klc.lang.ir.ops import Compute, Forall, If, Load, Op, Store
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import defined_in


def store_always(loop: Forall, context: Scheduling) -> Forall:
    def is_chosen(op: Op) -> bool:
        store = _lone_store(op)
        if not (store and _owns(loop, store)):
            return False
        pays = store.buffer.elem.size <= context.policy.narrow_store
        return context.choose("store_always", store.access.span, SWITCH, pays, regroups=False)

    chosen = [op for op in loop.body if context.target.is_gpu and is_chosen(op)]
    if not chosen:
        return loop
    copier = Rewriter()
    builder = copier.builder
    for op in loop.body:
        if op in chosen and isinstance(op, If) and (store := _lone_store(op)):
            copier.inline(op.then[:-1])
            index = copier.mapped(store.index)
            old = builder.load(store.buffer, index, store.access)
            value = builder.select(*copier.mapped((op.condition, store.value)), old)
            builder.emit(replace(store, index=index, value=value))
        else:
            copier.visit(op)
    return replace(loop, body=tuple(builder.ops))


def _lone_store(op: Op) -> Store | None:
    match op:
        case If(then=(*before, Store() as store), otherwise=()) if not store.access.unordered:
            return store if all(isinstance(each, Compute) for each in before) else None
    return None


def _owns(loop: Forall, store: Store) -> bool:
    """Whether the element exists, and no other iteration touches it, whatever the condition."""
    local, facts = defined_in(loop.body), axis_facts(loop)
    others = [op for op in accesses_in(loop.body) if op.buffer is store.buffer]
    if (
        any(op.index != store.index or not isinstance(op, Load | Store) for op in others)
        or any(not local.isdisjoint(at.values()) for at in store.index)
        or not is_in_bounds(store, facts)
    ):
        return False
    return keeps_to_itself(replace(loop, body=(store,)), lambda state: state is store.buffer)
