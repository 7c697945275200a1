"""How Python's values reach a kernel, and how those that do not fit are refused."""

import array
import inspect
import pickle
import re
import weakref

import ml_dtypes
import numpy as np
import pytest

import klc


def f32(*shape):
    return np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


def test_arguments_go_by_position_or_name(ops):
    for y in (ops.head(f32(5), 2), ops.head(f32(5), k=2), ops.head(k=2, x=f32(5))):
        assert y.tolist() == [0, 1]


def test_a_mut_parameter_changes_and_nothing_is_returned(ops, device):
    x = f32(3)
    assert ops.scale(x, device=device) is None
    ops.scale(x, 0.25, device=device)
    assert x.tolist() == [0, 0.5, 1]


def test_several_results_are_a_named_tuple_that_pickles(ops, device):
    results = pickle.loads(pickle.dumps(ops.halves(f32(4), device=device)))
    assert results._fields == ("low", "high")
    assert (results.low.tolist(), results[1].tolist()) == ([0, 1], [2, 3])


def test_out_may_give_some_results(ops):
    high = np.zeros(2, np.float32)
    results = ops.halves(f32(4), out=(None, high))
    assert results.high is high
    assert (results.low.tolist(), high.tolist()) == ([0, 1], [2, 3])


def test_a_scalar_result_is_a_0d_array_and_can_be_passed_on(ops, device):
    s = ops.total(f32(4), device=device)
    assert (type(s), s.shape, s) == (np.ndarray, (), 6)
    x = f32(2)
    ops.scale(x, s)
    assert x.tolist() == [0, 6]


def test_results_are_aligned_to_a_cache_line(ops):
    assert all(ops.plus_one(f32(n)).ctypes.data % 64 == 0 for n in range(20, 30))
    x = f32(5)
    repeated = [ops.plus_one(x) for _ in range(20)]
    assert len({y.ctypes.data for y in repeated}) == 20
    assert all(y.ctypes.data % 64 == 0 and (y == x + 1).all() for y in repeated)
    memory = weakref.ref(repeated.pop().base)
    assert memory() is None


def test_a_dimension_is_solved_from_an_expression(ops):
    assert ops.differences([1, 4, 9]).tolist() == [3, 5]


def test_constants_are_defaulted_named_or_inferred(ops):
    assert ops.times([1]).tolist() == [3]
    assert ops.times([1], K=5).tolist() == [5]
    assert ops.width(f32(2, 7)) == 7


@pytest.mark.parametrize(
    ("value", "dtype"),
    [([1, 2], "int64"), ([1, 2.5], "float32"), ([], "float32"), ([True], "bool"), ((3,), "int64")],
)
def test_a_list_gives_an_open_generic_its_default_type(ops, value, dtype):
    y = ops.copy(value)
    assert (y.dtype, y.tolist()) == (dtype, list(value))


@pytest.mark.parametrize("name", ["bf16", klc.Elem.parse("bf16"), ml_dtypes.bfloat16])
def test_a_type_is_named_in_any_usual_way(ops, name):
    assert ops.copy([259, 257, 511], T=name).tolist() == [260, 256, 512]


def test_a_type_may_come_from_out_or_from_a_numpy_scalar(ops):
    assert ops.copy([0.1], out=np.zeros(1)).tolist() == [0.1]
    assert ops.filled(1, np.float64(0.1)).tolist() == [0.1]


@pytest.mark.parametrize("name", ["f8e4m3", "f8e5m2", "f16", "bf16", "f32", "f64"])
def test_a_scalar_keeps_its_value_at_every_width(ops, device, name):
    y = ops.filled(2, 0.25, T=name, device=device)
    assert (y.dtype, y.tolist()) == (klc.Elem.parse(name).dtype, [0.25, 0.25])


def test_the_largest_integers_arrive_whole(ops):
    assert ops.filled(1, 2**64 - 1, T="u64").tolist() == [2**64 - 1]
    assert ops.copy([-(2**63), 2**63 - 1]).tolist() == [-(2**63), 2**63 - 1]


def test_buffers_are_read_and_written_in_place(ops):
    buffer = array.array("f", [1, 2, 3, 4])
    ops.scale(memoryview(buffer)[::2])
    assert buffer.tolist() == [2, 2, 6, 4]
    assert ops.plus_one(b"\x01\x02").tolist() == [2, 3]


