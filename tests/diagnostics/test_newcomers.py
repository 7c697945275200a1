"""A newcomer's mistake gets one error, at the right place, with the cure.

Each case in the .txt files holds a title, words that the cure must contain, the source with the
fault in «», and after `---` a snapshot of what the user sees. `KLC_UPDATE_SNAPSHOTS=1` rewrites the
snapshots, and nothing else.
"""

import os
import re
from pathlib import Path

import pytest

from klc.lang.imports import search_path, source_from_text
from klc.lang.program import Program
from klc.lang.render import plain_text

CASE = re.compile(
    r"=== (?P<title>.*?)\ncure: (?P<cure>.*?)\n\n(?P<source>.*?)---\n(?P<shown>.*?)(?=\n===|\Z)",
    re.DOTALL,
)
CASES = [
    pytest.param(path, case, id=case["title"])
    for path in sorted(Path(__file__).parent.glob("*.txt"))
    for case in CASE.finditer(path.read_text("utf-8"))
]


@pytest.mark.parametrize(("path", "case"), CASES)
def test_one_error_with_its_cure(path, case):
    marked = case["source"]
    source = source_from_text(re.sub("[«»]", "", marked), "new.kl")
    diagnostics = Program(source, search_path()).check()
    shown = plain_text(diagnostics) + "\n"
    assert [found.severity for found in diagnostics] == ["error"], shown

    (error,) = diagnostics
    assert error.span.source == source, shown
    assert error.span.start <= marked.index("«") <= marked.index("»") - 1 <= error.span.end, shown
    assert case["cure"] in error.hint, shown

    if os.environ.get("KLC_UPDATE_SNAPSHOTS"):
        head = case[0].removesuffix(case["shown"])
        path.write_text(path.read_text("utf-8").replace(case[0], head + shown), "utf-8")
    else:
        assert shown == case["shown"]


def test_every_case_is_read():
    texts = (path.read_text("utf-8") for path in Path(__file__).parent.glob("*.txt"))
    assert len(CASES) == sum(text.count("=== ") for text in texts) >= 40
