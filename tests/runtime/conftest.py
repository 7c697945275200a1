"""Kernels that the runtime's tests share, and a way to run a fresh interpreter."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import klc


@pytest.fixture(scope="session")
def ops(private_cache):
    return klc.load(Path(__file__).with_name("calls.kl"))


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    folder = tmp_path / "cache"
    monkeypatch.setenv("KLC_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def python(tmp_path):
    """Runs a script in `tmp_path`, and gives what it printed."""

    def run(script, **environment):
        done = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(script)],
            cwd=tmp_path,
            env={**os.environ, **environment},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture
def no_compiler(monkeypatch):
    """Call it to make any later compilation fail the test."""

    def forbid():
        def refuse(program, request):
            pytest.fail(f"{request.kernel} was compiled")

        monkeypatch.setattr("klc.compiler.pipeline.compile_variant", refuse)

    return forbid
