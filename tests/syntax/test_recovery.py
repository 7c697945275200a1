"""What wrong source gives: one error for a mistake, and a tree for the rest.

A case in bad_*.txt is source with the error's place in «», then the message and the hint.
"""

import re
import textwrap
from pathlib import Path

import pytest
from syntax.corpus import declarations, mutants

from klc.lang.imports import MAX_SOURCE_BYTES, source_from_text
from klc.lang.render import plain_text
from klc.lang.syntax import ast
from klc.lang.syntax.dump import dump
from klc.lang.syntax.parser import parse


def parsed(text):
    return parse(source_from_text(text))


def in_kernel(body):
    return f"kernel k() {{\n{textwrap.indent(body, '    ')}\n    last()\n}}"


def cases(name, wrap):
    for case in Path(__file__).with_name(name).read_text("utf-8").strip().split("\n\n"):
        marked, *words = case.split("\n= ")
        yield pytest.param(wrap(marked), words, id=marked.split("\n")[0])


@pytest.mark.parametrize(
    ("marked", "words"),
    [*cases("bad_statements.txt", in_kernel), *cases("bad_declarations.txt", str)],
)
def test_a_mistake_gets_one_error_and_parsing_goes_on(marked, words):
    module, (error,) = parsed(re.sub("[«»]", "", marked) + "\nconst LAST = 1")
    assert (error.span.start, error.span.end) == (marked.index("«"), marked.index("»") - 1)
    assert [text for text in (error.message, error.hint) if text] == words
    assert module.declarations[-1].name.name == "LAST"
    if "last()" in marked:
        assert module.declarations[0].body.statements[-1].span.text == "last()"


def test_each_broken_statement_is_reported():
    _, errors = parsed(in_kernel("let a = *\nif a && b {\n    y = 1.\n}\ny = (a"))
    assert [error.line for error in errors] == [2, 3, 4, 6]


def test_a_broken_header_or_value_leaves_the_rest_of_its_statement():
    module, _ = parsed(in_kernel("let a = b $ c\nfor i in 0:N { f(i) }"))
    let, loop, _ = module.declarations[0].body.statements
    assert (let.pattern.name, let.value.mentions) == ("a", ("b", "c"))
    assert (loop.pattern.name, loop.domain.span.text) == ("i", "0:N")
    assert loop.body.statements[0].span.text == "f(i)"


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("def f(x):\n    return x", ["f"]),
        ("__global__ void f(int n) { }", ["f"]),
        ("kernel f(x) { }", ["f"]),
        ("let (a, b) = 1", ["a", "b"]),
        ("unsigned int n = 1", ["n"]),
        ("n := 1", ["n"]),
        ("from nn import a as b", ["a", "as", "b"]),
        ("y[i] = 1", []),
        ("if a b { }", []),
    ],
)
def test_skipped_text_still_declares_its_names(text, names):
    (invalid,) = parsed(text)[0].declarations
    assert [name.name for name in invalid.binds] == names


def test_any_one_missing_bracket_or_brace_is_one_error():
    for text in declarations():
        for bracket in re.finditer(r"[()\[\]{}]", text):
            damaged = f"{text[: bracket.start()]} {text[bracket.end() :]}\nconst LAST = 1"
            module, errors = parsed(damaged)
            assert len(errors) == 1, plain_text(errors) or damaged
            assert module.declarations[-1].name.name == "LAST"


@pytest.mark.parametrize("stray", ["$", "word", ","])
def test_a_stray_token_at_the_end_of_any_line_is_one_error(stray):
    for text in declarations():
        for end in re.finditer("$", text, re.MULTILINE):
            damaged = f"{text[: end.start()]} {stray} $ {text[end.start() :]}\nconst LAST = 1"
            module, errors = parsed(damaged)
            assert len(errors) == 1, plain_text(errors)
            assert module.declarations[-1].name.name == "LAST"


def test_any_text_gives_a_tree_and_diagnostics():
    for text in mutants(seed=1, count=1200):
        module, errors = parsed(text)
        assert len(errors) < 20 and all(error.code != "source-limit" for error in errors), text
        assert errors or not any(isinstance(node, ast.Invalid) for node in ast.walk(module)), text
        assert all(0 <= error.span.start <= error.span.end <= len(text) for error in errors), text
        assert not re.search(r"_END|\$END|NAME|NUMBER|STRAY|INVALID|§", plain_text(errors)), text


LARGE = 20_000


@pytest.mark.parametrize(
    "text",
    [
        "#" * (MAX_SOURCE_BYTES + 1),
        "const A = " + "(" * LARGE + "1" + ")" * LARGE,
        "const A = " + "[" * LARGE,
        "const A = " + "-" * LARGE + "1",
        "const A = 1" + " + 1" * LARGE,
        "const A = 1" + " ** 1" * LARGE,
        "const A = a" + ".b" * LARGE,
        "kernel k() {" + "if a {" * LARGE + "}" * LARGE + "}",
        "kernel k() { if a { }" + " else if a { }" * LARGE + "}",
        "@fast\n" * LARGE + "fn f() { }",
        "$\n" * LARGE,
    ],
    ids=lambda text: text[:24],
)
def test_past_a_limit_the_source_is_refused(text):
    assert parsed(text)[1][-1].code == "source-limit"


def test_a_number_has_a_limit_too():
    (error,) = parsed("const A = " + "9" * LARGE)[1]
    assert error.message == "this number is over 1000 characters long"


def test_below_the_limits_all_is_well():
    module, errors = parsed(f"const A = 1{' + 1' * 190}\nconst B = [{'1, ' * LARGE}]")
    assert errors == []
    assert dump(module).count("Int") == 191 + LARGE
