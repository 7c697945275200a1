"""`check`, `test`, `bench`, `inspect`, `explain`, `fmt`, `info` and `cache`."""

import json
from importlib.metadata import version
from pathlib import Path

import pytest

from klc.cli.main import COMMANDS

TWO_ERRORS = """\
kernel f(x: f32[M], z: f32[N]) -> (y: f32[M]) {
    y = x + z  # [bold]as typed[/bold]
}
kernel g(x: f32[N]) -> (y: f32[N]) {
    elementwise i in N { y[0] = x[i] }
}
"""

TESTS = """\
test "sums [b]add[/b] up" { assert sum(arange(4)) == 6 }
test "a wrong sum" { assert sum(arange(4)) == 7, "off by one" }
"""


def test_check_is_silent_on_a_good_file(klc):
    assert klc("check ops.kl").output == ""
    assert klc("check ops.kl --format json").stdout == "[]\n"


def test_check_reports_everything_once_and_without_colour(klc):
    Path("bad.kl").write_text(TWO_ERRORS)
    result = klc("check missing.kl bad.kl bad.kl", status=1)
    assert result.stdout == "" and "\x1b" not in result.stderr
    for text in ("missing.kl: No such file", "[bold]as typed[/bold]", "2 errors, 0 warnings"):
        assert text in result.stderr


@pytest.mark.parametrize("saved", [TWO_ERRORS, "\ufeff" + TWO_ERRORS.replace("\n", "\r\n")])
def test_check_as_json(klc, saved):
    Path("bad.kl").write_bytes(saved.encode())
    mismatch, race = json.loads(klc("check bad.kl --format json", status=1).stdout)
    assert list(race) == ["severity", "code", "message", "file", "line", "column"]
    assert (mismatch["code"], mismatch["file"], mismatch["line"]) == ("shape-mismatch", "bad.kl", 2)
    assert (race["severity"], race["code"], race["line"], race["column"]) == (
        ("error", "data-race", 5, 26)
    )


def test_check_tries_every_type(klc):
    Path("some.kl").write_text("kernel f[T: number](x: T[N]) -> (y: T[N]) { y = x / x }\n")
    klc.refuses("check some.kl", "some.kl:1:")


@pytest.mark.parametrize("command", ["check", "fmt", "compile --emit ast"])
def test_a_module_is_not_source(klc, command):
    klc.refuses(f"{command} ops.klm", "takes .kl source", status=2)


def test_a_name_cannot_steer_the_terminal(klc):
    klc.refuses("check '\x1b[2J[red].kl'", "\\x1b[2J[red].kl: No such file")


def test_tests_pass_and_fail_one_by_one(klc, device):
    Path("sums.kl").write_text(TESTS)
    result = klc(f"test sums.kl --target {device}", status=1)
    assert result.stdout.splitlines() == [
        "ok     sums.kl: sums [b]add[/b] up",
        "FAILED sums.kl: a wrong sum",
        "1 passed, 1 failed",
    ]
    assert "off by one" in result.stderr and "sums.kl:2:" in result.stderr


def test_tests_are_found_in_folders_and_a_bad_file_stops_no_other(klc, folder):
    (folder / "deep").mkdir()
    Path("deep/sums.kl").write_text(TESTS)
    klc.refuses("test ops.kl -k nothing", "no test has `nothing` in its name", status=2)
    command = "test . -k add --target cpu --target sim"
    assert klc(command).stdout.endswith("up (sim)\n2 passed, 0 failed\n")
    Path("bad.kl").write_text(TWO_ERRORS)
    assert klc(command, status=1).stdout.endswith("2 passed, 1 failed\n")


def test_an_empty_folder_is_not_a_success(klc, folder):
    (folder / "empty").mkdir()
    klc.refuses("test empty", "no .kl file in empty", status=2)


def test_bench(klc):
    figures = klc.json("bench ops.kl vector x=randn(1000) --seconds 0.01")
    assert figures["bytes"] == 8000
    assert figures["gbps"] == pytest.approx(8000 / figures["seconds"] / 1e9)
    assert figures["share_of_copy"] == pytest.approx(figures["gbps"] / figures["copy_gbps"])


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bench_as_text(klc, target):
    shown = klc(f"bench ops.kl vector x=randn(1000) --seconds 0.01 --target {target}").stdout
    assert all(text in shown for text in ("median", "GB/s", "8,000 bytes", "share of copy"))


@pytest.mark.parametrize("words", ["", "x=zeros(100) at=zeros(5000)", "--target cuda"])
def test_inspect_puts_remarks_under_their_line(klc, words):
    shown = klc(f"inspect ops.kl pick {words}").stdout
    assert "kernel pick" in shown and "kernel both" not in shown
    *_, below = shown.split("y[i] = x[at[i]]\n")
    assert "gather" in below and "check" in below
    assert ("give arguments" in shown) == ("=" not in words)


def test_inspect_prints_choices_as_a_schedule_takes_them(klc):
    Path("rows.kl").write_text(COSTS)
    shown = klc("inspect rows.kl plain --arch sm_90").stdout
    [settings] = (line.partition("choices: ")[2] for line in shown.split("\n") if "choices" in line)
    assert 'mapping = "groups"' in settings and "threads = " in settings
    settings = ", ".join(each for each in settings.split(", ") if " and " not in each)
    Path("rows.kl").write_text(COSTS.replace("    parallel", f"@schedule({settings})\nparallel"))
    assert "ignored-schedule" not in klc("check rows.kl").output


