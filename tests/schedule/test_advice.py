"""`@schedule` is followed where it applies, and whatever cannot be followed is a warning."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from fuzz.exported import ExportedKernel
from schedule.examples import AVX2, GPU, SUITE, chosen, scheduled

import klc
from klc.compiler import export, pipeline
from klc.compiler.schedule.vocabulary import CHOICES, review
from klc.lang.errors import CompileWarning
from klc.lang.imports import search_path, source_from_text
from klc.lang.program import Program
from klc.lang.syntax.formatter import format_source
from klc.runtime.call.ahead import build_module, typical_request
from klc.runtime.code.unit import unit_from_text
from klc.runtime.host import host_arch

pytestmark = pytest.mark.filterwarnings("error::klc.lang.errors.CompileWarning")


def doubling(*lines, header="k(x: f32[N])"):
    advice = "".join(f"    @schedule({line})\n" for line in lines)
    return f"kernel {header} -> (y: f32[N]) {{\n{advice}    y = 2 * x\n}}\n"


def widths(source, arch=AVX2, **extents):
    return chosen(scheduled(source, arch, **extents), "width")


def checked(source):
    return Program(source_from_text(source), search_path()).check(review=review)


@pytest.mark.parametrize(
    ("arch", "length", "width"),
    [("sm_90a", 4096, 1), (GPU, 4097, 2), ("sm_80", 4096, 2), (AVX2, 4096, 4), (AVX2, 4097, 64)],
)
def test_the_first_line_that_applies_wins(arch, length, width):
    source = doubling(
        'target = "sm_90", when = N <= 4096, width = 1',
        'target = "cuda", width = 2',
        "when = N % 2 == 0 and T == f32, width = 2 * 2",
        "width = 64",
        header="k[T: float](x: f32[N])",
    )
    assert widths(source, arch, N=length) == [width]
    assert not checked(source)
    assert format_source(source_from_text(source)) == source


def test_advice_stays_with_its_statement_and_an_inner_one_comes_first():
    source = """kernel k(mut x: f32[N], mut z: f32[M], mut w: f32[K], n: i64) {
        @schedule(width = 2)
        for _ in n {
            x += 1
            @trace("z")
            @schedule(width = 4)
            z += 1
        }
        w += 1
    }"""
    first, second, third = widths(source, N=999, M=999, K=999, n=2)
    assert (first, second) == (2, 4) and third > 4


def test_a_called_kernel_keeps_its_advice_in_the_callers_terms():
    callee = doubling("when = N <= 100, width = 2", "width = 4", header="inner(x: f32[N])")
    caller = "kernel k(a: f32[2 * M + 1]) -> (s: f32[2 * M]) {{\n{}\ns = inner(a[1:])\n}}"
    assert widths(callee + caller.format(""), M=50) == [2]
    assert widths(callee + caller.format(""), M=51) == [4]
    assert widths(callee + caller.format("@schedule(width = 1)"), M=50) == [1]


def test_a_derived_gradient_ignores_advice_and_a_written_one_follows_its_own():
    def gradient_widths(source):
        program = Program(source_from_text(source + "kernel g = gradient(k)"), search_path())
        request = typical_request(program.signatures["g"], {}, AVX2)
        return chosen(pipeline.schedule(program, request), "width")

    forward = doubling("when = N > 9, width = 2")
    assert 2 not in gradient_widths(forward)
    rule = """@gradient(of = k)
    kernel back(d_y: f32[N], x: f32[N]) -> (d_x: f32[N]) {
        @schedule(when = N > 9, width = 4)
        d_x = 2 * d_y
    }\n"""
    assert gradient_widths(forward + rule) == [4]


@pytest.mark.parametrize(
    ("line", "place", "cause"),
    [
        ("widht = 4", "widht = 4", "did you mean `width`?"),
        ("width = 12", "width = 12", "a power of two"),
        ("width = true", "width = true", "a power of two"),
        ("width = 1.5", "1.5", "a whole number"),
        ("width = N", "N", "known at compile time"),
        ("stream = 1", "stream = 1", "`true` or `false`"),
        ("mapping = groups", "groups", '`"groups"`'),
        ("4", "4", "has no name"),
        ('target = "gpu", width = 2', 'target = "gpu"', '`"cuda"`'),
        ("target = cpu, width = 2", "cpu", '`"cpu"`'),
        ("when = Q > 1, width = 2", "Q", "`Q`"),
        ("when = N, width = 2", "N", "one `bool`"),
        ("when = x[0] > 1, width = 2", "x[0] > 1", "as in `requires`"),
        ("when = N > 1.5, width = 2", "N > 1.5", "as in `requires`"),
    ],
)
def test_a_wrong_name_or_value_is_a_located_warning(line, place, cause):
    [found] = checked(doubling(line))
    assert (found.severity, found.code, found.span.text) == ("warning", "ignored-schedule", place)
    assert cause in found.message + found.hint
    with pytest.warns(CompileWarning, match=re.escape(cause)) as caught:
        assert widths(doubling(line), N=999) == widths(doubling(), N=999)
    assert [each.lineno for each in caught] == [2]


@pytest.mark.parametrize(
    ("line", "cause"), [("threads = 64", "no choice `threads`"), ("width = 1024", "it can be `1`,")]
)
def test_what_only_this_call_cannot_follow_is_a_warning_too(line, cause):
    with pytest.warns(CompileWarning, match=cause):
        doubled = klc.compile(doubling(line)).k(np.arange(99, dtype="f4"))
    np.testing.assert_equal(doubled, 2 * np.arange(99))


def test_it_belongs_above_a_device_scope_statement():
    inner = "kernel k(mut x: f32[M, N]) { parallel i in M { @schedule(width = 2); x[i] += 1 } }"
    assert [each.code for each in checked(inner)] == ["wrong-scope"]
    assert [each.code for each in checked("@schedule()\n" + doubling())] == ["bad-attribute"]


# One lane loses each 1 against the 1e8, and several do not. So the sum tells which code ran.
TELLING = """kernel main(x: f32[N], n: i64) -> (s: f32[1]) {{
    @schedule(when = {}, width = 1, unroll = 1)
    s[0] = sum(x)
}}"""


@pytest.mark.parametrize("route", ["kl", "klm", "c"])
@pytest.mark.parametrize("when", ["N < 50", "n < 50"])
def test_when_is_tested_at_each_call(route, when, tmp_path):
    unit = unit_from_text(TELLING.format(when))
    if route == "c":
        if not shutil.which("cc"):
            pytest.skip("needs cc")
        path, arch = tmp_path / "told.so", host_arch()
        path.write_bytes(
            export.export(unit.program, {"main": [{}]}, arch, arch, path, shared=True).code
        )
        exported = ExportedKernel(path, "told", "cpu")

        def kernel(x, n):
            return exported([x, np.int64(n)], [np.zeros(1, "f4")])[0]
    elif route == "klm":
        build_module(unit, tmp_path / "told.klm", [host_arch()])
        kernel = klc.load(tmp_path / "told.klm").main
    else:
        kernel = klc.compile(TELLING.format(when)).main

    for length in (49, 50, 49, 50, 40, 60):
        x = np.ones(length, "f4")
        x[0] = 1e8
        assert (kernel(x, length)[0] == 1e8) == (length < 50)


@pytest.mark.parametrize("arch", [GPU, AVX2])
def test_advice_to_split_does_not_apply_to_its_own_pieces_for_ever(arch):
    source = """kernel k(x: f32[M, 4, N]) -> (y: f32[M, N]) {
        @schedule(split = "bands")
        y = sum(x, axis = 1)
    }"""
    assert "bands" in chosen(scheduled(source, arch, M=8192, N=4096), "split")


def test_the_vocabulary_has_every_choice_and_its_options():
    folder = Path(pipeline.__file__).parent / "schedule"
    text = "".join(file.read_text() for file in folder.rglob("*.py"))
    assert set(re.findall(r'\.choose\(\s*"(\w+)"', text)) == set(CHOICES)
    for name in ("softmax", "column_sum", "transposed"):
        for arch in (GPU, AVX2):
            signature = SUITE.signatures[name]
            generics = {each.name: each.allowed[-2] for each in signature.generics}
            for choice in pipeline.schedule(
                SUITE, typical_request(signature, generics, arch)
            ).choices:
                assert all(map(CHOICES[choice.site.name].allows, choice.options)), choice
