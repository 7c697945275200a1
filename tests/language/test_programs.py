"""Runs the `test` blocks of run/ and of the tour, on every device."""

import functools
import re
from pathlib import Path

import pytest

import klc
from klc.runtime.code.unit import open_unit
from klc.runtime.python.kernel import Kernel

HERE = Path(__file__).parent
FILES = [*sorted((HERE / "run").glob("*.kl")), HERE / "tour.kl"]
TESTS = [
    pytest.param(path, name, id=f"{path.stem}: {name}")
    for path in FILES
    for name in re.findall(r'^test "(.*)" \{', path.read_text("utf-8"), re.MULTILINE)
]

unit_of = functools.cache(open_unit)


@pytest.mark.parametrize(("path", "name"), TESTS)
def test_block(path, name, device):
    Kernel(unit_of(path), f'test "{name}"')(device=device)
    klc.synchronize()
