"""The three ways from a source to a call: a `.kl`, a `.klm`, and the C export.

Each gives something to call with a list of arguments and a list of outputs.
"""

import contextlib
import tempfile
from pathlib import Path

from typer.testing import CliRunner

import klc
from fuzz.exported import ExportedKernel
from klc.cli.main import app

ROUTES = ("kl", "klm", "c")


class BuildError(Exception):
    """`klc compile` failed. The message is what it printed."""


class PythonKernel:
    allocates = True
    set_num_threads = staticmethod(klc.set_num_threads)

    def __init__(self, module, device, works_in_place):
        self._kernel, self._device, self.works_in_place = module.main, device, works_in_place

    def __call__(self, arguments, outputs):
        out = outputs[0] if len(outputs) == 1 else tuple(outputs) or None
        results = self._kernel(*arguments, out=out, device=self._device)
        return [results] if len(outputs) == 1 else results or ()


def open_kernel(source, device, route):
    if route == "kl":
        return PythonKernel(klc.compile(source), device, works_in_place=True)
    if route == "klm":
        with _built(source, device, "klm", "random.klm") as path:
            return PythonKernel(klc.load(path), device, works_in_place=False)
    with _built(source, device, "shared", "librandom.so") as path:
        return ExportedKernel(path, "random", device)


@contextlib.contextmanager
def _built(source, device, kind, name):
    with tempfile.TemporaryDirectory() as folder:
        file, output = Path(folder, "random.kl"), Path(folder, name)
        file.write_text(source)
        words = ["compile", str(file), "--target", device, "--emit", kind, "-o", str(output)]
        done = CliRunner().invoke(app, words, catch_exceptions=False)
        if done.exit_code:
            raise BuildError(done.output)
        yield output
