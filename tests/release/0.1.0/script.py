"""Uses every public Python name, on the device that the first argument names."""

import importlib
import inspect
import pickle
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import klc
from klc.stdlib import nn, stats

device = sys.argv[1]
x = np.float32([[-1, 2], [3, 0.5]])
weighted = np.float32([[0, 6], [9, 1.5]])


def same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


# The module that the release built: a kernel that has code in it, then those that have none.
ops = klc.load("kernels.klm")
assert isinstance(ops, klc.Module) and isinstance(ops.weighted, klc.Kernel)
same(ops.weighted(x, device=device), weighted)
same(ops.weighted(x=[1, -1], T="bf16", device=device), np.array([3, 0], ml_dtypes.bfloat16))

out = np.empty_like(x)
assert ops.weighted(x, out=out, device=device, stream=None, T=np.dtype("f4")) is out
same(out, weighted)

high = np.empty(2, np.int32)
results = ops.extremes([[1, 5], [-2, 0]], out=(None, high), device=device)
assert results.low == results[0] == -2 and results.high is high and high.tolist() == [5, 0]

values = np.ones(3)
assert ops.scale(values, by=0.5, TIMES=6, device=device) is None
same(values, np.full(3, 3.0))

assert "Three times the positive part." in ops.weighted.__doc__
assert list(inspect.signature(ops.pick).parameters)[:3] == ["x", "index", "invert"]
assert callable(ops.weighted.as_torch_op) and callable(klc.load_ipython_extension)
same(pickle.loads(pickle.dumps(ops)).weighted(x, device=device), weighted)
same(pickle.loads(pickle.dumps(ops.weighted))(x, device=device), weighted)

# Sources.
source = klc.load(path=Path("kernels.kl"), include_dirs=["include"])
assert source.pick(bytes([7, 9]), 1, invert=True, device=device) == 246
text = "from weights import WEIGHT\nkernel weight() -> (y: i32) { y = WEIGHT }"
assert klc.compile(text=text, include_dirs=["include"]).weight(device=device) == 3
klc.install_import_hook()
same(importlib.import_module("kernels").weighted(x, device=device), weighted)
assert nn.softmax(x=[0.0, 0.0], device=device).tolist() == [0.5, 0.5]
assert isinstance(stats.histogram, klc.Kernel)

# Errors.
with pytest.raises(klc.CompileError) as refusal:
    klc.compile("kernel k(x: f32[M], y: f32[N]) -> (z: f32[M]) {\n    z = x + y\n}")
(diagnostic,) = refusal.value.diagnostics
assert isinstance(diagnostic, klc.Diagnostic) and diagnostic.message and diagnostic.file
assert (diagnostic.code, diagnostic.line) == ("shape-mismatch", 2) and diagnostic.column > 1
with pytest.raises(klc.ArgumentError):
    ops.scale(x[0], device=device)
with pytest.raises(klc.KernelError):
    source.pick(bytes([7, 9]), 2, device=device)
Path("damaged.klm").write_bytes(Path("kernels.klm").read_bytes()[:-30])
with pytest.raises(klc.ModuleError):
    klc.load("damaged.klm")
for name in ("Argument", "Compile", "Device", "Internal", "Kernel", "Module"):
    assert issubclass(getattr(klc, f"{name}Error"), klc.Error)

# The rest.
klc.synchronize()
klc.set_num_threads(3)
assert klc.get_num_threads() == 3 and isinstance(klc.__version__, str)
half = klc.Elem.parse("bf16")
assert (str(half), half.kind, half.size, half.is_atomic) == ("bf16", "float", 2, False)
assert half.dtype == ml_dtypes.bfloat16 and half.constant(257) == 256
assert ops.weighted([1], T=half, device=device).dtype == half.dtype
