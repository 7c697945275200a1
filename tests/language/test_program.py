"""`Program` as its callers see it: signatures, imports, references, and limits."""

import random
import re
from pathlib import Path

import pytest

from klc.lang.check.model import limits
from klc.lang.elements import Elem
from klc.lang.errors import CompileError
from klc.lang.formula import evaluate
from klc.lang.imports import read_source, search_path, source_from_text
from klc.lang.ir import ops
from klc.lang.ir.traverse import find, walk
from klc.lang.ir.verifier import verify
from klc.lang.machine import Machine
from klc.lang.program import Program
from klc.lang.signature import ConstGeneric, GenericElem, TypeGeneric

HERE = Path(__file__).parent


def program(text):
    return Program(source_from_text(text), search_path())


def codes(text):
    return [each.code for each in program(text).check()]


def body(text, **generics):
    return program(text).instantiate("k", generics, Machine()).body


def test_a_signature():
    signature = program("""
const WIDTH = 4
# Pools.
kernel k[T: f32 | f16, const R = 2](
    x: T[*B, WIDTH * D],  # the input
    mut n: atomic[i32][D],
    eps: wide(T) = 1e-3,
) -> (y: T[*B, (D + R - 1) // R], s: f64) requires 0 < R <= D, not D % 2 == 1 { y = 0; s = eps }
""").signatures["k"]
    x, n, eps = signature.parameters
    y, s = signature.results
    assert signature.generics == (TypeGeneric("T", (Elem.F32, Elem.F16)), ConstGeneric("R", 2))
    assert signature.dimensions == ("B", "D")
    assert (x.batch, x.shape[0].formula, x.shape[0].text) == ("B", ("*", 4, "D"), "WIDTH * D")
    assert (n.elem, n.mutable) == (Elem.ATOMIC_I32, True)
    assert (eps.elem, eps.shape, eps.default) == (GenericElem("T", wide=True), None, 1e-3)
    assert (evaluate(y.shape[0].formula, {"D": 5, "R": 2}), s.shape) == (3, ())
    assert [evaluate(t.formula, {"D": 3, "R": 3}) for t in signature.requires] == [True, False]
    assert (signature.doc, signature.line) == ("Pools.", 4)
    assert "(x: T[*B, WIDTH * D], mut n: atomic[i32][D], eps: wide(T) = 1e-3) ->" in signature.text


def test_a_fault_of_some_types_says_which():
    text = "kernel k[T: float](x: T[N]) -> (y: f32[N]) { y = x }"
    [fault] = program(text).check()
    assert fault.message.endswith("(when T = f64)")
    assert program(text).check(every_type=False) == []
    with pytest.raises(CompileError, match="needs-cast"):
        body(text, T=Elem.F64)
    with pytest.raises(CompileError, match="bad-generic"):
        body(text, T=Elem.I32)


def test_imports(tmp_path):
    files = {
        "main": "import near\nfrom far import twice\nkernel k() { print(near.K, twice(1)) }",
        "near": "import far\nconst K = far.twice(2)",
        "lib/far": "fn twice(x: i64) -> i64 { return 2 * x }",
        # The library does not see a user's module of the same name as one of its own.
        "math": "not a module",
    }
    (tmp_path / "lib").mkdir()
    for name, text in files.items():
        (tmp_path / f"{name}.kl").write_text(text)
    loaded = Program(read_source(tmp_path / "main.kl"), search_path([tmp_path / "lib"]))
    assert loaded.check() == []
    pairs = {(Path(importer).stem, name) for importer, name in loaded.imports}
    assert pairs == {("main", "near"), ("main", "far"), ("near", "far")}

    (tmp_path / "lib/far.kl").write_text("fn twice(x: i64) -> i32 { return 2 * x }")
    loaded = Program(read_source(tmp_path / "main.kl"), search_path([tmp_path / "lib"]))
    [fault] = loaded.check()
    assert (fault.code, Path(fault.file).name) == ("needs-cast", "far.kl")
    assert fault.span.called_from.text.endswith(")")


