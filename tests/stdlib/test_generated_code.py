"""What keeps the library fast on a GPU, checked in its PTX."""

import re

import pytest
from typer.testing import CliRunner

from klc.cli.main import app


def ptx(call, tmp_path, attribute=""):
    path = tmp_path / "one.kl"
    path.write_text(
        f"import nn\n{attribute}\nkernel one(x: f32[N]) -> (y: f32[N]) {{ y = {call}(x) }}\n"
    )
    result = CliRunner().invoke(app, ["compile", str(path), "--target", "cuda", "--emit", "ptx"])
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("call", ["exp", "log", "erf", "sin", "nn.silu", "nn.gelu"])
def test_common_functions_need_no_slow_instruction(call, tmp_path):
    code = ptx(call, tmp_path)
    assert "fma.rn.f32" in code
    assert re.findall(r"\b(?:call|div|rcp|sqrt)\b|\.f64|\.approx|\.local", code) == []


@pytest.mark.parametrize(
    ("call", "instruction"),
    [("exp", "ex2"), ("log", "lg2"), ("sin", "sin"), ("tanh", "tanh"), ("nn.silu", "rcp")],
)
def test_fast_uses_the_hardware(call, instruction, tmp_path):
    assert f"{instruction}.approx" in ptx(call, tmp_path, "@fast")
