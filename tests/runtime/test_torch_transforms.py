"""Under PyTorch's autograd, tracers and transforms a kernel is right, or it is refused."""

from functools import partial
from pathlib import Path

import pytest

import klc

torch = pytest.importorskip("torch")
forward_ad = pytest.importorskip("torch.autograd.forward_ad")
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")

SOURCE = """
kernel thrice[T: float](x: T[*S]) -> (y: T[*S]) { y = 3 * x }
kernel triple(mut x: f32[*S]) { x *= 3 }
kernel add_to(mut total: f32[N], x: f32[N]) { total += x }
kernel square[T: float, const K = 1](x: T[N]) -> (y: T[N]) { y = K * x * x }
kernel wide(k: u64) -> (y: u64) { y = k }
kernel offset(x: u64[N], k: u64) -> (y: u64[N]) { y = x + k }
"""


@pytest.fixture(scope="module")
def kernels():
    return klc.compile(SOURCE)


def on_a_copy(update):
    def function(x):
        copy = x * 1
        update(copy)
        return copy

    return function


@pytest.fixture(params=["first", "repeated"])
def fresh(request):
    """Kernels that have not been called, or that have been called often."""
    kernels = klc.compile(SOURCE)
    for _ in range(4 if request.param == "repeated" else 0):
        kernels.thrice(torch.ones(2), out=kernels.thrice(torch.ones(2)))
        kernels.triple(torch.ones(2))
    return kernels


@pytest.fixture(params=["result", "out", "mut"])
def plain(request, fresh):
    """Multiplies by 3 with a plain call."""
    return {
        "result": lambda x: fresh.thrice(x),
        "out": lambda x: fresh.thrice(x, out=torch.empty(2)),
        "mut": on_a_copy(fresh.triple),
    }[request.param]


@pytest.fixture(params=["result", "mut"])
def operator(request, kernels):
    """Multiplies by 3 with an operator."""
    thrice, triple = kernels.thrice.as_torch_op(), kernels.triple.as_torch_op()
    return on_a_copy(triple) if request.param == "mut" else lambda x: thrice(x)


TRACERS = {
    "make_fx": lambda function, x: make_fx(function)(x),
    "fake": lambda function, x: make_fx(function, tracing_mode="fake")(x),
    "pre_dispatch": lambda function, x: make_fx(function, pre_dispatch=True)(x),
    "jit": partial(torch.jit.trace, check_trace=False),
}


def test_a_plain_call_is_traced(fresh):
    for function in (lambda x: fresh.thrice(x), on_a_copy(fresh.triple)):
        for tracer in TRACERS.values():
            assert tracer(function, torch.ones(2))(torch.tensor([5.0, 7.0])).tolist() == [15, 21]
    tracked = torch.ones(2, requires_grad=True)
    TRACERS["jit"](lambda x: fresh.thrice(x), tracked)(2 * tracked).sum().backward()
    assert tracked.grad.tolist() == [6, 6]


def test_a_call_with_out_refuses_every_tracer_and_wrapper(fresh):
    def thrice(x):
        return fresh.thrice(x, out=torch.empty(2))

    x = torch.ones(2)
    for transformed in (
        *(partial(tracer, thrice, x) for tracer in TRACERS.values()),
        lambda: torch.func.vjp(thrice, x),
        lambda: torch.func.vmap(thrice)(torch.ones(4, 2)),
        lambda: torch.func.functionalize(thrice)(x),
    ):
        with pytest.raises(klc.ArgumentError, match="PyTorch can follow a call only if"):
            transformed()
    assert thrice(x).tolist() == [3, 3]


@pytest.mark.parametrize("tracer", TRACERS)
def test_an_operator_is_traced(operator, tracer):
    traced = TRACERS[tracer](operator, torch.ones(2))
    assert traced(torch.tensor([5.0, 7.0])).tolist() == [15, 21]


def test_an_operator_is_mapped_functionalised_and_run_on_meta(kernels):
    thrice, x = kernels.thrice.as_torch_op(), torch.arange(6.0).reshape(3, 2)
    assert torch.equal(torch.func.vmap(thrice, in_dims=1)(x), 3 * x.T)
    assert torch.equal(torch.func.functionalize(thrice)(x), 3 * x)
    assert thrice(x.to("meta")).shape == (3, 2)


def test_the_probes_of_the_fast_entry_notice_every_transform():
    from klc.runtime.arrays.torch import TRANSFORM_PROBES

    answers = []

    def probe(x):
        answers.append(any(each() for each in TRANSFORM_PROBES))
        return x + 1

    for tracer in TRACERS.values():
        tracer(probe, torch.ones(2))
    with forward_ad.dual_level():
        probe(0)
    with torch.device("cpu"):
        probe(0)
    assert answers == [True] * (len(TRACERS) + 1) + [False]


def test_a_mode_that_only_watches_lets_a_call_through(plain):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False), torch.device("cpu"):
        assert plain(torch.ones(2)).tolist() == [3, 3]


def assert_a_tangent_is_refused(function):
    x = torch.ones(2)
    with forward_ad.dual_level():
        assert function(x).tolist() == [3, 3]
        for mode in (torch.enable_grad, torch.no_grad):
            with mode(), pytest.raises(klc.ArgumentError, match="`x` has a forward-mode tangent"):
                function(forward_ad.make_dual(x, x))


