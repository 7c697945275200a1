"""Runs the manual's examples, and follows its links.

A page runs in a scratch folder with a copy of `samples/`. The words after a block's fence say how:

    kl              must check and pass its tests; a first line `# NAME.kl` saves it under that name
    kl error=CODE   must be refused with that code
    python, sh      run in order, the Python blocks in one process
      norun         except these, which install something or need a GPU
      needs=A,B     and these, where one of those programs or Python packages is missing
    rust            is saved under the name in its first line, `// NAME.rs`
    text output     is what the block before it prints; for a refused program, how that starts
"""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest
from typer.testing import CliRunner

from klc.cli.main import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "samples/README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w+)([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SEPARATOR = "\x1e"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


class Block(NamedTuple):
    language: str
    options: dict[str, str]
    text: str
    line: int
    output: str | None = None

    @property
    def file(self):
        named = re.match(r"(?:#|//) (\w+\.(?:kl|rs))\n", self.text)
        return named and named[1]

    @property
    def can_run(self):
        needs = self.options.get("needs", "sh").split(",")
        has_tools = all(shutil.which(each) or find_spec(each) for each in needs)
        return self.language in ("python", "sh") and "norun" not in self.options and has_tools


def blocks_of(page):
    text, blocks = page.read_text(), []
    for found in FENCED.finditer(text):
        options = dict(word.partition("=")[::2] for word in found[2].split())
        assert options.keys() <= {"error", "needs", "norun", "output"}, found[0]
        if "output" in options:
            blocks[-1] = blocks[-1]._replace(output=found[3])
        else:
            blocks.append(
                Block(found[1], options, found[3], text.count("\n", 0, found.start()) + 1)
            )
    return blocks


@pytest.fixture
def blocks(page, tmp_path, monkeypatch):
    """The page's blocks, with its files saved in the working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    shutil.copytree(ROOT / "samples", "samples")
    blocks = blocks_of(page)
    for block in blocks:
        if block.file:
            Path(block.file).write_text(block.text)
    return blocks


def klc(*words):
    return CliRunner().invoke(app, words, catch_exceptions=False)


@each_page
def test_kl_examples(page, blocks):
    for block in blocks:
        if block.language != "kl":
            continue
        file, where = block.file or "example.kl", f"{page}:{block.line}"
        Path(file).write_text(block.text)
        codes = [found["code"] for found in json.loads(klc("check", file, "--format=json").stdout)]
        assert codes == ([block.options["error"]] if "error" in block.options else []), where
        if block.output:
            assert klc("check", file).stderr.startswith(block.output), where
        if not codes:
            tested = klc("test", file)
            assert tested.exit_code == 0, f"{where}\n{tested.output}"


@each_page
def test_python_and_shell_examples(page, blocks):
    for block in blocks:
        if block.language == "python":
            ast.parse(block.text, f"{page}:{block.line}")
    if not (steps := [block for block in blocks if block.can_run]):
        return

    script = ["import subprocess as _subprocess"]
    for step in steps:
        shell = f"_subprocess.run(['sh', '-ec', {step.text!r}], check=True)"
        script += [step.text if step.language == "python" else shell, f"print(end={SEPARATOR!r})"]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    run = subprocess.run(
        [sys.executable, "-u", "-c", "\n".join(script)],
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    printed = run.stdout.split(SEPARATOR)
    assert run.returncode == 0, f"{page}:{steps[len(printed) - 1].line}\n{run.stderr}"
    for step, output in zip(steps, printed, strict=False):
        assert step.output is None or output == step.output, f"{page}:{step.line}"


def prose_of(page):
    return FENCED.sub("", page.read_text())


def links_in(page):
    return re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose_of(page)))


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_resolve(page):
    for link in links_in(page):
        if "://" not in link:
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            assert target.exists(), link
            assert not anchor or anchor in anchors_in(target), link


def test_the_readme_lists_every_page():
    assert {ROOT / link for link in links_in(PAGES[0])} >= set(PAGES[1:])


def test_the_manual_lists_every_environment_variable():
    folders = ("api", "cli", "compiler", "lang", "runtime")
    code = "".join(
        file.read_text() for folder in folders for file in ROOT.glob(f"{folder}/**/*.py")
    )
    listed = re.findall(r"^\| `(KLC_\w+)`", (ROOT / "docs/installing.md").read_text(), re.MULTILINE)
    assert set(listed) == set(re.findall(r'"(KLC_\w+)"', code))
