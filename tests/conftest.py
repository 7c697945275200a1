"""What every test shares: a private cache, and the devices of this machine."""

import ctypes
import functools
import gc
import os
from collections import defaultdict

import pytest

from klc.runtime.native import services

os.environ["KLC_VERIFY"] = "1"
# JAX would otherwise take most of a GPU that other test processes share.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


@functools.cache
def has_gpu():
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="also run slow or memory-hungry tests")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")
    if is_huge(item) and not item.config.getoption("--huge"):
        pytest.skip("is slow, or needs several gigabytes; pass --huge")


def is_huge(item):
    """`huge("sim")` holds only on that device."""
    device = item.callspec.params.get("device") if hasattr(item, "callspec") else None
    return any(not mark.args or device in mark.args for mark in item.iter_markers("huge"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Shares the cases of a test with `devices_in_turn` among its devices. The rest are `huge`."""
    tests = defaultdict(lambda: defaultdict(list))
    for item in items:
        params = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        takes_turns = item.get_closest_marker("devices_in_turn") and params.pop("device", None)
        if takes_turns and not (item.get_closest_marker("gpu") or is_huge(item)):
            tests[item.function][repr(params)].append(item)
    for cases in tests.values():
        for turn, devices in enumerate(cases.values()):
            # Even a lone case runs on the first two: the CPU and a simulator.
            used = devices[: max(len(cases), 2)]
            for item in set(devices) - set(used[turn % len(used) :: len(cases)]):
                item.add_marker("huge")


def pytest_collection_finish():
    # Compiling makes many short-lived objects, and each full collection walks all of PyTorch.
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["KLC_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=["cpu", "sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def set_threads():
    before = services.threads()
    yield services.set_threads
    services.set_threads(before)
