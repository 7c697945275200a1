"""The LLVM IR of an export's public functions, with all the services that they need."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import and_

from klc.compiler.abi.assembler import NotNativeError
from klc.compiler.abi.contract import CallerRules, Contract
from klc.compiler.abi.structures import DL_CPU, DL_CUDA
from klc.compiler.abi.targets import Target
from klc.compiler.export import devices
from klc.compiler.export.arguments import llvm_type, receive_scalar, receive_tensor
from klc.compiler.export.function import (
    GENERAL_BATCH_RANK,
    CFunction,
    Compiled,
    ExportError,
    control_name,
)
from klc.compiler.export.refusals import refusal_writer
from klc.compiler.export.status import CStatus, StatusCode, failing, say, say_failure
from klc.compiler.native.binder import run_binder
from klc.compiler.native.processor import ieee_arithmetic
from klc.compiler.native.words import (
    NativeModule,
    NativeSymbol,
    Routine,
    Word,
    WordOperand,
    constant_bytes,
    define_function,
    give,
    stack,
    when,
)
from klc.lang.elements import Elem

C_RULES = CallerRules(
    narrow_floats_as=Elem.F32, batch_rank=GENERAL_BATCH_RANK, may_share_memory=False
)


@dataclass(frozen=True)
class _Public(NativeSymbol):
    """A C function that returns a `KLStatus`. `build(status, *parameters)` gives its code."""

    types: tuple[str, ...]
    build: Callable[..., WordOperand | None]

    def define(self, module: NativeModule, linkage: str) -> None:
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
    prefix: str,
    variants: Sequence[tuple[CFunction, Sequence[Compiled]]],
    host: Target,
    on_gpu: bool,
) -> str:
    sites = {s.key: s for _, each in variants for one in each for s in one.variant.sites}
    explain = Routine("kl.explain", 2, partial(say_failure, sites=sites.values()))
    cases: dict[str, list[tuple[CFunction, _Public]]] = {}
    for function, compiled in variants:
        case = function, _kernel(function, compiled, explain, on_gpu)
        cases.setdefault(function.name, []).append(case)
    publics = list(map(_by_presence, cases.values()))
    publics.append(_control(prefix, explain, on_gpu))
    module = NativeModule(host)
    module.publish(*publics)
    return str(module)


def _by_presence(cases: Sequence[tuple[CFunction, _Public]]) -> _Public:
    """One function that runs whichever case lacks just the tensors that are null."""

    def build(status: Word, *parameters: str) -> WordOperand | None:
        *others, (_, last) = cases
        for function, case in others:
            pairs = zip(function.arguments, parameters, strict=False)
            tests = (
                (Word(given) == 0) if each.name in function.absent else (Word(given) != 0)
                for each, given in pairs
                if each.optional
            )
            with when(reduce(and_, tests)):
                give(case.build(status, *parameters) or 0)
        return last.build(status, *parameters)

    return replace(cases[0][1], build=build)


def _kernel(
    function: CFunction, variants: Sequence[Compiled], explain: Routine, on_gpu: bool
) -> _Public:
    signature, device_type = function.signature, DL_CUDA if on_gpu else DL_CPU
    try:
        contract = Contract(signature, function.generics, C_RULES, on_gpu)
    except NotNativeError as lack:
        raise ExportError(f"{signature.name}: a C function cannot check {lack}") from None
    selectors = [
        contract.selector(
            compiled.variant.needs,
            [slot for slot, _ in compiled.variant.slots],
            compiled.request.batch_ranks,
            aliases={},
        )
        for compiled in variants
    ]

    def build(status: Word, *parameters: str) -> WordOperand:
        frame, tensors = stack(max(selector.frame_size for selector in selectors)), {}
        for argument, parameter in zip(function.arguments, parameters, strict=False):
            name, elem = argument.name, function.elem(argument)
            if argument.shape is None:
                frame[contract.places[name]] = receive_scalar(parameter, elem)
            elif name not in function.absent:
                tensors[name], record = Word(parameter), frame + 8 * contract.places[name]
                receive_tensor(status, record, tensors[name], name, elem, device_type)
        for program in (contract.parameters, contract.results):
            with ieee_arithmetic():
                outcome = run_binder(constant_bytes(program.code), frame)
            with failing(outcome):
                refusal_writer(signature, contract, program)(status, frame, outcome)

        call: Callable[..., WordOperand] = devices.call_on_cpu
        if on_gpu:
            ordinal = devices.common_gpu(status, tensors)
            call = partial(devices.call_on_gpu, ordinal=ordinal, stream=Word(parameters[-1]))
        for compiled, selector in zip(variants, selectors, strict=True):
            with when(run_binder(constant_bytes(selector.code), frame) == 0):
                give(call(status, compiled, frame + 8 * selector.slots, explain))
        say(status, "there is no code for arguments like these")
        return StatusCode.ARGUMENT_ERROR

    types = [
        llvm_type(function.elem(argument)) if argument.shape is None else "i64"
        for argument in function.arguments
    ]
    if on_gpu:
        types.append("i64")  # The stream.
    return _Public(function.name, tuple(types), build)


def _control(prefix: str, explain: Routine, on_gpu: bool) -> _Public:
    def set_threads(status: Word, count: str) -> None:
        devices.set_threads(status, receive_scalar(count, Elem.I32))

    def synchronize(status: Word, ordinal: str, stream: str) -> WordOperand:
        device = receive_scalar(ordinal, Elem.I32)
        return devices.synchronize(status, explain, device, Word(stream))

    if on_gpu:
        return _Public(control_name(prefix, on_gpu), ("i32", "i64"), synchronize)
    return _Public(control_name(prefix, on_gpu), ("i32",), set_threads)
