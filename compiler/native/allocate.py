"""Makes aligned NumPy arrays for the fast entry. Python is slow to learn an array's address."""

from __future__ import annotations

from klc.compiler.abi.variant import ADDRESS_MODULUS
from klc.compiler.native import cpython
from klc.compiler.native.describe import NumpyArray
from klc.compiler.native.words import Operand, Variable, View, Word, give_if, routine, when


@routine
def aligned_array(recipe: Word, arguments: Word, count: Word, keywords: Word) -> Operand:
    """`recipe` is `(padded, view)`: `view(memory, offset)` is the array, inside `padded()`."""
    memory = cpython.call(cpython.tuple_item(recipe, 0))
    give_if(memory == 0, 0)
    offset = cpython.new_int(-View(NumpyArray, memory).data & (ADDRESS_MODULUS - 1))
    array = Variable(0)
    with when(offset):
        array.set(cpython.call(cpython.tuple_item(recipe, 1), memory, offset))
    cpython.decref(offset)
    cpython.decref(memory)
    return array
