"""What a run shows on standard error: an estimate before a long one, then its progress."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from sizegen.experiments._execute import isolated
from sizegen.experiments._experiment import Context, Experiment
from sizegen.experiments._records import Cell

_LONG_WORK = 2e10  # about ten seconds on two cores
_REHEARSAL_SECONDS = 0.25  # long enough that fixed costs no longer matter
_LOG_SECONDS = 20


def say(message: str) -> None:
    """Control codes, as in a folder's name, are spelled out, since they would act on a terminal."""
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in message)
    Console(stderr=True, soft_wrap=True).out(text, highlight=False)


def bytes_text(count: float) -> str:
    return f"{count / 1e6:.0f} MB" if count < 1e9 else f"{count / 1e9:,.1f} GB"


def duration_text(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} seconds"


def estimate(experiment: Experiment[Any], cells: Sequence[Cell], context: Context) -> str | None:
    """The time and memory of a long run, from timing ever larger stand-ins for its largest cell."""
    work = experiment.shared_work() + sum(map(experiment.work, cells))
    largest = max(cells, key=experiment.work)
    timed = experiment.stand_in()
    if work < _LONG_WORK or "n" not in largest or timed is None:
        return None

    def seconds_for(cell: Cell) -> float:
        start = time.perf_counter()
        with isolated(cell, context):
            timed.rehearse(cell, context)
        return time.perf_counter() - start

    stand_in = {**largest, "n": min(256, largest["n"])}
    try:
        while True:
            if (seconds := seconds_for(stand_in)) > _REHEARSAL_SECONDS:
                seconds = seconds_for(stand_in)  # the first call may have compiled a kernel
            if seconds > _REHEARSAL_SECONDS or stand_in["n"] == largest["n"]:
                break
            stand_in["n"] = min(2 * stand_in["n"], largest["n"])
    except Exception:
        return None  # the cells themselves will report it
    duration = duration_text(seconds * work / timed.work(stand_in))
    memory = max(map(experiment.memory, cells))
    return f"about {duration} in one process" + (f", and {bytes_text(memory)} of memory" if memory else "")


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
