"""Compares a kernel's gradient with central differences of the kernel itself."""

import numpy as np

from klc.lang.elements import Elem
from klc.lang.formula import evaluate
from klc.lang.signature import concrete
from klc.runtime.python.kernel import internals

SIZES = {"L": 2, "M": 3, "N": 4, "P": 35, "steps": 3}
STEP = 1e-6


def as_list(results):
    return list(results) if isinstance(results, tuple) else [results]


def example(kernel, sizes=SIZES, seed=0):
    """Arguments by name, with `f64` for each generic. Integers are fit to be subscripts."""
    random, signature = np.random.default_rng(seed), internals(kernel)[0]
    generics = {each.name: Elem.F64 for each in signature.generics}
    found = {}
    for each in signature.parameters:
        elem = concrete(each.elem, generics)
        if each.shape is None:
            found[each.name] = random.uniform(0.3, 0.9) if elem.is_float else sizes[each.name]
            continue
        shape = [3] * bool(each.batch) + [evaluate(term.formula, sizes) for term in each.shape]
        found[each.name] = (
            random.uniform(-1, 1, shape)
            if elem.is_float
            else random.integers(0, 3, shape, f"i{elem.size}")
        )
    return found


def check_gradient(kernel, arguments, wrt=None, run=None, rtol=1e-6, step=STEP):
    """Along a random direction in all float arguments. `run` calls a kernel with arguments."""
    run = run or (lambda kernel, arguments: kernel(**arguments))
    random, signature = np.random.default_rng(1), internals(kernel)[0]
    wrt = wrt or [name for name, each in arguments.items() if np.asarray(each).dtype.kind == "f"]

    def floats(given):
        results = map(np.asarray, as_list(run(kernel, given)))
        pairs = zip(signature.results, results, strict=True)
        return {result.name: each for result, each in pairs if each.dtype.kind == "f"}

    back, results = kernel.gradient(wrt), floats(arguments)
    seeds = [random.uniform(-1, 1, each.shape).astype(each.dtype) for each in results.values()]
    names = [each.name for each in internals(back)[0].parameters][: -len(signature.parameters)]
    given = dict(zip(names, seeds, strict=False)) | {n: results[n] for n in names[len(seeds) :]}
    gradients = dict(zip(wrt, as_list(run(back, given | arguments)), strict=True))
    directions = {name: random.uniform(-1, 1, np.shape(arguments[name])) for name in wrt}

    def loss(distance):
        moved = {name: arguments[name] + distance * each for name, each in directions.items()}
        pairs = zip(seeds, floats(arguments | moved).values(), strict=True)
        return np.concatenate([(seed * each).ravel() for seed, each in pairs])

    expected = (loss(step) - loss(-step)).sum() / (2 * step)
    terms = np.concatenate([np.ravel(gradients[name] * directions[name]) for name in wrt])
    assert abs(terms.sum() - expected) <= rtol * (1 + abs(terms).sum()), (terms.sum(), expected)
