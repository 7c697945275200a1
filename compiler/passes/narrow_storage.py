"""Stores a temporary in a narrower type, if every use rounds it to that type first.

It then takes less memory, and a product can copy it to the tensor cores as it is.
"""

from __future__ import annotations

from dataclasses import replace

from klc.lang.elements import Elem, wide
from klc.lang.ir.ops import Allocate, Compute, Forall, KernelIR, Load, Op, Opcode, Store
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import Users, find, users_in
from klc.lang.ir.values import Buffer


def narrow_temporaries(kernel: KernelIR) -> KernelIR:
    tiles = {op for loop in find(kernel.body, Forall) for op in find(loop.body, Allocate)}
    temporaries = [op.buffer for op in find(kernel.body, Allocate) if op not in tiles]
    users = users_in(kernel.body) if temporaries else {}
    narrowed = {each: elem for each in temporaries if (elem := _rounded_to(each, users))}
    return _Narrower(narrowed).kernel(kernel) if narrowed else kernel


def _rounded_to(buffer: Buffer, users: Users) -> Elem | None:
    if not all(isinstance(op, Allocate | Load | Store) for op in users[buffer]):
        return None
    elems = {
        use.result.elem if isinstance(use, Compute) and use.opcode is Opcode.CAST else buffer.elem
        for op in users[buffer]
        if isinstance(op, Load)
        for use in users[op.result]
    }
    match [*elems]:
        case [elem] if elem.is_float and elem is not buffer.elem and wide(elem) is buffer.elem:
            return elem
    return None


class _Narrower(Rewriter):
    def __init__(self, narrowed: dict[Buffer, Elem]) -> None:
        super().__init__()
        self._narrowed = narrowed

    def visit(self, op: Op) -> None:
        builder, mapped = self.builder, self.mapped
        match op:
            case Allocate(buffer=buffer) if buffer in self._narrowed:
                narrow = replace(buffer, elem=self._narrowed[buffer], shape=mapped(buffer.shape))
                self.replacements[buffer] = narrow
                builder.emit(Allocate(narrow))
            case Store(buffer=buffer) if buffer in self._narrowed:
                value = builder.cast(mapped(op.value), self._narrowed[buffer])
                builder.emit(Store(mapped(buffer), mapped(op.index), value, mapped(op.access)))
            case _:
                # The casts that follow a load now find it in their own type, and fold away.
                self.copy(op)
