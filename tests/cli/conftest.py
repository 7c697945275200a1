"""Runs `klc` in a scratch folder that holds `ops.kl`."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from klc.cli.main import app

OPS = Path(__file__).with_name("ops.kl").read_text()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("KLC_TRACEBACK", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "ops.kl").write_text(OPS)
    return tmp_path


class Klc:
    def __call__(self, line, status=0):
        runner = CliRunner()
        runner.mix_stderr = False  # The oldest typer mixes it into standard output.
        result = runner.invoke(app, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == status, result.output
        assert "a bug in klc" not in result.stderr
        return result

    def json(self, line):
        return json.loads(self(f"{line} --json").stdout)

    def refuses(self, line, cause, status=1):
        result = self(line, status)
        assert cause in result.stderr
        assert result.stdout == ""

    def process(self, line, **options):
        """The real process, started and not waited for."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        return subprocess.Popen([sys.executable, "-m", "klc.cli", *shlex.split(line)], **options)


@pytest.fixture
def klc():
    return Klc()
