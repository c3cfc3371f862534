"""Running one cell, in this process or on a worker."""

import contextlib
import json
import threading
from collections.abc import Iterator
from typing import Any

import torch

from sizegen import _machine as machine
from sizegen.experiments._results.folders import Cell
from sizegen.experiments._results.result import Failure
from sizegen.experiments._runner.experiment import Context, Experiment

Outcome = dict[str, Any] | Failure

# Torch's global generators belong to the process, and a worker may have several threads.
_ONE_CELL_AT_A_TIME = threading.RLock()


@contextlib.contextmanager
def isolated(cell: Cell, context: Context) -> Iterator[None]:
    """Makes the device current and seeds torch's global generators, for code that takes no generator."""
    gpus = [context.device] if context.device.type == "cuda" else []
    seed = context.seed_for("global", cell)
    with _ONE_CELL_AT_A_TIME, torch.random.fork_rng(gpus), contextlib.ExitStack() as stack:
        torch.default_generator.manual_seed(seed)
        if gpus:
            stack.enter_context(torch.cuda.device(context.device))
            torch.cuda.manual_seed(seed)
        yield


@contextlib.contextmanager
def repeatable_gradients(device: torch.device) -> Iterator[None]:
    """A GPU's fastest backward pass adds in no fixed order, and training magnifies the last bits."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda" and not torch.are_deterministic_algorithms_enabled():
            stack.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True, warn_only=True)
        yield


def execute(experiment: Experiment[Any], cell: Cell, context: Context) -> Outcome:
    """The cell with its results and provenance, just as they read back from disk; or why it failed."""
    try:
        machine.require_device(context.device)
        with isolated(cell, context):
            values = experiment.measure(cell, context)
        provenance = {"versions": machine.versions(), "hardware": machine.hardware(context.device)}
        return json.loads(json.dumps({**cell, **values, **provenance}), parse_constant=_refuse)
    except Exception as error:
        return Failure(dict(cell), " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":"))


def _refuse(constant: str) -> None:
    raise FloatingPointError(f"a result is not finite ({constant})")
