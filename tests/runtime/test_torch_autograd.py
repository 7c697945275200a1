"""A plain call joins PyTorch's autograd, its compiled graphs and `torch.vmap`."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

import klc
from klc.stdlib import nn

torch = pytest.importorskip("torch")
gradcheck, gradgradcheck = torch.autograd.gradcheck, torch.autograd.gradgradcheck
assert_close = torch.testing.assert_close


@pytest.fixture(scope="module")
def kernels():
    return klc.load(Path(__file__).with_name("transforms.kl"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def leaf(request):
    """Makes random tensors that require grad."""
    torch.manual_seed(0)
    made = partial(torch.rand, dtype=torch.float64, device=request.param)
    return lambda *shape: (made(shape) + 0.5).requires_grad_()


class Calls(torch.utils._python_dispatch.TorchDispatchMode):
    """Notes each of KL's operators that runs."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "klc":
            self.seen.append(operator.__name__.rpartition("_")[0].rstrip("_"))
        return operator(*args, **kwargs or {})


def test_library_kernels_pass_gradcheck(leaf):
    x, weight = leaf(2, 5), leaf(5)
    labels = torch.tensor([4, 0], device=x.device)
    assert gradcheck(nn.rmsnorm, (x, weight))
    assert gradcheck(nn.softmax, x) and gradgradcheck(nn.softmax, x)
    assert gradcheck(nn.cross_entropy, (x, labels))


def test_broadcast_arguments_get_sums_and_the_call_keeps_its_numbers(kernels, leaf):
    a, b = leaf(3, 1), leaf(2, 1, 4)
    y = kernels.product(b=b, a=a, by=np.float64(0.5), K=3, T=torch.float64)
    seed = torch.rand_like(y)
    expected = torch.autograd.grad(1.5 * a * a * b, (a, b), seed)
    assert_close(torch.autograd.grad(y, (a, b), seed), expected)


def test_a_call_on_another_device_has_its_gradient_there(kernels):
    a = torch.tensor([1.0, 2.0], requires_grad=True)
    kernels.product(a, 4, device="sim").sum().backward()
    assert a.grad.tolist() == [8, 16]


