"""The package, built and installed with no network, works away from the checkout."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
FOLDERS = PROJECT["tool"]["setuptools"]["package-dir"]
# The editor extension is installed from the checkout.
NOT_SHIPPED = {"__pycache__", "vscode"}

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


def pip(*words):
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", *words]
    subprocess.run([*command, "--quiet", "--no-cache-dir", "--no-deps", "--no-index"], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a git URL, so it holds only what a clone would."""
    tree, dist = tmp_path_factory.mktemp("tree"), tmp_path_factory.mktemp("dist")
    for folder in FOLDERS.values():
        shutil.copytree(ROOT / folder, tree / folder, ignore=shutil.ignore_patterns("node_modules"))
    for name in (".gitignore", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tree)
    git = ["git", "-C", tree, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Test"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    pip("wheel", f"git+{tree.as_uri()}", "--no-build-isolation", "--wheel-dir", dist)
    (built,) = dist.iterdir()
    return built


def test_the_wheel_is_pure_and_holds_every_file(wheel):
    expected = {
        Path(*package.split("."), path.relative_to(ROOT / folder)).as_posix()
        for package, folder in FOLDERS.items()
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and NOT_SHIPPED.isdisjoint(path.relative_to(ROOT).parts)
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    assert wheel.name.endswith("-py3-none-any.whl")


@pytest.mark.parametrize("version", ["12.9.4", "13.0.3"])
def test_the_bindings_that_pytorch_asks_for_are_allowed(version):
    requirements = {
        each.name: each for each in map(Requirement, PROJECT["project"]["dependencies"])
    }
    assert version in requirements["cuda-python"].specifier


def test_the_installed_command_runs_a_sample(wheel, folder):
    site = folder / "site"
    pip("install", wheel, "--target", site, "--no-compile")
    shutil.copy(ROOT / "samples" / "softmax.kl", folder)
    np.save("x.npy", np.log(np.array([[1, 3], [2, 2]], np.float32)))

    environment = os.environ | {"PYTHONPATH": str(site), "PYTHONVERBOSE": "1"}
    command = [site / "bin" / "klc", "run", "softmax.kl", "softmax", "x=x.npy", "--out", "y=y.npy"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    np.testing.assert_allclose(np.load("y.npy"), [[0.25, 0.75], [0.5, 0.5]], rtol=1e-6)

    # The log names the file of each module that was imported.
    assert str(site / "klc" / "cli" / "main.py") in run.stderr
    assert not any(f"{ROOT / name}/" in run.stderr for name in FOLDERS.values())
