"""Printing. Nothing here reads markup, so file names and other users' text appear as they are."""

import json
import os
import shlex
import sys
from typing import TYPE_CHECKING, Any

import typer

from sizegen._messages import describe_cell, printable

if TYPE_CHECKING:
    from sizegen.experiments import Result

_FAILURES_SHOWN = 5


def say(line: str, style: str = "", *, stderr: bool = False) -> None:
    """`style` is "bold" or a colour. Only a terminal shows it."""
    encoding = (sys.stderr if stderr else sys.stdout).encoding or "utf-8"
    text = printable(line).encode(encoding, "backslashreplace").decode(encoding)
    if style and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        text = typer.style(text, bold=True) if style == "bold" else typer.style(text, fg=style)
    typer.echo(text, err=stderr)


def complain(message: str) -> None:
    say(f"error: {' '.join(message.splitlines())}", "red", stderr=True)


def show_json(facts: dict[str, Any]) -> None:
    print(json.dumps(facts, indent=2))


def show_result(result: "Result", as_json: bool) -> None:
    if as_json:
        show_json(result.summary)
    elif result.records:
        title, *lines = str(result).splitlines()
        say(title, "bold")
        for line in lines:
            say(line, "yellow" if line.startswith("Warning: ") else "")


def finish(result: "Result", as_json: bool, facts: dict[str, Any] | None = None, answer: str = "") -> None:
    """Shows an experiment that has just run, and exits with status 1 if any of its cells failed.

    What the command itself adds is given twice: as `facts` for JSON, and as an `answer` in words.
    """
    if as_json:
        show_json(result.summary | (facts or {}))
    else:
        show_result(result, as_json)
        if answer and result.records:
            say(answer)
    if result.folder and result.records and not as_json:
        say(f"Records, summary and figure are in {shlex.quote(str(result.folder))}")
    if result.failures and not as_json:
        for cell, reason in result.failures[:_FAILURES_SHOWN]:
            say(f"{describe_cell(cell)}: {reason}", stderr=True)
        complain(f"{len(result.failures)} of the cells failed; the same command tries them again")
    if result.failures:
        raise typer.Exit(1)
