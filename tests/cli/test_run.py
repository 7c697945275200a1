"""`klc run`: choosing the kernel, showing results and writing them."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image


def test_results_by_name_on_every_target(klc, device):
    assert klc.json(f"run ops.kl both x=[1,2] --target {device}") == {"y": [2, 3], "total": 3}


def test_a_mut_parameter_is_shown_and_its_file_left_alone(klc, device):
    np.save("x.npy", np.array([1, 2]))
    assert klc.json(f"run ops.kl scale x=x.npy by=2 -D K=5 --target {device}") == {"x": [10, 20]}
    assert np.load("x.npy").tolist() == [1, 2]


def test_the_only_kernel_needs_no_name_and_imports_follow_the_path(klc, folder):
    (folder / "lib").mkdir()
    Path("lib/steps.kl").write_text("const STEP = 5\n")
    Path("one.kl").write_text(
        "from steps import STEP\nkernel f(a: i64) -> (b: i64) { b = a + STEP }"
    )
    assert klc.json("run one.kl a=-1 -I lib") == {"b": 4}
    klc.refuses("run one.kl a=-1", "steps")


def test_the_kernel_of_the_file_s_name_needs_no_name(klc):
    Path("ops.kl").rename("vector.kl")
    assert klc.json("run vector.kl x=[1]") == {"y": [1]}


def test_the_table(klc):
    assert klc("run ops.kl both x=[1,2] shift=0.5").stdout.splitlines() == [
        "y      f32[2]  [1.5 2.5]",
        "total  f32     3",
    ]
    assert klc("run ops.kl matrix x=[[1,20],[300,4]]").stdout.splitlines() == [
        "y  f32[2, 2]  [[  1  20]",
        "               [300   4]]",
    ]


def test_a_pipe_gets_whole_rows(klc):
    assert len(klc("run ops.kl same x=randn(2,40)").stdout.splitlines()) == 2


def test_a_large_result_shows_its_corners(klc):
    assert klc("run ops.kl same x=arange(1000)").stdout == "y  i64[1000]  [0 1 2 ... 997 998 999]\n"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("x=[1]", "name a kernel after ops.kl: `same`"),
        ("sane x=[1]", "no kernel `sane`"),
        ("same x", "expected name=VALUE"),
        ("same x=1 x=2", "`x` is given twice"),
        ("same x=1 -D U=f32", "no generic `U`"),
        ("same x=1 -D T=float32", "must be an element type"),
        ("scale x=[1] by=1 -D K=two", "must be a number"),
        ("same x=1 --out z=z.npy", "no output `z`"),
        ("same x=1 --out y=y.txt", "--out writes .npy"),
        ("both x=[1] --out y.npy", "expected --out name=FILE"),
        ("both x=[1] --out y=a.npy --out total=./a.npy", "named twice"),
        ("same x=1 --trace ops.kl", "named twice"),
        ("same x=1 --target tpu", "tpu"),
        ("same x=1 --threads 0", "--threads"),
        ("same x=1 --threads 5000", "--threads"),
        ("same x=[1, 2]", "quote a value that has spaces"),
    ],
)
def test_wrong_usage(klc, words, cause):
    klc.refuses(f"run ops.kl {words}", cause, status=2)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("vector", "`x`"),
        ("vector x=[1] z=2", "no parameter `z`"),
        ("vector x=[[1]]", "[1, 1]"),
        ("scale x=[1] by=[1,2]", "`by`"),
        ("scale x=[true] by=true -D T=bool", "bool"),
        ("pick x=[1,2] at=[7]", "y[i] = x[at[i]]"),
    ],
)
def test_faulty_data_gives_a_located_error(klc, words, cause):
    result = klc(f"run ops.kl {words} --trace trace.json", status=1)
    assert cause in result.stderr and "ops.kl:" in result.stderr
    assert not Path("trace.json").exists()


@pytest.mark.parametrize("suffix", ["npy", "csv", "safetensors"])
@pytest.mark.parametrize("elem", ["f32", "f64", "bf16"])
def test_what_is_written_reads_back_the_same(klc, suffix, elem):
    written = klc.json(f"run ops.kl same x=randn(3,2) -D T={elem} --out y=y.{suffix}")
    typed = f"-D T={elem}" if suffix == "csv" else ""
    assert klc.json(f"run ops.kl same x=y.{suffix} {typed}") == written


def test_other_programs_read_what_is_written(klc):
    assert "written to y.csv" in klc("run ops.kl both x=[1,2] -o y=y.csv -o total=t.npy").stdout
    assert Path("y.csv").read_text() == "2.0\n3.0\n"
    total = np.load("t.npy")
    assert (total.dtype, total.shape, total) == (np.float32, (), 3)


@pytest.mark.parametrize(
    ("value", "pixels"),
    [
        ("[[0,255]]", [[0, 255]]),
        ("[[0,0.2,1]]", [[0, 51, 255]]),
        ("[[true,false]]", [[255, 0]]),
        ("[[[1,2,3]]] T=u8", [[[1, 2, 3]]]),
        ("[[1,65535]] T=u16", [[1, 65535]]),
    ],
)
def test_pictures(klc, value, pixels):
    assert klc(f"run ops.kl same x={value} --out y.png").stderr == ""
    with Image.open("y.png") as picture:
        assert np.array(picture).tolist() == pixels


@pytest.mark.parametrize(
    ("value", "span"),
    [("[[-1,51,256]]", "-1 to 256"), ("[[-inf,0.2,1e308]] T=f64", "-inf to 1e+308")],
)
def test_a_picture_is_clipped_with_a_warning(klc, value, span):
    warning = klc(f"run ops.kl same x={value} --out y.png").stderr
    assert warning.startswith("warning:") and f"from {span}; clipped 2 values" in warning
    with Image.open("y.png") as picture:
        assert np.array(picture).tolist() == [[0, 51, 255]]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("same x=[[nan]] --out y=old.png", "cannot show the NaN"),
        ("same x=zeros(1,1,1) --out y=old.csv", "at most 2 axes"),
        ("both x=[1] --out y=old.csv --out total=old.png", "a .png is [H, W]"),
        ("both x=[1] --out y=old.csv --out total=none/t.npy", "none/t.npy: No such file"),
        ("pick x=[1] at=[1] --out y=old.csv", "x[at[i]]"),
    ],
)
def test_a_failure_writes_nothing(klc, folder, words, cause):
    for name in ("old.png", "old.csv"):
        Path(name).write_text("old")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    klc.refuses(f"run ops.kl {words}", cause)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_trace(klc):
    klc("run ops.kl both x=randn(100000) --trace trace.json")
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert "shift [red]" in [event["name"] for event in events]
    assert all(event["ph"] == "X" and event["dur"] >= 0 for event in events)
