"""A plain call works under `jax.jit`, `jax.grad` and `jax.vmap`."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

import klc
from klc.stdlib import nn

jax = pytest.importorskip("jax")
jnp = jax.numpy

SOURCE = Path(__file__).with_name("transforms.kl")


@pytest.fixture(scope="module")
def kernels():
    return klc.load(SOURCE)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def random(request):
    """Makes random arrays on the default device, which it sets."""
    numbers = np.random.default_rng(0)
    if request.param == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("this build of JAX has no CUDA")
    with jax.default_device(jax.devices(request.param)[0]):
        yield lambda *shape: jnp.asarray(numbers.uniform(0.5, 1.5, shape), jnp.float32)


def assert_close(got, expected):
    jax.tree.map(
        partial(np.testing.assert_allclose, rtol=2e-5, atol=1e-6, strict=True), got, expected
    )


def test_a_compiled_call_is_ordered_among_xlas_own_and_runs_no_python(kernels, random):
    x = random(1100, 1031)
    step = jax.jit(lambda x: kernels.product(x + 1, x[0] * 2, by=0.5, K=3) - 1)
    assert_close(step(x), 3 * (x + 1) ** 2 * x[0] - 1)
    text = step.lower(x).as_text()
    assert text.count("custom_call") == text.count("@klc_call") == 1


def test_a_call_keeps_its_own_numbers(kernels, random):
    x = random(3)

    @jax.jit
    def step(x):
        return [kernels.product(x, b, by) for b, by in [(2, 0.0), (2, -0.0), ([1, 2, 3], 2)]]

    zero, negative_zero, scaled = step(x)
    assert not np.signbit(zero).any() and np.signbit(negative_zero).all()
    assert_close(scaled, 2 * x * x * jnp.array([1, 2, 3]))


def test_gradients_sum_over_broadcasts_and_nest(kernels, random):
    a, b = random(3, 1), random(2, 1, 4)

    def results(product):
        def loss(a, b):
            return jnp.sin(product(a, b)).sum()

        twice = jax.grad(lambda a: (jax.grad(loss)(a, b) ** 2).sum())
        return jax.grad(loss, (0, 1))(a, b), jax.jit(twice)(a)

    assert_close(results(partial(kernels.product, by=0.25)), results(lambda a, b: a * a * b / 4))


def test_a_library_kernel_has_a_gradient_for_each_sample(random):
    x, weight = random(3, 7), random(7)

    def gradients(norm):
        loss = jax.grad(lambda x, weight: (norm(x, weight) ** 3).sum(), 1)
        return jax.jit(jax.vmap(loss, (0, None)))(x, weight)

    expected = gradients(lambda x, weight: x * jax.lax.rsqrt((x * x).mean() + 1e-6) * weight)
    assert_close(gradients(nn.rmsnorm), expected)


def test_integers_unused_results_and_gradient_kernels(kernels, random):
    x, index = random(4), jnp.array([3, 0, 3])

    def loss(x):
        results = kernels.summary(x)
        return results.squares + kernels.gather(x, index).sum() + kernels.exponential(
            x
        ).sum(), results.at

    gradient, at = jax.jit(jax.grad(loss, has_aux=True))(x)
    assert_close(gradient, 2 * x + jnp.array([1, 0, 0, 2]) + 2 * jnp.exp(x))
    assert at == x.argmax()


def test_vmap_makes_one_call_only_where_the_items_of_a_batch_are_independent(kernels, random):
    a, b = random(4, 3), random(2, 4)
    products, shares = jax.vmap(kernels.product, (1, None)), jax.vmap(kernels.shares)
    assert_close((products(a, b), shares(b)), (a.T[:, None] ** 2 * b, b / b.sum(1, keepdims=True)))
    assert "scan" not in str(jax.make_jaxpr(products)(a, b))
    assert shares(b[:0]).shape == (0, 4)


def test_a_failed_check_is_reported_with_its_place(kernels, random):
    gather, x = jax.jit(kernels.gather), random(4)
    with pytest.raises(Exception, match=r"(?s)index \[9\] is outside .*transforms\.kl"):
        # A GPU reports through the next call.
        for index in (9, 0):
            gather(x, jnp.array([0, index, 1])).block_until_ready()
    assert_close(gather(x, jnp.array([2, 1, 0])), x[2::-1])


def test_what_jax_cannot_follow_is_refused(kernels):
    x = jnp.ones(2)
    for message, function in [
        ("`by` is a scalar, and is being traced", lambda x: kernels.product(x, x, x[0])),
        ("`x` is `mut`", kernels.triple),
        ("cannot take `out=`", lambda x: kernels.shares(x, out=np.ones(2, np.float32))),
        ("`b` must hold f32", lambda x: kernels.product(x, np.ones(2))),
        ("does not broadcast", lambda x: kernels.product(x, jnp.ones(3))),
        ("jax_enable_x64", lambda x: nn.cross_entropy(x, np.array(0))),
    ]:
        with pytest.raises(klc.ArgumentError, match=message):
            jax.make_jaxpr(function)(x)
    with pytest.raises(klc.CompileError, match="not-differentiable"):
        jax.make_jaxpr(jax.grad(lambda x: kernels.low_bit_set(x).sum()))(x)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(kernels.shares, (x,), (x,))


def test_code_that_was_traced_elsewhere_is_refused(kernels):
    x = jax.device_put(np.ones(2, np.float32), jax.devices("cpu")[0])
    jax.jit(kernels.shares)(x)
    with pytest.raises(Exception, match="klc has no code for this call"):
        jax.ffi.ffi_call("klc_call", x)(x, key=np.int64(1)).block_until_ready()


def test_shard_map_sums_the_gradient_of_what_devices_share(python):
    printed = python(
        f"""
        import jax, klc
        from jax.sharding import PartitionSpec as P

        product = klc.load({str(SOURCE)!r}).product
        mesh = jax.sharding.Mesh(jax.devices(), ["rows"])
        sharded = jax.shard_map(product, mesh=mesh, in_specs=(P(), P("rows")), out_specs=P("rows"))
        b = jax.numpy.arange(4.0)
        y, gradient = jax.jit(jax.value_and_grad(lambda a: sharded(a, b).sum()))(3.0)
        print(y, gradient)
        """,
        JAX_PLATFORMS="cpu",
        JAX_NUM_CPU_DEVICES="2",
    )
    assert printed == "54.0 36.0"


def test_complex_gradients_follow_jaxs_convention(random):
    square = klc.compile("kernel k(z: c64[N]) -> (y: c64[N]) { y = z * z }").k
    slope = jax.grad(lambda z, f: (f(z) * (2 + 1j)).imag.sum())
    z = random(3) + 1j * random(3)
    assert_close(slope(z, square), slope(z, jnp.square))
