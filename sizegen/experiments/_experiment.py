"""What an experiment tells the runner: its settings, and how to measure one cell."""

import hashlib
import json
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import torch

from sizegen.experiments._records import Cell
from sizegen.experiments._result import Result

ResultType = TypeVar("ResultType", bound=Result)

MOST_RUNS = 100_000  # every cell is listed before the first one starts
_MOST_COUNT = 10**15  # past any machine, but estimates of its cost still fit a float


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


class Experiment(ABC, Generic[ResultType]):
    """Independent cells under fixed settings. It is pickled once for each worker."""

    name: ClassVar[str]  # its key in `RESULT_CLASSES`
    result: type[ResultType]
    to_save_memory: ClassVar[str] = "use smaller sizes, or sparser graphs"  # said when a cell cannot fit

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """JSON values for all that a measurement depends on, but for the cell, the seed and the device."""

    @abstractmethod
    def measure(self, cell: Cell, context: Context) -> dict[str, Any]:
        """The cell's results, as finite JSON values. They must not depend on which cells ran before.

        Torch's global generators are seeded for the cell, and restored afterwards.
        """

    def check(self, device: torch.device) -> None:
        """Raises if no cell could run on this machine's `device`."""
        return

    def memory(self, cell: Cell) -> float:
        """About the most bytes that the cell needs. What cannot fit is refused before anything runs."""
        return 0.0

    def work(self, cell: Cell) -> float:
        """The cell's cost, where one pair of tokens in attention costs 1. It paces the progress bar."""
        return 1.0

    def shared_work(self) -> float:
        """The cost of what a process computes once for all cells, such as a reference."""
        return 0.0

    def stand_in(self) -> "Experiment[Any] | None":
        """What to rehearse: an experiment as fast for each unit of work, but shorter. None gives no estimate."""
        return self

    def rehearse(self, cell: Cell, context: Context) -> None:
        """Does a cell's work without the shared work. Small cells are timed so, to estimate a long run."""
        self.measure(cell, context)


def whole_number(name: str, value: Any, least: int = 1, most: float = _MOST_COUNT) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, got {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    if number > most:
        raise ValueError(f"{name} must be at most {most:,}, got {number}")
    return number


def distinct_sizes(sizes: Iterable[int], least: int = 1) -> list[int]:
    distinct = sorted({whole_number("a size", n, least) for n in sizes})
    if not distinct:
        raise ValueError("sizes is empty")
    return distinct


def size_cells(sizes: Iterable[int], runs: int, **constant: Any) -> list[dict[str, Any]]:
    """Every size for run 0, then for run 1, so that an interrupted experiment already has a whole curve."""
    distinct, runs = distinct_sizes(sizes), whole_number("runs", runs, most=MOST_RUNS)
    return [{**constant, "n": n, "run": run} for run in range(runs) for n in distinct]
