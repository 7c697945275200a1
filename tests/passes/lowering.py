"""From KL source to the IR that the scheduler gets, and ways to look at it."""

from ir.recording import Recorder

from klc.compiler.passes.sequence import PASSES
from klc.lang.imports import search_path, source_from_text
from klc.lang.ir.interpreter import FailedCheckError
from klc.lang.ir.ops import Allocate, Clear, Element, Forall, Generate
from klc.lang.ir.traverse import blocks, contains, find, walk
from klc.lang.ir.verifier import verify
from klc.lang.machine import Machine
from klc.lang.program import Program

SIZES = {"M": 3, "N": 4, "K": 2, "B": 2, "D": 3}


def program(text):
    return Program(source_from_text(text), search_path(()))


def elaborated(text, name=None, generics=None):
    """The named kernel, or else the last."""
    found = program(text)
    return found.instantiate(name or list(found.signatures)[-1], generics or {}, Machine())


def optimised(kernel):
    verify(kernel)
    for _, run in PASSES:
        kernel = run(kernel)
        verify(kernel)
    assert not contains(kernel.body, Generate, Element, Clear)
    assert not any(op.access.bounds for op in walk(kernel.body) if hasattr(op, "access"))
    return kernel


def scattered(name, index):
    """Small whole numbers, so that no order of summation rounds."""
    return (
        sum(map(ord, name)) + sum((7 + 4 * axis) * at**2 + at for axis, at in enumerate(index))
    ) % 5


def outcome(kernel, sizes=SIZES, backwards=False):
    try:
        return repr(
            {
                name: sorted(elements.items())
                for name, elements in Recorder(backwards).call(kernel, sizes, scattered).items()
            }
        )
    except FailedCheckError:
        return "a check failed"


def lowered(text, sizes=SIZES):
    """The last kernel after the passes, once it is seen to do what it did before them."""
    before = elaborated(text)
    after = optimised(before)
    assert outcome(after, sizes) == outcome(after, sizes, backwards=True) == outcome(before, sizes)
    return after


def temporaries(kernel):
    """The shape of each, as in `M, N`."""
    return [", ".join(map(str, op.buffer.shape)) for op in find(kernel.body, Allocate)]


def nest(block):
    """The `Forall`s by their extents, as in `M(N N)`."""
    parts = []
    for op in block:
        inner = " ".join(filter(None, map(nest, blocks(op))))
        if isinstance(op, Forall):
            inner = ",".join(map(str, op.extents)) + (f"({inner})" if inner else "")
        parts.append(inner)
    return " ".join(filter(None, parts))
