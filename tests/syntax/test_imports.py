"""Files as people save them, and where an import is looked for."""

import pytest

from klc.lang.errors import CompileError
from klc.lang.folders import cache_folder
from klc.lang.imports import (
    MAX_SOURCE_BYTES,
    library_source,
    read_source,
    search_path,
    source_from_text,
)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "größe.kl"
    path.write_text("# 漢字\nconst A = 1\n", encoding, newline=newline)
    assert read_source(path).text == "# 漢字\nconst A = 1\n"


@pytest.mark.parametrize(
    ("data", "code", "place"),
    [
        (b"\xef\xbb\xbf# a\r\n# \xc3\xa9 \xb5m", "not-utf8", (2, 5)),
        ("const A = 1".encode("utf-16"), "not-utf8", (1, 1)),
        (b" " * (MAX_SOURCE_BYTES + 1), "source-limit", (1, 1)),
    ],
    ids=["latin-1", "utf-16", "huge"],
)
def test_what_cannot_be_read_is_a_located_error(tmp_path, data, code, place):
    (tmp_path / "a.kl").write_bytes(data)
    with pytest.raises(CompileError, match=code) as raised:
        read_source(tmp_path / "a.kl")
    (error,) = raised.value.diagnostics
    assert (error.line, error.column) == place


def test_imports_look_beside_then_in_the_folders_then_in_the_library(tmp_path):
    folders = [tmp_path / name for name in ("beside", "first", "second")]
    for folder in folders:
        folder.mkdir()
        (folder / "nn.kl").write_text(f"# {folder.name}")
    resolve = search_path(folders[1:])
    importer = source_from_text("", str(folders[0] / "main.kl"))
    assert resolve(library_source("stats"), "nn") == library_source("nn")
    for folder in folders:
        assert resolve(importer, "nn").text == f"# {folder.name}"
        (folder / "nn.kl").unlink()
    assert "fn gelu" in resolve(importer, "nn").text
    assert resolve(importer, "absent") is None
    assert resolve(importer, "long" * 200) is None


def test_text_has_nothing_beside_it(tmp_path, monkeypatch):
    (tmp_path / "near.kl").touch()
    monkeypatch.chdir(tmp_path)
    assert search_path()(source_from_text(""), "near") is None


def test_the_cache_is_the_users_own(tmp_path, monkeypatch):
    monkeypatch.setenv("KLC_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    for variable, below in (
        ("HOME", ".cache/klc"),
        ("XDG_CACHE_HOME", "klc"),
        ("KLC_CACHE_DIR", ""),
    ):
        monkeypatch.setenv(variable, str(tmp_path))
        assert cache_folder() == tmp_path / below
