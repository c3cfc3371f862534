"""Runs the cells of any experiment that a folder does not have yet, saving each as it finishes."""

import contextlib
import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Generator, Iterable, Sequence
from pathlib import Path
from typing import Any, TypedDict

import torch

from sizegen import _machine as machine
from sizegen._checks import require_count
from sizegen._paths import NewFolderIn, user_path
from sizegen.experiments._results import folders
from sizegen.experiments._results.folders import Cell, Record, cell_key, cell_of
from sizegen.experiments._results.result import Failure
from sizegen.experiments._runner import display
from sizegen.experiments._runner.execute import Outcome, execute
from sizegen.experiments._runner.experiment import Context, Experiment, ResultType

_WORKER_BYTES = 3e8  # a process that has imported torch


class RunOptions(TypedDict, total=False):
    """The keyword arguments that every experiment takes.

    Attributes:
        seed: The same seed, 0 by default, gives the same records.
        device: "cpu" (the default), "cuda" or "cuda:N".
        out: The result folder, which is resumed or extended if it exists. By default nothing is written.
        workers: Runs the cells on this many local Dask processes.
        scheduler: Runs them on a Dask cluster that you trust: its address, or the cluster object.
        progress: Shows progress on standard error, after an estimate if the run is long.
    """

    seed: int
    device: torch.device | str
    out: str | os.PathLike[str] | None
    workers: int | None
    scheduler: Any
    progress: bool


def run(
    experiment: Experiment[ResultType],
    cells: Iterable[Cell],
    *,
    seed: int = 0,
    device: torch.device | str = "cpu",
    out: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    scheduler: Any = None,
    progress: bool = False,
) -> ResultType:
    """The result of `cells`, and of those already in the folder. Failed cells are listed, not raised.

    A cell is a dict of JSON values, such as {"n": 256, "run": 0}. They start in the order given.
    """
    context = Context(require_count("seed", seed, minimum=0, maximum=math.inf), machine.parse_device(device))
    folder = None if out is None else user_path("out", out)
    if scheduler == "":  # as from an unset shell variable
        raise ValueError("scheduler is empty; give an address, or leave it out")
    if workers is not None and scheduler is not None:
        raise ValueError("give workers or a scheduler, not both")
    if workers is not None:
        workers = require_count("workers", workers)
    wanted = {cell_key(cell): cell for cell in cells}
    if folder is not None and not isinstance(out, NewFolderIn):
        stored = folders.stored_settings(folder, experiment.result._name)
        experiment = experiment if stored is None else experiment.resuming(stored)
    settings = json.loads(json.dumps({**experiment.settings(), "device": context.device.type}))
    identity = {"experiment": experiment.result._name, "seed": context.seed, "settings": settings}
    if isinstance(out, NewFolderIn):
        folder = Path(out) / _folder_name(identity, wanted)

    def prepare(pending: Sequence[Cell]) -> None:
        if pending and scheduler is None:  # a cluster's machines may have what this one lacks
            check_machine(experiment, pending, context.device, workers or 1)

    if folder is None or not folder.exists():
        prepare(list(wanted.values()))  # so that a refusal leaves no folder behind
    with contextlib.ExitStack() as stack:
        finished: list[Record] = []
        save: Callable[[Record], None] | None = None
        if folder is not None:
            finished, save = stack.enter_context(folders.appending(folder, identity))
        if finished:
            experiment.result(finished, folder=folder)._check_stored()
        done = {cell_key(cell_of(record)) for record in finished}
        pending = [cell for key, cell in wanted.items() if key not in done]
        prepare(pending)

        failures = []
        try:
            if progress and finished:
                display.say(f"Cells already in {folder}: {len(finished)}; to run: {len(pending)}")
            if progress and pending and scheduler is None:
                display.announce(experiment, pending, context)
            with (
                display.tracking(experiment, pending, shown=progress) as advance,
                contextlib.closing(_outcomes(experiment, pending, context, workers, scheduler)) as outcomes,
            ):
                for cell, outcome in outcomes:
                    if isinstance(outcome, Failure):
                        failures.append(outcome)
                    else:
                        finished.append({"format": folders.FORMAT, "cell": list(cell), **outcome, **identity})
                        if save:
                            save(finished[-1])
                    advance(cell)
            result = experiment.result(finished, failures, folder)
            if folder is not None:
                result._save(folder)
        except (KeyboardInterrupt, OSError) as error:
            if folder is not None and finished:
                error.add_note(f"finished cells are kept in {folder}, and the same command resumes")
            raise
    return result


def _folder_name(identity: Record, cell_keys: Iterable[str]) -> str:
    arguments = json.dumps([identity, sorted(cell_keys)], sort_keys=True)
    domain = identity["settings"].get("domain", {}).get("name", "")
    words = re.findall(r"\w+", f"{identity['experiment']} {Path(domain).stem[:40]}", re.ASCII)
    return "-".join([*words, hashlib.sha256(arguments.encode()).hexdigest()[:8]])


def check_machine(
    experiment: Experiment[Any], cells: Sequence[Cell], device: torch.device, workers: int = 1
) -> None:
    """Raises if the cells cannot run on this machine, `workers` of them at a time."""
    machine.require_device(device)
    experiment.check(device)
    workers = min(workers, len(cells))
    needed, free = _WORKER_BYTES * workers, machine.free_memory(torch.device("cpu"))
    if workers > 1 and needed > free:
        raise MemoryError(
            f"{workers} workers need about {display.bytes_text(needed)} to start, "
            f"but cpu has {display.bytes_text(free)} free; use fewer"
        )
    if device == torch.device("cuda"):
        workers = -(-workers // torch.cuda.device_count())
    at_once = sorted(cells, key=experiment.memory)[-workers:]
    needed, free = sum(map(experiment.memory, at_once)), machine.free_memory(device)
    if needed > free:
        what, remedy = experiment.memory_cause(at_once[-1])
        raise MemoryError(
            f"{what} needs about {display.bytes_text(needed)}"
            + (f" on {len(at_once)} workers" if len(at_once) > 1 else "")
            + f", but {device} has {display.bytes_text(free)} free; {remedy}"
        )


def _outcomes(
    experiment: Experiment[Any], cells: Sequence[Cell], context: Context, workers: int | None, scheduler: Any
) -> Generator[tuple[Cell, Outcome], None, None]:
    if cells and (workers or scheduler is not None):
        from sizegen.experiments._runner import cluster

        yield from cluster.outcomes(
            experiment, cells, context, workers and min(workers, len(cells)), scheduler
        )
    else:
        yield from ((cell, execute(experiment, cell, context)) for cell in cells)
