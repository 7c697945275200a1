"""`.klm` files, and importing them and their sources."""

import importlib
import json
import pickle
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import klc
from klc.runtime import host
from klc.runtime.call.ahead import build_module
from klc.runtime.code import klm
from klc.runtime.code.unit import open_unit
from klc.runtime.python import importer

SOURCES = Path(__file__).with_name("weighted")


def build(path, archs):
    build_module(open_unit(SOURCES / "weighted.kl"), path, archs, defines={"T": "f32"})
    return path


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    baseline = host.archs_within(host.host_arch())[-1]
    return build(tmp_path_factory.mktemp("built") / "weighted.klm", [baseline, "sm_80"])


def check(module, x, **options):
    np.testing.assert_array_equal(module.weighted(x, **options), np.maximum(x, 0) * 3, strict=True)


def ramp(size, dtype=np.float32):
    return np.arange(size, dtype=dtype) - 2


def rewritten(source, target, edit, extra=()):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        manifest = json.loads(old.read("manifest.json"))
        edit(manifest)
        members = {name: old.read(name) for name in old.namelist()}
        for name, data in {**members, "manifest.json": json.dumps(manifest), **dict(extra)}.items():
            new.writestr(name, data)
    return target


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_packed_arrays_of_any_size_need_no_compiler(built, own_cache, no_compiler, device):
    no_compiler()
    module = klc.load(built)
    for size in (0, 1, 7, 4096, 100_003):
        check(module, ramp(size), device=device)
        check(module, ramp(size + 1)[1:], device=device)


def test_with_an_empty_cache_a_module_loads_no_parser_and_no_llvm(built, own_cache, python):
    printed = python(f"""
        import sys, numpy, klc
        kernel, x = klc.load({str(built)!r}).weighted, numpy.ones(3, "f4")
        print([kernel(x).tolist() for _ in range(3)][-1], {{"lark", "llvmlite"}} & set(sys.modules))
    """)
    assert printed == "[3.0, 3.0, 3.0] set()"


def test_other_types_and_layouts_compile_from_the_sources_inside(built):
    module = klc.load(built)
    check(module, ramp(9, np.float64))
    check(module, ramp(30).reshape(5, 6)[::-1, ::2])
    check(pickle.loads(pickle.dumps(module)), ramp(9))


@pytest.mark.parametrize("arch", ["x86-64-v4", "aarch64"])
def test_code_for_a_cpu_that_this_is_not_is_never_run(
    tmp_path, own_cache, monkeypatch, no_compiler, arch
):
    if host.host_arch() == "aarch64":
        pytest.skip("needs an x86-64 CPU")
    path = build(tmp_path / "other.klm", [arch])
    monkeypatch.setenv("KLC_CPU_ARCH", "x86-64-v3")
    module = klc.load(path)
    no_compiler()
    with pytest.raises(pytest.fail.Exception, match="weighted was compiled"):
        module.weighted(ramp(4096))


def test_another_klc_reads_only_the_sources(built, tmp_path):
    def edit(manifest):
        manifest.update(built_by="an earlier klc", code="in some other encoding")

    check(klc.load(rewritten(built, tmp_path / "old.klm", edit)), ramp(9))


def test_a_build_is_repeatable_and_names_no_folder(built, tmp_path):
    with zipfile.ZipFile(built) as archive:
        manifest = json.loads(archive.read("manifest.json"))
    assert [source["path"] for source in manifest["sources"]] == ["weighted.kl", "weights.kl"]
    assert build(tmp_path / "again.klm", manifest["targets"]).read_bytes() == built.read_bytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "is in format 2, and this klc reads up to format 1"),
        ({"format": "1"}, "damaged"),
        ({"sources": []}, "damaged"),
        ({"sources": 7}, "damaged"),
        ({"sources": [{"path": "a.kl", "member": "../weighted.kl", "imports": {}}]}, "damaged"),
        ({"sources": [{"path": "a.kl", "member": "sources/0.kl", "imports": {"b": 9}}]}, "damaged"),
        ({"code": {}}, "damaged"),
    ],
)
def test_a_bad_manifest_gets_a_clear_error(built, tmp_path, change, message):
    shutil.copy(SOURCES / "weighted.kl", tmp_path)
    (tmp_path / "inner").mkdir()
    path = rewritten(
        built, tmp_path / "inner" / "bad.klm", lambda manifest: manifest.update(change)
    )
    with pytest.raises(klc.ModuleError, match=message):
        klc.load(path)


def test_damage_anywhere_is_an_error_or_harmless(built, tmp_path):
    data, path, refused = built.read_bytes(), tmp_path / "damaged.klm", 0
    intact = open_unit(built)
    places = np.random.default_rng(0).integers(0, len(data), 100)
    flipped = (data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :] for at in places)
    for damaged in (b"", b"kernel k() {}", data[:-30], *flipped):
        path.write_bytes(damaged)
        try:
            unit = open_unit(path)
        except klc.ModuleError:
            refused += 1
        else:
            assert (unit.bundle, unit.prebuilt) == (intact.bundle, intact.prebuilt)
    assert refused > 50


def test_size_is_limited_before_anything_is_unpacked(built, tmp_path, monkeypatch):
    bomb = rewritten(built, tmp_path / "bomb.klm", id, {"sources/0.kl": b" " * (5 << 20)})
    with pytest.raises(klc.ModuleError, match="limit of 4 MiB"):
        klc.load(bomb)
    monkeypatch.setattr(klm, "MAX_MODULE_BYTES", 5000)
    with pytest.raises(klc.ModuleError, match="too large"):
        klc.load(built)


def test_paths_inside_are_only_labels(built, tmp_path, own_cache):
    def edit(manifest):
        manifest["built_by"] = None
        manifest["sources"][0]["path"] = str(tmp_path / "escaped.kl")

    path = rewritten(built, tmp_path / "odd.klm", edit, {"../escaped.txt": b"x"})
    check(klc.load(path), ramp(3))
    assert sorted(tmp_path.iterdir()) == [own_cache, path]
    assert not (tmp_path.parent / "escaped.txt").exists()


@pytest.fixture
def importable(tmp_path, monkeypatch):
    """A folder on `sys.path`, with the hook installed for this test alone."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(importer._FINDER, "prefixes", set(importer._FINDER.prefixes))
    klc.install_import_hook()
    yield tmp_path
    for name in ("weighted", "package", "package.answer", "answer"):
        sys.modules.pop(name, None)


def test_a_compiled_module_is_imported_unless_its_source_has_changed(importable, built):
    shutil.copy(built, importable)
    for name in ("weighted.kl", "weights.kl"):
        shutil.copy(SOURCES / name, importable)
    module = importlib.import_module("weighted")
    assert module.__file__ == str(importable / "weighted.klm")
    check(module, ramp(5))
    (importable / "weights.kl").write_text("const WEIGHT = 4")
    assert importlib.reload(module).weighted([1.0]).tolist() == [4]


def test_a_source_is_imported_from_a_package(importable):
    (importable / "package" / "answer").mkdir(parents=True)
    (importable / "package" / "answer.kl").write_text("kernel get() -> (y: i32) { y = 42 }")
    from package.answer import get

    assert get() == 42


def test_a_python_module_is_never_hidden(importable):
    (importable / "answer.kl").write_text("not even KL")
    (importable / "answer.py").write_text("value = 42")
    assert importlib.import_module("answer").value == 42
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("no_such_module")


def test_the_library_is_imported_without_the_hook():
    from klc.stdlib import nn

    assert nn.softmax([0.0, 0.0]).tolist() == [0.5, 0.5]
    assert "" not in importer._FINDER.prefixes
