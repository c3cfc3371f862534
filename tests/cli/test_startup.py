"""Help and usage errors load no torch, and any other program that imports sizegen finds it all loaded."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from sizegen._cli.app import app, main

HEAVY = {"torch", "numpy", "scipy", "matplotlib", "trimesh", "distributed"}
USAGE_ERRORS = [
    "sweeep",
    "info",
    "sweep --size 8",
    "sweep --runs many",
    "sweep --error 0",
    "vary depth --values x",
    "length compare",
    "tune --dtype int8",
    "tune --encodings alibi",
    *(
        f"{name} --sizes x"
        for name in ("sweep", "worst-case", "stability", "probe", "gap", "transfer", "rank")
    ),
]


def commands(command, *words):
    yield " ".join(words), command
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, *words, name)


COMMANDS = dict(commands(typer.main.get_command(app)))


def python(*arguments):
    """What it prints, and the packages that it imports."""
    run = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-2000:]
    return run.stdout, set(re.findall(r"^import time:.*\| +(\w+)", run.stderr, re.MULTILINE))


@pytest.mark.parametrize("launch", [["-m", "sizegen"], ["-msizegen"]], ids=" ".join)
def test_help_of_the_module_loads_no_torch(launch):
    printed, imported = python(*launch, "transfer", "--help")
    assert "typer" in imported and not imported & HEAVY
    assert all(word in printed for word in ("--sizes", "--seed", "--json", "OGB"))


def test_every_help_and_usage_error_of_the_script_loads_no_torch():
    Path("sizegen").write_text(
        "import sys\nfrom sizegen._cli import main\n"
        "for line in sys.argv[1:]:\n"
        "    try: main(line.split())\n"
        "    except SystemExit as stop: print('failed:', bool(stop.code))\n"
    )
    printed, imported = python("sizegen", *(f"{name} --help" for name in COMMANDS), *USAGE_ERRORS)
    assert re.findall("failed: (.*)", printed) == ["False"] * len(COMMANDS) + ["True"] * len(USAGE_ERRORS)
    assert "typer" in imported and not imported & HEAVY


def test_the_command_finds_each_public_name_on_first_use():
    Path("sizegen").write_text(
        "from sizegen import *\nprint(Graph.__module__, attention.__module__, nn.__name__)"
    )
    assert python("sizegen")[0].split() == ["sizegen", "sizegen", "sizegen.nn"]


def test_another_program_has_the_ops_and_plain_attributes_at_once():
    Path("program").mkdir()
    Path("program/__init__.py").write_text(
        "import sizegen, torch\nprint(torch.ops.sizegen.attend, 'attention' in vars(sizegen))"
    )
    Path("program/__main__.py").touch()
    assert python("-m", "program", "sizegen")[0].split() == ["sizegen.attend", "True"]


@pytest.mark.parametrize(
    ("command", "parameter", "refused"),
    [
        ("vary", "factor", ["x"]),
        ("length plateau", "task", ["x"]),
        ("length complexity", "kind", ["x"]),
        ("rank", "norm", ["--norm", "x"]),
        ("sweep", "rpe", ["--rpe", "x"]),
        ("sweep", "rpe", ["smooth", "--rpe", "x"]),
        ("stability", "rpe", ["--rpe", "x"]),
    ],
)
def test_the_help_names_each_choice_of_the_library(command, parameter, refused, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), *refused])
    choices = re.search(r"one of (.*?)(?: for |, got )", capsys.readouterr().err)[1].split(", ")
    [shown] = [own.help for own in COMMANDS[command].params if own.name == parameter]
    assert len(choices) > 1 and [choice for choice in choices if choice.strip("'") not in shown] == []
