"""`klc test`."""

from __future__ import annotations

from typing import Annotated

import typer
from rich.text import Text

from klc.cli.errors import UsageError
from klc.cli.options import DeviceName, Includes, Paths, source_files
from klc.cli.terminal import FAULT, progress, show, tell_error
from klc.lang.errors import DeviceError, Error

PASSED = Text("ok    ", "green")
FAILED = Text("FAILED", "bold red")


def test(
    paths: Paths,
    targets: Annotated[
        list[DeviceName] | None,
        typer.Option("--target", help="Where to run: cpu by default. May repeat."),
    ] = None,
    only: Annotated[
        str, typer.Option("-k", "--only", metavar="TEXT", help="Only tests with this in the name.")
    ] = "",
    includes: Includes = None,
) -> None:
    """Run the test blocks.

    Examples:
        klc test samples
        klc test softmax.kl --target cpu --target sim
    """
    from klc.runtime.code.unit import open_unit
    from klc.runtime.python.kernel import Kernel

    devices = list(dict.fromkeys(targets or [DeviceName.CPU]))
    files = list(source_files(paths))
    passed = failed = 0
    with progress(len(files)) as begin:
        for file in files:
            begin(str(file))
            try:
                unit = open_unit(file, includes or ())
            except (Error, OSError) as error:
                _report_failure(str(file), error)
                failed += 1
                continue
            for key in unit.tests:
                name = key.removeprefix('test "').removesuffix('"')
                for device in devices if only in name else ():
                    title = f"{file}: {name}" + (f" ({device})" if len(devices) > 1 else "")
                    try:
                        Kernel(unit, key)(device=device.value)
                    except DeviceError:
                        raise
                    except Error as error:
                        _report_failure(title, error)
                        failed += 1
                    else:
                        show(PASSED, title)
                        passed += 1
    if only and not passed + failed:
        raise UsageError(f"no test has `{only}` in its name")
    show(Text(f"{passed} passed, {failed} failed", "bold red" if failed else "bold green"))
    if failed:
        raise typer.Exit(FAULT)


def _report_failure(title: str, error: Exception) -> None:
    show(FAILED, title)
    tell_error(error)
