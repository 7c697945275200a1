"""Ways to call kernels as C does, and to watch a call from Python."""

import ctypes
import gc
import sys

import numpy as np

from klc.compiler.abi.structures import DLTensor
from klc.compiler.abi.type_codes import dlpack_code
from klc.compiler.export import export
from klc.compiler.export.status import CStatus
from klc.lang.elements import Elem
from klc.lang.imports import search_path, source_from_text
from klc.lang.program import Program
from klc.runtime.host import host_arch


def program_of(source):
    return Program(source_from_text(source, "kernels.kl"), search_path([]))


def exported(source, folder, generics=(), arch=None):
    """Each kernel's C function, by the kernel's name."""
    program, path = program_of(source), folder / "libk.so"
    kernels = dict.fromkeys(program.signatures, (dict(generics),))
    path.write_bytes(
        export(program, kernels, arch or host_arch(), host_arch(), path, shared=True).code
    )
    functions = {name: ctypes.CDLL(str(path))[f"k_{name}"] for name in kernels}
    for function in functions.values():
        function.restype = CStatus
    return functions


def tensor(array, **changes):
    elem = next(elem for elem in Elem if elem.dtype == array.dtype)
    shape, strides = np.array(array.shape, np.int64), np.array(array.strides, np.int64)
    strides //= elem.size
    result = DLTensor(array.ctypes.data, 1, 0, array.ndim, dlpack_code(elem), 8 * elem.size, 1)
    result.shape, result.strides, result.kept = (
        shape.ctypes.data,
        strides.ctypes.data,
        (shape, strides, array),
    )
    for field, value in changes.items():
        setattr(result, field, value)
    return ctypes.pointer(result)


def python_frames(kernel, *args, **kwargs):
    """The result of a call, and the Python functions that ran in it."""
    entered = []

    def note(frame, event, _):
        if event == "call":
            entered.append(frame.f_code.co_name)

    # A collection may run anyone's finalisers.
    gc.disable()
    sys.setprofile(note)
    try:
        return kernel(*args, **kwargs), entered
    finally:
        sys.setprofile(None)
        gc.enable()
