"""The part of CPython's C interface that the fast entry uses. It is the same from 3.11 on."""

from __future__ import annotations

from klc.compiler.native.floats import bits_of
from klc.compiler.native.words import (
    External,
    Word,
    WordOperand,
    WordVariable,
    current_module,
    instruction,
    stack,
    when,
    word,
)

PY_EQ = 2

incref = External("Py_IncRef", 1)
decref = External("Py_DecRef", 1)
vectorcall = External("PyObject_Vectorcall", 4)
compare = External("PyObject_RichCompareBool", 3)
is_true = External("PyObject_IsTrue", 1)
tuple_item = External("PyTuple_GetItem", 2)
set_tuple_item = External("PyTuple_SetItem", 3)
new_tuple = External("PyTuple_New", 1)
new_int = External("PyLong_FromLongLong", 1)
int_value = External("PyLong_AsLongLong", 1)
error_occurred = External("PyErr_Occurred", 0)
error_matches = External("PyErr_ExceptionMatches", 1)
clear_error = External("PyErr_Clear", 0)
release_gil = External("PyEval_SaveThread", 0)
acquire_gil = External("PyEval_RestoreThread", 1)


def type_of(thing: Word) -> Word:
    return thing[1]


def length(items: Word) -> Word:
    """Of a tuple."""
    return items[2]


def equal(left: Word, right: Word) -> Word:
    """False too if comparing them raised."""
    answer = WordVariable(left == right)
    with when(answer == 0):
        answer.set(compare(left, right, PY_EQ).as_int() == 1)
    return word(answer)


def float_bits(number: Word) -> Word:
    current_module().add("declare double @PyFloat_AsDouble(i64)")
    return bits_of(instruction("call double @PyFloat_AsDouble(i64 {})", number))


def call(function: Word, *arguments: WordOperand) -> Word:
    """A new reference, or null with an exception set."""
    array = stack(len(arguments))
    for position, argument in enumerate(arguments):
        array[position] = argument
    return vectorcall(function, array, len(arguments), 0)
