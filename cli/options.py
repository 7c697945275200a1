"""The arguments and options that several commands share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from klc.cli.errors import DataError, UsageError
from klc.compiler.abi.structures import MAX_THREADS
from klc.compiler.abi.targets import TARGETS
from klc.lang.elements import ELEMS
from klc.lang.imports import read_source
from klc.lang.phrases import listed
from klc.lang.signature import FunctionGeneric, GenericChoice, Signature, TypeGeneric
from klc.lang.source import Source


class DeviceName(StrEnum):
    CPU = "cpu"
    CUDA = "cuda"
    SIM = "sim"


class Hardware(StrEnum):
    CPU = "cpu"
    CUDA = "cuda"


ARCHS = ("native", *TARGETS)

File = Annotated[Path, typer.Argument(metavar="FILE", help="A .kl or .klm file.")]
Paths = Annotated[
    list[Path], typer.Argument(metavar="PATH...", help=".kl files, or folders to search for them.")
]
Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KERNEL] name=VALUE...",
        help="The kernel, if the file has several, and its arguments. A VALUE is a number, true,"
        " false, a list, randn(4,8), rand(..), zeros(..), ones(..), arange(8),"
        " randint(low,high,..), or a file: .npy, .npz:key, .safetensors:key, .csv, .png.",
    ),
]
TargetOption = Annotated[
    DeviceName, typer.Option("--target", help="Where to run. sim simulates a GPU.")
]
Defines = Annotated[
    list[str] | None,
    typer.Option("-D", "--define", metavar="NAME=VALUE", help="Choose a generic: T=bf16, R=2."),
]
Includes = Annotated[
    list[Path] | None,
    typer.Option(
        "-I",
        "--include",
        metavar="DIR",
        exists=True,
        file_okay=False,
        help="Also look here for imports.",
    ),
]
Seed = Annotated[int, typer.Option(min=0, help="Seed of the random generators.")]
ThreadsOption = Annotated[
    int | None, typer.Option(min=1, max=MAX_THREADS, help="How many CPU threads.")
]


def check_seconds(seconds: float) -> None:
    if not 0 < seconds <= 3600:
        raise UsageError("--seconds must be above 0, and at most 3600")


def choose_archs(targets: Sequence[Hardware], archs: Sequence[str], default: Hardware) -> list[str]:
    """Each named architecture, and the usual one of each target that has none named."""
    from klc.runtime.devices.architectures import arch_for

    def target_of(arch: str) -> Hardware:
        return Hardware.CUDA if TARGETS[arch].is_gpu else Hardware.CPU

    if unknown := [arch for arch in archs if arch not in ARCHS]:
        raise UsageError(f"there is no architecture `{unknown[0]}`; choose from {', '.join(ARCHS)}")
    named = [arch for arch in archs if arch != "native"]
    covered = {target_of(arch) for arch in named}
    wanted = list(targets)
    for arch in named:
        if wanted and target_of(arch) not in wanted:
            raise UsageError(f"--arch {arch} needs --target {target_of(arch)}")
    if not wanted and ("native" in archs or not named):
        wanted = [default]
    usual = [arch_for(t.value) for t in wanted if t not in covered or "native" in archs]
    return list(dict.fromkeys(usual + named))


def source_files(paths: Iterable[Path]) -> Iterator[Path]:
    """Each file as it is, and for each folder the `.kl` files under it that are not hidden."""
    for path in paths:
        if not path.is_dir():
            yield path
            continue
        found = [
            file
            for file in sorted(path.rglob("*.kl"))
            if not any(part.startswith(".") for part in file.relative_to(path).parts)
        ]
        if not found:
            raise UsageError(f"there is no .kl file in {path}")
        yield from found


def source_of(file: Path) -> Source:
    if file.suffix == ".klm":
        raise UsageError(f"{file} is a compiled module; this command takes .kl source")
    return read_source(file)


def assignments(words: Iterable[str], form: str) -> dict[str, str]:
    """Splits each `name=text`. `form` shows a user who got it wrong what to write."""
    pairs: dict[str, str] = {}
    for word in words:
        name, _, text = word.partition("=")
        if not name.isidentifier() or not text:
            cure = "; quote a value that has spaces" if pairs and "=" not in word else ""
            raise UsageError(f"expected {form}, but got `{word}`{cure}")
        if name in pairs:
            raise UsageError(f"`{name}` is given twice")
        pairs[name] = text
    return pairs


def kernel_named(name: str, signatures: Mapping[str, Signature], file: Path) -> Signature:
    if name not in signatures:
        raise UsageError(f"{file} has no kernel `{name}`; it has {listed(signatures)}")
    return signatures[name]


def generics_from(
    defines: Mapping[str, str], signatures: Sequence[Signature]
) -> dict[str, GenericChoice]:
    """Reads the texts of `-D`, each of which must name a generic of one of the kernels."""
    from klc.cli.data.literals import parse_number, quoted

    known = {generic.name: generic for signature in signatures for generic in signature.generics}
    chosen: dict[str, GenericChoice] = {}
    for name, text in defines.items():
        if name not in known:
            raise UsageError(f"there is no generic `{name}`; the generics are: {listed(known)}")
        if isinstance(known[name], FunctionGeneric):
            chosen[name] = text
            continue
        is_type = isinstance(known[name], TypeGeneric)
        try:
            value = ELEMS.get(text) if is_type else parse_number(text)
        except DataError as error:
            raise UsageError(f"`{name}`: {error}") from None
        if value is None:
            wanted = "an element type, such as f32, bf16 or i64" if is_type else "a number"
            raise UsageError(f"`{name}` must be {wanted}, but got {quoted(text)}")
        chosen[name] = value
    return chosen
