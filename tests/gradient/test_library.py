"""The library's gradients against PyTorch's, in `f64`."""

import inspect
import re

import numpy as np
import pytest
from gradient.differences import as_list, example
from gradient.interpreted import interpret

import klc
from klc.stdlib import nn, stats

torch = pytest.importorskip("torch")
functional = torch.nn.functional

SAME_NAME = "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh"
SAME_NAME += " acosh atanh sqrt rsqrt erf erfc erfinv lgamma abs sign floor ceil trunc round"
FUNCTIONS = {
    **{f"{name}(x)": getattr(torch, name) for name in SAME_NAME.split()},
    **{f"{name}(x, y)": getattr(torch, name) for name in ("atan2", "hypot", "pow", "copysign")},
    **{f"nn.{name}(x)": getattr(functional, name) for name in ("relu", "sigmoid", "silu", "gelu")},
    "nn.gelu_tanh(x)": lambda x: functional.gelu(x, approximate="tanh"),
    "nn.softplus(x)": lambda x: functional.softplus(x, threshold=99),
    "cbrt(x)": lambda x: x.sign() * x.abs() ** (1 / 3),
    "detach(x) * y": lambda x, y: x.detach() * y,
    "logaddexp(x, y)": torch.logaddexp,
    "clamp(x, y, 1)": lambda x, y: torch.clamp(x, y, torch.ones_like(y)),
    "x % y + x // y": torch.remainder,
}
OPERAND = re.compile(r"\b[xy]\b")
X = np.array([-2.4, -0.6, 0.2, 1.7])
Y = np.array([-3.0, 0.7, 0.3, -2.2])


def test_each_function_of_scalars():
    rows = "\n".join(
        f"z[{row}] = " + OPERAND.sub(rf"\g<0>[{row}]", text) for row, text in enumerate(FUNCTIONS)
    )
    shape = f"f64[{len(FUNCTIONS)}, N]"
    source = f"import nn\nkernel k(x: {shape}, y: {shape}) -> (z: {shape}) {{\n{rows}\n}}"
    x, y = (np.tile(each, (len(FUNCTIONS), 1)) for each in (X, Y))
    found = interpret(klc.compile(source).k.gradient(), {"d_z": np.ones_like(x), "x": x, "y": y})
    for row, (text, function) in enumerate(FUNCTIONS.items()):
        args = [torch.tensor(each, requires_grad=True) for each in (X, Y)]
        args = args[: len(set(OPERAND.findall(text)))]
        values = function(*args)
        values.sum().backward()
        is_defined = values.isfinite().numpy()
        for arg, got in zip(args, found, strict=False):
            wanted = np.zeros_like(X) if arg.grad is None else arg.grad.numpy()
            np.testing.assert_allclose(
                got[row][is_defined], wanted[is_defined], rtol=1e-9, atol=1e-15, err_msg=text
            )


def test_in_f32_the_activations_keep_their_digits(device):
    names = "sigmoid", "silu", "gelu", "gelu_tanh", "softplus"
    rows = "\n".join(f"z[{row}] = nn.{name}(x[{row}])" for row, name in enumerate(names))
    kernel = klc.compile(f"import nn\nkernel k(x: f32[5, N]) -> (z: f32[5, N]) {{\n{rows}\n}}").k
    x = np.tile(np.float32([*np.linspace(-9, 9, 61), -1e30, 1e30]), (5, 1))
    found = kernel.gradient()(np.ones_like(x), x, device=device)
    for row, name in enumerate(names):
        given = torch.tensor(x[row], dtype=torch.float64, requires_grad=True)
        FUNCTIONS[f"nn.{name}(x)"](given).sum().backward()
        np.testing.assert_allclose(found[row], given.grad, rtol=0, atol=2e-6, err_msg=name)


def _rope(x, cosine, sine):
    u, v = x.chunk(2, -1)
    return torch.cat([u * cosine - v * sine, u * sine + v * cosine], -1)


KERNELS = {
    nn.softmax: lambda x: x.softmax(-1),
    nn.log_softmax: lambda x: x.log_softmax(-1),
    nn.rmsnorm: lambda x, weight, eps: x * ((x * x).mean(-1, True) + eps).rsqrt() * weight,
    nn.layernorm: lambda x, weight, bias, eps: functional.layer_norm(x, [5], weight, bias, eps),
    nn.cross_entropy: lambda logits, label: functional.cross_entropy(
        logits, label, reduction="none"
    ),
    nn.swiglu: lambda a, gate: functional.silu(a) * gate,
    nn.rope: _rope,
    stats.variance: lambda x, ddof: x.var(-1, correction=ddof),
    stats.std: lambda x, ddof: x.std(-1, correction=ddof),
    stats.logsumexp: lambda x: x.logsumexp(-1),
}


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.__name__)
def test_each_kernel(kernel):
    arguments = example(kernel, {"N": 5, "V": 5, "D": 3, "ddof": 1})
    tensors = {
        name: torch.tensor(each, requires_grad=each.dtype.kind == "f")
        for name, each in arguments.items()
        if isinstance(each, np.ndarray)
    }
    result = KERNELS[kernel](**arguments | tensors)
    seed = torch.linspace(-1, 2, result.numel(), dtype=result.dtype).reshape(result.shape)
    wanted = torch.autograd.grad(result, [t for t in tensors.values() if t.requires_grad], seed)
    back = kernel.gradient()
    found = interpret(back, {next(iter(inspect.signature(back).parameters)): seed} | arguments)
    for got, each in zip(as_list(found), wanted, strict=True):
        np.testing.assert_allclose(got, each, rtol=1e-10, atol=1e-14)


TENSOR_FUNCTIONS = {
    "linalg.det(a)": lambda a: torch.linalg.det(a),
    "linalg.inv(a)": lambda a: torch.linalg.inv(a),
    "linalg.solve(a, a[0] * a[1])": lambda a: torch.linalg.solve(a, a[0] * a[1]),
    "linalg.cholesky(a @ a.T)": lambda a: torch.linalg.cholesky(a @ a.T),
    "linalg.norm(a) * linalg.dot(a[0], linalg.cross(a[1], a[2]))": (
        lambda a: a.norm() * a[0].dot(torch.linalg.cross(a[1], a[2]))
    ),
    "sort(a) + topk(a, 1).0 * tril(outer(a[0], linspace(a[1, 1], 0, 3)))": (
        lambda a: (
            a.sort().values
            + a.topk(1).values * a[0].outer(a[1, 1] * torch.tensor([1, 0.5, 0]).double()).tril()
        )
    ),
}


@pytest.mark.parametrize("text", TENSOR_FUNCTIONS, ids=lambda text: text.partition("(")[0])
def test_each_function_of_tensors(text):
    source = f"import linalg\nkernel k(a: f64[3, 3]) -> (y: f64[3, 3]) {{ y = {text} }}"
    a, seed = np.random.default_rng(3).uniform(-1, 1, (2, 3, 3))
    given = torch.tensor(a, requires_grad=True)
    (TENSOR_FUNCTIONS[text](given) * torch.tensor(seed)).sum().backward()
    [found] = interpret(klc.compile(source).k.gradient(), {"d_y": seed, "a": a})
    np.testing.assert_allclose(found, given.grad, rtol=1e-8)
