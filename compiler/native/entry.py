"""The fast entry: a CPython function that makes calls by the scripts of `klc.compiler.abi.script`.

It refuses nothing itself. A call that every script declines goes to Python's general path.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from klc.compiler.abi.binder import GREATEST_WORD
from klc.compiler.abi.entry import FAILURE_FIELDS, FailureField, Status
from klc.compiler.abi.script import CallForm, CodeCandidate, DispatchTable, ScriptAction, ScriptStep
from klc.compiler.abi.structures import DL_CUDA, EntryHook, ExecutableRecord, Interrupt, words
from klc.compiler.native import cpython, libc
from klc.compiler.native.binder import run_binder
from klc.compiler.native.objects import (
    INTERPRETER,
    call_function,
    exchange_api,
    new_array,
    new_numpy,
    new_tuple,
    read_layout,
    read_number,
    read_numpy,
    read_torch,
)
from klc.compiler.native.processor import ieee_arithmetic
from klc.compiler.native.words import (
    StructView,
    Word,
    WordOperand,
    WordVariable,
    atomic_load,
    choose,
    each,
    give,
    give_if,
    loop,
    routine,
    rows,
    stack,
    switch,
    when,
)

RAISED, DECLINED = 0, 1
"""What a script may give in place of an object."""


class ScriptRun(ctypes.Structure):
    """One try of a script. It has `count` objects so far, and `failure` is a failure record."""

    _fields_ = [
        *words("objects", "count", "frame", "candidates", "gpu_failure"),
        *words("chosen", "has_launched", "status", "failure"),
        *words("own_failure", count=FAILURE_FIELDS),
    ]


@routine
def fast_entry(kernel: Word, arguments: Word, count_and_flag: Word, keywords: Word) -> WordOperand:
    """The vectorcall function of a kernel's `EntryHook`."""
    hook = StructView(EntryHook, kernel + INTERPRETER().hook_offset)
    positional = count_and_flag & GREATEST_WORD
    named, next_form = WordVariable(0), WordVariable(hook.first_form)
    with when(keywords):
        named.set(cpython.length(keywords))
    with when(INTERPRETER().open_traces[0] == 0), loop() as leave_if:
        leave_if(next_form == 0)
        form = StructView(CallForm, next_form)
        with when((form.positional == positional) & (form.keywords == named)):
            with ieee_arithmetic():
                outcome = try_form(form.address, arguments, keywords)
            give_if(outcome != DECLINED, outcome)
        next_form.set(form.next)
    return cpython.vectorcall(hook.general, arguments, count_and_flag, keywords)


