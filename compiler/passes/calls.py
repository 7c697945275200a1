"""Takes calls out of the IR, once the passes that need to see them have run.

A `KernelCall` only describes code that is already there, and is dropped. A `Call` gives way to the
body of its function, in operators too. Afterwards the kernel has neither, but for the
exponentials that the scheduler must see to make one pass of a softmax between two products.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.passes.unroll import Unroller
from klc.lang.ir.ops import (
    Accumulate,
    AccumulateAt,
    Block,
    Call,
    Function,
    KernelCall,
    KernelIR,
    Load,
    Op,
    Opcode,
    Operator,
    Prefix,
    QualifiedName,
)
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains, find, walk
from klc.lang.ir.values import Value

_Combining = Accumulate | AccumulateAt | Prefix
_EXP = QualifiedName("math", "exp")


def drop_kernel_calls(kernel: KernelIR) -> KernelIR:
    return _Dropper().kernel(kernel) if contains(kernel.body, KernelCall) else kernel


class _Dropper(Rewriter):
    def visit(self, op: Op) -> None:
        if not isinstance(op, KernelCall):
            self.copy(op)


def inline_calls(kernel: KernelIR) -> KernelIR:
    has_products = any(op.factors for op in find(kernel.body, Accumulate))
    return _inlined(kernel, keeps_exponentials=has_products)


def inline_exponentials(kernel: KernelIR) -> KernelIR:
    return _inlined(kernel, keeps_exponentials=False)


def is_shifted_exponential(op: Call) -> bool:
    """Whether it is `exp(x - m)`."""
    difference = op.args[0].definition if op.function.name == _EXP else None
    return difference is not None and difference.opcode is Opcode.SUB


def _inlined(kernel: KernelIR, keeps_exponentials: bool) -> KernelIR:
    if not any(isinstance(op, Call) or _combines_by_calls(op) for op in walk(kernel.body)):
        return kernel
    return _Inliner(_Definitions(), keeps_exponentials).kernel(kernel)


def _combines_by_calls(op: Op) -> bool:
    return isinstance(op, _Combining) and contains(op.operator.body, Call)


class _Definitions:
    """Each function and operator without its calls and short loops, worked out once."""

    def __init__(self) -> None:
        self.function = cache(self._function)
        self.operator = cache(self._operator)

    def _function(self, function: Function) -> Function:
        body, (result,) = self._flattened(function.body, (function.result,))
        return replace(function, body=body, result=result)

    def _operator(self, operator: Operator) -> Operator:
        body, results = self._flattened(operator.body, operator.results)
        return replace(operator, body=body, results=results)

    def _flattened(
        self, body: Block, results: tuple[Value, ...]
    ) -> tuple[Block, tuple[Value, ...]]:
        for rewriter in Unroller(), _Inliner(self):
            results = rewriter.evaluate(body, results)
            body = tuple(rewriter.builder.ops)
        return remove_dead_code(body, results), results


class _Inliner(Rewriter):
    def __init__(self, definitions: _Definitions, keeps_exponentials: bool = False) -> None:
        super().__init__()
        self._definitions, self._keeps_exponentials = definitions, keeps_exponentials
        self._call: Call | None = None
        """The one whose function is being copied."""

    def visit(self, op: Op) -> None:
        if isinstance(op, Call) and self._keeps_exponentials and is_shifted_exponential(op):
            self.copy(op)
        elif isinstance(op, Call):
            function, self._call = self._definitions.function(op.function), op
            self.bind(function.parameters, self.mapped(op.args))
            self.replacements[op.result] = self.evaluate(function.body, function.result)
            self._call = None
        elif isinstance(op, Load) and self._call:
            # Whatever is said of this load must point at this call, not at the function's first.
            self.copy(replace(op, access=replace(op.access, span=self._call.span)))
        elif isinstance(op, _Combining) and _combines_by_calls(op):
            self.copy(replace(op, operator=self._definitions.operator(op.operator)))
        else:
            self.copy(op)
