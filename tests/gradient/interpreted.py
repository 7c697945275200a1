"""Runs a kernel's tensor IR in the interpreter, which is quicker than compiling it for one call."""

from functools import cache

import numpy as np

from klc.compiler.passes.sequence import PASSES
from klc.lang.elements import Elem
from klc.lang.ir.interpreter import Evaluator
from klc.lang.ir.traverse import split_preamble
from klc.lang.ir.values import Buffer
from klc.lang.ir.verifier import verify
from klc.lang.machine import Machine
from klc.lang.signature import TypeGeneric


@cache
def tensor_ir(kernel, elem=Elem.F64, optimised=False):
    generics = {g.name: elem for g in kernel._signature.generics if isinstance(g, TypeGeneric)}
    found = kernel._unit.program.instantiate(kernel.__name__, generics, Machine())
    for _, run in PASSES if optimised else ():
        found = run(found)
    verify(found)
    return found


def interpret(kernel, arguments):
    """`*B` is one axis. Each dimension must be the whole of some extent."""
    code, evaluator = tensor_ir(kernel), Evaluator()
    for each in code.parameters:
        given = np.asarray(arguments[each.name])
        if not isinstance(each, Buffer):
            evaluator.define([each], [given.item()])
            continue
        evaluator.provide(each, ((at, given[at].item()) for at in np.ndindex(given.shape)))
        for extent, size in zip(each.shape, given.shape, strict=True):
            if extent.atom in code.dimensions:
                evaluator.define([extent.atom], [size])
    for each in code.results:
        evaluator.provide(each, ())
    evaluator.run(sum(split_preamble(code), ()))
    return tuple(
        np.array([evaluator.read(each, at) for at in evaluator.points(each.shape)]).reshape(
            evaluator.point(each.shape)
        )
        for each in code.results
    )
