"""Tensors that are updated, traded or partly written cost no more passes than they need."""

import numpy as np
import pytest
from schedule.examples import (
    AVX512,
    GPU,
    chosen,
    compiled_with,
    example,
    planned,
    preferring,
    scheduled,
    spaces,
)
from schedule.test_shapes import integers

import klc
from klc.compiler import pipeline
from klc.compiler.lane import ops as lane
from klc.compiler.schedule.ops import Grid
from klc.lang.ir.ops import For, Store
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import find

SCATTER = """kernel k(x: i64[B, D], ids: i64[B], mut table: atomic[i64][V, D]) {
    parallel b in B { table[ids[b], :] += x[b, :] }
}"""

SCATTER_AND_COUNT = """kernel k(x: i64[B, D], ids: i64[B], mut table: atomic[i64][V, D]) -> (
    counts: atomic[i64][V],
) {
    parallel b in B {
        if ids[b] >= 0 {
            table[ids[b], :] += x[b, :]
            counts[ids[b]] += 1
        }
    }
}"""

SWAPS = """kernel k(mut a: i64[N], mut b: i64[N], mut c: i64[N], steps: i64) requires N >= 2 {
    for step in steps {
        c[1:] = a[: N - 1] - b[1:] + c[0]
        (a, c) = (c, a)
        if a[1] % 3 == 0 { (a, b) = (b, a) }
        b[0] += step
    }
}"""

STEPS = """kernel k(mut u: i64[N], steps: i64) {
    for _ in steps { u = u[::-1] - 2 * u }
}"""

SKIPPED_ROWS = """kernel k(x: i64[B, N], kind: i64[B]) -> (y: i64[B, N]) {
    parallel b in B {
        if kind[b] < -3 { continue }
        if kind[b] < 3 { y[b] = x[b] - max(x[b]) } else { y[b, 0] = 1 }
    }
}"""

WEIGHTS = """kernel k(x: f32[B, N]) -> (dw: f32[N]) {
    parallel b in B { dw += x[b] * max(x[b]) }
}"""


def test_rows_that_data_picks(device):
    x, ids, table = integers((301, 37)), integers((301,)) + 9, integers((19, 40))
    expected = table.copy()
    np.add.at(expected[:, 3:], ids, x)
    kernel = klc.compile(SCATTER).k
    kernel(x, ids, table[:, 3:], device=device)
    np.testing.assert_equal(table, expected)
    ids[200] = -1
    with pytest.raises(klc.KernelError, match="outside `table`"):
        kernel(x, ids, table[:, 3:], device=device)


def test_an_owner_runs_the_rest_of_an_iteration_once(device):
    x, ids, table = integers((301, 37)), integers((301,)), integers((10, 37))
    expected = table.copy()
    np.add.at(expected, ids[ids >= 0], x[ids >= 0])
    counts = klc.compile(SCATTER_AND_COUNT).k(x, ids, table, device=device)
    np.testing.assert_equal((table, counts), (expected, np.bincount(ids[ids >= 0])))


def test_rows_of_atomics_move_together():
    extents = {"B": 4096, "D": 1024, "V": 50_000}
    assert not find(planned(SCATTER, AVX512, **extents).launches[0].body, lane.Update)
    assert chosen(scheduled(SCATTER, GPU, **extents), "order") == ["interleaved"]


def test_swaps_of_three_tensors(device):
    kernel = klc.compile(SWAPS).k
    for steps in 0, 1, 4, 7:
        whole = integers((3, 45))
        a, b, c = whole.copy()
        for step in range(steps):
            c[1:] = a[:-1] - b[1:] + c[0]
            a, c = c, a
            a, b = (b, a) if a[1] % 3 == 0 else (a, b)
            b[0] += step
        kernel(*whole, steps, device=device)
        np.testing.assert_equal(whole, [a, b, c])


def test_a_tensor_that_each_step_replaces(device):
    kernel = klc.compile(STEPS).k
    for steps in range(4):
        expected = u = integers((90,))[::2]
        for _ in range(steps):
            expected = expected[::-1] - 2 * expected
        expected = expected.copy()
        kernel(u, steps, device=device)
        np.testing.assert_equal(u, expected)


def test_a_step_copies_nothing():
    [loop] = (op for op in scheduled(STEPS, GPU, N=1 << 20).kernel.body if isinstance(op, For))
    assert all(op.value.definition for op in find(loop.body, Store))


def test_only_skipped_rows_are_cleared(device):
    x, kind, y = integers((23, 45)), integers((23,)), np.full((23, 45), 7)
    expected = np.where((kind[:, None] >= -3) & (kind[:, None] < 3), x - x.max(1)[:, None], 0)
    expected[kind >= 3, 0] = 1
    klc.compile(SKIPPED_ROWS).k(x, kind, out=y, device=device)
    np.testing.assert_equal(y, expected)
    assert len(find(scheduled(SKIPPED_ROWS, GPU, B=4096, N=4096).kernel.body, Grid)) == 1


def test_a_private_copy_stays_in_registers(device):
    x = integers((70, 131)).astype(np.float32)
    with compiled_with(preferring(local_copies=True), WEIGHTS) as kernels:
        np.testing.assert_equal(kernels.k(x, device=device), (x * x.max(1)[:, None]).sum(0))
    assert spaces(scheduled(WEIGHTS, GPU, B=16384, N=4096))["partial"] == "registers"


def test_many_updates_in_each_iteration_need_no_longer_chunk():
    source = """kernel k(x: f32[N, 16], label: i64[N]) -> (total: atomic[f32][32, 16]) {
        elementwise i in N {
            if label[i] >= 0 { total[label[i]] += x[i] }
        }
    }"""
    schedule = pipeline.schedule(*example(source, GPU, N=1 << 21), preferring(mapping="lanes"))
    [blocks] = find(schedule.kernel.body, Grid)[-1].extents[1:]
    assert blocks.substitute(lambda _: Poly.of(1 << 21)).constant >= 256
