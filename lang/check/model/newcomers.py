"""What to write instead of the names that people bring from NumPy, PyTorch, Triton, C and CUDA."""

from __future__ import annotations

_TYPES = {
    "f16": "float16 half fp16",
    "bf16": "bfloat16",
    "f32": "float32 fp32 single",
    "f64": "float64 fp64 double",
    "i8": "int8 char",
    "i16": "int16 short",
    "i32": "int32",
    "i64": "int64 long size_t usize isize",
    "u8": "uint8 byte",
    "u16": "uint16",
    "u32": "uint32 uint unsigned",
    "u64": "uint64",
    "bool": "boolean",
    "c64": "complex64 cfloat",
    "c128": "complex128 cdouble",
}
_SPELLINGS = {
    **_TYPES,
    "true": "True",
    "false": "False",
    "inf": "Inf INFINITY infinity",
    "nan": "NaN NAN",
    "pi": "PI M_PI",
    "max": "maximum fmax fmaxf amax",
    "min": "minimum fmin fminf amin",
    "abs": "fabs fabsf absolute",
    "exp": "expf",
    "log": "logf ln",
    "sqrt": "sqrtf",
    "pow": "power powf",
    "clamp": "clip",
    "asin": "arcsin",
    "acos": "arccos",
    "atan": "arctan",
    "atan2": "arctan2",
    "broadcast": "broadcast_to",
    "print": "printf println",
    "size_of": "sizeof",
    "atomic_add": "atomicAdd",
    "atomic_max": "atomicMax",
    "atomic_min": "atomicMin",
    "atomic_cas": "atomicCAS",
    "where": "select",
    "a @ b": "dot matmul",
    "concat((a, b))": "concatenate cat hstack vstack",
    "eye": "identity",
    "lgamma": "gammaln",
    "broadcast(1, shape)": "ones ones_like",
    "broadcast(value, shape)": "full full_like",
    "zeros(f32, x.shape)": "zeros_like empty empty_like",
    "[1, 2, 3]": "array asarray tensor",
}
_ADVICE = {
    "range xrange prange": "write the extent or the range: `for k in N`, `for k in a..b step s`",
    "len": "write `x.shape[0]`, or the dimension's name from the signature",
    "enumerate zip": "loop over the indices, as in `for k in N`, and subscript inside",
    "float": "name the width: `f32` or `f64`",
    "int": "name the width: `i32` or `i64`",
    "np numpy torch jnp cp F": "functions need no prefix: write `exp(x)`, `sum(x, axis = 0)`",
    "tl triton program_id": "there are no blocks: write `elementwise i in N { ... }`",
    "threadIdx blockIdx blockDim gridDim cuda": (
        "there are no thread ids: `elementwise i in N { ... }` runs its body for each `i`"
    ),
    "__syncthreads syncthreads barrier": "there are no barriers: statements take effect in order",
    "load store": "subscript the tensor; `padded(x, 0)[i]` is the masked form",
    "atomic": "`atomic` stands only in `zeros` or a type: `var counts: atomic[i32][N] = 0`",
    "None null": "`None` adds an axis in a subscript, or leaves out an optional tensor",
}

NAMES = {
    **{name: f"write `{ours}`" for ours, theirs in _SPELLINGS.items() for name in theirs.split()},
    **{name: advice for theirs, advice in _ADVICE.items() for name in theirs.split()},
}

MEMBERS = {
    "ndim": "write `@.rank`",
    "real": "write `@.re`",
    "imag": "write `@.im`",
    "dim": "write `@.rank`",
    "numel": "write `@.size`",
    "len": "write `@.shape[0]`",
    "length": "write `@.shape[0]`",
    "astype": "a type is its own cast: `f32(@)`",
    "to": "a type is its own cast: `f32(@)`",
    "dtype": "name the element type with a generic: `[T: float]`",
    "view": "write `reshape(@, shape)`",
    "flatten": "write `reshape(@, @.size)`",
    "copy": "`var t = @` makes a copy",
}
"""`@` stands for the tensor."""

ARGUMENTS = {
    "dim": "write `axis`",
    "keepdim": "write `keepdims = true`",
    "dtype": "cast the argument or the result, as in `f64(x)`",
}
