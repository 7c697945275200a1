"""Subscripts from the end, `wrapped`, several index tensors, and the functions that rearrange."""

import numpy as np
import pytest

import klc

RNG = np.random.default_rng(0)
X = RNG.integers(-99, 99, (5, 37)).astype(np.float32)
ROWS, COLUMNS = np.int32([[4], [0], [4]]), np.int64([36, 0, 7, 7])
CUBE = X[:, :36].reshape(5, 4, 9)
NEIGHBOURS = np.roll(X, 1, 0) + np.roll(X, -1, 1)

# Each is a result's shape, its value in KL, and its value in NumPy.
CASES = {
    "from the end": [
        ("N - 2", "x[-1, 1:-1]", X[-1, 1:-1]),
        ("M - R", "x[:-R, -R - 1] + x.shape[-1]", X[:-2, -3] + 37),
        ("3", "x[0, -1:-4:-1]", X[0, -1:-4:-1]),
        ("2", "padded(x, 7)[-1:1, 0]", [7, X[0, 0]]),
        ("M, N", "[wrapped(x)[i - 1, j] + wrapped(x)[i, j + 1] for (i, j) in (M, N)]", NEIGHBOURS),
        ("90", "wrapped(x)[s, -45:45]", X[-7 % 5, np.arange(-45, 45) % 37]),
        ("3, 4", "x[rows, columns]", X[ROWS, COLUMNS]),
        ("3, 2, 4", "reshape(x[:, :36], (M, 4, -1))[rows, :, [8, 0]]", CUBE[ROWS, :, [8, 0]]),
        ("M, N", "x - max(x, axis = 1, keepdims = true)", X - X.max(1, keepdims=True)),
        ("M, N", "x - reduce(min, x, axis = 1, keepdims = true)", X - X.min(1, keepdims=True)),
        ("1, 1", "f32(argmin(x, keepdims = true))", X.argmin(keepdims=True)),
        ("N, M", "max(x.T, -3, x[0][:, None])", np.maximum(np.maximum(X.T, -3), X[0][:, None])),
    ],
    "rearranged": [
        ("M + 1, N", "concat((x[-1:], x))", np.concatenate((X[-1:], X))),
        ("2 * N + 2", "concat((x[0], [1, 2], i32(x[1])))", np.concatenate((X[0], [1, 2], X[1]))),
        ("M, N + 1", "concat((x, x[:, :1]), axis = -1)", np.concatenate((X, X[:, :1]), -1)),
        ("M, N", "roll(x, s)", np.roll(X, -7)),
        ("M, N", "roll(x, (s, 40), axis = (0, 1))", np.roll(X, (-7, 40), (0, 1))),
        ("M, N", "flip(x) - flip(x, 0)", np.flip(X) - np.flip(X, 0)),
        ("M, N", "tril(x) + 2 * triu(x, -s)", np.tril(X) + 2 * np.triu(X, 7)),
        ("M, N", "outer(x[:, 0], x[0]) + eye(M, N, 2)", np.outer(X[:, 0], X[0]) + np.eye(5, 37, 2)),
        ("9", "linspace(-1, 3, 9) + linspace(0, 9, 9, false)", np.linspace(-1, 11, 9)),
        ("cdiv(N, 8)", "x[0, ::8]", X[0, ::8]),
        ("N", "cdiv(i32(x[0]), s)", np.ceil(X[0] / -7)),
    ],
}


@pytest.mark.parametrize("cases", CASES.values(), ids=CASES)
def test_against_numpy(cases, device):
    results = ", ".join(f"y{k}: f32[{shape}]" for k, (shape, _, _) in enumerate(cases))
    body = "\n".join(f"y{k} = {text}" for k, (_, text, _) in enumerate(cases))
    kernel = klc.compile(f"""
        const R = 2
        kernel f(x: f32[M, N], rows: i32[3, 1], columns: i64[4], s: i64) -> ({results}) {{ {body} }}
    """).f
    for got, (_, text, expected) in zip(
        kernel(X, ROWS, COLUMNS, -7, device=device), cases, strict=True
    ):
        np.testing.assert_array_equal(got, expected, err_msg=text)


FAILING = klc.compile("""
    kernel image(x: f32[B, C], mask: f32[H, W]) -> (y: f32[B, H, W]) requires C == H * W {
        y = reshape(x, (-1, H, W)) * mask
    }
    kernel totals(x: f32[N], m: i64, n: i64) -> (y: f32, z: f32) {
        y = reshape(x, (m, n))[-1, 0]
        z = reshape(x, (2, -1))[1, 0] + wrapped(x)[5]
    }
""")


def test_reshape_honours_requires(device):
    got = FAILING.image(X[:, :36], X[:4, :9], device=device)
    np.testing.assert_array_equal(got, CUBE * X[:4, :9])


def test_reshape_checks_sizes_that_only_the_run_knows(device):
    x = np.arange(6, dtype=np.float32)
    assert FAILING.totals(x, 3, 2, device=device) == (4, 8)
    for arguments, message in [
        ((x, 4, 2), r"6 elements into the shape \[4, 2\]"),
        ((x[:3], 3, 1), r"3 elements into the shape \[2, 1\]"),
        ((x[:0], 1 << 32, 1 << 32), "0 elements into the shape"),
        ((x[:0], 0, 2), r"index \[-1, 0\] is outside"),
    ]:
        with pytest.raises(klc.KernelError, match=message):
            FAILING.totals(*arguments, device=device)
            klc.synchronize()
