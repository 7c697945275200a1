"""Random runs of whole-tensor statements over the same elements, which the passes may merge.

Each statement is spelled alike in KL and in NumPy, and works on integers, so results are exact.
`python -m fuzz.statements FIRST_SEED COUNT DEVICES` runs many.
"""

import random

import numpy as np
from schedule.examples import at_random, compiled_with, preferring

from fuzz.seeds import check_seeds

WRITTEN = "y", "z"
EXTENTS = 1, 2, 3, 4, 9, 70
NUMPY = {"sum": np.sum, "min": np.min, "max": np.max, "flip": np.flip, "true": True}


def draw_statements(rng, rank):
    """Their text, and the axes that each total is over."""
    axes, totals, lines = range(rank), {}, []
    favourite = sorted(rng.sample(axes, rng.randint(1, rank)))

    def term():
        tensor = rng.choice(["x", "x", *WRITTEN])
        other = rng.choice(["x", *WRITTEN, *totals, "3", f"flip({tensor}, {rng.choice(axes)})"])
        return rng.choice([tensor, f"{tensor} + {other}", f"{tensor} ^ {other}"])

    for number in range(rng.randint(2, 6)):
        if rng.random() < 0.35:
            lines.append(f"{rng.choice(WRITTEN)}[:] = {term()}")
            continue
        over = tuple(favourite if rng.random() < 0.8 else [rng.choice(axes)])
        reduction = rng.choice(["sum", "min", "max"])
        lines.append(f"t{number}[:] = {reduction}({term()}, axis = {over}, keepdims = true)")
        totals[f"t{number}"] = over
    return "\n".join(lines), totals


def check(seed, device):
    rng = random.Random(seed)
    shape = [rng.choice(EXTENTS) for _ in range(rng.choice([2, 3]))]
    shape[rng.randrange(len(shape))] = rng.choice([150, 4200 if max(shape) < 5 else 70])
    names = [rng.choice([name, str(n)]) for name, n in zip("ABC", shape, strict=False)]
    body, totals = draw_statements(rng, len(shape))
    results = {"z": (), **totals}

    def kept(extents, over):
        return [1 if axis in over else extent for axis, extent in enumerate(extents)]

    def declared(name, over=()):
        return f"{name}: i64[{', '.join(map(str, kept(names, over)))}]"

    returned = ", ".join(declared(*each) for each in results.items())
    source = f"kernel k({declared('x')}, mut {declared('y')}) -> ({returned}) {{\n{body}\n}}"
    x, y = np.random.default_rng(seed).integers(-99, 99, (2, *shape))
    expected = {name: np.zeros(kept(shape, over), "i8") for name, over in results.items()}
    expected["y"] = y.copy()
    exec(body, {"x": x, **NUMPY, **expected})

    with compiled_with(at_random(seed) if seed % 2 else preferring(), source) as module:
        found = module.k(x, y, device=device)
    found = *(found if totals else [found]), y
    np.testing.assert_equal(dict(zip(expected, found, strict=True)), expected, err_msg=source)


if __name__ == "__main__":
    check_seeds(check)
