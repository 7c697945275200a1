"""A plan as text: its guards, the host's entry, and each launch."""

from __future__ import annotations

from klc.compiler.abi.variant import Site
from klc.compiler.lane import ops as lane
from klc.lang.formula import Formula
from klc.lang.ir.ops import Block, Op
from klc.lang.ir.printer import INDENT, Printer


def show_plan(plan: lane.Plan) -> str:
    printer = _LanePrinter()
    lines = [f"# needs {_formula(guard)}" for guard in plan.needs]
    lines += [f"# prefers {_formula(guard)}" for guard in plan.prefers]
    lines += printer.function(f"entry({printer.declared(plan.inputs)})", plan.body)
    for launch in plan.launches:
        header = f"launch {launch.symbol}({printer.declared(launch.captures + launch.tensor_maps)})"
        header += f" at {printer.text((launch.number, launch.worker))}"
        if plan.target.is_gpu:
            header += f" in {launch.cluster} x {launch.threads} threads"
        if launch.ordered:
            header += " ordered"
        lines += printer.function(header, launch.body)
    return "\n".join(lines)


def _formula(formula: Formula, is_nested: bool = False) -> str:
    if not isinstance(formula, tuple):
        return str(formula)
    text = f"{_formula(formula[1], True)} {formula[0]} {_formula(formula[2], True)}"
    return f"({text})" if is_nested else text


class _LanePrinter(Printer):
    def function(self, header: str, body: Block) -> list[str]:
        return [f"{header} {{", *self.lines(body, INDENT), "}"]

    def heading(self, op: Op) -> str:
        match op:
            case lane.Read():
                return f"read {self._access(op)}"
            case lane.Write():
                return f"write {self._access(op)} = {self.text(op.value)}"
            case lane.Run():
                return f"run {self.text(op.count)} x {op.launch.symbol}{self.text(op.args)}"
        return super().heading(op)

    def text(self, item: object) -> str:
        match item:
            case lane.Location():
                step = "" if item.stride.constant == 0 else f" step {self.text(item.stride)}"
                return (
                    f"{self.text(item.memory)}[{self.text(item.offset)}{step}] align {item.align}"
                )
            case lane.Global():
                return self.text(item.address)
            case lane.Shared() | lane.Private() | lane.Table():
                return self.named(item, f"{type(item).__name__.lower()}:", item.name)
            case Site():
                return self.text(item.message)
        return super().text(item)

    def _access(self, op: lane.Read | lane.Write) -> str:
        mask = f" where {self.text(op.mask)}" if op.mask else ""
        return self.text(op.place) + mask + (f" {op.cache}" if op.cache else "")