COSTS = """\
kernel plain(x: f32[M, N]) -> (y: f32[M, N]) {
    parallel i in M { y[i] = exp(x[i] - max(x[i])) }
}
kernel pick(x: f32[N], at: i64[N]) -> (y: f32[N]) {
    y = x[at]
}
kernel taps(x: f32[N]) -> (y: f32[N]) {
    elementwise i in N {
        for k in 5 { y[i] += clamped(x)[i + k - 2] }
    }
}
kernel again(x: f32[N], w: f32[K]) -> (y: f32[N]) {
    elementwise i in N {
        let e = exp(w * x[i])
        for _ in 100 { y[i] = sum(e * y[i]) }
    }
}
kernel table(at: u8[N, 64]) -> (y: i32[N]) {
    elementwise i in N {
        var seen = zeros(i32, 99999)
        for k in 64 { seen[at[i, k]] += 1 }
        y[i] = seen[at[i, 0]]
    }
}
kernel chain(x: f32[N]) -> (y: f32[3]) {
    elementwise i in 3 {
        for k in N { y[i] = 0.5 * y[i] + x[k] }
    }
}
"""


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("plain", None),
        ("taps --arch sm_90", None),
        ("pick", "line 5: gather from `x`\n      y = x[at]"),
        ("pick --arch sm_90", "line 5: gather from `x`"),
        ("again x=ones(99) w=ones(99)", "line 14: each `exp` is computed 100 times"),
        ("table --arch sm_90", "line 20: tile `seen` spills"),
        ("chain x=ones(2000000) --arch sm_90", "threads is too small to fill the device"),
        ("chain x=ones(2000000)", "line 26: a launch is too small"),
        ("chain x=ones(20)", None),
    ],
)
def test_inspect_leads_with_what_is_likely_to_cost_time(klc, words, expected):
    Path("costs.kl").write_text(COSTS)
    lead = klc(f"inspect costs.kl {words}").stdout.partition(" | kernel ")[0]
    assert expected in lead if expected else "Likely" not in lead


PRODUCTS = """\
kernel whole(a: f32[M, K], b: f32[K, N]) -> (c: f32[M, N]) { c = a @ b }
kernel lower(a: f32[N, K]) -> (c: f32[N, N]) {
    elementwise (i, j) in (N, N) {
        if j < i { c[i, j] = a[i] @ a[j] }
    }
}
kernel ragged(a: f32[N], n: i64[1]) -> (c: f32) { c = a[: n[0]] @ a[: n[0]] }
"""


@pytest.mark.parametrize(
    ("words", "operations"),
    [
        ("whole a=ones(3,5) b=ones(5,7)", 2 * 3 * 5 * 7),
        ("lower a=ones(20,4)", pytest.approx(2 * 190 * 4, rel=0.02)),
        ("ragged a=ones(8) n=[3]", None),
    ],
)
def test_bench_counts_the_operations_of_products(klc, monkeypatch, words, operations):
    monkeypatch.setattr("klc.runtime.python.timing.copy_bandwidth", lambda device: 1e9)
    Path("products.kl").write_text(PRODUCTS)
    figures = klc.json(f"bench products.kl {words} --seconds 0.01")
    assert figures.get("operations") == operations
    if operations is not None:
        assert figures["flops"] == pytest.approx(figures["operations"] / figures["seconds"])
        assert "FLOP/s" in klc(f"bench products.kl {words} --seconds 0.01").stdout


def test_explain(klc):
    assert "```kl" in klc("explain data-race").stdout
    assert "shape-mismatch" in klc("explain").stdout.split()
    klc.refuses("explain data-rase", "did you mean `data-race`?", status=2)


def test_fmt(klc):
    path, untidy = Path("a.kl"), "const  A=1 # kept\n"
    path.write_text(untidy)
    path.chmod(0o600)
    assert "a.kl is not formatted" in klc("fmt --check a.kl", status=1).stdout
    assert path.read_text() == untidy
    klc("fmt a.kl")
    assert path.read_text().startswith("const A = 1 ") and "# kept" in path.read_text()
    assert path.stat().st_mode & 0o777 == 0o600
    assert klc("fmt --check a.kl").output == ""


def test_fmt_leaves_a_broken_file_and_goes_on(klc):
    Path("a.kl").write_text("kernel  f( {")
    Path("b.kl").write_text("const  A=1\n")
    assert "a.kl:1:" in klc("fmt a.kl b.kl", status=1).stderr
    assert (Path("a.kl").read_text(), Path("b.kl").read_text()) == ("kernel  f( {", "const A = 1\n")


def test_version_and_info(klc):
    assert klc("--version").stdout == f"klc {version('kl-lang')}\n"
    facts = dict(line.split(maxsplit=1) for line in klc("info").stdout.splitlines())
    assert facts["llvmlite"] == version("llvmlite") and "thread" in facts["cpu"]
    assert "cuda" in facts or "cuda:0" in facts


def test_cache(klc, folder, monkeypatch):
    monkeypatch.setenv("KLC_CACHE_DIR", str(folder))
    klc("run ops.kl vector x=[1]")
    assert ": 0 files" not in klc("cache").stdout
    assert klc("cache clear").stdout.startswith("removed")
    assert klc("cache").stdout == f"{folder}: 0 files, 0 bytes\n"
    assert Path("ops.kl").exists()


@pytest.mark.parametrize("name", [command.__name__ for command in COMMANDS])
def test_help_has_examples(klc, name):
    assert name in klc("--help").stdout
    assert ("Examples" in klc(f"{name} --help").stdout) == (name not in ("lsp", "info"))
