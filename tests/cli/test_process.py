"""What only a real process shows: imports, signals, pipes, limits and terminals."""

import contextlib
import os
import pty
import resource
import signal
from pathlib import Path

import pytest


def test_help_loads_neither_llvm_nor_the_parser(klc):
    process = klc.process("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    shown, imports = process.communicate()
    assert process.returncode == 0 and "Usage: klc" in shown and "typer" in imports
    assert "llvmlite" not in imports and " lark" not in imports


def test_completion(klc):
    asked = {
        "_KLC_COMPLETE": "complete_bash",
        "COMP_WORDS": "klc explain data-r",
        "COMP_CWORD": "2",
    }
    assert klc.process("", env=os.environ | asked).communicate()[0].split() == ["data-race"]


def test_a_closed_pipe_is_quiet(klc):
    reader, writer = os.pipe()
    os.close(reader)
    process = klc.process("compile ops.kl --emit ast", stdout=writer)
    os.close(writer)
    assert (process.communicate()[1], process.returncode) == ("", 1)


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_standard_output_on_a_full_disk(klc, unbuffered, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)
    with Path("/dev/full").open("w") as full:
        process = klc.process("--version", stdout=full)
    assert (process.communicate()[1], process.returncode) == ("error: No space left on device\n", 1)


def test_a_write_that_fails_midway_leaves_the_old_file(klc, folder):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

    Path("y.npy").write_text("old")
    process = klc.process("run ops.kl vector x=ones(1000000) -o y.npy", preexec_fn=limit_file_size)
    assert (process.communicate()[1], process.returncode) == ("error: y.npy: File too large\n", 1)
    assert Path("y.npy").read_text() == "old"
    assert sorted(path.name for path in folder.iterdir()) == ["ops.kl", "y.npy"]


def test_ctrl_c_stops_a_kernel_that_never_ends(klc):
    Path("spin.kl").write_text(
        'kernel spin(a: i64) -> (n: i64) {\nprint("started")\nwhile a > 0 { n += 1 }\n}\n'
    )
    # A shell's background job would inherit an ignored SIGINT.
    with klc.process(
        "run spin.kl a=1", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        try:
            assert process.stdout.readline() == "started\n"
            process.send_signal(signal.SIGINT)
            assert (process.communicate(timeout=30)[1], process.returncode) == (
                "interrupted\n",
                130,
            )
        finally:
            process.kill()


def test_a_terminal_gets_colour_and_progress(klc):
    Path("t.kl").write_text('test "fails" { assert sum(arange(3)) == 0 }\n')
    ours, theirs = pty.openpty()
    process = klc.process("test t.kl", stderr=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    seen = b""
    # Linux ends a terminal's output with an error.
    with contextlib.suppress(OSError):
        while chunk := os.read(ours, 4096):
            seen += chunk
    os.close(ours)
    assert process.communicate()[0] == "FAILED t.kl: fails\n0 passed, 1 failed\n"
    assert b"\x1b[" in seen and b"0:00:0" in seen and b"t.kl:1:" in seen
