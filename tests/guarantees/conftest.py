from pathlib import Path

import pytest

import klc


@pytest.fixture(scope="session")
def edges():
    return klc.load(Path(__file__).with_name("edges.kl"))
