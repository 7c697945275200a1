"""LLVM IR text in; an object, assembly or PTX out. The compiler's only door to LLVM.

Each function links the modules that it is given, which name no triple or data layout. Objects
are position-independent ELF.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from llvmlite import binding as llvm

from klc.compiler.abi.build import COMPILING
from klc.compiler.abi.targets import TARGETS, Target
from klc.lang.errors import InternalError

_TRIPLES = {
    "x86_64": "x86_64-unknown-linux-gnu",
    "aarch64": "aarch64-unknown-linux-gnu",
    "nvptx": "nvptx64-nvidia-cuda",
}

_FEATURES = {
    "x86-64-v3": "+fast-gather",
    "x86-64-v4": "-prefer-256-bit",
    "aarch64": "+neon",
    "sm_80": "+ptx74",  # The first version whose loads can fetch ahead.
    "sm_86": "+ptx74",
    "sm_90": "+ptx81",  # The first version with `st.async`.
    "sm_90a": "+ptx81",
}

HUGE_FUNCTION = 20_000
"""LLVM's optimiser is quadratic in a function's lines, so past this it runs only linear passes."""


def object_code(target: Target, *modules: str, optimise: bool = True) -> bytes:
    with _prepared(target, modules, optimise) as module:
        return bytes(_machine(target, _is_huge(modules)).emit_object(module))


def assembly(target: Target, *modules: str) -> str:
    """For a GPU, this is PTX."""
    with _prepared(target, modules, optimise=True) as module:
        return str(_machine(target, _is_huge(modules)).emit_assembly(module))


def optimised(target: Target, *modules: str) -> str:
    """The LLVM IR that instruction selection sees."""
    with _prepared(target, modules, optimise=True) as module:
        return str(module)


def _is_huge(texts: tuple[str, ...]) -> bool:
    functions = (function for text in texts for function in text.split("\ndefine "))
    return any(function.count("\n") > HUGE_FUNCTION for function in functions)


@cache
def _machine(target: Target, in_haste: bool = False) -> llvm.TargetMachine:
    if TARGETS.get(target.arch) != target:
        raise InternalError(f"LLVM was asked for the unknown architecture {target.arch!r}")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(_TRIPLES[target.family]).create_target_machine(
        cpu="generic" if target.family == "aarch64" else target.arch,
        features=_FEATURES.get(target.arch, ""),
        opt=0 if in_haste and not target.is_gpu else 2,
        reloc="pic",
        codemodel="small",
    )


@contextmanager
def _prepared(target: Target, texts: tuple[str, ...], optimise: bool) -> Iterator[llvm.ModuleRef]:
    """The linked module, after the best pipeline that leaves it valid.

    Code generation aborts the process on an invalid module, and the optimiser has made some.
    """
    pipelines = [_tidy] if _is_huge(texts) else [_optimise, _tidy]
    with COMPILING:
        for pipeline in pipelines if optimise else ():
            with _linked(target, texts) as module:
                pipeline(module, target)
                if _is_still_valid(module):
                    yield module
                    return
        with _linked(target, texts) as module:
            yield module


@contextmanager
def _linked(target: Target, texts: tuple[str, ...]) -> Iterator[llvm.ModuleRef]:
    # A context of its own, since a shared one keeps every constant that it has ever seen.
    with ExitStack() as owned:
        machine = _machine(target)
        context = owned.enter_context(llvm.create_context())
        layout = owned.enter_context(machine.target_data)
        header = f'target triple = "{machine.triple}"\ntarget datalayout = "{layout}"\n'
        try:
            module = owned.enter_context(llvm.parse_assembly(header + texts[0], context))
            for text in texts[1:]:
                module.link_in(llvm.parse_assembly(header + text, context))
            module.verify()
        except RuntimeError as error:
            raise InternalError(f"LLVM refused the generated code: {error}") from None
        yield module


def _is_still_valid(module: llvm.ModuleRef) -> bool:
    try:
        module.verify()
    except RuntimeError as error:
        complaint = str(error).partition("\n")[0]
        warnings.warn(
            f"LLVM's optimiser made invalid code ({complaint}), so klc optimises less. "
            "The results are the same, but the kernel may be slower.",
            RuntimeWarning,
            stacklevel=1,
        )
        return False
    return True


def _optimise(module: llvm.ModuleRef, target: Target) -> None:
    """The scheduler has chosen every vector, and on a CPU every unrolling too."""
    with llvm.create_pipeline_tuning_options(speed_level=2) as tuning:
        tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_interleaving = False
        tuning.loop_unrolling = target.is_gpu
        with (
            llvm.create_pass_builder(_machine(target), tuning) as builder,
            builder.getModulePassManager() as passes,
        ):
            passes.run(module, builder)


def _tidy(module: llvm.ModuleRef, target: Target) -> None:
    with (
        llvm.create_pipeline_tuning_options(speed_level=0) as tuning,
        llvm.create_pass_builder(_machine(target), tuning) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.add_aggressive_dce_pass()
        passes.run(module, builder)
