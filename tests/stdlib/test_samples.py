"""Every sample passes its own tests, on every device."""

import runpy
from pathlib import Path

import pytest
from typer.testing import CliRunner

from klc.cli.main import app

SAMPLES = Path(__file__).parents[2] / "samples"
SOURCES = sorted(SAMPLES.glob("*.kl"))


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.stem)
@pytest.mark.huge("sim")
def test_passes_its_own_tests(path, device):
    result = CliRunner().invoke(app, ["test", str(path), "--target", device])
    assert result.exit_code == 0, result.output
    assert not result.output.startswith("0 passed")


def test_the_table_lists_them_all():
    table = (SAMPLES / "README.md").read_text()
    assert [path.name for path in SOURCES if f"({path.name})" not in table] == []


def test_calling_from_python(device, capsys):
    runpy.run_path(str(SAMPLES / "from_python.py"))["main"](device)
    printed = capsys.readouterr().out
    assert "[70.0, 0.0, 60.0]" in printed
    assert "index [99] is outside `x`" in printed
