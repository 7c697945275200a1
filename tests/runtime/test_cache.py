"""The disk cache saves time, and never changes an answer or causes an error."""

import errno
import os
import subprocess
import sys
from pathlib import PurePath

import numpy as np
import pytest

import klc
from klc.runtime import cache, host
from klc.runtime.files import replacing

SCALED = "from factor import FACTOR\nkernel scaled(x: i32[N]) -> (y: i32[N]) { y = x * FACTOR }"


@pytest.fixture
def project(tmp_path, own_cache):
    (tmp_path / "main.kl").write_text(SCALED)
    (tmp_path / "factor.kl").write_text("const FACTOR = 2")
    return tmp_path


def factor(project, **options):
    return klc.load(project / "main.kl", **options).scaled([1])[0]


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_code_is_reused_across_loads_and_nearby_sizes(project, no_compiler):
    x = np.ones(100_003, np.int32)
    klc.load(project / "main.kl").scaled(x)
    no_compiler()
    assert klc.load(project / "main.kl").scaled(x[:100_001]).sum() == 200_002


def test_a_warm_start_imports_no_parser_compiler_or_framework(project, python):
    script = """
        import sys
        from_site = set(sys.modules)
        import klc
        kernel = klc.load("main.kl").scaled
        x = kernel([4])
        print(kernel(x), kernel(x), kernel(x), *sys.modules.keys() - from_site)
    """
    python(script)
    *results, modules = python(script).split(maxsplit=3)
    assert results == ["[16]"] * 3
    heavy = ("lark", "llvmlite", "rich", "torch", "jax", "cuda", "ml_dtypes", "zipfile")
    heavy += ("klc.lang.syntax", "klc.lang.ir", "klc.lang.check", "klc.compiler.pipeline")
    assert [name for name in modules.split() if name.startswith(heavy)] == []


def test_editing_an_import_gives_the_new_result(project):
    before = klc.load(project / "main.kl")
    assert factor(project) == 2
    stamp = (project / "factor.kl").stat()
    (project / "factor.kl").write_text("const FACTOR = 3")
    os.utime(project / "factor.kl", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert factor(project) == 3
    assert before.scaled(np.ones(9, np.int32)[::-2])[0] == 2


def test_an_import_that_resolves_elsewhere_gives_the_new_result(project):
    for name, value in (("five", 5), ("six", 6)):
        (project / name).mkdir()
        (project / name / "factor.kl").write_text(f"const FACTOR = {value}")
    assert factor(project, include_dirs=[project / "five"]) == 2
    (project / "factor.kl").unlink()
    assert factor(project, include_dirs=[project / "five"]) == 5
    assert factor(project, include_dirs=str(project / "six")) == 6
    assert factor(project, include_dirs=PurePath(project, "six")) == 6
    with pytest.raises(klc.CompileError, match="factor"):
        factor(project)


def test_constants_that_python_calls_equal_are_told_apart(own_cache):
    inverse = klc.compile("kernel inverse[const K]() -> (y: f32) { y = 1 / f32(K) }").inverse
    assert [inverse(K=zero) for zero in (0.0, -0.0)] == [np.inf, -np.inf]


def test_another_klc_or_cpu_does_not_share_entries(project, own_cache, monkeypatch):
    factor(project)
    count = len(entries(own_cache))
    monkeypatch.setattr(cache, "klc_fingerprint", lambda: "a later klc")
    assert factor(project) == 2
    assert len(entries(own_cache)) >= count + 2
    if host.host_arch() == "x86-64-v4":
        count = len(entries(own_cache))
        monkeypatch.setenv("KLC_CPU_ARCH", "x86-64-v3")
        assert factor(project) == 2
        assert len(entries(own_cache)) == count + 1


def test_the_cpu_cannot_be_overstated(project, monkeypatch):
    monkeypatch.setattr(host, "_detected_arch", lambda: "x86-64-v3")
    monkeypatch.setenv("KLC_CPU_ARCH", "x86-64-v4")
    with pytest.raises(klc.DeviceError, match="runs only x86-64-v3"):
        factor(project)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:-9] + b"\xcc" * 9],
    ids=["emptied", "cut short", "overwritten"],
)
def test_damage_is_mended(project, own_cache, no_compiler, damage):
    factor(project)
    for path in entries(own_cache):
        path.write_bytes(damage(path.read_bytes()))
    assert factor(project) == 2
    no_compiler()
    assert factor(project) == 2


def test_a_cache_that_cannot_be_made_is_done_without(project, monkeypatch):
    monkeypatch.setenv("KLC_CACHE_DIR", str(project / "main.kl" / "below a file"))
    assert factor(project) == 2
    assert cache.usage().entries == 0


def test_a_full_disk_leaves_nothing_behind(project, own_cache, python):
    printed = python(
        """
        import resource, klc
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
        print(klc.load("main.kl").scaled([4]))
    """,
        PYTHONDONTWRITEBYTECODE="1",
    )
    assert (printed, entries(own_cache)) == ("[8]", [])


def test_sixteen_processes_share_one_empty_cache(project, own_cache, python, no_compiler):
    printed = python("""
        import os, llvmlite.binding
        import klc.compiler.pipeline, klc.lang.program, klc.runtime.python.module
        for _ in range(16):
            if os.fork() == 0:
                os._exit(int(klc.load(os.path.abspath("main.kl")).scaled([21])[0]))
        print({os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(16)})
    """)
    assert printed == "{42}"
    no_compiler()
    assert factor(project) == 2


def test_clearing_spares_what_is_not_ours(project, own_cache):
    factor(project)
    (own_cache / "notes.txt").write_text("mine")
    assert cache.clear().entries >= 2
    assert entries(own_cache) == [own_cache / "notes.txt"]


def test_a_failed_write_leaves_the_old_file_whole(tmp_path):
    (path := tmp_path / "result").write_text("old")
    with pytest.raises(OSError, match="result"), replacing(path) as file:
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_a_kill_during_a_write_leaves_the_old_file_whole(tmp_path):
    (path := tmp_path / "result").write_text("old")
    script = f"""if True:
        import os, klc.runtime.files
        with klc.runtime.files.replacing({str(path)!r}) as file:
            file.write(b"half"), file.flush(), os.kill(os.getpid(), 9)
    """
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert path.read_text() == "old"


def test_writing_follows_a_link(tmp_path):
    (link := tmp_path / "link").symlink_to(tmp_path / "real")
    with replacing(link) as file:
        file.write(b"new")
    assert link.is_symlink() and (tmp_path / "real").read_text() == "new"
