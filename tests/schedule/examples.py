"""Requests for made-up calls, and ways to steer the scheduler's choices."""

import random
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import klc
from klc.compiler import pipeline
from klc.compiler.abi.slots import Address, Stride
from klc.compiler.abi.variant import Request
from klc.lang.elements import Elem
from klc.lang.formula import evaluate
from klc.lang.imports import read_source, search_path, source_from_text
from klc.lang.program import Program

SUITE = Program(read_source(Path(__file__).parents[2] / "benchmarks" / "suite.kl"), search_path([]))
GPU, AVX2, AVX512 = "sm_90", "x86-64-v3", "x86-64-v4"


def packed_slots(signature, elem, extents):
    slots = dict(extents)
    for tensor in signature.parameters + signature.results:
        if tensor.shape is None:
            continue
        shape = [evaluate(term.formula, extents) for term in tensor.shape]
        shape = [extents[tensor.batch], *shape] if tensor.batch else shape
        stride = (tensor.elem if isinstance(tensor.elem, Elem) else elem).size
        slots[Address(tensor.name)] = 0
        for axis in reversed(range(len(shape))):
            slots[Stride(tensor.name, axis)], stride = stride, stride * shape[axis]
    return slots


def example(kernel, arch, elem=Elem.F32, **extents):
    """A program and a request. `kernel` is one of the suite, or the source of one named `k`."""
    program = SUITE
    if kernel not in SUITE.signatures:
        program, kernel = Program(source_from_text(kernel), search_path([])), "k"
    signature = program.signatures[kernel]
    generics = {generic.name: elem for generic in signature.generics}
    device = "cuda" if arch.startswith("sm") else "cpu"
    slots = packed_slots(signature, elem, extents)
    return program, Request(kernel, generics, device, arch, AVX2, example=slots)


def request_for(source, kernel, arch, elem, generics=(), **extents):
    """The same for any kernel of `source`, with some of its `const` generics given."""
    program = Program(source_from_text(source), search_path([]))
    signature = program.signatures[kernel]
    defaults = {each.name: getattr(each, "default", elem) for each in signature.generics}
    slots = packed_slots(signature, elem, extents)
    device = "cuda" if arch.startswith("sm") else "cpu"
    chosen = defaults | dict(generics)
    return program, Request(kernel, chosen, device, arch, AVX2, example=slots)


def planned(*call, **extents):
    return pipeline.plan(*example(*call, **extents))


def scheduled(*call, **extents):
    return pipeline.schedule(*example(*call, **extents))


def chosen(schedule, name):
    """What was taken at each choice of that name."""
    return [taken for choice, taken in schedule.choices.items() if choice.site.name == name]


def spaces(schedule):
    """Where the tiles live, by name."""
    tiles = (each for layout in schedule.layouts.values() for each in layout.tiles.items())
    return {tile.name: layout.space for tile, layout in tiles}


def preferring(**options):
    """A chooser that takes these options wherever they are legal."""

    def choose(choice):
        wanted = options.get(choice.site.name)
        return wanted if wanted in choice.options else choice.default

    return choose


def at_random(seed, among=lambda choice: True):
    def choose(choice):
        rng = random.Random(f"{seed} {choice.site}")
        return (
            rng.choice(choice.options) if among(choice) and rng.random() < 0.5 else choice.default
        )

    return choose


@contextmanager
def compiled_with(chooser, source):
    """The kernels of `source`, whose code is made by `chooser` and never comes from the cache."""
    with mock.patch.object(pipeline, "plan", partial(pipeline.plan, chooser=chooser)):
        yield klc.compile(f"{source}\n# {random.SystemRandom().random()}")
