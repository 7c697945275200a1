"""The sections of a run. Each yields its lines as they are measured, with their targets."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from benchmarks.attention_rows import ATTENTION
from benchmarks.corpus.section import corpus, tuning
from benchmarks.peers import COMPILING, takes_on
from benchmarks.product_rows import BACKWARD_PRODUCTS, GPU_ONLY, PRODUCTS, ProductRow
from benchmarks.results import KL, Measurement, ResultLine
from benchmarks.rows import BACKWARD, GROWING, NEIGHBOURS, ROW_LENGTHS, SUITE, SuiteRow
from benchmarks.session import Session
from benchmarks.startup import startup
from benchmarks.worker import ProbeError

OF_BEST_PEER = 0.95
OF_BEST_BACKWARD = 0.9
OF_LINEAR_SCALING = 0.8
OF_LINEAR_GROWTH = 10 / 12
OF_PEER_ON_NEW_SHAPES = 1 / 1.5
OF_PEER_IN_SORT = 0.8
OF_PEER_IN_TOPK = 1.5
OF_PEER_IN_FFT = 0.5
OF_EAGER_IN_TRAINING = 1.2
OF_COPY = 0.9
LENGTHS = 500
FUNCTION_LENGTH = 65536
"""Fits the second-level cache, and hides the cost of a call."""


def throughput(rows: tuple[SuiteRow, ...], session: Session) -> Iterator[ResultLine]:
    chosen, device = session.chosen(rows), session.device
    slow = [peer for peer in session.peers if peer in COMPILING]
    jobs = [(row, peer, device) for row in chosen for peer in slow if takes_on(peer, row)]
    session.side_by_side("throughput:fill_cache", jobs, alone=len(slow))
    for row in chosen:
        try:
            moved = session.worker.call("throughput:bytes_moved", row, device)
        except ProbeError as error:
            yield ResultLine(
                row.name, {KL: Measurement(failure=f"no reference: {error}")}, OF_BEST_PEER
            )
            continue
        sides = {
            side: session.measure("throughput:checked_time", row, side, device, session.seconds)
            for side in (KL, *(peer for peer in session.peers if takes_on(peer, row)))
        }
        yield ResultLine(
            row.name, sides, OF_BEST_PEER, moved=0 if row.kernel == "mandelbrot" else moved
        )


def backward(session: Session) -> Iterator[ResultLine]:
    peers = [peer for peer in session.peers if peer in ("eager", "compile")]

    def line(probe: str, row: SuiteRow | ProductRow, target: float) -> ResultLine:
        arguments = session.device, session.seconds
        sides = {side: session.measure(probe, row, side, *arguments) for side in (KL, *peers)}
        return ResultLine(f"{row.name}, backward", sides, target)

    for row in session.chosen(BACKWARD):
        yield line("backward:checked_time", row, OF_BEST_BACKWARD)
    for product in session.chosen(BACKWARD_PRODUCTS):
        yield line("backward:of_product", product, product.target)


def products(session: Session) -> Iterator[ResultLine]:
    device = session.device
    for row in session.chosen(PRODUCTS):
        if device == "cuda" or row.kernel not in GPU_ONLY:
            # `torch.compile` hands a bare product to the library that eager calls.
            peers = ("eager", "compile") if row.kernel in ("linear_gelu", "gated") else ("eager",)
            sides = {
                side: session.measure("products:checked_time", row, side, device, session.seconds)
                for side in (KL, *(peer for peer in peers if peer in session.peers))
            }
            yield ResultLine(row.name, sides, row.target, operations=row.operations)


def attention(session: Session) -> Iterator[ResultLine]:
    """A backward pass stands beside FlashAttention-2, and so does any row on a CPU."""
    device = session.device
    for row in session.chosen(ATTENTION):
        peers = ["flash"] if row.is_backward or device == "cpu" else ["cudnn", "flash"]
        if row.window:
            peers = ["flex"] if device == "cuda" and "compile" in session.peers else []
        sides = {
            side: session.measure("attention:checked_time", row, side, device, session.seconds)
            for side in (KL, *peers)
        }
        target = row.target if device == "cuda" else 1
        yield ResultLine(row.name, sides, target, operations=row.operations)


def llama(session: Session) -> Iterator[ResultLine]:
    shape = 2, max(4096 // session.shrink, 2)
    peers = [peer for peer in session.peers if peer in ("eager", "compile")]
    times, peaks = {}, {}
    for side in (KL, *peers):
        try:
            times[side], peaks[side] = session.worker.call(
                "llama:step", side, shape, session.shrink
            )
        except ProbeError as error:
            times[side] = peaks[side] = Measurement(failure=str(error))
    name = f"Llama 1B on {shape[0]} x {shape[1]} tokens"
    for peer in peers:
        target = OF_EAGER_IN_TRAINING if peer == "eager" else 1
        yield ResultLine(f"{name}, a step beside {peer}", {s: times[s] for s in (KL, peer)}, target)
    yield ResultLine(f"{name}, peak memory", peaks, 1, unit="bytes")


def calls(session: Session) -> Iterator[ResultLine]:
    length, peer = (2048, "eager") if session.device == "cuda" else (16, "numpy")
    sides = {
        side: session.measure("small_calls:add", side, length, session.device, session.seconds)
        for side in (KL, peer)
    }
    yield ResultLine(f"add, {length} elements, out= given", sides, 1)
    for allocates, results in ((False, "out= given"), (True, "new results")):
        arguments = LENGTHS, allocates, session.device, session.seconds
        sides = {
            side: session.measure("small_calls:lengths", side, *arguments) for side in (KL, peer)
        }
        yield ResultLine(f"add, {LENGTHS} lengths in turn, {results}", sides, OF_PEER_ON_NEW_SHAPES)


def functions(session: Session) -> Iterator[ResultLine]:
    for name in filter(session.wants, ("exp", "log", "tanh", "erf", "sin")):
        arguments = name, FUNCTION_LENGTH, session.threads, session.seconds
        sides = {
            side: session.measure("small_calls:function", side, *arguments)
            for side in ((KL, "eager") if name == "erf" else (KL, "eager", "numpy"))
        }
        yield ResultLine(f"{name}, {FUNCTION_LENGTH} f32, one thread", sides, 1)


def sorting(session: Session) -> Iterator[ResultLine]:
    on_gpu = session.device == "cuda"
    size = (10**8 if on_gpu else 10**7) // session.shrink
    sorts = [
        (name, length, 0) for name in ("sort", "argsort") for length in (32, 1000, 32768, size)
    ]
    for name, length, count in [*sorts, ("topk", 256, 8), ("topk", 128256, 50)]:
        shape = max(size // length, 1), length
        title = f"{name} {shape[0]}x{length} f32" + (f", k = {count}" if count else "")
        if session.wants(title):
            arguments = name, shape, count, session.device, session.seconds
            peers = ("eager",) if on_gpu or count else ("eager", "numpy")
            sides = {s: session.measure("sorting:ordered", s, *arguments) for s in (KL, *peers)}
            yield ResultLine(title, sides, OF_PEER_IN_TOPK if count else OF_PEER_IN_SORT)


def complex_numbers(session: Session) -> Iterator[ResultLine]:
    on_gpu = session.device == "cuda"
    shape = max((1 << 16 if on_gpu else 1 << 13) // session.shrink, 1), 1024
    peers = ("eager",) if on_gpu else ("eager", "numpy")
    mix_rivals, mix_target = (("copy",), OF_COPY) if on_gpu else (peers, 1)
    for name, title, others, target in (
        ("mix", "a * b * exp(1j * phase)", mix_rivals, mix_target),
        ("fft", "fft", peers, OF_PEER_IN_FFT),
    ):
        if session.wants(title := f"{title} {shape[0]}x{shape[1]} c64"):
            arguments = name, shape, session.device, session.seconds
            probe = "complex_numbers:checked_time"
            sides = {side: session.measure(probe, side, *arguments) for side in (KL, *others)}
            yield ResultLine(title, sides, target)


def threads(session: Session) -> Iterator[ResultLine]:
    row = SUITE[-1].fitted("cpu", session.shrink)

    def timed(count: int) -> Measurement:
        arguments = row, count, session.threads, session.seconds
        return session.measure("throughput:with_threads", *arguments)

    alone = timed(1)
    for count in range(2, session.threads + 1):
        if count.bit_count() == 1 or count == session.threads:
            sides = {KL: timed(count), "linear": _times(alone, 1 / count)}
            yield ResultLine(f"{row.name}, {count} threads", sides, OF_LINEAR_SCALING)


def growth(session: Session) -> Iterator[ResultLine]:
    def line(name: str, small: Measurement, large: Measurement) -> ResultLine:
        return ResultLine(name, {KL: large, "linear": _times(small, 10)}, OF_LINEAR_GROWTH)

    for row in session.chosen(GROWING):
        costs = (
            session.measure("throughput:unchecked_time", size, session.device, session.seconds)
            for size in (row, row.scaled(10))
        )
        yield line(f"{row.name}, 10 times the data", *costs)
    steps = max(2, 100 // session.shrink)
    for form in filter(session.wants, ("statements", "functions")):
        costs = (
            session.measure("compile_time:first_result", form, count, session.device)
            for count in (steps, 10 * steps)
        )
        yield line(f"compiling {10 * steps} {form}, from {steps}", *costs)


def memory(session: Session) -> Iterator[ResultLine]:
    # Scratch that earlier sections left with the process would not be seen.
    session.worker.stop()
    for row in session.chosen(SUITE):
        if row.kernel != "mandelbrot":
            sides = {
                KL: session.measure("memory:temporary_bytes", row, session.device),
                "largest input": session.measure("memory:largest_input", row, session.device),
            }
            yield ResultLine(row.name, sides, target=2, unit="bytes")


def _times(measurement: Measurement, factor: float) -> Measurement:
    return replace(measurement, cost=measurement.cost and measurement.cost * factor)


SECTIONS: dict[str, Callable[[Session], Iterator[ResultLine]]] = {
    "suite": partial(throughput, SUITE),
    "backward": backward,
    "products": products,
    "attention": attention,
    "llama": llama,
    "calls": calls,
    "startup": startup,
    "threads": threads,
    "functions": functions,
    "sorting": sorting,
    "complex": complex_numbers,
    "growth": growth,
    "memory": memory,
    "neighbours": partial(throughput, NEIGHBOURS),
    "lengths": partial(throughput, ROW_LENGTHS),
    "corpus": corpus,
    "tuning": tuning,
}
ONLY_ON = {"startup": "cpu", "threads": "cpu", "functions": "cpu", "llama": "cuda"}
