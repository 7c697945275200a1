"""`nn.attention` and `nn.linear_cross_entropy`, and their gradients, against PyTorch in float64."""

import ml_dtypes
import numpy as np
import pytest

import klc
from klc.stdlib import nn

torch = pytest.importorskip("torch")


def attention(q, k, v, causal=False, window=0, scale=None):
    (heads, queries, depth), keys = q.shape[-3:], k.shape[-2]
    k, v = (each.repeat_interleave(heads // k.shape[-3], -3) for each in (k, v))
    ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    is_seen = (ahead <= (0 if causal else keys + queries)) & (ahead.abs() < (window or 1 << 40))
    scores = q @ k.mT * (depth**-0.5 if scale is None else scale)
    return (scores.masked_fill(~is_seen, -1e300).softmax(-1) * is_seen) @ v


def drawn(dtype, *shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def leaves(*arrays):
    return [torch.tensor(each.astype("f8"), requires_grad=True) for each in arrays]


def assert_near(found, wanted, error):
    assert np.linalg.norm(found.astype("f8") - wanted.detach().numpy()) <= error * wanted.norm()


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (40, 60, {}),
        (40, 60, {"causal": True, "scale": -0.4}),
        (60, 40, {"causal": True, "window": 9}),
        (40, 60, {"window": 1 << 62}),
        (40, 60, {"window": 20}),
    ],
)
@pytest.mark.huge("sim")
def test_attention_and_its_gradient(device, queries, keys, options):
    shapes = (4, queries, 12), (2, keys, 12), (2, keys, 20), (4, queries, 20)
    *inputs, seed = drawn(np.float32, *shapes)
    exact = leaves(*inputs)
    wanted = attention(*exact, **options)
    y = nn.attention(*inputs, **options, device=device)
    assert_near(y, wanted, 1e-6)
    found = nn.attention.gradient()(seed, y, *inputs, **options, device=device)
    for got, each in zip(found, torch.autograd.grad(wanted, exact, *leaves(seed)), strict=True):
        assert_near(got, each, 2e-6)


def test_one_query_for_each_of_several_sequences(device):
    inputs = drawn(ml_dtypes.bfloat16, (2, 8, 1, 32), (2, 2, 700, 32), (2, 2, 700, 32))
    found = nn.attention(*inputs, causal=True, device=device)
    assert_near(found, attention(*leaves(*inputs)), 2**-8)


@pytest.mark.huge
def test_gradcheck_of_attention_reaches_its_scale():
    inputs = leaves(*drawn(np.float64, (2, 5, 3), (1, 4, 3), (1, 4, 2)))
    assert torch.autograd.gradcheck(lambda *each: nn.attention(*each, causal=True), inputs)
    scale, arrays = (
        torch.tensor(0.7, dtype=torch.float64, requires_grad=True),
        [x.detach().numpy() for x in inputs],
    )
    [wanted] = torch.autograd.grad(attention(*inputs, scale=scale).sum(), scale)
    y = nn.attention(*arrays, scale=0.7)
    assert_near(
        nn.attention.gradient(wrt="scale")(np.ones_like(y), y, *arrays, scale=0.7), wanted, 1e-12
    )


def test_heads_that_cannot_share_are_refused():
    with pytest.raises(klc.Error, match=r"G \* R"):
        nn.attention(*drawn(np.float32, (3, 2, 4), (2, 2, 4), (2, 2, 4)))


@pytest.mark.huge("sim")
def test_linear_cross_entropy_and_its_gradient(device):
    words = 8200 if device == "cpu" else 300
    x, weight, seed = drawn(np.float32, (2, 9, 24), (words, 24), (2, 9))
    label = np.linspace(0, words - 1, 18).astype(np.int64).reshape(2, 9)
    exact = leaves(x, weight)
    wanted = -(exact[0] @ exact[1].T).log_softmax(-1).gather(-1, torch.tensor(label)[..., None])
    assert_near(nn.linear_cross_entropy(x, weight, label, device=device), wanted[..., 0], 1e-6)
    found = nn.linear_cross_entropy.gradient()(seed, x, weight, label, device=device)
    expected = torch.autograd.grad(wanted[..., 0], exact, *leaves(seed))
    for got, each in zip(found, expected, strict=True):
        assert_near(got, each, 4e-6)
    with pytest.raises(klc.Error, match="outside"):
        nn.linear_cross_entropy(x, weight, label + 1, device=device)
