"""Which folder may import which, read from the source without running it."""

import ast
import sys
import tomllib
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import pytest

ROOT = Path(__file__).parents[2]
SETUP = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]

MODULES = {
    ".".join([package, *file.relative_to(ROOT / folder).with_suffix("").parts]).removesuffix(
        ".__init__"
    ): file
    for package, folder in SETUP["package-dir"].items()
    for file in sorted((ROOT / folder).rglob("*.py"))
    if "node_modules" not in file.parts
}

MAY_IMPORT = {
    "grammar": [],
    "lang": ["klc.grammar"],
    "stdlib": ["klc.runtime.python.importer"],
    "compiler": ["klc.lang"],
    "runtime": ["klc.compiler.abi", "klc.lang"],
    "api": ["klc.runtime", "klc.lang"],
    "cli": ["klc"],
}

FRONT_END = ["lark", "klc.grammar", "klc.lang.analysis", "klc.lang.check", "klc.lang.ir"]
FRONT_END += ["klc.lang.program", "klc.lang.syntax"]
FRAMEWORKS = ["IPython", "cupy", "jax", "torch"]

ON_DEMAND = [
    "klc.runtime.arrays.cupy",
    "klc.runtime.arrays.jax",
    "klc.runtime.arrays.torch",
    "klc.runtime.native.gpu",
    "klc.runtime.transforms.jax_call",
    "klc.runtime.transforms.jax_primitive",
    "klc.runtime.transforms.torch_autograd",
    "klc.runtime.transforms.torch_call",
    "klc.runtime.transforms.torch_op",
]
"""The parts of the runtime that only some calls need."""


class Import(NamedTuple):
    module: str
    when: Literal["at once", "on use", "for types"]


def within(module, packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def imports_under(node, when):
    match node:
        case ast.Import(names):
            yield from (Import(alias.name, when) for alias in names)
        case ast.ImportFrom(module, names, level):
            assert level == 0, "imports are absolute"
            for name in (f"{module}.{alias.name}" for alias in names):
                yield Import(name if name in MODULES else module, when)
        case ast.If(ast.Name("TYPE_CHECKING"), body, otherwise):
            for child in (*body, *otherwise):
                yield from imports_under(child, "for types" if child in body else when)
        case _:
            is_deferred = isinstance(node, ast.FunctionDef) and when == "at once"
            for child in ast.iter_child_nodes(node):
                yield from imports_under(child, "on use" if is_deferred else when)


@cache
def imports_of(module):
    return list(imports_under(ast.parse(MODULES[module].read_text()), "at once"))


def loaded_by(*modules):
    """Every module that importing these runs, with one that imports it."""
    loaded, waiting = {}, [(module, module) for module in modules]
    while waiting:
        module, importer = waiting.pop()
        if module and module not in loaded:
            loaded[module] = importer
            waiting.append((module.rpartition(".")[0], importer))
            found = imports_of(module) if module in MODULES else ()
            waiting += [(each.module, module) for each in found if each.when == "at once"]
    return loaded


def among(loaded, packages):
    return {module: importer for module, importer in loaded.items() if within(module, packages)}


def folder_of(module):
    return MODULES[module].relative_to(ROOT).parts[0]


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_go_one_way(folder):
    assert not [
        f"{module} imports {found.module}"
        for module in MODULES
        if folder_of(module) == folder
        for found in imports_of(module)
        if within(found.module, ["klc"])
        and folder_of(found.module) != folder
        and not within(found.module, MAY_IMPORT[folder])
    ]


def test_the_runtime_loads_the_compiler_and_the_frameworks_only_on_use():
    runtime = [name for name in MODULES if within(name, ["klc.runtime", "klc.stdlib"])]
    loaded = loaded_by(*(name for name in runtime if not within(name, ON_DEMAND)))
    assert not among(loaded, [*FRONT_END, *FRAMEWORKS, *ON_DEMAND, "cuda", "llvmlite", "rich"])
    beyond_abi = among(loaded, ["klc.compiler"]).keys() - among(loaded, ["klc.compiler.abi"]).keys()
    assert beyond_abi == {"klc.compiler"}


def test_importing_klc_loads_no_other_package():
    packages = {module.partition(".")[0] for module in loaded_by("klc")}
    assert packages - sys.stdlib_module_names == {"klc"}


def test_the_command_loads_its_tools_only_on_use():
    heavy = [*FRONT_END, *FRAMEWORKS, "PIL", "cuda", "llvmlite", "numpy", "pygls"]
    assert not among(loaded_by("klc.cli.main"), heavy)


def test_only_the_back_end_knows_llvm():
    users = [
        name for name in MODULES if any(within(i.module, ["llvmlite"]) for i in imports_of(name))
    ]
    assert users and all(within(name, ["klc.compiler.llvm"]) for name in users)


def test_lowering_decides_nothing():
    deciding = ["assumptions", "choices", "context", "distribute", "policy", "widths"]
    deciding = [f"klc.compiler.schedule.{name}" for name in deciding]
    assert not [
        f"{module} imports {found.module}"
        for module in MODULES
        if within(module, ["klc.compiler.schedule.lower", "klc.compiler.lane", "klc.compiler.llvm"])
        for found in imports_of(module)
        if within(found.module, deciding)
    ]


def test_a_types_name_means_one_thing():
    # The syntax tree's nodes are always written with their module, as in `ast.Kernel`.
    classes = [
        (node.name.lstrip("_"), module)
        for module, file in MODULES.items()
        if module != "klc.lang.syntax.ast"
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ClassDef)
    ]
    counts = Counter(name for name, _ in classes)
    assert not [each for each in classes if counts[each[0]] > 1]


def test_pyproject_lists_every_package():
    folders = {file.parent for file in MODULES.values()}
    packages = [name for name, file in MODULES.items() if file.name == "__init__.py"]
    assert len(packages) == len(folders)
    assert sorted(packages) == sorted(SETUP["packages"])
    assert set(SETUP["package-dir"].values()) == set(MAY_IMPORT)
