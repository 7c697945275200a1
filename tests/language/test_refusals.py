"""Each file in refused/ marks what it expects on the line: `# error: CODE`, or `# warning: CODE`.

Every line without a mark is a near miss that must be accepted.
"""

import re
from pathlib import Path

import pytest

from klc.lang.imports import read_source, search_path
from klc.lang.program import Program
from klc.lang.render import plain_text

FILES = sorted(Path(__file__).with_name("refused").glob("*.kl"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_exactly_the_marked_lines_are_reported(path):
    source = read_source(path)
    expected = [
        (number, mark[1], code)
        for number, line in enumerate(source.text.splitlines(), 1)
        if (mark := re.search(r"# (error|warning): (.*)", line))
        for code in mark[2].split()
    ]
    diagnostics = Program(source, search_path()).check()
    found = [(each.line, each.severity, each.code) for each in diagnostics]
    surprises = [each for each, key in zip(diagnostics, found, strict=True) if key not in expected]
    assert not surprises, plain_text(surprises)
    assert found == expected
    assert {each.span.source for each in diagnostics} == {source}