def test_only_arguments_are_saved_and_only_needed_gradients_computed(kernels, leaf):
    a, b, saved = leaf(4), leaf(4).detach(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        y = kernels.product(a, b)
    assert [x.data_ptr() for x in saved] == [a.data_ptr(), b.data_ptr()]
    with Calls() as calls:
        y.backward(torch.ones_like(y))
    assert calls.seen == ["product_gradient_a"]
    assert_close(a.grad, 2 * a * b)


def test_results_may_be_integers_scalars_or_unused(kernels, leaf):
    x = leaf(4)
    results = kernels.summary(x)
    assert results.at == x.argmax() and not results.at.requires_grad
    results.squares.backward()
    assert_close(x.grad, 2 * x)


def test_a_gradient_kernel_gets_the_result_that_it_takes(kernels, leaf):
    x = leaf(4)
    for function in (kernels.exponential, kernels.exponential.as_torch_op()):
        assert_close(torch.autograd.grad(function(x), x, torch.ones_like(x))[0], 2 * x.exp())
    y = kernels.exponential(x).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_an_overwritten_argument_is_an_error(kernels):
    a = torch.ones(2, requires_grad=True)
    y = kernels.product(a, b := torch.ones(2))
    kernels.triple(b)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_the_gradient_sees_a_mut_integer_as_it_was(kernels):
    x, calls = torch.ones(2, requires_grad=True), torch.tensor([5], dtype=torch.int32)
    kernels.counted(x, calls).backward(torch.ones(2))
    assert (x.grad.tolist(), calls.item()) == ([5, 5], 6)


def test_what_autograd_cannot_follow_is_refused(kernels):
    x = torch.ones(2, requires_grad=True)
    y = kernels.low_bit_set(x)
    with pytest.raises(klc.CompileError, match="not-differentiable"):
        y.sum().backward()
    for message, call in [
        ("`a` requires grad, but", lambda: kernels.product(x, x, out=torch.ones(2))),
        ("`a` requires grad, but", lambda: kernels.product(x, np.ones(2, np.float32))),
        ("`by` requires grad, but", lambda: kernels.product(x, x, by=x[0])),
        ("cannot follow the write to `x`", lambda: kernels.triple(x * 1)),
        ("`b` must hold f32", lambda: kernels.product(x, x.double())),
        ("does not broadcast", lambda: kernels.product(x, torch.ones(3))),
    ]:
        with pytest.raises(klc.ArgumentError, match=message):
            call()


def test_the_transforms_of_torch_func_nest(kernels, leaf):
    func, x, b = torch.func, leaf(3, 4).detach(), leaf(4).detach()

    def results(product):
        def loss(a):
            return product(a, b).sin().sum()

        twice = func.grad(lambda a: func.grad(loss)(a).square().sum())
        return func.vmap(func.grad(loss))(x), twice(x[0]), func.jacrev(product)(x[0], b)

    assert_close(results(kernels.product), results(lambda a, b: a * a * b))
    with pytest.raises(klc.ArgumentError, match="tangent"):
        func.hessian(lambda a: kernels.product(a, b).sum())(x[0])


def test_vmap_makes_one_call_only_where_the_items_of_a_batch_are_independent(kernels, leaf):
    a, b = leaf(4, 3), leaf(2, 4)
    with Calls() as calls:
        products = torch.vmap(kernels.product, in_dims=(1, None))(a, b)
        shares = torch.vmap(kernels.shares)(b)
    assert calls.seen == ["product", "shares", "shares"]
    expected = a.T[:, None] ** 2 * b, b / b.sum(1, keepdim=True)
    assert_close((products, shares), expected)
    assert_close(*(torch.autograd.grad(y.sum(), a) for y in (products, expected[0])))
    assert_close(torch.vmap(kernels.summary)(b).squares, (b * b).sum(1))
    assert torch.vmap(kernels.summary)(b[:0]).doubled.shape == (0, 4)


def test_vmap_writes_only_what_it_maps(kernels):
    x = torch.ones(3, 2)
    torch.vmap(lambda column: kernels.triple(column) or column, in_dims=1)(x)
    assert x.tolist() == [[3, 3]] * 3
    with pytest.raises(klc.ArgumentError, match="`calls` is `mut`"):
        torch.vmap(kernels.counted, in_dims=(0, None))(x, torch.zeros(1, dtype=torch.int32))


@pytest.mark.filterwarnings("error:Dynamo")
def test_torch_compile_keeps_one_graph_with_its_gradient(kernels, leaf):
    from torch._dynamo.testing import CompileCounterWithBackend

    def step(a, b):
        doubled = kernels.summary(kernels.product(a + 1, b, by=0.5, K=3)).doubled
        return kernels.product(doubled, 2.0, T=torch.float64).sum()

    counter = CompileCounterWithBackend("inductor" if leaf(1).is_cuda else "aot_eager")
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=counter)
    for size in (5, 7):
        a, b = leaf(size), leaf(1)
        expected = (2 * (3 * (a + 1) ** 2 * b) ** 2).sum()
        assert_close(*((y, torch.autograd.grad(y, (a, b))) for y in (compiled(a, b), expected)))
    assert counter.frame_count == 1


def test_a_compiled_function_tells_kernels_apart_and_follows_writes(kernels):
    def step(kernel, x):
        kernels.triple(x)
        return kernel(x)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    x = torch.ones(2)
    assert compiled(kernels.shares, x).tolist() == [0.5, 0.5]
    assert_close(compiled(kernels.exponential, x), torch.full((2,), 9.0).exp())


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_can_be_trained(kernels, strict):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.tensor(3.0))

        def forward(self, x):
            return kernels.product(self.weight, x)

    sizes = {"x": [torch.export.Dim("length")]}
    exported = torch.export.export(Layer(), (torch.ones(2),), dynamic_shapes=sizes, strict=strict)
    y = (layer := exported.module())(torch.tensor([1.0, 2.0, 4.0]))
    y.sum().backward()
    assert (y.tolist(), layer.weight.grad.item()) == ([9, 18, 36], 42)


def test_seeds_that_only_the_dispatcher_can_read(leaf):
    x = leaf(2, 5)
    y, seeds = nn.softmax(x), leaf(3, 2, 5).detach()
    grad = partial(torch.autograd.grad, inputs=x, retain_graph=True)
    expected = grad(x.softmax(-1), grad_outputs=seeds, is_grads_batched=True)[0]
    assert_close(grad(y, grad_outputs=seeds, is_grads_batched=True)[0], expected)
    negated = torch.complex(seeds[0], seeds[0]).conj().imag
    assert negated.is_neg()
    assert_close(grad(y, grad_outputs=negated)[0], -expected[0])


def test_complex_gradients_follow_pytorchs_convention(leaf):
    square = klc.compile("kernel k(z: c128[N]) -> (y: c128[N]) { y = z * z }").k
    z = torch.complex(leaf(3), leaf(3)).detach().requires_grad_()
    assert gradcheck(square, [z]) and gradgradcheck(square, [z])
