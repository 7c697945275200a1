"""Calls a sample from Python. Try: python samples/from_python.py sim"""

import sys
from pathlib import Path

import numpy as np

import klc


def main(device: str = "cpu") -> None:
    sparse = klc.load(Path(__file__).with_name("spmv.kl"))
    start, value, x = np.int32([0, 2, 2, 3]), np.float32([1, 2, 3]), np.float32([10, 20, 30])

    # Host arrays are copied to `device` and back. On a GPU, `stream=` would pick the stream.
    print(sparse.spmv(start, np.int32([0, 2, 1]), value, x, device=device).tolist())

    try:
        sparse.spmv(start, np.int32([0, 99, 1]), value, x, device=device)
        klc.synchronize()
    except klc.Error as error:
        print(error)

    for element in sorted(map(klc.Elem.parse, ["atomic[u32]", "bf16", "bool", "i8"])):
        print(element, element.kind, element.size, element.is_atomic, element.constant(257.5))


if __name__ == "__main__":
    main(*sys.argv[1:2])
