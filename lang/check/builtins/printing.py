"""`print`."""

from __future__ import annotations

from klc.lang.check.model.builtin import Invocation, builtin
from klc.lang.check.model.context import Context
from klc.lang.check.model.items import Item, Record, ScalarOperand, Tensor
from klc.lang.check.model.wording import described
from klc.lang.check.operands import conversions, views
from klc.lang.check.walk import expressions
from klc.lang.elements import Elem
from klc.lang.ir.ops import Index, Opcode, Print
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import Value
from klc.lang.syntax import ast


@builtin("...", print="Writes text, scalars, tensors and tuples on one line, with spaces between.")
def _print(cx: Context, call: Invocation) -> Item:
    nodes = list(call.arguments.values())
    line = _PrintedLine(cx)
    for place, (item, node) in enumerate(zip(expressions.values(cx, nodes), nodes, strict=True)):
        line.add(" " if place else "", node)
        line.add(item, node)
    line.add("\n", call.node)
    line.flush()
    return None


class _PrintedLine:
    """Gathers parts into as few operations as it can, since only one operation prints whole."""

    def __init__(self, cx: Context) -> None:
        self._cx = cx
        self._parts: list[str | Value] = []

    def add(self, item: Item, at: ast.Node) -> None:
        if isinstance(item, str | Elem):
            self._parts += [str(item)] if item else []
        elif isinstance(item, ScalarOperand):
            self._parts.append(conversions.widened(self._cx, item, at))
        elif isinstance(item, Tensor):
            self._add_axes(item, (), at)
        elif isinstance(item, tuple):
            self.add(f"{item.struct.name.name}(" if isinstance(item, Record) else "(", at)
            for place, part in enumerate(item):
                self.add(", " if place else "", at)
                self.add(f"{item.names[place]} = " if isinstance(item, Record) else "", at)
                self.add(part, at)
            self.add(")", at)
        else:
            raise self._cx.error("type-mismatch", f"{described(item)} cannot be printed", at)

    def flush(self) -> None:
        if self._parts:
            self._cx.builder.emit(Print(tuple(self._parts)))
        self._parts = []

    def _add_axes(self, tensor: Tensor, index: Index, at: ast.Node) -> None:
        builder = self._cx.builder
        if len(index) == len(tensor.shape):
            self.add(views.read(self._cx, tensor, index, at), at)
            return
        self.add("[", at)
        self.flush()
        with builder.loop(tensor.shape[len(index)], "k", span=self._cx.site(at), clobbers=()) as k:
            builder.branch(
                builder.relate(Opcode.LT, 0, Poly.of(k)), lambda: builder.emit(Print((", ",)))
            )
            self._add_axes(tensor, (*index, Poly.of(k)), at)
            self.flush()
        self.add("]", at)