def test_a_plain_call_refuses_a_tangent(plain):
    assert_a_tangent_is_refused(plain)
    with pytest.raises(klc.ArgumentError):
        torch.func.jvp(plain, (torch.ones(2),), (torch.ones(2),))


def test_an_operator_refuses_a_tangent(operator):
    assert_a_tangent_is_refused(operator)
    for transformed in (
        lambda x: torch.func.jvp(operator, (x,), (x,)),
        torch.func.jacfwd(operator),
    ):
        with pytest.raises(klc.ArgumentError, match="tangent"):
            transformed(torch.ones(2))


def test_a_kernel_may_be_called_below_autograd_while_there_are_tangents(plain):
    with forward_ad.dual_level(), torch._C._AutoDispatchBelowADInplaceOrView():
        assert plain(torch.ones(2)).tolist() == [3, 3]


def test_an_autograd_function_may_call_a_kernel_under_them(fresh):
    class Thrice(torch.autograd.Function):
        forward = jvp = backward = staticmethod(lambda ctx, x: fresh.thrice(x))

    x = torch.ones(2)
    with forward_ad.dual_level():
        y = forward_ad.unpack_dual(Thrice.apply(forward_ad.make_dual(x, 2 * x)))
        assert (y.primal.tolist(), y.tangent.tolist()) == ([3, 3], [6, 6])
    assert TRACERS["jit"](lambda x: Thrice.apply(x), x)(5 * x).tolist() == [15, 15]


def test_an_operator_does_not_write_behind_autograds_back(kernels):
    triple, add_to = kernels.triple.as_torch_op(), kernels.add_to.as_torch_op()
    w = torch.ones(2, requires_grad=True)
    h, total = w * 2, torch.zeros(2)
    for call in (lambda: triple(h), lambda: triple(h[:1]), lambda: add_to(total, h)):
        with pytest.raises(klc.ArgumentError, match="`x` requires grad, and autograd cannot"):
            call()
    assert (h.tolist(), h._version, total.tolist()) == ([2, 2], 0, [0, 0])
    with pytest.raises(Exception, match="autograd cannot follow"):
        torch.compile(on_a_copy(triple), fullgraph=True, backend="aot_eager")(w)
    with torch.no_grad():
        triple(w)
    assert w.tolist() == [3, 3]


def test_a_generic_operator_takes_either_form_of_setup_context(kernels):
    square = kernels.square.as_torch_op()

    def usual(ctx, inputs, output):
        (ctx.x,), ctx.k = inputs, 1

    def with_generics(ctx, inputs, keyword_only_inputs, output):
        (ctx.x,), ctx.k = inputs, keyword_only_inputs["K"]

    def backward(ctx, grad):
        return 2 * ctx.k * ctx.x * grad

    x = torch.arange(3.0, dtype=torch.float64, requires_grad=True)
    for register in (square.register_autograd, partial(torch.library.register_autograd, square)):
        for setup_context, generics in ((usual, {}), (with_generics, {"K": 5})):
            register(backward, setup_context=setup_context)
            assert torch.autograd.gradcheck(partial(square, **generics), x)


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_the_examples_in_the_manual(framework):
    """They are `norun`, so that the manual's own test needs no framework."""
    pytest.importorskip(framework)
    blocks = (Path(__file__).parents[2] / "docs/python.md").read_text().split("```")[1::2]
    source, *texts = (block.partition("\n")[2] for block in blocks)
    examples = [text for text in texts if text.startswith(f"import {framework}\n")]
    assert examples and all("assert" in example for example in examples)
    for example in examples:
        exec(example, {"ops": klc.compile(source)})


@pytest.mark.skipif(torch.__version__ < "2.11", reason="older scalars may stop at 2^63 - 1")
def test_an_operator_takes_every_u64(kernels):
    offset, zero = kernels.offset.as_torch_op(), torch.zeros(1, dtype=torch.uint64)
    for k in (5, 2**63, 2**64 - 1):
        assert offset(zero, k).tolist() == [k]
        assert kernels.wide.as_torch_op()(k).item() == k
    for wrong in (-1, 1.5):
        with pytest.raises(klc.ArgumentError, match="`k` must"):
            offset(zero, wrong)


def test_a_view_of_no_memory_is_refused(fresh):
    # The offset keeps the alignment of the calls that came before.
    freed = torch.ones(4098)[4096:]
    freed.untyped_storage().resize_(0)
    zeros = [torch._efficientzerotensor(size)[-2:] for size in (3, 4098)]
    for tensor in (freed, *zeros):
        with pytest.raises(klc.ArgumentError, match="`x` has no memory of its own"):
            fresh.thrice(tensor)
    assert fresh.thrice.as_torch_op()(zeros[0]).tolist() == [0, 0]


def test_a_view_past_the_end_of_a_shrunk_storage_is_refused():
    x = torch.ones(1000)
    x.untyped_storage().resize_(8)
    with pytest.raises(klc.ArgumentError, match="past the end of its storage"):
        klc.compile(SOURCE).thrice(x)
