"""The LLVM IR of an export's public functions, with all the services that they need."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from klc.compiler.abi.structures import DL_CPU, DL_CUDA
from klc.compiler.abi.targets import Target
from klc.compiler.export import devices, scalars
from klc.compiler.export.binding import Binding
from klc.compiler.export.function import Compiled, Function, control_name
from klc.compiler.export.status import Code, CStatus, say, say_failure
from klc.compiler.native.words import (
    Module,
    Operand,
    Routine,
    Symbol,
    Word,
    define_function,
    give,
)
from klc.lang.elements import Elem


@dataclass(frozen=True)
class _Public(Symbol):
    """A C function that returns a `KLStatus`. `build(status, *parameters)` gives its code."""

    types: tuple[str, ...]
    build: Callable[..., Operand | None]

    def define(self, module: Module, linkage: str) -> None:
        names = [f"%p{index}" for index in range(len(self.types))]
        listed = "".join(f", {kind} {name}" for kind, name in zip(self.types, names, strict=True))
        checked, words = f'@"kl.checked.{self.name}"', ctypes.sizeof(CStatus) // 4
        header = f"internal i64 {checked}(i64 %status{listed}) nounwind"
        define_function(module, header, lambda: self.build(Word("%status"), *names))
        module.add(f"""
define void @"{self.name}"(ptr sret([{words} x i32]) %out{listed}) nounwind {{
  store i64 0, ptr %out, align 4  ; the code, and an empty message
  %status = ptrtoint ptr %out to i64
  %wide = call i64 {checked}(i64 %status{listed})
  %code = trunc i64 %wide to i32
  store i32 %code, ptr %out
  ret void
}}""")


def glue(
    prefix: str, variants: Sequence[tuple[Function, Sequence[Compiled]]], host: Target, on_gpu: bool
) -> str:
    sites = {s.key: s for _, each in variants for one in each for s in one.variant.sites}
    explain = Routine("kl.explain", 2, partial(say_failure, sites=sites.values()))
    publics = [_kernel(function, compiled, explain, on_gpu) for function, compiled in variants]
    publics.append(_control(prefix, explain, on_gpu))
    module = Module(host)
    module.publish(*publics)
    return str(module)


def _kernel(
    function: Function, variants: Sequence[Compiled], explain: Routine, on_gpu: bool
) -> _Public:
    def build(status: Word, *names: str) -> Operand:
        pointers, numbers = {}, {}
        for argument, name in zip(function.arguments, names, strict=False):
            if argument.shape is None:
                numbers[argument.name] = scalars.receive(name, function.elem(argument))
            else:
                pointers[argument.name] = Word(name)
        binding = Binding(function, status, pointers, numbers, DL_CUDA if on_gpu else DL_CPU)
        call: Callable[..., Operand] = devices.call_on_cpu
        if on_gpu:
            ordinal = devices.common_gpu(status, list(binding.tensors.values()))
            call = partial(devices.call_on_gpu, ordinal=ordinal, stream=Word(names[-1]))
        for compiled in variants:
            with binding.served_by(compiled) as slots:
                give(call(status, compiled, slots, explain))
        say(status, "there is no code for arguments like these")
        return Code.ARGUMENT_ERROR

    types = [
        scalars.llvm_type(function.elem(argument)) if argument.shape is None else "i64"
        for argument in function.arguments
    ]
    return _Public(function.name, (*types, *["i64"] * on_gpu), build)


def _control(prefix: str, explain: Routine, on_gpu: bool) -> _Public:
    def set_threads(status: Word, count: str) -> None:
        devices.set_threads(status, scalars.receive(count, Elem.I32).bits)

    def synchronize(status: Word, ordinal: str, stream: str) -> Operand:
        device = scalars.receive(ordinal, Elem.I32).bits
        return devices.synchronize(status, explain, device, Word(stream))

    if on_gpu:
        return _Public(control_name(prefix, on_gpu), ("i32", "i64"), synchronize)
    return _Public(control_name(prefix, on_gpu), ("i32",), set_threads)