def test_references():
    text = "kernel k(x: f32[M, N]) { parallel i in M { let row = x[i]; print(exp(sum(row))) } }"
    found = {(each.use.text, each.use.start): each for each in program(text).references()}
    row = found["row", text.rindex("row")]
    assert (row.type_text, row.definition.start) == ("let row: f32[N]", text.index("row"))
    assert found["exp", text.index("exp")].type_text == "fn exp[T: float](x: T) -> T"
    assert "sum" in found["sum", text.index("sum")].doc


@pytest.mark.parametrize(
    "statement",
    [
        "elementwise i in 1..N - 1 { y[i] = x[i - 1] + x[i + 1] }",
        "elementwise i in N { if i == 0 { continue }; y[i] = x[i - 1] }",
        "elementwise i in N { if i > 0 and i < N - 1 { y[i] = x[i - 1] + x[i + 1] } }",
        "elementwise i in N { y[i] = x[k] if in_bounds(x, k) else 0 }",
        "for i in 0..N step 3 { y[i] = x[N - 1 - i] }",
        "y[::2] = x[::-1][::2]",
        "assert 0 <= k < N; y[k] = x[k]",
    ],
)
def test_proved_accesses_carry_no_check(statement):
    block = body(f"kernel k(x: f32[N], k: i64) -> (y: f32[N]) {{ {statement} }}")
    accesses = find(block, ops.Load) + find(block, ops.Store)
    assert accesses
    assert [op.access.bounds for op in accesses] == [()] * len(accesses)


def test_requires_proves_accesses():
    text = """kernel k(x: f32[N], k: i32, y: f32[M * N], z: f32[M]) -> (s: f32)
        requires 0 <= k < N, M * N >= 8 { s = x[k] + y[7] }"""
    assert [op.access.bounds for op in find(body(text), ops.Load)] == [(), ()]


def test_widths_labels_and_hints_reach_the_ir():
    text = """kernel k(x: f16[N]) -> (y: f16[N]) {
        @trace("copy")
        elementwise i in N simd simd_width(f16) { y[i] = cache(x, "streaming")[i] }
    }"""
    block = program(text).instantiate("k", {}, Machine(vector_bytes=64)).body
    [loop], [load] = find(block, ops.Forall), find(block, ops.Load)
    assert (loop.simd, loop.label, load.access.cache) == (32, "copy", "streaming")


def test_early_exits_cost_code_in_proportion():
    def size(count):
        exits = "".join(f"if k > {n} {{ if x[{n}] > 0 {{ return }} }}\n" for n in range(count))
        return len(list(walk(body(f"kernel k(x: f32[N], k: i64) {{ {exits} print(k) }}"))))

    assert size(100) < 11 * size(10)


def chain(count, step):
    """`g0` calls `g1`, and so on."""
    links = [f"fn g{n}(x: f32) -> f32 {{ return {step.format(n + 1)} }}" for n in range(count)]
    return "\n".join([*links, f"fn g{count}(x: f32) -> f32 {{ return x }}"])


