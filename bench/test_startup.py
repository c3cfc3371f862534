"""How long the `sizegen` command takes to show its help or a usage error, with the start of Python."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("arguments", "status"),
    [("--help", 0), ("sweep --help", 0), ("tune --help", 0), ("sweep --runs many", 2)],
)
def test_answer(arguments, status, measured, report):
    command = [sys.executable, "-m", "sizegen", *arguments.split()]
    run, seconds, _ = measured(lambda: subprocess.run(command, capture_output=True))
    report("seconds", seconds, at_most=0.3)
    assert run.returncode == status and (run.stdout or run.stderr)
