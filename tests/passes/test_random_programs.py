"""Random tensor programs do the same before and after the passes, in either order of iteration."""

from ir.chance import randomized
from passes.lowering import elaborated, optimised, outcome

HEADER = """kernel mirrored(x: i64[K, K]) -> (r: i64[K, K]) { r = x[::-1]; r[0] += r[K - 1] }
kernel f(a: i64[N, N], v: i64[N], mut m: i64[N, N], mut w: i64[N])
-> (y: i64[N, N], z: i64[N]) requires N >= 2 {
var s = 1
"""


class Writer:
    def __init__(self, rng):
        self.rng = rng
        self.readable = {1: ["v", "w", "z"], 2: ["a", "m", "y"]}
        self.writable = {1: ["w", "z"], 2: ["m", "y"]}
        self.rows = ["0", "1", "N - 1"]
        self.count = 0

    def expand(self, template, depth):
        """Fills in `{0}`, `{1}` and `{2}` with expressions of that rank, and `{row}`."""
        parts = [self.tensor(rank, depth) if f"{{{rank}}}" in template else "" for rank in range(3)]
        return template.format(*parts, row=self.rng.choice(self.rows))

    def tensor(self, rank, depth):
        rng = self.rng
        if not depth or rng.random() < 0.25:
            return rng.choice(self.readable[rank] if rank else ["s", "2"])
        if rng.random() < 0.3:
            return (
                f"({self.tensor(rank, depth - 1)} + {self.tensor(rng.randint(0, rank), depth - 1)})"
            )
        forms = [
            ["sum({1})", "({1})[{row}]", "max({2})"],
            [
                *("({1})[::-1]", "({2})[{row}, :]", "({2})[:, {row}]", "({1})[v % N]"),
                *("sum({2}, axis = 1)", "max({2}, axis = 0)", "cumsum({1})"),
                *(
                    "cumsum({1}, reverse = true)",
                    "where(v > 1, {1}, 0)",
                    "where(v < N, ({1})[v], 1)",
                ),
                *("[({1})[j // 2] + s for j in N]", "({1} // 3 // 2)"),
            ],
            [
                *("transpose({2})", "({2})[::-1, :]", "({2} - ({1})[:, None])", "({2} @ a)"),
                *("({2} * sum(m, axis = 1)[:, None])", "cumsum({2})", "cumsum({2}, axis = 0)"),
                *("where({2} > 2, m, a)", "(m + m[{row}, :])", "(y - y[:, {row}][:, None])"),
            ],
        ]
        return self.expand(rng.choice(forms[rank]), depth - 1)

    def block(self, length, depth):
        saved = [
            {rank: list(names) for rank, names in d.items()} for d in (self.readable, self.writable)
        ]
        lines = [self.statement(depth) for _ in range(length)]
        self.readable, self.writable = saved
        return "\n".join(lines)

    def statement(self, depth):
        rng, rank = self.rng, self.rng.choice([1, 2])
        self.count += 1
        name, kind = f"t{self.count}", rng.random()
        if kind < 0.3:
            keyword, value = rng.choice(["let", "let", "var"]), self.tensor(rank, 2)
            self.readable[rank] += [name] * 2
            self.writable[rank] += [name] * (keyword == "var")
            return f"{keyword} {name} = {value}"
        if kind < 0.45 and depth:
            header = rng.choice([f"for {name} in N", f"for {name} in 2", "if s % 2 == 0"])
            rows, self.rows = self.rows, self.rows + [name] * 3 * header.startswith("for")
            body = self.block(2, depth - 1)
            self.rows = rows
            return f"{header} {{\n{body}\n}}"
        vector, matrix = (rng.choice(self.writable[rank]) for rank in (1, 2))
        forms = [
            *(f"{vector} = {{1}}", f"{vector} += {{1}}", f"{matrix} = {{2}}", f"{matrix} = {{2}}"),
            *(f"{matrix}[{{row}}, :] = {{1}}", f"{vector}[1:] = ({{1}})[:N - 1]", "s += {0}"),
            f"{vector}[{{row}}] = {{0}}",
            f"({vector}, {matrix}[{{row}}]) = ({{1}}, {vector})",
            f"{matrix} = mirrored({{2}})",
            f"elementwise i in N {{{{ if v[i] > 1 {{{{ {vector}[i] += w[i] }}}} }}}}",
            f"elementwise i in N {{{{ let r = z[i] + a[0, v[i] // 2]\n"
            f"{vector}[i] += 1; w[i] = where(v[i] % 2 == 0, r, s) }}}}",
            f"{vector} += w; w = z - {vector}; z += {{1}}",
            f"let {name} = {{1}}\n"
            f"elementwise i in N {{{{ {vector}[i] += padded({name})[i - 1] }}}}",
            f"parallel i in N {{{{ var t = cumsum({matrix}[i]); t += t[::-1]; {matrix}[i] = t }}}}",
            f"let {name} = {{2}}\n"
            f"parallel i in N {{{{ {matrix}[i, :] = {name}[i, ::-1] + sum({name}[i]) }}}}",
        ]
        return self.expand(rng.choice(forms), 2)


@randomized(40)
def test_the_passes_keep_meaning(rng):
    source = f"{HEADER}{Writer(rng).block(rng.randint(2, 6), 2)}\nz += s\n}}"
    before = elaborated(source)
    after, sizes = optimised(before), {"N": 3}
    expected = outcome(before, sizes)
    assert outcome(after, sizes) == outcome(after, sizes, backwards=True) == expected, source
