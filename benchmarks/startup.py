"""Whole processes that import, compile or load, and run `softmax` once on the CPU."""

from __future__ import annotations

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.results import KL, Measurement, ResultLine
from benchmarks.rows import SUITE_SOURCE
from benchmarks.session import Session

RUN = """
x = np.arange(64 * 100, dtype=np.float32).reshape(64, 100) % 7
assert abs(softmax(x).sum() - 64) < 1e-3
"""

WITH_KL = f"""
import sys
import numpy as np
import klc
softmax = klc.load(sys.argv[1]).softmax
{RUN}"""

WITH_NUMBA = f"""
import math
import numpy as np
from numba import njit, prange

@njit(parallel=True, fastmath=True)
def softmax(x):
    y = np.empty_like(x)
    for i in prange(x.shape[0]):
        top, mass = x[i, 0], np.float32(0)
        for j in range(x.shape[1]):
            top = max(top, x[i, j])
        for j in range(x.shape[1]):
            y[i, j] = math.exp(x[i, j] - top)
            mass += y[i, j]
        for j in range(x.shape[1]):
            y[i, j] /= mass
    return y
{RUN}"""


def startup(session: Session) -> Iterator[ResultLine]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (kernel,) = re.findall(r"^kernel softmax.*?^}", SUITE_SOURCE.read_text(), re.M | re.S)
        source, module = folder / "softmax.kl", folder / "softmax.klm"
        source.write_text(kernel + "\n")

        def timed(*arguments: str | Path, runs: int, cache: str | None = None) -> Measurement:
            return _median([sys.executable, *arguments], runs, cache, folder, session.timeout)

        cold = {KL: timed("-c", WITH_KL, source, runs=3), "numba": timed("-c", WITH_NUMBA, runs=1)}
        yield ResultLine("empty cache", cold, 2)

        bare = {"import numpy": timed("-c", "import numpy", runs=7)}
        warm = timed("-c", WITH_KL, source, runs=7, cache="warm")
        yield ResultLine("warm cache", {KL: warm, **bare}, 1 / 2.5)

        built = timed("-m", "klc.cli", "compile", source, "-o", module, runs=0)
        loaded = built if built.failure else timed("-c", WITH_KL, module, runs=7)
        yield ResultLine(".klm, empty cache", {KL: loaded, **bare}, 1 / 2.5)


def _median(
    command: list[str | Path], runs: int, cache: str | None, folder: Path, timeout: float
) -> Measurement:
    """Times `runs` runs after one that writes the bytecode. With no `cache`, each starts empty."""
    environment = os.environ | {
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
    }
    seconds = []
    for _ in range(1 + runs):
        environment["KLC_CACHE_DIR"] = str(folder / (cache or tempfile.mkdtemp(dir=folder)))
        start = time.perf_counter()
        try:
            run = subprocess.run(command, env=environment, capture_output=True, timeout=timeout)
        except subprocess.TimeoutExpired:
            return Measurement(failure=f"no answer in {timeout:g} s")
        seconds.append(time.perf_counter() - start)
        if run.returncode:
            last_words = " ".join(run.stderr.decode(errors="replace").split())[-300:]
            return Measurement(failure=f"status {run.returncode}: {last_words}")
    return Measurement(statistics.median(seconds[1:]) if runs else None)
