"""Each way of mapping loops onto a device gives the same integers, whatever the shape."""

from pathlib import Path

import numpy as np
import pytest

import klc

pytestmark = pytest.mark.devices_in_turn

SHAPES = [(3, 2), (1500, 3), (130, 77), (2, 40_001)]
LEAST = np.iinfo(np.int64).min


@pytest.fixture(scope="module")
def kernels():
    return klc.load(Path(__file__).with_name("shapes.kl"))


def mirror_rows(x):
    y = x + x[:, ::-1]
    y[:, 0] = 7
    return y


def neighbours(x):
    below = np.pad(x, ((0, 1), (2, 0)), "edge")[1:, :-2]
    return np.pad(x, ((1, 0), (0, 1)), constant_values=5)[:-1, 1:] + below


def plane_totals(x):
    planes = np.split(x, range(32, x.shape[1], 32), axis=1)
    return np.hstack([plane[:, ::-1].cumsum(1)[:, ::-1] for plane in planes])


def recurrence(x):
    h, values = 0, []
    for b in x.ravel().tolist():
        h = ((b | 1) * h + b - LEAST) % 2**64 + LEAST
        values.append(h)
    return values, h


def halve_until_small(x):
    while x.max() > 1:
        x = x // 2
    return x


REFERENCES = {
    "sum_rows": lambda x: x.sum(1),
    "best_of_columns": lambda x: x.argmax(0),
    "best_of_all": np.argmax,
    "scan_rows": lambda x: x.cumsum(1),
    "scan_columns": lambda x: x[::-1].cumsum(0)[::-1] - x,
    "centre_rows": lambda x: x - x.max(1, keepdims=True),
    "centre_all": lambda x: x - x.max(),
    "add_rows": lambda x: (2 * x.sum(0), x.sum()),
    "mirror_rows": mirror_rows,
    "triangle": lambda x: [row[:i] @ row[:i][::-1] for i, row in enumerate(x)],
    "add_transposed": lambda x: (x + np.arange(x.shape[1])).T,
    "neighbours": neighbours,
    "plane_totals": plane_totals,
    "count_values": lambda x: np.bincount(x.ravel() + 9, minlength=19),
    "recurrence": recurrence,
    "halve_until_small": halve_until_small,
}


def integers(shape):
    return np.random.default_rng(shape).integers(-9, 10, shape)


@pytest.mark.parametrize("name", REFERENCES)
def test_matrix_kernels(kernels, device, name):
    for x in [*map(integers, SHAPES), integers((77, 130)).T]:
        result = getattr(kernels, name)(x, device=device)
        np.testing.assert_equal(result, REFERENCES[name](x), err_msg=f"shape {x.shape}")


def test_product(kernels, device):
    for x in integers((3, 2)), integers((70, 77)), integers((77, 70)).T, integers((2, 5000)):
        np.testing.assert_equal(kernels.gram(x, device=device), x @ x.T)
    x = integers((83, 83))
    np.testing.assert_equal(kernels.square(x, device=device), x @ x)


def test_middle_axis(kernels, device):
    for x in integers((3, 200, 70)), integers((200, 70, 3)), integers((2, 0, 3)):
        np.testing.assert_equal(kernels.sum_middle(x, device=device), x.sum(1))


def test_narrow_positions_through_a_strided_view(kernels, device):
    y = np.zeros((70_000, 3), np.uint16)
    kernels.positions(y[:, 1], device=device)
    np.testing.assert_equal(y, np.arange(70_000).astype(np.uint16)[:, None] * [0, 1, 0])
