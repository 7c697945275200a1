"""The `%%kl` cell magic, in a real IPython shell."""

import subprocess
import sys

CELLS = [
    "%load_ext klc",
    "%%kl\nfrom near import K\nkernel scale(x: f32[N]) -> (y: f32[N]) { y = K * x }",
    "print(scale([1, 2]))",
    "%%kl ops\nkernel total(x: f32[N]) -> (s: f32) { s = sum(x) }",
    "print(ops.total([1, 2]), 'total' in globals())",
    "%%kl\nkernel scale(x: f32[N]) -> (y: f32[N]) { y = x && x }",
    "print(scale([3]))",
]
SCRIPT = f"""
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance(ipython_dir=".")
print([shell.run_cell(cell).success for cell in {CELLS!r}])
"""


def test_cells_define_kernels_and_a_wrong_one_changes_nothing(tmp_path):
    (tmp_path / "near.kl").write_text("const K = 2")
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.stdout.splitlines() == [
        "[2. 4.]",
        "3.0 False",
        "[6.]",
        "[True, True, True, True, True, False, True]",
    ]
    assert "<cell>:2:48" in run.stderr
    assert "Traceback" not in run.stderr
