"""What the GPU's services ask of the driver, seen by a mock of it.

Only tests marked `gpu` run kernels.
"""

import pickle
import subprocess
import sys

import pytest

import klc
from klc.compiler.abi.entry import Status
from klc.compiler.abi.structures import EntryContext
from klc.compiler.native.words import StructView, give_if, stack
from klc.runtime.native import tracing

CALLER = """
import ctypes, os, pickle, sys
from klc.lang.errors import DeviceError
from klc.runtime.native.gpu import GpuServices, GpuExecutable

name = ctypes.create_string_buffer(b"first")
gpu = GpuServices(3, context=0xC0)
executable = GpuExecutable(pickle.load(sys.stdin.buffer), gpu, [ctypes.addressof(name)])
for blocks, size in [(5, 64), (0, 0), (2**31, 8), (1, 2**50), (6, 8)]:
    if blocks == 6:
        os.environ["MOCK_SITE"] = "77"
    try:
        failure = executable.run({"blocks": blocks, "size": size}, stream=9)
        print(failure and failure[0], gpu.take_failure(), flush=True)
    except DeviceError as error:
        print(error, flush=True)
"""

EXPECTED = """\
pool 1 0 1 3
allocate 64 on 9
launch first 5 x 128 on 9 with 132
copy 64 on 9
wait for 9
free on 9
None None
allocate 1 on 9
wait for 9
free on 9
None None
allocate 8 on 9
free on 9
the CUDA driver reported CUDA_ERROR_INVALID_VALUE
the GPU is out of memory for the kernel's temporary tensors
allocate 8 on 9
launch first 6 x 128 on 9 with 132
copy 8 on 9
wait for 9
free on 9
77 None
"""


def allocate_launch_and_fetch(address, slots):
    context, captures = StructView(EntryContext, address), stack(1)
    scratch = context.allocate(address, slots[1])
    give_if(scratch == 0, Status.OUT_OF_MEMORY)
    captures[0] = context.workers
    status = context.launch(address, 0, 0, slots[0], captures, 1, 0)
    give_if(status, status)
    return context.fetch(address, stack(8), scratch, slots[1])


def test_the_calls_that_reach_the_driver(variant_of, mock_driver):
    variant = pickle.dumps(variant_of(allocate_launch_and_fetch, "blocks", "size"))
    done = subprocess.run(
        [sys.executable, "-c", CALLER], input=variant, env=mock_driver, capture_output=True
    )
    assert done.stdout.decode() == EXPECTED, done.stderr.decode()


CENTRE = """
kernel centre(x: f32[N]) -> (y: f32[N]) {
    let middle = mean(x)
    @trace("subtract")
    y = x - middle
}
"""


@pytest.mark.gpu
def test_scratch_can_be_captured_in_a_graph():
    torch = pytest.importorskip("torch")
    centre, x = klc.compile(CENTRE).centre, torch.zeros(1 << 22, device="cuda")
    centre(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = centre(x)
    for top in (2, 6):
        x[::2] = top
        graph.replay()
        assert (y.abs() == top / 2).all()


@pytest.mark.gpu
def test_launches_are_timed_on_the_gpu():
    torch = pytest.importorskip("torch")
    centre, x = klc.compile(CENTRE).centre, torch.zeros(1 << 22, device="cuda")
    for _ in range(3):
        centre(x)
    with tracing.trace() as spans:
        centre(x)
    assert len(spans) > 1 and spans[-1].label == "subtract"
    assert all(span.device == "cuda" and span.duration_us > 0 for span in spans)
    assert spans[0].start_us < spans[-1].start_us
