"""What a run shows on standard error: an estimate before a long one, then its progress."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from sizegen._messages import printable
from sizegen.experiments._results.folders import Cell
from sizegen.experiments._runner.execute import isolated
from sizegen.experiments._runner.experiment import Context, Experiment

_LONG_WORK = 2e10  # about ten seconds on two cores
_LOG_SECONDS = 20


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def bytes_text(count: float) -> str:
    return f"{max(1, count / 1e6):.0f} MB" if count < 1e9 else f"{count / 1e9:,.1f} GB"


def _duration_text(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} seconds"


def announce(experiment: Experiment[Any], cells: Sequence[Cell], context: Context) -> None:
    """Says the time and memory of a long run."""
    if experiment.shared_work() + sum(map(experiment.work, cells)) < _LONG_WORK:
        return
    try:
        with isolated({}, context):
            seconds = experiment.seconds(cells, context)
    except Exception:
        return  # the cells themselves will report it
    if seconds is not None:
        memory = max(map(experiment.memory, cells))
        needs = f", and {bytes_text(memory)} of memory" if memory else ""
        say(f"Estimate: about {_duration_text(seconds)} in one process{needs}")


@contextlib.contextmanager
def tracking(
    experiment: Experiment[Any], cells: Sequence[Cell], shown: bool
) -> Iterator[Callable[[Cell], None]]:
    """Yields a function to call as each cell ends. It moves a bar, or adds occasional lines to a log."""
    if not shown:
        yield lambda cell: None
        return
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}"), BarColumn(), TextColumn("{task.percentage:.0f}%"))
    bar = Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, disable=not console.is_terminal
    )
    task = bar.add_task(f"0 of {len(cells)} cells", total=sum(map(experiment.work, cells)))
    ended, logged = 0, time.monotonic()

    def advance(cell: Cell) -> None:
        nonlocal ended, logged
        ended += 1
        description = f"{ended} of {len(cells)} cells"
        bar.update(task, advance=experiment.work(cell), description=description)
        if not console.is_terminal and (time.monotonic() > logged + _LOG_SECONDS or ended == len(cells)):
            say(f"{description}, {bar.tasks[0].percentage:.0f}% of the work")
            logged = time.monotonic()

    with bar:
        yield advance
