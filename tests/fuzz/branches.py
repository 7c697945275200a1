"""Random loops in the style of C: borders, clamps and seams, and stores under branches.

Each is spelled alike in KL and in Python, and works on integers, so results are exact.
`python -m fuzz.branches FIRST_SEED COUNT DEVICES` runs many.
"""

import random
import re

import numpy as np
from schedule.examples import at_random, compiled_with, preferring

from fuzz.seeds import check_seeds

AXES = ("i", "H"), ("j", "W")
TYPES = {"u8": "u1", "i16": "i2", "i32": "i4", "i64": "i8"}


class Body:
    def __init__(self, rng, elem):
        self.rng, self.elem = rng, elem

    def shifted(self, index, taps):
        return f"{index} + {self.rng.choice([*map(str, range(-3, 4)), *taps * 4, 's'])}"

    def subscript(self, index, extent, taps):
        near, last, third = self.shifted(index, taps), f"{extent} - 1", f"{extent} // 3"
        return self.rng.choice(
            [
                index,
                f"min(max({near}, 0), {last})",
                f"max(min({near}, {last}), 0)",
                f"min(abs({near}), {last})",
                f"max({index} - 1, 0)",
                f"({index} - 1 + {extent} if {index} - 1 < 0 else {index} - 1)",
                f"min({index} + 2, {last})",
                f"({index} + 1 if {index} + 1 < {extent} else 0)",
                f"({near} if 0 <= {near} < {extent} else {last} - {index})",
                f"({near} + far) % {extent}",
                f"min(abs(({near}) // far), {last})",
                f"({index} + {third} if {index} < {extent} - {third} else {last} - {index})",
            ]
        )

    def condition(self, taps, depth=0):
        rng = self.rng
        if depth < 2 and rng.random() < 0.4:
            sides = (self.condition(taps, depth + 1) for _ in range(2))
            return f"({rng.choice([' and ', ' or ']).join(sides)})"
        if rng.random() < 0.25:
            return f"{rng.choice(['x[i, j]', 'y[i, j]'])} > {rng.randint(0, 99)}"
        index, extent = rng.choice(AXES)
        end = rng.choice(["0", "1", "2", extent, f"{extent} - 1", f"{extent} - 2", "far"])
        sides = rng.sample([rng.choice([index, self.shifted(index, taps)]), end], 2)
        return f" {rng.choice(['<', '<=', '>', '>=', '==', '!='])} ".join(sides)

    def value(self, taps=()):
        def tap(taps):
            return f"i64(x[{', '.join(self.subscript(*axis, list(taps)) for axis in AXES)}])"

        match self.rng.randrange(9):
            case 4:
                rows, columns = (f"max({i} - r, 0) : min({i} + r + 1, {n})" for i, n in AXES)
                return f"sum(x[{self.rng.choice(['i', rows])}, {columns}])"
            case 5:
                at = f"j + {self.rng.choice(['a', '2 * a', '-a', 'r - a'])} + s"
                return f"sum([i64(x[i, {at}]) if 0 <= {at} < W else a for a in TAPS])"
            case 3:
                at = [self.shifted(index, []) for index, _ in AXES]
                sides = [
                    side
                    for p, (_, n) in zip(at, AXES, strict=True)
                    for side in (f"{p} >= 0", f"{p} < {n}")
                ]
                tests = self.rng.sample([*sides, self.condition([], 2)], 5)
                return f"i64(x[{', '.join(at)}]) if {' and '.join(tests)} else 3"
            case 0:
                return self.rng.choice(["7", "i64(y[i, j]) + 1", "i64(z[i, j, 0])"])
            case 1:
                return f"({tap(taps)} + {tap(taps)} - 50) {self.rng.choice(['//', '%'])} 9"
            case 2:
                term = f"{tap(['a - 1'])} if {self.condition(['a - 1'])} else 0"
                return f"{self.rng.choice(['sum', 'argmax', 'argmin'])}([{term} for a in TAPS])"
        return tap(taps)

    def statements(self, depth=0):
        """As Python's lines."""
        rng, lines = self.rng, []
        for _ in range(rng.randint(1, 3 - depth)):
            if depth < 2 and rng.random() < 0.6 - 0.3 * depth:
                heads = [f"if {self.condition([])}:", "else:"][: rng.choice([1, 2, 2])]
                for head in heads:
                    lines += [head, *(f"    {line}" for line in self.statements(depth + 1)), "#end"]
            else:
                place = rng.choice(["y[i, j]"] * 3 + ["z[i, j]"] * 2 + ["z[i, j, 0]", "z[i, j, 2]"])
                lines.append(f"{place} = {self.elem}({self.value()})")
        return lines


def check(seed, device):
    rng = random.Random(seed)
    elem, shape = rng.choice(list(TYPES)), (rng.choice([1, 2, 5]), rng.choice([1, 3, 64, 67, 200]))
    body, shift = "\n".join(Body(rng, elem).statements()), rng.randint(-3, 3)
    far = rng.choice([-70, 1, 33, 64, 150])
    braced = re.sub(":$", " {", body, flags=re.M).replace("#end", "}")
    braced = braced.replace("TAPS", rng.choice(["3", "r + 1"]))
    source = (
        f"kernel k(x: {elem}[H, W], mut y: {elem}[H, W], s: i64, far: i64, r: i64)"
        f" -> (z: {elem}[H, W, 3]) {{\n"
        f"elementwise (i, j) in (H, W) {{\n{braced}\n}}\n}}"
    )
    x, y = np.random.default_rng(seed).integers(0, 100, (2, *shape)).astype(TYPES[elem])
    expected = {"y": y.copy(), "z": np.zeros((*shape, 3), y.dtype)}
    names = {"x": x, "s": shift, "far": far, "H": shape[0], "W": shape[1], **expected}
    names |= {"r": 2, "TAPS": range(3), "sum": lambda terms: int(np.sum(terms, dtype="i8"))}
    names |= {"argmax": np.argmax, "argmin": np.argmin, elem: lambda n: np.int64(n).astype(y.dtype)}
    code = compile(body, "<reference>", "exec")
    for i, j in np.ndindex(shape):
        exec(code, names | {"i64": int, "i": i, "j": j})

    with compiled_with(at_random(seed) if seed % 2 else preferring(), source) as module:
        z = module.k(x, y, shift, far, 2, device=device)
    np.testing.assert_equal({"y": y, "z": z}, expected, err_msg=source)


if __name__ == "__main__":
    check_seeds(check)
