"""Reads Python objects into a key and values, as `klc.compiler.abi.records` lays down."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from klc.compiler.abi.records import MAX_LEAVES, Interpreter, Kind, KindOfType
from klc.compiler.abi.structures import DLTensor, words
from klc.compiler.abi.variant import ADDRESS_MODULUS
from klc.compiler.native import cpython, libc
from klc.compiler.native.words import (
    Global,
    Operand,
    Variable,
    View,
    Word,
    each,
    give,
    give_if,
    local,
    routine,
    stack,
    when,
)

INTERPRETER = Global("kl.interpreter", Interpreter)

KEY_WORDS = 1024
MAX_RANK = 64
LONGEST_LEAF = 8 + 2 * MAX_RANK


class Description(ctypes.Structure):
    """The last three point to arrays. The references in `objects` are borrowed."""

    _fields_ = words("length", "leaves", "key", "objects", "values")


class NumpyArray(ctypes.Structure):
    """The start of `PyArrayObject`."""

    _fields_ = [
        *words("references", "type", "data"),
        ("ndim", ctypes.c_int32),
        *words("shape", "strides", "base", "dtype"),
        ("flags", ctypes.c_int32),
    ]


class ExchangeApi(ctypes.Structure):
    """`DLPackExchangeAPI`, version 1."""

    _fields_ = words("header", count=2) + words(
        "allocate", "export_owned", "import_owned", "export_borrowed", "current_stream"
    )


@contextmanager
def rows(table: Word, layout: type[ctypes.Structure]) -> Iterator[View]:
    with each(table[0]) as index:
        yield View(layout, table + 8 + index * ctypes.sizeof(layout))


def new_description() -> View:
    arrays = {"key": stack(KEY_WORDS), "objects": stack(MAX_LEAVES), "values": stack(MAX_LEAVES)}
    arrays["values"][0] = 0
    return local(Description, leaves=1, **arrays)


def extend_key(description: View, *parts: Operand) -> None:
    key, length = description.key, description.length
    for position, part in enumerate(parts):
        key[length + position] = part
    description.length = length + len(parts)


def _set_value(description: View, value: Operand) -> None:
    description.values[description.leaves - 1] = value


def _add_array(description: View, array: View) -> None:
    _set_value(description, array.data)
    extend_key(description, array.data & (ADDRESS_MODULUS - 1), array.ndim)
    with each(array.ndim) as axis:
        extend_key(description, array.shape[axis], array.strides[axis])


def _truth(answer: Word) -> Word:
    """Consumes what a Python call gave, and returns from the routine if it raised."""
    give_if(answer == 0, False)
    cpython.decref(answer)
    return answer == INTERPRETER().true


@routine
def describe(address: Word, thing: Word) -> Operand:
    """Adds a leaf. Gives whether it could; if not, an exception may be set."""
    description = View(Description, address)
    give_if(description.leaves == MAX_LEAVES, False)
    description.objects[description.leaves] = thing
    description.leaves += 1
    _set_value(description, 0)
    give_if(description.length > KEY_WORDS - LONGEST_LEAF, False)

    with rows(INTERPRETER().kinds, KindOfType) as row, when(row.type == cpython.type_of(thing)):
        extend_key(description, row.type)
        give(describe_kind(address, thing, row.kind, row.reader))
    return False


@routine
def describe_kind(address: Word, thing: Word, kind: Word, reader: Word) -> Operand:
    description = View(Description, address)
    with when(kind == Kind.NUMPY):
        array = View(NumpyArray, thing)
        extend_key(description, array.dtype, array.flags)
        _add_array(description, array)
    with when(kind == Kind.TORCH):
        give(describe_tensor(address, thing))
    with when(kind == Kind.FOREIGN):
        give(describe_foreign(address, cpython.call(reader, thing)))
    with when(kind == Kind.FLOAT):
        _set_value(description, cpython.float_bits(thing))
    with when(kind == Kind.INTEGER):
        _set_value(description, cpython.int_value(thing))
        give(cpython.error_occurred() == 0)
    with when(kind == Kind.TUPLE):
        extend_key(description, cpython.length(thing))
        with each(cpython.length(thing)) as index:
            give_if(describe(address, cpython.tuple_item(thing, index)) == 0, False)
    with when(kind == Kind.CONSTANT):
        extend_key(description, thing)
    return True


@routine
def describe_tensor(address: Word, thing: Word) -> Operand:
    """DLPack says nothing of autograd or of lazy negation, so we ask about those ourselves."""
    description, python = View(Description, address), INTERPRETER()
    give_if(_truth(cpython.call(python.is_neg, thing)), False)
    gradient = Variable(_truth(cpython.get_attribute(thing, python.requires_grad)))
    with when(gradient):
        gradient.set(1 + _truth(cpython.call(python.is_grad_enabled)))

    tensor = local(DLTensor)
    give_if(View(ExchangeApi, python.exchange_api).export_borrowed(thing, tensor.address).as_int())
    # Tensors that only stand for others, as under `vmap` or in a trace, have no data.
    give_if((tensor.data == 0) | (tensor.ndim > MAX_RANK), False)
    give_if((tensor.ndim > 0) & (tensor.strides == 0), False)
    tensor.data += tensor.byte_offset
    extend_key(description, gradient, tensor.device_type, tensor.device_id)
    extend_key(description, tensor.code, tensor.bits << 16 | tensor.lanes)
    _add_array(description, tensor)
    return True


@routine
def describe_foreign(address: Word, facts: Word) -> Operand:
    """Consumes `facts`, which is what a reader gave."""
    give_if(facts == 0, False)
    description, count = View(Description, address), cpython.length(facts)
    fits, data = count <= LONGEST_LEAF - 2, cpython.int_value(cpython.tuple_item(facts, 0))
    with when(fits):
        _set_value(description, data)
        extend_key(description, data & (ADDRESS_MODULUS - 1), count)
        with each(count, start=1) as index:
            extend_key(description, cpython.int_value(cpython.tuple_item(facts, index)))
    cpython.decref(facts)
    return fits & (cpython.error_occurred() == 0)


@routine
def describe_all(address: Word, things: Word, count: Word) -> Operand:
    with each(count) as position, when(describe(address, things[position]) == 0):
        cpython.clear_error()
        give(False)
    return True


@routine
def describe_for_python(_: Word, things: Word, count: Word, keywords: Word) -> Operand:
    """`describe(*things) -> bytes`: the values, then the key. Empty if they cannot be read."""
    description, both = new_description(), stack(MAX_LEAVES + KEY_WORDS)
    with when(describe_all(description.address, things, count) == 0):
        give(cpython.new_bytes(both, 0))
    values = description.leaves - 1
    libc.memcpy(both, description.values + 8, 8 * values)
    libc.memcpy(both + 8 * values, description.key, 8 * description.length)
    return cpython.new_bytes(both, 8 * (values + description.length))
