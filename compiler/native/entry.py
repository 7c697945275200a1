"""The fast entry: a CPython function that replays calls which Python has already accepted.

It decides nothing itself. Whatever matches no record goes to Python's general path, untouched.
"""

from __future__ import annotations

from klc.compiler.abi.entry import FAILURE_FIELDS, FailureField, Status
from klc.compiler.abi.records import MAX_LEAVES, Item, Patch, Record, Rule
from klc.compiler.abi.structures import DL_CUDA, Executable, Interrupt
from klc.compiler.native import cpython, libc
from klc.compiler.native.describe import (
    INTERPRETER,
    Description,
    ExchangeApi,
    describe,
    describe_all,
    extend_key,
    new_description,
    rows,
)
from klc.compiler.native.floats import narrow
from klc.compiler.native.words import (
    Operand,
    Variable,
    View,
    Word,
    atomic_load,
    each,
    give,
    give_if,
    routine,
    stack,
    when,
)

RAISED, DECLINED = 0, 1
"""What a replay may give in place of an object."""

CLOCK_MONOTONIC_COARSE = 6
"""It ticks every few milliseconds, and reading it takes no system call."""


@routine
def fast_entry(memo: Word, arguments: Word, positional: Word, keywords: Word) -> Operand:
    """`memo` is `(general path, [(record, what keeps it alive), ...])`."""
    call = new_description()
    with when(describe_call(call.address, arguments, positional, keywords)):
        found = find_record(call.address, cpython.tuple_item(memo, 1))
        with when(found):
            # Another thread may drop the record from the memo while we run.
            cpython.incref(found)
            borrowed = call.leaves
            outcome = replay(call.address, _record(found).address)
            with each(call.leaves, start=borrowed) as leaf:
                cpython.decref(call.objects[leaf])
            cpython.decref(found)
            give_if(outcome != DECLINED, outcome)
    return cpython.vectorcall(cpython.tuple_item(memo, 0), arguments, positional, keywords)


def _record(item: Word) -> View:
    return View(Record, cpython.bytes_data(cpython.tuple_item(item, 0)))


@routine
def describe_call(address: Word, arguments: Word, positional: Word, keywords: Word) -> Operand:
    """The key starts with the numbers of arguments, and the identities of the keywords."""
    call, named = View(Description, address), Variable(0)
    with when(keywords):
        named.set(cpython.length(keywords))
    give_if((named > MAX_LEAVES) | INTERPRETER().open_traces[0], False)
    extend_key(call, positional, named)
    with each(named) as position:
        extend_key(call, cpython.tuple_item(keywords, position))
    return describe_all(address, arguments, positional + named)


@routine
def has_key(address: Word, key: Word) -> Operand:
    call = View(Description, address)
    give_if(call.length != key[0], False)
    return libc.memcmp(call.key, key + 8, 8 * key[0]).as_int() == 0


@routine
def find_record(call: Word, items: Word) -> Operand:
    with each(cpython.length(items)) as index:
        item = cpython.list_item(items, index)
        record = _record(item)
        with when(has_key(call, record.key)):
            give_if(obeys(View(Description, call).values, record.rules), item)
    return 0


@routine
def obeys(values: Word, rules: Word) -> Operand:
    with rows(rules, Rule) as rule:
        value = (values[rule.leaf] - values[rule.origin]) & rule.mask
        give_if(((rule.low <= value) & (value <= rule.high)) != rule.inside, False)
    return True


def _call_for_effect(function: Word, *arguments: Operand) -> None:
    result = cpython.call(function, *arguments)
    give_if(result == 0, RAISED)
    cpython.decref(result)


@routine
def give_up() -> Operand:
    """The general path will meet the same fault, and knows how to word it. Ctrl-C must get out."""
    is_fault = cpython.error_matches(INTERPRETER().exception).as_int()
    give_if((cpython.error_occurred() != 0) & (is_fault == 0), RAISED)
    cpython.clear_error()
    return DECLINED


@routine
def replay(address: Word, accepted: Word) -> Operand:
    """The leaves that it adds to the description are the caller's to release."""
    call, record, python = View(Description, address), View(Record, accepted), INTERPRETER()
    with when(record.pending):
        give_if(atomic_load(record.pending + 8 * FailureField.CLAIMED), DECLINED)

    call.length = 0
    with rows(record.allocators, Item) as allocator:
        array = cpython.call(allocator.value)
        with when(array == 0):
            give(give_up())
        with when(describe(address, array) == 0):
            give(give_up())
    give_if(has_key(address, record.fresh_key) == 0, DECLINED)

    slots = stack(record.slots[0])
    libc.memcpy(slots, record.slots + 8, 8 * record.slots[0])
    with rows(record.patches, Patch) as patch:
        slots[patch.slot] = value = call.values[patch.leaf]
        with when(patch.size):
            slots[patch.slot] = narrow(value, patch.precision, patch.min_exponent, patch.size)
    with rows(record.versioned, Item) as leaf:
        _call_for_effect(python.increment_version, call.objects[leaf.value])
    give_if(run(accepted, slots) == 0, RAISED)
    return results(address, accepted)


@routine
def run(accepted: Word, slots: Word) -> Operand:
    """Gives whether the kernel succeeded. Since any kernel may loop, the GIL is always released."""
    record, python, stream = View(Record, accepted), INTERPRETER(), stack(1)
    stream[0] = record.stream
    with when(record.ordinal >= 0):
        exchange = View(ExchangeApi, python.exchange_api)
        give_if(exchange.current_stream(DL_CUDA, record.ordinal, stream).as_int(), False)

    failure, interrupt = Variable(stack(FAILURE_FIELDS)), View(Interrupt, python.interrupt)
    with when((record.pending == 0) & (libc.pthread_self() == interrupt.main_thread)):
        failure.set(interrupt.failure)
        # `signal.signal` displaces our handler, and asking whether it has costs a system call.
        # So we ask once a tick, and miss only a call in the same tick as both it and another call.
        now = stack(2)
        libc.clock_gettime(CLOCK_MONOTONIC_COARSE, now)
        with when(now[1] != python.watched_at):
            python.watched_at = now[1]
            _call_for_effect(python.watch_for_interrupts)

    thread = cpython.release_gil()
    status = View(Executable, record.executable).run(
        record.executable, slots, failure, stream[0], 0
    )
    cpython.acquire_gil(thread)
    give_if(status == Status.OK, True)
    code, where = cpython.new_int(status), cpython.new_int(failure)
    with when((code != 0) & (where != 0)):
        cpython.decref(cpython.call(record.fail, code, where))
    cpython.decref(code)
    cpython.decref(where)
    return False


@routine
def results(address: Word, accepted: Word) -> Operand:
    call, record, arrays = View(Description, address), View(Record, accepted), stack(MAX_LEAVES)
    count = record.results[0]
    arrays[0] = INTERPRETER().none
    with each(count) as position:
        arrays[position] = call.objects[record.results[1 + position]]
    with when(count > 1):
        give(cpython.vectorcall(record.pack, arrays, count, 0))
    cpython.incref(arrays[0])
    return arrays[0]
