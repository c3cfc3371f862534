"""The list of commands, and the one place where errors become a line and an exit status."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import typer
from typer.core import TyperGroup

from sizegen._cli import experiments
from sizegen._cli.doctor import doctor
from sizegen._cli.info import info
from sizegen._cli.length import length
from sizegen._cli.output import complain
from sizegen._cli.tune import tune

_INTERRUPTED = 130


class _Commands(TyperGroup):
    def get_help_option(self, ctx: Any) -> Any:
        """Typer imports Pydantic for any value but a bool, which would double the time of a command's help."""
        if option := super().get_help_option(ctx):
            option.default = False
        return option

    def invoke(self, ctx: Any) -> Any:
        """An error becomes one line. SIZEGEN_TRACEBACK=1 shows the traceback instead."""
        try:
            return super().invoke(ctx)
        except (typer.Exit, typer.TyperException, BrokenPipeError):
            raise
        except (Exception, KeyboardInterrupt) as error:
            if os.environ.get("SIZEGEN_TRACEBACK"):
                raise
            complain("; ".join([_describe(error), *getattr(error, "__notes__", [])]))
            raise typer.Exit(_INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1) from None


def _describe(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if str(error) and isinstance(error, ValueError | OSError | MemoryError | ImportError | RuntimeError):
        return str(error)
    return f"{error!r} (SIZEGEN_TRACEBACK=1 shows where)"


app = typer.Typer(
    cls=_Commands,
    help="Exact attention with relative positional encodings, and size-generalisation experiments.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(experiments.sweep)
app.command()(experiments.worst_case)
app.command()(experiments.vary)
app.command()(experiments.stability)
app.command()(experiments.probe)
app.command()(experiments.gap)
app.command()(experiments.transfer)
app.command()(experiments.rank)
app.command()(experiments.plot)
app.command()(info)
app.command()(doctor)
app.command()(tune)
length.command()(experiments.plateau)
app.add_typer(length, cls=_Commands)


def main(arguments: Sequence[str] | None = None) -> None:
    given = list(sys.argv[1:] if arguments is None else arguments)
    if given in ([], ["length"]):
        given.append("--help")
    try:
        status = app(given, prog_name="sizegen", standalone_mode=False)
    except typer.TyperException as error:
        complain(error.format_message())
        status = error.exit_code
    sys.exit(status)
