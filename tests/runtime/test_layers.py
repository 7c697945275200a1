"""The runtime's packages are layers, so that no imports run in a cycle between them."""

import ast
from pathlib import Path

RUNTIME = Path(__file__).parents[2] / "runtime"
LAYERS = ["", "native", "devices", "arrays", "code", "call", "entry", "python"]
"""The first is that of the modules at the top."""
POSITIONS = {name: at for at, name in enumerate(LAYERS)} | {"transforms": LAYERS.index("python")}


def layers_imported_by(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("klc.runtime"):
            for each in node.names:
                part = f"{node.module}.{each.name}".split(".")[2]
                yield part if (RUNTIME / part).is_dir() else ""


def test_a_layer_imports_only_those_before_it():
    assert not [
        f"{file.relative_to(RUNTIME)} imports {imported}"
        for file in RUNTIME.rglob("*.py")
        for imported in layers_imported_by(file)
        if POSITIONS[imported] > POSITIONS["".join(file.relative_to(RUNTIME).parts[:-1])]
    ]
