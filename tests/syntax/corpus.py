"""The repository's own KL programs, and seeded damage to them."""

import random
import re
from pathlib import Path

from klc.lang.imports import read_source
from klc.lang.syntax.parser import parse

ROOT = Path(__file__).parents[2]
REFERENCES = [ROOT / "benchmarks" / "suite.kl", ROOT / "tests" / "language" / "tour.kl"]
FILES = [*REFERENCES, *sorted(ROOT.glob("samples/*.kl")), *sorted(ROOT.glob("stdlib/*.kl"))]
SPLINTERS = [
    *"(){}[]:;,.=@#\"'\\!?$\n\t\0\x1b\ud800é漢",
    *("..", "->", "//", "/*", "&&", '"""', "1.", "0x", "1e999999", ":\n    ", "\n{\n", "\n}\n"),
    *(" if ", " else ", " elif ", " let ", " in ", " step ", " def ", "\nkernel k", " test ", "*B"),
]


def declarations():
    """The text of each declaration in the two reference programs."""
    modules = [parse(read_source(path))[0] for path in REFERENCES]
    return [node.span.text for module in modules for node in module.declarations]


def mutants(seed, count):
    """Pairs of declarations with a few tokens dropped, doubled, swapped or put in."""
    chance = random.Random(seed)
    texts = declarations()
    for _ in range(count):
        pieces = re.findall(r"\w+|\s+|.", "\n".join(chance.sample(texts, 2)))
        for _ in range(chance.choice([1, 1, 2, 5])):
            at = chance.randrange(len(pieces) + 1)
            other = chance.choice(pieces or [""])
            edits = [[], [other], [chance.choice(SPLINTERS)], [other, *pieces[at : at + 1]]]
            pieces[at : at + chance.choice([0, 1, 1, 3])] = chance.choice(edits)
        yield "".join(pieces)
