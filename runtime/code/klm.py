"""Reads and writes `.klm` files. `docs/modules.md` describes the format.

The sources are the lasting part. The code beside them is used only by the very klc that made it,
so its encoding and its calling convention can change without a new format version.
"""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from klc.compiler.abi.build import Service
from klc.compiler.abi.targets import TARGETS
from klc.lang.imports import MAX_SOURCE_BYTES, read_source
from klc.lang.source import Source
from klc.runtime.cache import klc_fingerprint
from klc.runtime.code import codec
from klc.runtime.code.sources import Bundle
from klc.runtime.code.unit import Unit, unit_from_bundle
from klc.runtime.errors import ModuleError
from klc.runtime.files import replacing
from klc.runtime.host import host_arch

FORMAT = 1
MAX_MODULE_BYTES = 512 << 20
"""Of all the members that are read, once unpacked."""
_MAX_MANIFEST_BYTES = 16 << 20
_MANIFEST = "manifest.json"

ServiceCode = Mapping[tuple[Service, str], bytes]
"""The object of each native service, for each family of CPUs."""


def write_module(
    path: str | os.PathLike[str], unit: Unit, archs: Sequence[str], services: ServiceCode
) -> None:
    members: dict[str, bytes] = {}

    def add(pattern: str, data: bytes) -> str:
        members[name := pattern.format(len(members))] = data
        return name

    sources = unit.bundle.sources
    manifest = {
        "format": FORMAT,
        "sources": [
            {
                "path": source.path,
                "member": add("sources/{}.kl", source.text.encode()),
                "imports": {
                    name: sources.index(found)
                    for (importer, name), found in unit.bundle.imports.items()
                    if importer == source.path
                },
            }
            for source in sources
        ],
        "kernels": {name: signature.text for name, signature in unit.signatures.items()},
        "targets": list(archs),
        "built_by": klc_fingerprint(),
        "code": {
            "signatures": add(
                "code/{}.json", codec.encode([[*unit.signatures.items()], [*unit.tests.items()]])
            ),
            "variants": {
                key: [add("code/{}.bin", codec.encode_variant(variant)) for variant in variants]
                for key, variants in unit.prebuilt.items()
            },
            "services": [[*key, add("code/{}.o", code)] for key, code in services.items()],
        },
    }
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in {_MANIFEST: json.dumps(manifest, indent=1).encode(), **members}.items():
            # A `ZipInfo` has a fixed date, so that one build gives the same bytes as the next.
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)


def read_module(path: str | os.PathLike[str]) -> Unit:
    with _opened(path) as reader:
        bundle = reader.bundle()
        if reader.manifest.get("built_by") == klc_fingerprint():
            return reader.unit(bundle)
    return unit_from_bundle(bundle)


def is_built_from(path: Path, root: Path) -> bool:
    """Whether the module agrees with the file `root`, and with its imports that lie beside it."""
    with _opened(path) as reader:
        bundle = reader.bundle()
    beside = {root.with_name(f"{name}.kl"): found for (_, name), found in bundle.imports.items()}
    return all(
        not file.is_file() or read_source(file).text == source.text
        for file, source in {**beside, root: bundle.root}.items()
    )


class _ArchiveReader:
    """Members are only ever read into memory, and a source's path is only a label."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self._archive = archive
        self._name = name
        self._allowance = MAX_MODULE_BYTES
        self.manifest: Any = json.loads(self._read(_MANIFEST, _MAX_MANIFEST_BYTES))
        version = self.manifest["format"]
        if type(version) is not int or version < 1:
            raise ValueError(f"its format is {version!r}")
        if version > FORMAT:
            raise ModuleError(
                f"{name} is in format {version}, and this klc reads up to format {FORMAT}; "
                "upgrade klc, or compile the module again"
            )

    def bundle(self) -> Bundle:
        entries = self.manifest["sources"]
        sources = [
            Source(str(entry["path"]), self._read(entry["member"], MAX_SOURCE_BYTES).decode())
            for entry in entries
        ]
        imports = {
            (source.path, name): sources[index]
            for source, entry in zip(sources, entries, strict=True)
            for name, index in entry["imports"].items()
        }
        return Bundle.of(sources[0], imports)

    def unit(self, bundle: Bundle) -> Unit:
        from klc.runtime.native.services import offer

        code = self.manifest["code"]
        signatures, tests = codec.decode(self._read(code["signatures"]))
        prebuilt = {
            key: [codec.decode_variant(self._read(member)) for member in members]
            for key, members in code["variants"].items()
        }
        for service, family, member in code["services"]:
            if family == TARGETS[host_arch()].family:
                offer(service, self._read(member))
        return Unit(bundle, dict(signatures), dict(tests), prebuilt)

    def _read(self, member: str, limit: int = MAX_MODULE_BYTES) -> bytes:
        entry = self._archive.getinfo(member)
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{member!r} is neither stored nor deflated")
        if entry.file_size > min(limit, self._allowance):
            raise ModuleError(
                f"{self._name} is too large: {member!r} takes it past the limit of "
                f"{(limit if entry.file_size > limit else MAX_MODULE_BYTES) >> 20} MiB"
            )
        self._allowance -= entry.file_size
        with self._archive.open(entry) as file:
            # Asking for one more byte reaches the end, where the checksum is compared.
            return file.read(entry.file_size + 1)


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[_ArchiveReader]:
    """Whatever goes wrong in reading a file that has opened is damage."""
    name = os.fspath(path)
    with Path(path).open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                yield _ArchiveReader(archive, name)
        except (
            AttributeError,
            EOFError,
            LookupError,
            OSError,
            RuntimeError,
            TypeError,
            ValueError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ModuleError(
                f"{name} is damaged, or is not a KL module ({reason}); compile it again"
            ) from None
