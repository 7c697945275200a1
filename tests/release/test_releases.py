"""What was written against a release keeps working.

Each folder here belongs to one release, passes under that release, and is never edited afterwards.
A new release adds a folder. A folder holds:

    *.kl           programs, whose `test` blocks must pass
    kernels.klm    a module that the release itself built, by the command at the top of kernels.kl
    script.py      the Python names and arguments
    commands.py    the commands and their flags
    caller.c       the exported C functions and their header

Only public names are used, here too, so any release's own pytest can run this file.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

RELEASES = sorted(module.parent for module in Path(__file__).parent.glob("*/kernels.klm"))

# The scripts import `kernels.klm`. Transformers installs a Python package of that name, which wins.
WITHOUT_INSTALLED_KERNELS = """
import runpy
from importlib.machinery import PathFinder

find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "kernels" else find(name, *rest)
runpy.run_path("script.py", run_name="__main__")
"""


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def run(request, tmp_path):
    """Runs a command that must succeed, in a copy of the release's folder."""
    folder = shutil.copytree(request.param, tmp_path / "release")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    def run(*command):
        done = subprocess.run(
            command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_programs(run, target):
    summary = run("klc", "test", ".", "-I", "include", "--target", target).splitlines()[-1]
    assert int(summary.split()[0]) > 0


def test_python_script(run, device):
    run(sys.executable, "-c", WITHOUT_INSTALLED_KERNELS, device)


def test_commands(run):
    run(sys.executable, "commands.py")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_c_caller(run):
    run("klc", "compile", "kernels.kl", "-I", "include", "--emit", "shared", "-o", "libkernels.so")
    run("cc", "-Wall", "-Werror", "caller.c", "./libkernels.so", "-o", "caller")
    run("./caller")
