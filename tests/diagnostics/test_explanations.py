"""`klc explain` knows every code, and each entry's examples do what it says.

An entry holds an example that fails and then its cure, each checked as example.kl. A block that
starts with the comment `# name.kl` is another file, for the examples after it to import.
"""

import ast
import re

import pytest
from syntax.corpus import ROOT

from klc.compiler.abi.variant import Request
from klc.compiler.pipeline import plan
from klc.compiler.schedule.vocabulary import review
from klc.lang.errors import CompileError, KernelError
from klc.lang.explain import codes, explanation
from klc.lang.imports import read_source, search_path
from klc.lang.program import Program
from klc.lang.render import plain_text
from klc.runtime.code.unit import open_unit
from klc.runtime.python.kernel import Kernel

BLOCK = re.compile(r"^```kl(?: encoding=(\S+))?.*\n((?:# (\w+\.kl)\n)?(?s:.*?))^```", re.MULTILINE)


def raised_codes():
    """Each word in the source that a call passes where its callee takes a `code`."""
    nodes = [
        node
        for folder in ("lang", "compiler", "runtime", "cli")
        for path in (ROOT / folder).rglob("*.py")
        if re.search(r"\bcode\b|Diagnostic|\.error\(", text := path.read_text("utf-8"))
        for node in ast.walk(ast.parse(text))
    ]
    takers = {"Diagnostic": 0}
    given = []
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            names = [each.arg for each in node.args.args if each.arg != "self"]
            if "code" in names and node.name != "__init__":
                takers[node.name] = names.index("code")
            options = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
            given += [default for each, default in options if each.arg == "code" and default]
    for node in nodes:
        if isinstance(node, ast.Call):
            given += [keyword.value for keyword in node.keywords if keyword.arg == "code"]
            position = takers.get(ast.unparse(node.func).rpartition(".")[2])
            given += [] if position is None else node.args[position : position + 1]
    given += [
        side for node in given if type(node) is ast.IfExp for side in (node.body, node.orelse)
    ]
    words = (str(node.value) for node in given if isinstance(node, ast.Constant))
    return {word for word in words if re.fullmatch(r"[a-z][a-z0-9-]+", word)}


def checked(path):
    try:
        program = Program(read_source(path), search_path())
        if diagnostics := program.check(review=review):
            return diagnostics
        # Some faults show only when a kernel is scheduled, or run.
        for name, signature in program.signatures.items():
            if not signature.generics:
                ranks = {each.batch: 1 for each in signature.parameters if each.batch}
                plan(program, Request(name, {}, "cpu", "x86-64-v3", "x86-64-v3", ranks))
        for name in program.tests:
            Kernel(open_unit(path), name)()
        return []
    except CompileError as error:
        return error.diagnostics
    except KernelError as error:
        return [error.diagnostic]


def test_the_index_holds_exactly_the_codes_that_are_raised():
    assert set(codes()) == raised_codes()


def test_an_unknown_code_has_no_entry():
    assert explanation("no-such-code") is None
    assert explanation("../../README") is None


@pytest.mark.parametrize("code", codes())
def test_the_example_fails_and_the_cure_passes(code, tmp_path):
    outcomes = []
    for encoding, text, name in BLOCK.findall(explanation(code)):
        path = tmp_path / (name or "example.kl")
        path.write_text(text, encoding or "utf-8")
        if path.name == "example.kl":
            outcomes.append(checked(path))
    failure, cure = outcomes
    assert {found.code for found in failure} == {code}, plain_text(failure)
    assert not cure, plain_text(cure)
