"""Lower layers never import higher ones, and `import sizegen` stays light."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "sizegen"

# From the bottom up. A part may import itself, and the parts of the rows before its own.
LAYERS = [
    ["_checks", "_dense_blocks", "_modes", "_native", "kernels"],
    ["_graph"],
    ["rpe"],
    ["_problem"],
    ["_reference"],
    ["_ops"],
    ["nn", "theory"],
    ["io"],
    ["domains"],
    ["experiments"],
    ["doctor"],
    ["_cli"],
    ["__main__"],
]
HEIGHT = {part: height for height, row in enumerate(LAYERS) for part in row}
PART_OF_NAME = {"Graph": "_graph", "attention": "_ops", "set_cache_budget": "_ops", "audit": "experiments"}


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


def test_only_experiments_and_commands_use_the_theory():
    assert {part for part in HEIGHT if "theory" in imported_parts(part)} == {"experiments", "_cli"}


def test_import_loads_no_heavy_library():
    heavy = {"matplotlib", "trimesh", "rich", "typer", "pandas", "scipy", "networkx", "torch_geometric"}
    heavy |= {"triton", "torch._dynamo"}
    code = f"import sys, sizegen; print(*{heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
