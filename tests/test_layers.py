"""Lower layers never import higher ones, no package reaches into another, and `import sizegen` stays light."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "sizegen"

# From the bottom up. A part may import itself, and the parts of the rows before its own.
LAYERS = [
    ["_checks", "_modes", "_native", "kernels"],
    ["_digest", "_machine", "_messages", "_paths", "_program"],
    ["_formula", "_graph"],
    ["_graph_matrices"],
    ["_bias"],
    ["rpe"],
    ["_attention"],
    ["distributed", "hf", "nn", "theory"],
    ["io"],
    ["domains"],
    ["experiments"],
    ["doctor"],
    ["_cli"],
    ["__main__"],
]
HEIGHT = {part: height for height, row in enumerate(LAYERS) for part in row}
PART_OF_NAME = {
    "Graph": "_graph",
    "attention": "_attention",
    "explain": "_attention",
    "set_cache_budget": "_attention",
    "audit": "experiments",
}


def sources(part):
    return [PACKAGE / f"{part}.py"] if (PACKAGE / f"{part}.py").exists() else (PACKAGE / part).rglob("*.py")


def imported_names(path):
    """Every dotted name that a file imports, inside its functions too, or reads from `sizegen` itself."""
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "sizegen":
            yield f"sizegen.{node.attr}"


def imported_parts(part):
    names = [name.split(".") for path in sources(part) for name in imported_names(path)]
    own = {name[1] for name in names if name[0] == "sizegen" and len(name) > 1}
    return {PART_OF_NAME.get(name, name) for name in own} - {part}


def test_every_part_has_a_layer():
    parts = {path.stem for path in PACKAGE.iterdir() if path.suffix == ".py" or any(path.glob("*.py"))}
    assert parts - {"__init__"} == HEIGHT.keys()


@pytest.mark.parametrize("part", HEIGHT)
def test_imports_only_lower_layers(part):
    assert {other for other in imported_parts(part) if HEIGHT[other] >= HEIGHT[part]} == set()


def is_module(name):
    path = PACKAGE.parent.joinpath(*name)
    # By listing the folder: a file system may ignore case, and take the class Graph for graph.py.
    return path.parent.is_dir() and path.name in {entry.stem for entry in path.parent.iterdir()}


def trespasses(importer, name):
    """An underscore hides a name from all but its own package. A top-level private package hides its files too."""
    importer, name = importer.split("."), name.split(".")
    owners = [name[:end] for end in range(2, len(name)) if name[end].startswith("_")]
    if len(name) > 2 and name[1].startswith("_") and is_module(name[:3]):
        owners.append(name[:2])
    packages = [owner if PACKAGE.parent.joinpath(*owner).is_dir() else owner[:-1] for owner in owners]
    return name[0] == "sizegen" and any(importer[: len(package)] != package for package in packages)


@pytest.mark.parametrize(
    ("importer", "name", "expected"),
    [
        ("sizegen.io._read", "sizegen.io._tu.read_tu", False),
        ("sizegen.domains._base", "sizegen.io._tu.read_tu", True),
        ("sizegen.theory.rank", "sizegen.theory.limit._model.Layer", True),
        ("sizegen.io._read", "sizegen._checks.require_count", False),
        ("sizegen.io._read", "sizegen._graph.Graph", False),
        ("sizegen.io._read", "sizegen._graph.graph", True),
        ("sizegen.io._read", "sizegen._graph.graph.Graph", True),
    ],
)
def test_what_counts_as_trespassing(importer, name, expected):
    assert trespasses(importer, name) == expected


def test_no_package_imports_the_private_modules_of_another():
    imports = {
        (".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts), name)
        for path in PACKAGE.rglob("*.py")
        for name in imported_names(path)
    }
    assert {pair for pair in imports if trespasses(*pair)} == set()


def test_files_of_a_private_package_have_no_underscore():
    private = [folder for folder in PACKAGE.rglob("_[!_]*") if folder.is_dir()]
    assert [path for folder in private for path in folder.rglob("_[!_]*.py")] == []


def test_only_experiments_and_commands_use_the_theory():
    assert {part for part in HEIGHT if "theory" in imported_parts(part)} == {"experiments", "_cli"}


def test_import_loads_no_heavy_library():
    heavy = {"matplotlib", "trimesh", "rich", "typer", "pandas", "scipy", "networkx", "torch_geometric"}
    heavy |= {"triton", "torch._dynamo", "transformers", "sizegen.distributed", "sizegen.hf"}
    code = f"import sys, sizegen; print(*{heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