PAST_A_LIMIT = {
    "rank": f"kernel k(x: f32[{', '.join(['1'] * 17)}]) {{}}",
    "new axes": f"kernel k(x: f32[N]) {{ print(x[{'None, ' * 16}]) }}",
    "call depth": chain(70, "g{0}(x)"),
    "call growth": chain(40, "g{0}(g{0}(x))"),
    "inlined text": "fn f(x: f32) {" + "let _ = x\n" * 200 + "}\nfn g() {" + "f(1)\n" * 60 + "}",
    "nesting": "kernel k(x: f32) {\n"
    + "".join(f"if x > {n} {{ return }}\n" for n in range(300))
    + "print(x) }",
    "reshapes": "kernel k(x: f32[M, N]) {" + "let x = transpose(reshape(x, (N, M)))\n" * 5 + "}",
    "integer power": "const K = 2 ** 10 ** 9",
    "float power": "const K = 1.5 ** 10 ** 9",
    "shift": "const K = 1 << (1 << 40)",
    "squaring": "const K0 = 3\n" + "".join(f"const K{n + 1} = K{n} * K{n}\n" for n in range(60)),
    "table": "const K = arange(1 << 40)",
    "endless constant": "fn f() -> i64 { while true {} }\nconst K = f()",
    "tuples": "kernel k() { let t = 0\n" + "let t = (t, t)\n" * 60 + "}",
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_past_a_limit(name, monkeypatch):
    # Reaching the real limit on inlining takes several seconds.
    monkeypatch.setattr(limits, "INLINED_EXPRESSIONS", 10_000)
    monkeypatch.setattr(limits, "INLINED_CALLS", 1000)
    assert codes(PAST_A_LIMIT[name]) == ["program-limit"]


def test_inside_the_limits():
    arms = " else ".join(f"if k == {n} {{ print({n}) }}" for n in range(190))
    assert codes(f"kernel switch(k: i64) {{ {arms} }}") == []
    assert codes(chain(60, "g{0}(x) + 1")) == []
    assert codes(f"kernel k(x: f32[{', '.join(['1'] * 16)}]) {{ print(sum(x)) }}") == []
    assert codes("const K = 2 ** 4000 // 2 ** 3999\nconst L = 1.0001 ** 100_000") == []


def test_a_long_chain_of_imports_is_refused():
    def resolver(importer, name):
        return source_from_text(f"import {name}x", f"{name}.kl")

    [fault] = Program(source_from_text("import m"), resolver).check()
    assert fault.code == "program-limit"


TOKEN = re.compile(r"[A-Za-z_]\w*|\d+(?:\.\d+)?|\*\*|//|[<>=!]=|\.\.|[-+*/%<>&|@]")
CORPUS = [
    "from testing import assert_close, assert_equal\n" + "\n".join(parts)
    for path in sorted(HERE.glob("*/*.kl"))
    for pieces in [
        re.split(r"\n(?=test |kernel )", path.read_text("utf-8").replace("from testing", "#"))
    ]
    for parts in ([pieces[0], piece] for piece in pieces[1:])
]


def mutated(seed):
    """A program with some names, numbers and operators swapped, so that it mostly still parses."""
    chance = random.Random(seed)
    text = chance.choice(CORPUS)
    for _ in range(chance.randint(1, 4)):
        tokens = list(TOKEN.finditer(text))
        old = chance.choice(tokens[chance.randrange(len(tokens)) :])
        alike = [each[0] for each in tokens if each[0][0].isalnum() == old[0][0].isalnum()]
        text = text[: old.start()] + chance.choice(alike) + text[old.end() :]
    return text


def check_mutant(seed):
    mutant = program(mutated(seed))
    if all(each.severity == "warning" for each in mutant.check(every_type=False)):
        for key in mutant.tests:
            verify(mutant.instantiate(key, {}, Machine()))


def test_mutants_give_diagnostics_or_valid_ir():
    for seed in range(80):
        check_mutant(seed)


def test_operators_of_one_name_from_two_files_are_two_reductions(tmp_path):
    for name, symbol in ("adding", "+"), ("multiplying", "*"):
        traits = f"@associative(identity = {int(symbol == '*')})\n@commutative"
        text = f"{traits}\nfn op(p: f32, q: f32) -> f32 {{ return p {symbol} q }}"
        (tmp_path / f"{name}.kl").write_text(text)
    root = source_from_text("""
import adding
import multiplying
kernel k(x: f32[N]) -> (s: f32) {
    elementwise i in N { s = adding.op(s, x[i]); s = multiplying.op(s, x[i]) }
}""")
    assert [each.code for each in Program(root, search_path([tmp_path])).check()] == ["data-race"]