REFUSALS = {
    "takes 2 arguments, but got 3": lambda ops: ops.add(1, 2, 3),
    "needs `b`": lambda ops: ops.add(1),
    "got `a` twice": lambda ops: ops.add(1, 2, a=1),
    "no parameter or generic `y`; to receive": lambda ops: ops.add(1, 2, y=f32()),
    "`b` must hold f32, but holds f64": lambda ops: ops.add(f32(2), np.zeros(2)),
    "`y` must hold f32, to match `x`": lambda ops: ops.plus_one(f32(2), out=np.zeros(2)),
    "`x` must hold f16, as T = f16 was passed": lambda ops: ops.plus_one(f32(2), T="f16"),
    "but holds bool": lambda ops: ops.plus_one(np.zeros(2, bool)),
    "`T` must be f": lambda ops: ops.plus_one([1], T="float"),
    "`K` must be a number": lambda ops: ops.times([1], K="3"),
    "type timedelta64": lambda ops: ops.plus_one(np.zeros(2, "m8")),
    "byte order": lambda ops: ops.plus_one(np.zeros(2, ">f4")),
    "masked array": lambda ops: ops.plus_one(np.ma.zeros(2)),
    "`x` must be an array, but got a value of type str": lambda ops: ops.plus_one("text"),
    "equal lengths": lambda ops: ops.plus_one([[1, 2], [3]]),
    "must hold numbers": lambda ops: ops.plus_one([1, None]),
    "must be an integer (i64), but got the float 2.0": lambda ops: ops.head(f32(3), 2.0),
    "must fit u8, from 0 to 255, but got 256": lambda ops: ops.filled(1, 256, T="u8"),
    "must fit i32": lambda ops: ops.times([2**31]),
    "`by` must be a number": lambda ops: ops.scale(f32(2), f32(2)),
    "`x` is written, so it must be an array": lambda ops: ops.scale([1.0]),
    "with 1 axis, but has shape [2, 2]": lambda ops: ops.copy(f32(2, 2)),
    "with at least 1 axis": lambda ops: ops.add_bias(1.0, f32(1)),
    "`bias` must have shape [N] with N = 3 (from `x`), but has shape [1]": (
        lambda ops: ops.add_bias(f32(2, 3), f32(1))
    ),
    "`b` has [2] for `*S`, which does not broadcast": lambda ops: ops.add(f32(3), f32(2)),
    "`total` is `mut`, so it cannot stretch": lambda ops: ops.accumulate(f32(3), f32(2, 3)),
    "makes `2 * D` equal its extent 5": lambda ops: ops.halves(f32(5)),
    "makes `N + 1` equal its extent 0": lambda ops: ops.differences(f32(0)),
    "requires `k <= N`, which is false with N = 3 (from `x`), k = 4": (
        lambda ops: ops.head(f32(3), 4)
    ),
    "would have the extent `k` = -1": lambda ops: ops.head(f32(3), -1),
    "would have the extent `h` = 281474976710656": lambda ops: ops.grid(2**48, 0),
    "whose size overflows": lambda ops: ops.grid(2**40, 2**40),
    "a dimension must be below 2^48": lambda ops: ops.total(np.broadcast_to(f32(), (2**24, 2**24))),
    "the output for `y` must have shape [2]": lambda ops: ops.add(f32(2), 1, out=f32(1, 2)),
    "has 2 results, but `out` holds 1": lambda ops: ops.halves(f32(2), out=f32(1)),
    "`device` must be": lambda ops: ops.add(1, 2, device="gpu"),
    "`stream` is for a GPU": lambda ops: ops.add(1, 2, stream=0),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(ops, message):
    with pytest.raises(klc.ArgumentError, match=re.escape(message)) as caught:
        REFUSALS[message](ops)
    assert re.search(r"\n  kernel .*\n  at .*calls\.kl:\d+$", str(caught.value))


@pytest.mark.parametrize("extent", [2.5, True])
def test_a_constant_that_is_an_extent_must_be_an_integer(extent):
    ones = klc.compile("kernel ones[const K]() -> (y: f32[K]) { y = 1 }").ones
    with pytest.raises(klc.ArgumentError, match="must be a whole number"):
        ones(K=extent)


def test_a_result_too_large_for_memory_is_a_device_error(ops):
    with pytest.raises(klc.DeviceError, match="out of memory"):
        ops.grid(2**30, 2**30)


def test_a_failed_check_shows_its_place_and_the_kernel_still_works(ops, device):
    with pytest.raises(klc.KernelError) as caught:
        ops.gather(f32(13), [0, 77], device=device)
    text = str(pickle.loads(pickle.dumps(caught.value)))
    assert re.search(r"calls\.kl:\d+", text)
    assert all(part in text for part in ("y[i] = x[index[i]]", "77", "13"))
    assert ops.gather(f32(13), [0, 7], device=device).tolist() == [0, 7]


def test_bad_source_is_refused_when_it_is_loaded():
    with pytest.raises(klc.CompileError) as caught:
        klc.compile("kernel k(x: f32[N]) -> (y: f32[N]) {\n    y = z\n}")
    assert [diagnostic.line for diagnostic in caught.value.diagnostics] == [2]


def test_a_kernel_describes_itself(ops):
    assert list(inspect.signature(ops.plus_one).parameters) == ["x", "T", "out", "device", "stream"]
    assert inspect.signature(ops.scale).parameters["by"].default == 2
    assert "Adds one to every element." in inspect.getdoc(ops.plus_one)
    assert "kernel add(a: f32[*S], b: f32[*S])" in repr(ops.add)
    assert ops.plus_one.__doc__ in ops.__doc__


def test_any_name_can_be_a_kernel_or_a_parameter():
    names = ["path", "name", "kernels", "load", "unit", "_unit"]
    module = klc.compile(
        "\n".join(
            f"kernel {name}(self: i64, lambda: i64) -> (y: i64) {{ y = self }}" for name in names
        )
    )
    assert sorted(name for name in dir(module) if not name.startswith("__")) == sorted(names)
    assert module.path(self=4, **{"lambda": 0}) == 4
    assert "lambda_" in inspect.signature(module.path).parameters
    with pytest.raises(AttributeError, match="has no kernel 'pth'; it has `path`"):
        _ = module.pth


def test_threads_are_counted_and_checked(python):
    before = klc.get_num_threads()
    klc.set_num_threads(3)
    assert klc.get_num_threads() == 3
    klc.set_num_threads(before)
    for count in (0, -1, 1.5, "2", 10**9):
        with pytest.raises(klc.ArgumentError, match="number of threads"):
            klc.set_num_threads(count)
    assert python("import klc; print(klc.get_num_threads())", KLC_NUM_THREADS="5") == "5"
