"""The checker's packages are layers, and only the walk has an import cycle."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

CHECKER = Path(__file__).parents[2] / "lang" / "check"
LAYERS = ["model", "operands", "walk", "builtins", "program"]
FILES = {(file.parent.name, file.stem): file for file in CHECKER.glob("*/*.py")}


def imported_by(file):
    """The checker's modules that a file imports, but for those that only annotations name."""
    pending = [ast.parse(file.read_text())]
    while pending:
        match pending.pop():
            case ast.If(ast.Name("TYPE_CHECKING")):
                pass
            case ast.ImportFrom(module, names) if module.startswith("klc.lang.check"):
                yield from (tuple(f"{module}.{each.name}".split(".")[3:5]) for each in names)
            case node:
                pending += ast.iter_child_nodes(node)


IMPORTS = {module: set(imported_by(file)) for module, file in FILES.items()}


def test_every_module_is_in_a_layer():
    assert [file.name for file in CHECKER.glob("*.py")] == ["__init__.py"]
    assert {layer for layer, _ in FILES} == set(LAYERS)


def test_a_layer_imports_only_those_before_it():
    assert not [
        f"{'.'.join(module)} imports {'.'.join(other)}"
        for module, others in IMPORTS.items()
        for other in others
        if LAYERS.index(other[0]) > LAYERS.index(module[0])
    ]


def test_only_the_walk_has_a_cycle():
    outside = {module: others for module, others in IMPORTS.items() if module[0] != "walk"}
    assert set(TopologicalSorter(outside).static_order()) >= outside.keys()
