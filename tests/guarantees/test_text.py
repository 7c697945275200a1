"""Labels, messages and file names stay text, on their way through IR, PTX and the terminal."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import klc

AWKWARD = [
    "{0} {} {x!r} }{",
    "%s %n %d 100%",
    'say "hi" \\ \\00 \\22',
    "[bold red]x[/] [/nothing] :smile:",
    "*/ // ; ret void } $0 @main .entry",
    "café 漢字 🙂",
]


def source(text):
    quoted = json.dumps(text, ensure_ascii=False)
    return f"""
kernel shout(x: i32[N]) -> (y: i32[N]) {{
    @trace({quoted})
    elementwise i in N {{
        print({quoted}, x[i])
        assert x[i] > 0, {quoted}
        y[i] = x[i]
    }}
}}
"""


def saved(folder, text):
    path = folder / f"{text.replace('/', '')}.kl"
    path.write_text(source(text), encoding="utf-8")
    return path


def klc_command(*arguments):
    command = [sys.executable, "-m", "klc.cli", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=False)


@pytest.mark.parametrize("text", AWKWARD)
def test_print_and_assert(device, text, tmp_path, capfd):
    path = saved(tmp_path, text)
    shout = klc.load(path).shout
    assert shout(np.int32([3]), device=device).tolist() == [3]
    assert capfd.readouterr().out == f"{text} 3\n"
    with pytest.raises(klc.KernelError) as caught:
        shout(np.int32([0]), device=device)
        klc.synchronize()
    assert text in str(caught.value).splitlines()[0]
    assert path.name in str(caught.value)


def test_the_terminal_and_the_trace(tmp_path):
    text = " ".join(AWKWARD)
    path, trace = saved(tmp_path, text), tmp_path / "trace.json"
    assert klc_command("run", path, "x=[3]", "--trace", trace).returncode == 0
    events = json.loads(trace.read_text("utf-8"))["traceEvents"]
    assert text in [event["name"] for event in events]
    failed = klc_command("run", path, "x=[0]")
    assert failed.returncode == 1
    unwrapped = "".join(failed.stderr.split())
    assert "".join(text.split()) in unwrapped
    assert "".join(path.name.split()) in unwrapped


def test_ptx_assembles(tmp_path):
    ptxas = shutil.which("ptxas") or pytest.skip("needs ptxas")
    path, ptx = saved(tmp_path, " ".join(AWKWARD)), tmp_path / "out.ptx"
    made = klc_command("compile", path, "--emit", "ptx", "--arch", "sm_90", "-o", ptx)
    assert made.returncode == 0, made.stderr
    assert ptx.read_text("utf-8").isascii()
    subprocess.run([ptxas, "-arch=sm_90", ptx, "-o", tmp_path / "out.cubin"], check=True)
