"""The formatter keeps meaning and comments, and its output is its own fixed point."""

import random
import re

import pytest
from syntax.corpus import FILES, declarations, mutants

from klc.lang.errors import CompileError
from klc.lang.imports import read_source, source_from_text
from klc.lang.syntax.dump import dump
from klc.lang.syntax.formatter import format_source
from klc.lang.syntax.parser import parse


def formatted(text):
    """The formatted text, once its promises have been checked."""
    before = source_from_text(text)
    after = source_from_text(format_source(before))
    assert dump(parse(after)[0]) == dump(parse(before)[0]), text
    assert re.sub(r"[\s;]", "", after.text) == re.sub(r"[\s;]", "", text)
    assert format_source(after) == after.text, text
    return after.text


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_our_programs_are_formatted(path):
    source = read_source(path)
    assert format_source(source) == source.text


@pytest.mark.parametrize(
    ("ugly", "tidy"),
    [
        ("", ""),
        ("\n\n# only  \n\n", "# only\n"),
        ("const A=-1;const B=a--b# c", "const A = -1\nconst B = a - -b  # c\n"),
        ("const A=1;# c\nconst B=2", "const A = 1  # c\nconst B = 2\n"),
        ("const A = x[ a : b,::-1,i+1: ,:n-1]", "const A = x[a:b, ::-1, i + 1 :, : n - 1]\n"),
        ("const A = (1 .0, p . 0 . 1, not(a), (a , ))", "const A = (1 .0, p.0.1, not (a), (a,))\n"),
        (
            "@ fast\nfn f [T:f32|f64,const K=1] (mut x:T[* B,2*N])->T{ ; }",
            "@fast\nfn f[T: f32 | f64, const K = 1](mut x: T[*B, 2 * N]) -> T {}\n",
        ),
        (
            "fn f() { a(); b();\n\n\n\tc(); }\nfn g() {\n\n  # why\n}",
            "fn f() {\n    a(); b()\n\n    c()\n}\n\nfn g() {\n    # why\n}\n",
        ),
        (
            "fn f() { # first\nif a { b() }\nelse{for i in 0 .. N step -1{c()}}\n}",
            "fn f() {  # first\n    if a { b() } else { for i in 0..N step -1 { c() } }\n}\n",
        ),
        (
            "kernel k(\nx: f32, # one\n  )\n->(y: f32)\nrequires(x>0) {\n"
            "y = f([\n1,\n],\nx\n-2)\n}",
            "kernel k(\n    x: f32,  # one\n)\n    -> (y: f32)\n    requires (x > 0) {\n"
            "    y = f([\n        1,\n    ],\n        x\n        - 2)\n}\n",
        ),
        ('test"a  ;  # b"{}', 'test "a  ;  # b" {}\n'),
    ],
)
def test_layout(ugly, tidy):
    assert formatted(ugly) == tidy


def test_spacing_and_indentation_are_restored():
    chance = random.Random(0)
    for text in declarations():
        ragged = re.sub(r'("[^"]*")| +', lambda m: m[1] or chance.choice([" ", "   ", "\t"]), text)
        assert formatted(ragged) == text + "\n"


def test_a_comment_may_end_any_line():
    for text in declarations():
        assert formatted(re.sub(r"([(\[{]|$)", r"\1 # c\n", text)).count("# c")


def test_damaged_programs_are_formatted_or_refused():
    accepted = 0
    for text in mutants(seed=2, count=600):
        if parse(source_from_text(text))[1]:
            with pytest.raises(CompileError):
                formatted(text)
        else:
            accepted += bool(formatted(text))
    assert accepted > 50
