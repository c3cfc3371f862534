"""Printing. Nothing here reads markup, so file names and other users' text appear as they are."""

import shlex
from typing import TYPE_CHECKING

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from sizegen.experiments import Result

_FAILURES_SHOWN = 5


def say(line: str, style: str = "", *, stderr: bool = False) -> None:
    """One line, with control codes spelled out, since they would act on a terminal."""
    console = Console(stderr=stderr, soft_wrap=True)
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
    console.print(Text(text.encode(console.encoding, "backslashreplace").decode(console.encoding), style))


def complain(message: str) -> None:
    say(f"error: {' '.join(message.splitlines())}", "red", stderr=True)


def show_table(columns: list[str], rows: list[list[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for column in columns:
        table.add_column(Text(column), justify="right", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    Console().print(table)


def show_result(result: "Result", as_json: bool) -> None:
    if as_json:
        print(result.to_json())
    elif result.records:
        report = result.report()
        say(report.title, "bold")
        show_table(report.columns, report.rows)
        for finding in report.findings:
            say(finding)
        for warning in result.summary["warnings"]:
            say(f"Warning: {warning}.", "yellow")


def finish(result: "Result", as_json: bool) -> None:
    """Shows an experiment that has just run, and exits with status 1 if any of its cells failed."""
    show_result(result, as_json)
    if result.folder and result.records and not as_json:
        say(f"Records, summary and figure are in {shlex.quote(str(result.folder))}")
    if result.failures and not as_json:
        from sizegen.experiments._records import describe

        for cell, reason in result.failures[:_FAILURES_SHOWN]:
            say(f"{describe(cell)}: {reason}", stderr=True)
        complain(f"{len(result.failures)} of the cells failed; the same command tries them again")
    if result.failures:
        raise typer.Exit(1)
