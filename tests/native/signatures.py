"""Random signatures, calls of them, and a reference that binds them by trying every value."""

import functools
import math
from dataclasses import dataclass

import numpy as np

LARGEST_DIMENSION = 4


@dataclass
class RandomSignature:
    """Extents and conditions are text that Python and KL read alike."""

    dimensions: list[str]
    tensors: dict[str, list[str]]
    batched: set[str]
    mutable: set[str]
    requires: list[str]
    result: list[str]
    multipliers: list[str]
    """Where one of these is 0, an extent does not tell its dimension."""

    @classmethod
    def draw(cls, random):
        dimensions, extents, multipliers = [], [], []

        def known():
            a, b = (random.choice([*dimensions, *dimensions, "k", "K"]) for _ in range(2))
            forms = [a, a, f"{a} + {b}", f"({a} + 1) // 2", f"{a} % 3", f"min({a}, 3)"]
            return random.choice([*forms, f"{a} * {b}", f"({a} - {b}) // 2 + 2", f"{a} // (k + 2)"])

        for name in "MNP"[: random.randint(1, 3)]:
            by = random.choice([*dimensions, "k"])
            forms = [name, f"2 * {name}", f"{name} + ({known()})", f"3 * {name} + 1"]
            forms += [f"9 - {name}", f"2 * ({name} + ({known()}))", f"{by} * {name}"]
            extents.append(random.choice(forms))
            multipliers += [by] * (extents[-1] == forms[-1])
            dimensions.append(name)
        extents += [known() for _ in range(random.randint(0, 2))]

        tensors = {name: [] for name in "abc"[: random.randint(1, 3)]}
        random.shuffle(extents)
        for extent in extents:
            tensors[random.choice(list(tensors))].append(extent)
        batched = {name for name, shape in tensors.items() if not shape or random.random() < 0.5}
        mutable = {name for name in sorted(batched) if random.random() < 0.2}
        tests = [f"{known()} <= {known()} + 2", f"{known()} != 3", f"{known()} < 2 or s > 0.25"]
        requires = random.sample(tests, random.randint(0, 2))
        result = [known() for _ in range(random.randint(0, 2))]
        return cls(dimensions, tensors, batched, mutable, requires, result, multipliers)

    def source(self, name):
        """`seen` reports the dimensions."""

        def shape(extents, is_batched):
            return f"[{', '.join(['*B'] * is_batched + extents)}]"

        parameters = [
            f"{'mut ' * (tensor in self.mutable)}{tensor}: i32"
            + shape(extents, tensor in self.batched)
            for tensor, extents in self.tensors.items()
        ]
        seen = [*self.dimensions, *"B" * bool(self.batched)]
        result = shape(self.result, bool(self.batched)).replace("[]", "")
        return (
            f"kernel {name}[const K = 2]({', '.join(parameters)}, k: i32, s: f16)"
            f" -> (seen: i64[{len(seen)}], y: i32{result})"
            f"{' requires ' * bool(self.requires)}{', '.join(self.requires)}"
            f" {{\n    seen = [{', '.join(seen)}]\n    y = 7\n}}\n"
        )

    def draw_call(self, random):
        """The shape of each tensor, and the numbers. About half the calls are spoilt."""
        numbers = {
            "k": random.choice([-1, 0, 1, 1, 2, 2, 3]),
            "s": random.choice([0.2501, 1.0]),
            "K": 2,
        }
        values = numbers | {name: random.randint(0, LARGEST_DIMENSION) for name in self.dimensions}
        batch = [random.choice([0, 1, 2, 2, 3, 3]) for _ in range(random.randint(0, 3))]
        shapes = {}
        for name, extents in self.tensors.items():
            leading = batch if name in self.batched else []
            if random.random() < 0.3:
                leading = [random.choice([1, extent]) for extent in leading[random.randint(0, 1) :]]
            shapes[name] = [*leading, *(max(_value(extent, values), 0) for extent in extents)]
        spoilt, luck = shapes[random.choice(list(shapes))], random.random()
        if luck < 0.3 and spoilt:
            spoilt[random.randrange(len(spoilt))] += 1
        elif luck < 0.35:
            spoilt.insert(0, 2)
        elif luck < 0.4:
            del spoilt[:1]
        return {name: tuple(shape) for name, shape in shapes.items()}, numbers

    def outcomes(self, shapes, numbers):
        """What a call may give: `(seen, the shape of y)`, or None for a refusal.

        There are several only where a multiplier is 0, and the shapes leave a dimension open.
        """
        leading, actual = {}, []
        for name, extents in self.tensors.items():
            spare = len(shapes[name]) - len(extents)
            if spare < 0 or (spare and name not in self.batched):
                return [None]
            leading[name] = shapes[name][:spare]
            actual += zip(extents, shapes[name][spare:], strict=True)
        try:
            batch = np.broadcast_shapes(*leading.values())
        except ValueError:
            return [None]
        if any((1,) * (len(batch) - len(leading[m])) + leading[m] != batch for m in self.mutable):
            return [None]

        numbers, outcomes = numbers | {"s": float(np.float16(numbers["s"]))}, []
        for values in self._solutions(numbers, actual, self.dimensions):
            extents = [_value(extent, values) for extent in self.result]
            fits = (
                all(_value(test, values) for test in self.requires) and min(extents, default=0) >= 0
            )
            seen = [values[name] for name in self.dimensions] + [math.prod(batch)] * bool(
                self.batched
            )
            outcomes.append((seen, (*batch, *extents)) if fits else None)
            if any(values[name] == 0 for name in self.multipliers):
                outcomes.append(None)
        return outcomes or [None]

    def _solutions(self, values, actual, unknown):
        """Every choice of the `unknown` dimensions that gives the `actual` extents."""
        for text, extent in actual:
            if not any(name in text for name in unknown) and _value(text, values) != extent:
                return
        if not unknown:
            yield values
            return
        for value in range(24):
            yield from self._solutions(values | {unknown[0]: value}, actual, unknown[1:])


@functools.cache
def _compiled(text):
    return compile(text, "<extent>", "eval")


def _value(text, values):
    return eval(_compiled(text), {}, values)
