"""`klc compile`."""

import ctypes
import shutil
from pathlib import Path

import pytest


def test_a_module_runs_without_its_source(klc):
    klc("compile ops.kl -k vector --target cpu --target cuda")
    Path("ops.kl").unlink()
    assert klc.json("run ops.klm vector x=[1,2]") == {"y": [1, 2]}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--emit ast", "Kernel"),
        ("--emit ir", "vector"),
        ("--emit llvm", "define "),
        ("--emit asm --arch x86-64-v3", "ymm"),
        ("--emit asm --arch aarch64", "ldr"),
        ("--emit ptx", ".entry"),
        ("--emit ptx --arch sm_90", ".target sm_90"),
    ],
)
def test_text_goes_to_standard_output_or_a_file(klc, options, expected):
    printed = klc(f"compile ops.kl -k vector {options}").stdout
    assert expected in printed
    assert klc(f"compile ops.kl -k vector {options} -o out.txt").stdout == ""
    assert Path("out.txt").read_text() == printed


def test_a_define_chooses_the_type(klc):
    assert "double" in klc("compile ops.kl -k scale -D T=f64 --emit llvm").stdout
    assert "double" not in klc("compile ops.kl -k scale -D T=i32 --emit llvm").stdout


def test_an_object_comes_with_a_header(klc):
    klc("compile ops.kl -k vector -k scale -D T=f32 --emit object")
    assert Path("ops.o").read_bytes().startswith(b"\x7fELF")
    assert "DLTensor" in Path("ops.h").read_text()


@pytest.mark.skipif(not shutil.which("cc"), reason="needs cc")
def test_a_shared_library_loads(klc, folder):
    klc("compile ops.kl -k vector --emit shared -o libops.so")
    assert "vector" in Path("libops.h").read_text()
    ctypes.CDLL(str(folder / "libops.so"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--arch sm_999", "no architecture `sm_999`"),
        ("--arch sm_90 --target cpu", "needs --target cuda"),
        ("--emit ptx --target cpu", "use --emit asm"),
        ("--emit llvm --target cpu --target cuda", "one target at a time"),
        ("--emit exe", "exe"),
        ("-k nothing", "no kernel `nothing`"),
        ("-k vector -D T=f32", "no generic `T`"),
        ("--emit ir -o ops.kl", "would overwrite ops.kl"),
        ("-o ops.zip", "must end in .klm"),
    ],
)
def test_wrong_usage(klc, folder, options, cause):
    klc.refuses(f"compile ops.kl {options}", cause, status=2)
    assert [path.name for path in folder.iterdir()] == ["ops.kl"]


@pytest.mark.parametrize("kind", ["klm", "ast", "llvm", "object"])
def test_faulty_source_leaves_the_old_output(klc, kind):
    Path("bad.kl").write_text("kernel f(x: f32[N]) {\n    let = 1\n}\n")
    Path("out.klm").write_text("old")
    klc.refuses(f"compile bad.kl --emit {kind} -o out.klm", "bad.kl:2:")
    assert Path("out.klm").read_text() == "old"


@pytest.mark.parametrize(
    ("defines", "cause"),
    [
        ("-D T=i8 -D K=2", "`T` must be f32 or f64"),
        ("", "-D K=4"),
        ("-D K=2", "combinations of types, and the limit is 256"),
    ],
)
def test_the_generics_of_an_export_are_checked(klc, defines, cause):
    Path("f.kl").write_text(
        "kernel f[T: f32 | f64, U: any, V: any, const K](x: T[K], _u: U, _v: V) -> (y: T[K]) {\n"
        "    y = x\n}\n"
    )
    klc.refuses(f"compile f.kl --emit object {defines}", cause)
