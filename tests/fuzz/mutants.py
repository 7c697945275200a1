"""Our own KL tests with a few slips in them. Each must get diagnostics or become native code.

Mutants are compiled and never run, since they may loop for ever or misuse `unchecked`.
"""

import functools
import re
from pathlib import Path

from fuzz.elements import STORED
from fuzz.outcome import Outcome
from klc.compiler.abi.variant import Request
from klc.compiler.pipeline import compile_variant
from klc.lang.errors import CompileError, InternalError
from klc.lang.imports import search_path, source_from_text
from klc.lang.program import Program

_ROOT = Path(__file__).parents[2]
_ARCHS = {"cpu": "x86-64-v3", "sim": "sm_80", "cuda": "sm_90"}
_KINDRED = [
    list(STORED),
    ["elementwise", "parallel", "sweep", "for"],
    ["sum", "prod", "min", "max", "mean", "argmax", "any", "cumsum", "plane_sum", "transpose"],
    ["padded", "clamped", "unordered", "unchecked"],
    ["let", "var"],
    ["break", "continue", "return"],
    ["+", "-", "*", "/", "//", "%", "**", "<<", ">>", "&", "|", "@", "<", "=="],
    ["=", "+=", "*=", "|="],
]
_NUMBERS = ["0", "1", "-1", "33", "1000", "70000", "2147483648", "9223372036854775807", "0.5"]
_SCOPES = ["parallel _ in 1", "elementwise _ in 1", "elementwise _ in 1 simd 4", "for _ in 3"]
_TOKEN = re.compile(r"\w+(?:\.\d+)?|\*\*|//|<<|>>|[-+*|<>=!]=|\S")


@functools.cache
def _corpus():
    """Each test block, with the other declarations of its file."""
    folders = "benchmarks", "samples", "tests/language", "tests/language/run"
    found = []
    for path in sorted(path for folder in folders for path in (_ROOT / folder).glob("*.kl")):
        text = re.sub(r"#.*", "", path.read_text("utf-8"))
        block = re.compile(r'^test ".*?^}$', re.DOTALL | re.MULTILINE)
        found += [(block.sub("", text), test) for test in block.findall(text)]
    return found


def _draw_source(random):
    declarations, test = random.choice(_corpus())
    if random.random() < 0.5:
        header, body = test.split("\n", 1)
        test = f"{header}\n{random.choice(_SCOPES)} {{\n{body}\n}}"
    pieces = [*re.split(r"\n(?=\n)", declarations), test]
    called = [k for k, piece in enumerate(pieces) if _is_named_in(piece, test)]
    for _ in range(random.choice([0, 1, 1, 2, 3])):
        at = random.choice([-1, *called])
        pieces[at] = _slipped(pieces[at], random)
    return "\n".join(pieces)


def _is_named_in(declaration, test):
    return any(name in test for name in re.findall(r"(?:fn|kernel) (\w+)", declaration))


def _slipped(text, random):
    tokens = list(_TOKEN.finditer(text))
    families = {word: family for family in _KINDRED for word in family}
    usual = [token for token in tokens if token[0] in families or token[0].isdigit()]
    old = random.choice(usual if usual and random.random() < 0.8 else tokens)
    others = _NUMBERS if old[0].isdigit() else families.get(old[0], [each[0] for each in tokens])
    return text[: old.start()] + random.choice(others) + text[old.end() :]


class Mutant(str):
    @classmethod
    def draw(cls, random, *_how):
        return cls(_draw_source(random))

    def turns(self, route):
        return int(route == "kl")

    def run(self, device, _route="kl"):
        program = Program(source_from_text(str(self)), search_path(()))
        target = "cpu" if device == "cpu" else "cuda"
        try:
            for test in program.tests:
                compile_variant(program, Request(test, {}, target, _ARCHS[device], _ARCHS["cpu"]))
        except CompileError:
            return Outcome("refused")
        except InternalError as error:
            return Outcome("InternalError", str(error))
        return Outcome("compiled" if program.tests else "refused")
