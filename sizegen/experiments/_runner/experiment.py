"""What an experiment tells the runner: its settings, and how to measure one cell."""

import hashlib
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Self, TypeVar

import torch

from sizegen._messages import describe_cell
from sizegen.experiments._results.folders import Cell
from sizegen.experiments._results.result import Result

ResultType = TypeVar("ResultType", bound=Result)

_REHEARSAL_SECONDS = 0.25  # long enough that fixed costs no longer matter


@dataclass(frozen=True)
class Context:
    """Where a cell runs, and the source of all its randomness."""

    seed: int
    device: torch.device

    def seed_for(self, *labels: Any) -> int:
        """A seed that depends on the experiment's and on the labels, which are JSON values, alone."""
        text = json.dumps([self.seed, *labels], sort_keys=True)
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 1

    def generator(self, *labels: Any, device: torch.device | str | None = None) -> torch.Generator:
        """`generator("tokens", cell)` is that cell's own stream; `generator("model")` is common to all."""
        return torch.Generator(device or self.device).manual_seed(self.seed_for(*labels))


class Cause(NamedTuple):
    """Of a refusal: "WHAT needs about 9 GB, but cpu has 2 GB free; REMEDY"."""

    what: str
    remedy: str


class Experiment(ABC, Generic[ResultType]):
    """Independent cells under fixed settings. It is pickled once for each worker.

    A subclass sets `result`, and defines `settings` and `measure`. The rest serves estimates and early refusals.
    """

    result: type[ResultType]  # which also names the experiment

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """JSON values for all that a measurement depends on, but for the cell, the seed and the device."""

    @abstractmethod
    def measure(self, cell: Cell, context: Context) -> dict[str, Any]:
        """The cell's results, as finite JSON values. They must not depend on which cells ran before.

        Torch's global generators are seeded for the cell, and restored afterwards.
        """

    def resuming(self, stored: dict[str, Any]) -> Self:
        """This experiment for a folder with the `stored` settings, which may hold an earlier release's recipe."""
        return self

    def check(self, device: torch.device) -> None:
        """Raises if no cell could run on this machine's `device`."""
        return

    def memory(self, cell: Cell) -> float:
        """About the most bytes that the cell needs. What cannot fit is refused before anything runs."""
        return 0.0

    def memory_cause(self, cell: Cell) -> Cause:
        """The argument that does most to make `memory` large."""
        return Cause(describe_cell({**cell, "run": None}), "use smaller sizes (--sizes)")

    def work(self, cell: Cell) -> float:
        """The cell's cost, where one pair of tokens in attention costs 1. It paces the progress bar."""
        return 1.0

    def shared_work(self) -> float:
        """The cost of what a process computes once for all cells, such as a reference."""
        return 0.0

    def rehearse(self, cell: Cell, context: Context) -> float:
        """Does some work at a cell's speed, without the shared work, and returns how much."""
        self.measure(cell, context)
        return self.work(cell)

    def seconds(self, cells: Sequence[Cell], context: Context) -> float | None:
        """About how long the cells take in one process, from ever larger rehearsals of the largest."""
        largest = max(cells, key=self.work)
        if "n" not in largest:
            return None
        cell = {**largest, "n": min(256, largest["n"])}
        while True:
            done, seconds = timed(self.rehearse, cell, context)
            if seconds > _REHEARSAL_SECONDS:  # the first call may have compiled a kernel
                done, seconds = timed(self.rehearse, cell, context)
            if seconds > _REHEARSAL_SECONDS or cell["n"] == largest["n"]:
                return seconds * (self.shared_work() + sum(map(self.work, cells))) / done
            cell["n"] = min(2 * cell["n"], largest["n"])


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """The call's result, and its seconds."""
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start