@routine
def try_form(address: Word, arguments: Word, keywords: Word) -> WordOperand:
    form = StructView(CallForm, address)
    run = StructView(ScriptRun, stack(ctypes.sizeof(ScriptRun) // 8))
    passed = 1 + form.positional + form.keywords
    borrowed = passed + form.keywords
    run.objects = objects = stack(borrowed + form.steps[0])
    objects[0] = INTERPRETER().none
    with each(passed, start=1) as index:
        objects[index] = arguments[index - 1]
    with each(form.keywords) as index:
        objects[passed + index] = cpython.tuple_item(keywords, index)
    # Another thread may add code meanwhile, which would need a larger frame.
    dispatch = StructView(DispatchTable, form.dispatch)
    run.frame, run.candidates = stack(dispatch.frame_size), dispatch.candidates
    run.count, run.gpu_failure, run.has_launched = borrowed, dispatch.gpu_failure, False

    outcome = conclude(run.address, take_steps(run.address, form.steps), form.result)
    with each(run.count, start=borrowed) as index:
        cpython.decref(objects[index])
    return outcome


@routine
def take_steps(address: Word, steps: Word) -> WordOperand:
    """Gives whether all succeeded."""
    run = StructView(ScriptRun, address)
    objects, frame = run.objects, run.frame

    def keep(made: Word) -> Word:
        objects[run.count] = made
        run.count += made != 0
        return made

    def read_torch_stream() -> Word:
        return exchange_api().current_stream(DL_CUDA, step.detail, place).as_int() == 0

    with rows(steps, ScriptStep) as (_, step):
        thing, place = objects[step.source], frame + 8 * step.place
        give_if((step.type != 0) & (step.type != cpython.type_of(thing)), False)
        actions: dict[int, Callable[[], WordOperand]] = {
            ScriptAction.CALL: lambda: keep(call_function(step.address, objects)),
            ScriptAction.NEW_TUPLE: lambda: keep(new_tuple(step.detail, objects)),
            ScriptAction.REQUIRE_EQUAL: lambda: cpython.equal(thing, step.detail),
            ScriptAction.REQUIRE_FALSE: lambda: cpython.is_true(thing).as_int() == 0,
            ScriptAction.READ_INTEGER: lambda: read_number(step, cpython.int_value(thing), place),
            ScriptAction.READ_REAL: lambda: read_number(step, cpython.float_bits(thing), place),
            ScriptAction.READ_NUMPY: lambda: read_numpy(step, thing, place),
            ScriptAction.READ_TORCH: lambda: read_torch(step.address, thing, place),
            ScriptAction.READ_LAYOUT: lambda: read_layout(thing, step.size, place),
            ScriptAction.READ_TORCH_STREAM: read_torch_stream,
            ScriptAction.BIND: lambda: run_binder(step.detail, frame) == 0,
            ScriptAction.NEW_NUMPY: lambda: keep(new_numpy(step.address, frame)),
            ScriptAction.NEW_ARRAY: lambda: keep(new_array(step.address, frame)),
            ScriptAction.SELECT: lambda: select_code(address),
            ScriptAction.LAUNCH: lambda: launch_code(address, place[0]),
        }
        give_if(switch(step.action, actions) == 0, False)
    return True


@routine
def select_code(address: Word) -> WordOperand:
    run = StructView(ScriptRun, address)
    with when(run.gpu_failure):
        # The general path reports what an earlier call left.
        give_if(atomic_load(run.gpu_failure + 8 * FailureField.CLAIMED), False)
    with rows(run.candidates, CodeCandidate) as (_, candidate):
        is_passed_over = WordVariable(False)
        with each(candidate.rivals[0]) as index, when(is_passed_over == 0):
            is_passed_over.set(run_binder(candidate.rivals[1 + index], run.frame) == 0)
        with when(is_passed_over == 0):
            run.chosen = candidate.address
            give_if(run_binder(candidate.selector, run.frame) == 0, True)
    return False


@routine
def launch_code(address: Word, stream: Word) -> WordOperand:
    """Since any kernel may loop, the GIL is always released."""
    run, interrupt = StructView(ScriptRun, address), StructView(Interrupt, INTERPRETER().interrupt)
    is_interruptible = libc.pthread_self() == interrupt.main_thread
    run.failure = choose(is_interruptible, interrupt.failure, run.own_failure)
    chosen, thread = StructView(CodeCandidate, run.chosen), cpython.release_gil()
    slots = run.frame + 8 * chosen.slots
    executable = StructView(ExecutableRecord, chosen.executable)
    run.status = executable.run(executable.address, slots, run.failure, stream, 0)
    cpython.acquire_gil(thread)
    run.has_launched = True
    return True


@routine
def conclude(address: Word, has_succeeded: Word, result: Word) -> WordOperand:
    """Gives a new reference to the result, `RAISED` or `DECLINED`."""
    run, python = StructView(ScriptRun, address), INTERPRETER()
    with when(has_succeeded == 0):
        # The general path will meet the same fault, and can word it. Ctrl-C must get out.
        is_fault = cpython.error_matches(python.exception).as_int()
        give_if(run.has_launched | ((cpython.error_occurred() != 0) & (is_fault == 0)), RAISED)
        cpython.clear_error()
        give(DECLINED)
    with when(run.status != Status.OK):
        status, record = cpython.new_int(run.status), cpython.new_int(run.failure)
        with when((status != 0) & (record != 0)):
            cpython.decref(cpython.call(StructView(CodeCandidate, run.chosen).fail, status, record))
        cpython.decref(status)
        cpython.decref(record)
        give(RAISED)
    cpython.incref(run.objects[result])
    return run.objects[result]
