import pytest
from backend.rig import CPUS, GPUS, skip_unless_runnable


@pytest.fixture(params=[*CPUS, *GPUS])
def machine(request):
    skip_unless_runnable(request.param)
    return request.param


@pytest.fixture(params=GPUS)
def gpu(request):
    return request.param
