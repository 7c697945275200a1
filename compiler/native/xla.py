"""Handlers for XLA's foreign function interface, which run the calls of `klc.compiler.abi.xla`."""

from __future__ import annotations

import ctypes
from typing import Any

from klc.compiler.abi.entry import FAILURE_FIELDS, FailureField, Status
from klc.compiler.abi.structures import ExecutableRecord, words
from klc.compiler.abi.xla import BUCKETS, MESSAGE_BYTES, ON_THE_CPU, XlaAddress, XlaCall, XlaCalls
from klc.compiler.native.words import (
    GlobalStruct,
    StructView,
    Word,
    WordOperand,
    WordVariable,
    atomic_load,
    each,
    give,
    give_if,
    local,
    loop,
    routine,
    rows,
    stack,
    string,
    when,
)

XLA_CALLS = GlobalStruct("kl.xla_calls", XlaCalls)

# From xla/ffi/api/c_api.h, of this version. Every structure starts with its size and extensions.
API_MAJOR, API_MINOR = 0, 3
METADATA_EXTENSION = 1
ERROR_INTERNAL = 13

_START = words("size", "extension")


def _ints(*names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int32) for name in names]


class XlaCallFrame(ctypes.Structure):
    _fields_ = [
        *_START,
        *words("api", "context", "stage"),
        *words("operands_start", count=2),
        *words("operand_count", "operand_types", "operands"),
        *words("results_start", count=2),
        *words("result_count", "result_types", "results"),
        *words("attributes_start", count=2),
        *words("attribute_count", "attribute_types", "attribute_names", "attributes"),
    ]


class XlaApi(ctypes.Structure):
    _fields_ = [
        *_START,
        *words("version", count=3),
        *words("internal", "create_error"),
        *words("unused_0", count=3),
        *words("get_stream"),
        *words("unused_1", count=12),
        *words("get_device_ordinal"),
    ]


class XlaExtension(ctypes.Structure):
    _fields_ = [*words("size"), *_ints("type"), *words("next", "metadata")]


class XlaMetadata(ctypes.Structure):
    _fields_ = [*words("size", "version_size", "extension"), *_ints("major", "minor", "traits")]


class XlaBuffer(ctypes.Structure):
    _fields_ = [*_START, *words("type", "data")]


class XlaScalar(ctypes.Structure):
    _fields_ = words("type", "value")


class XlaQuery(ctypes.Structure):
    """Asks for the stream, or for the device's ordinal in the low half of `answer`."""

    _fields_ = [*_START, *words("context", "answer")]


class XlaErrorRequest(ctypes.Structure):
    _fields_ = [*_START, *words("message"), *_ints("code")]


@routine
def xla_on_cpu(frame: Word) -> WordOperand:
    _answer_if_asked_for_metadata(StructView(XlaCallFrame, frame))
    return run_xla_call(frame, ON_THE_CPU, 0)


@routine
def xla_on_gpu(address: Word) -> WordOperand:
    frame = StructView(XlaCallFrame, address)
    _answer_if_asked_for_metadata(frame)
    api, answers = StructView(XlaApi, frame.api), []
    for function in (api.get_device_ordinal, api.get_stream):
        query = local(XlaQuery, size=ctypes.sizeof(XlaQuery), context=frame.context)
        error = function(query.address)
        give_if(error, error)
        answers.append(query.answer)
    return run_xla_call(address, *answers)


def _answer_if_asked_for_metadata(frame: StructView) -> None:
    extension = StructView(XlaExtension, frame.extension)
    with when(extension.address), when(extension.type == METADATA_EXTENSION):
        metadata = StructView(XlaMetadata, extension.metadata)
        metadata.version_size = XlaMetadata.traits.offset - XlaMetadata.version_size.offset
        metadata.extension, metadata.major, metadata.minor = 0, API_MAJOR, API_MINOR
        metadata.traits = 0
        give()


@routine
def run_xla_call(address: Word, gpu: Word, stream: Word) -> WordOperand:
    """Gives null, or an error."""
    frame = StructView(XlaCallFrame, address)
    buffers, low_bits = stack(frame.operand_count + frame.result_count), WordVariable(0)
    for table, count, start in (
        (frame.operands, frame.operand_count, 0),
        (frame.results, frame.result_count, frame.operand_count),
    ):
        with each(count) as index:
            buffers[index + start] = data = StructView(XlaBuffer, table[index]).data
            low_bits.set(low_bits | data)

    key = StructView(XlaScalar, frame.attributes[0]).value[0]
    call = StructView(XlaCall, find_xla_call(key, gpu, low_bits))
    with when(call.address == 0):
        give(_error(frame, string("klc has no code for this call: trace it in this process")))

    slots = stack(call.slots[0])
    with each(call.slots[0]) as index:
        slots[index] = call.slots[1 + index]
    with rows(call.addresses, XlaAddress) as (_, filled):
        slots[filled.slot] = buffers[filled.buffer]

    failure, status = stack(FAILURE_FIELDS), WordVariable(Status.OK)
    with when(call.failure), when(atomic_load(call.failure + 8 * FailureField.CLAIMED)):
        # An earlier call on this GPU has failed.
        status.set(Status.FAILED)
    with when(status == Status.OK):
        executable = StructView(ExecutableRecord, call.executable)
        status.set(executable.run(executable.address, slots, failure, stream, 0))
    give_if(status == Status.OK)
    message = stack(MESSAGE_BYTES // 8)
    message[0] = 0
    XLA_CALLS().explain(call.address, status, failure, message)
    return _error(frame, message)


@routine
def find_xla_call(key: Word, gpu: Word, low_bits: Word) -> WordOperand:
    found = WordVariable(atomic_load(XLA_CALLS().buckets + 8 * (key & (BUCKETS - 1))))
    with loop() as leave_if:
        leave_if(found == 0)
        call = StructView(XlaCall, found)
        leave_if((call.key == key) & (call.gpu == gpu) & (low_bits & (call.alignment - 1) == 0))
        found.set(call.next)
    return found


def _error(frame: StructView, message: Word) -> Word:
    size = ctypes.sizeof(XlaErrorRequest)
    request = local(XlaErrorRequest, size=size, message=message, code=ERROR_INTERNAL)
    return StructView(XlaApi, frame.api).create_error(request.address)
