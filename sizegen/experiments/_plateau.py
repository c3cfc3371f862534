"""`length plateau`: train a limit transformer on short words, and measure its loss on much longer ones."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self, Unpack

import numpy as np
import torch
from torch import Tensor

from sizegen._checks import require_count
from sizegen.experiments._results import figures
from sizegen.experiments._results.fits import fit_power_law
from sizegen.experiments._results.result import Report, Result
from sizegen.experiments._runner import (
    Cause,
    Cell,
    Context,
    Experiment,
    RunOptions,
    run,
    size_cells,
    sorted_counts,
)
from sizegen.experiments._runner.experiment import timed
from sizegen.theory.limit import KGramTask, LimitTransformer, ModPTask, SimpleTask, positional_margin

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BATCH = 32
_TEST_BATCHES = 4
_LEARNING_RATE = 0.01
_STEP_WORK, _TOKEN_WORK = 4e6, 1e3  # the fixed costs of one layer, in pairs
_REHEARSED_STEPS, _REHEARSED_LENGTH = 10, 512
_LEVEL = 1.5  # a loss that changes by more than this over the last doubling has not levelled off
_POOR_FIT = 0.1  # of the loss of a constant answer


Task = SimpleTask | ModPTask | KGramTask


class _Rates(NamedTuple):
    """Of the weights that make the logits. The others have `_LEARNING_RATE`."""

    query_key_learning_rate: float = _LEARNING_RATE
    bias_learning_rate: float = _LEARNING_RATE


class _Family(NamedTuple):
    task: Callable[[int], Task]
    symbol: str
    difficulties: tuple[int, ...]
    rates: _Rates


# Counting needs soft attention, which a full rate saturates early. Copying a neighbour needs a large bias.
_COUNTING = _Rates(_LEARNING_RATE / 16, _LEARNING_RATE / 16)
_COPYING = _Rates(_LEARNING_RATE, 10 * _LEARNING_RATE)
_FAMILIES = {
    "simple": _Family(SimpleTask, "omega", (2, 4, 8), _COUNTING),
    "modp": _Family(ModPTask, "p", (2, 4, 8), _COUNTING),
    "kgram": _Family(KGramTask, "k", (1, 2, 3), _COPYING),
}


class PlateauResult(Result, name="length plateau"):
    """`summary["rows"]` has the mean losses for each difficulty and training length."""

    def _summarise(self) -> dict[str, Any]:
        rows, slopes = [], {}
        for difficulty in self._by("difficulty", "n"):
            fit = fit_power_law(self._by("n", "plateau", difficulty=difficulty))
            slopes[str(difficulty)] = fit and {"slope": fit.slope, "interval": fit.slope_interval}
            for n in self._by("n", "n", difficulty=difficulty):
                means = {
                    key: np.mean(self._by("n", key, difficulty=difficulty)[n], axis=0).tolist()
                    for key in ("train_loss", "test_loss", "plateau", "baseline")
                }
                rows.append({"difficulty": difficulty, "n": n, **means})
        cautions = {
            "the loss has not levelled off by the longest test length": [
                not 1 / _LEVEL <= row["test_loss"][-1] / row["test_loss"][-2] <= _LEVEL for row in rows
            ],
            "the model fits even its training length poorly; try more training steps": [
                row["train_loss"] > row["baseline"] * _POOR_FIT for row in rows
            ],
        }
        warnings = [
            f"in {sum(hits)} of {len(rows)} rows, {text}" for text, hits in cautions.items() if any(hits)
        ]
        return {"rows": rows, "slopes": slopes, "warnings": warnings}

    def _report(self) -> Report:
        task, longest = self.settings["task"], self.settings["test_lengths"][-1]
        symbol = _FAMILIES[task].symbol
        rows = [
            [str(row["difficulty"]), f"{row['n']:,}"]
            + [f"{row[key]:.2e}" for key in ("train_loss", "plateau", "baseline")]
            for row in self.summary["rows"]
        ]
        findings = [
            f"Slope of the plateau against training length, {symbol} = {difficulty}: {fit}"
            for difficulty in self._by("difficulty", "n")
            if (fit := fit_power_law(self._by("n", "plateau", difficulty=difficulty)))
        ]
        columns = [symbol, "training length", "loss there", f"loss at {longest:,}", "constant answer"]
        return Report(f"Squared error on the {task} task", columns, rows, findings)

    def _draw(self, figure: "Figure") -> None:
        task, lengths = self.settings["task"], self.settings["test_lengths"]
        symbol, difficulties = _FAMILIES[task].symbol, list(self._by("difficulty", "n"))
        figure.set_size_inches(9.5, 4)
        curves, plateaus = figure.subplots(1, 2)
        middle = difficulties[len(difficulties) // 2]
        rows = [row for row in self.summary["rows"] if row["difficulty"] == middle]
        for row, shade in zip(rows, np.linspace(0.75, 0, len(rows) + 1)[1:], strict=True):
            curves.loglog(lengths, row["test_loss"], ".-", color=str(shade), label=f"trained to {row['n']:,}")
        curves.set(xlabel="test length", ylabel="squared error", title=f"{task} task, {symbol} = {middle}")
        for index, difficulty in enumerate(difficulties):
            losses = self._by("n", "plateau", difficulty=difficulty)
            figures.draw_curve(plateaus, losses, None, f"{symbol} = {difficulty}", f"C{index}")
            plateaus.plot(list(losses), list(map(np.mean, losses.values())), color=f"C{index}", linewidth=1.2)
        plateaus.set(xlabel="training length", title=f"Plateau: the error at length {lengths[-1]:,}")
        curves.legend()
        plateaus.legend()


def plateau(
    task: str = "simple",
    *,
    difficulties: Iterable[int] | None = None,
    sizes: Iterable[int] | None = None,
    test_length: int = 2048,
    runs: int = 2,
    train_steps: int = 800,
    **options: Unpack[RunOptions],
) -> Result:
    """Trains one model for each difficulty, training length and run, and tests it up to `test_length`.

    The result's `summary["rows"]` has the mean losses.

    Args:
        task: "simple", "modp" or "kgram".
        difficulties: The task's omega, p or k. By default 2, 4 and 8, or 1, 2 and 3 for "kgram".
        sizes: Training lengths, by default 8, 16, 32 and 64. A model learns from every prefix.
        test_length: The longest test length. The others halve from it.
        runs: Independent models for each difficulty and training length.
        train_steps: Steps of Adam, each on 32 fresh words.
        **options: `seed`, `device`, `out`, `workers`, `scheduler` and `progress`; see `RunOptions`.
    """
    if task not in _FAMILIES:
        raise ValueError(f"task must be one of {', '.join(_FAMILIES)}, got {task!r}")
    family = _FAMILIES[task]
    levels = sorted_counts("difficulties", family.difficulties if difficulties is None else difficulties)
    family.task(levels[-1])  # refuses one past the task's limit
    lengths = sorted_counts("sizes", (8, 16, 32, 64) if sizes is None else sizes, least=4)
    cells = [{"difficulty": level, **cell} for cell in size_cells(lengths, runs) for level in levels]
    longest = require_count("test_length", test_length, minimum=max(16, *lengths))
    test_lengths = [longest >> halvings for halvings in reversed(range(longest.bit_length() - 3))]
    experiment = Plateau(task, test_lengths, require_count("train_steps", train_steps), family.rates)
    return run(experiment, cells, **options)


@dataclass
class Plateau(Experiment[PlateauResult]):
    result = PlateauResult

    task: str
    test_lengths: list[int]
    train_steps: int
    rates: _Rates | None  # None in the folders of the first release, which gave all weights one rate

    def settings(self) -> dict[str, Any]:
        training = {"train_steps": self.train_steps, "batch": _BATCH, "learning_rate": _LEARNING_RATE}
        rates = self.rates._asdict() if self.rates else {}
        return {"task": self.task, "test_lengths": self.test_lengths, **training, **rates}

    def resuming(self, stored: dict[str, Any]) -> Self:
        return self if stored.keys() & _Rates._fields else replace(self, rates=None)

    def measure(self, cell: Cell, context: Context) -> dict[str, Any]:
        task = _FAMILIES[self.task].task(cell["difficulty"])
        model = task.model().to(context.device)
        self.train(model, task, cell["n"], context.generator("train", cell))
        # Every training length of a run meets the same test words. One causal pass serves all test lengths.
        words = context.generator("test", cell["difficulty"], cell["run"])
        tokens = task.sample(_BATCH * _TEST_BATCHES, self.test_lengths[-1], words)
        with torch.no_grad():
            outputs = torch.cat([model(batch) for batch in tokens.split(_BATCH)])
        targets = task.targets(tokens)
        if targets[:, min(cell["n"], self.test_lengths[0]) - 1].isnan().all():
            raise ValueError("the shortest words have no defined answer at this difficulty")
        train_loss, *test_loss = (
            float(_loss(outputs[:, n - 1], targets[:, n - 1])) for n in (cell["n"], *self.test_lengths)
        )
        margin = positional_margin(model)
        return {
            "train_loss": train_loss,
            "test_loss": test_loss,
            "plateau": test_loss[-1],
            "baseline": float(_loss(targets[:, -1].nanmean(0), targets[:, -1])),
            "positional_margin": margin if math.isfinite(margin) else None,
        }

    def train(self, model: LimitTransformer, task: Task, length: int, generator: torch.Generator) -> None:
        logits = [[getattr(layer, name) for layer in model.layers] for name in ("query_key", "bias")]
        groups: list[dict[str, Any]] = [
            {"params": own, "lr": rate} for own, rate in zip(logits, self.rates or _Rates(), strict=True)
        ]
        taken = {*logits[0], *logits[1]}
        groups.append({"params": [parameter for parameter in model.parameters() if parameter not in taken]})
        optimiser = torch.optim.Adam(groups, _LEARNING_RATE, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, self.train_steps)
        for _ in range(self.train_steps):
            tokens = task.sample(_BATCH, length, generator)
            optimiser.zero_grad()
            _loss(model(tokens), task.targets(tokens)).backward()
            optimiser.step()
            schedule.step()

    def seconds(self, cells: Sequence[Cell], context: Context) -> float:
        """From a few steps of each row's training, and one batch of each difficulty's test."""
        short, total = replace(self, train_steps=min(self.train_steps, _REHEARSED_STEPS)), 0.0
        longest, generator = self.test_lengths[-1], context.generator("rehearsal")
        for difficulty in {cell["difficulty"] for cell in cells}:
            task = _FAMILIES[self.task].task(difficulty)
            model = task.model().to(context.device)
            lengths = Counter(cell["n"] for cell in cells if cell["difficulty"] == difficulty)
            short.train(model, task, 4, generator)  # the first steps may compile a kernel
            for n, runs in lengths.items():
                tried = min(n, _REHEARSED_LENGTH)
                seconds = timed(short.train, model, task, tried, generator)[1] / short.train_steps
                total += runs * self.train_steps * seconds * _step_work(n) / _step_work(tried)
            tried = min(longest, _REHEARSED_LENGTH)
            with torch.no_grad():
                seconds = timed(_waited, model, task.sample(_BATCH, tried, generator))[1]
            total += lengths.total() * _TEST_BATCHES * seconds * _pass_work(longest) / _pass_work(tried)
        return total

    def work(self, cell: Cell) -> float:
        passes = self.train_steps * _step_work(cell["n"]) + _TEST_BATCHES * _pass_work(self.test_lengths[-1])
        return passes * (1 + self._heads(cell) if self.task == "kgram" else 1)

    def memory(self, cell: Cell) -> float:
        return _BATCH * (2 * cell["n"] + self.test_lengths[-1]) * (1000 + 300 * self._heads(cell))

    def _heads(self, cell: Cell) -> int:
        return cell["difficulty"] if self.task == "kgram" else 1

    def memory_cause(self, cell: Cell) -> Cause:
        if self.test_lengths[-1] > 2 * cell["n"]:
            return Cause(f"test_length = {self.test_lengths[-1]}", "use a smaller one (--test-length)")
        return super().memory_cause(cell)


def _pass_work(length: int) -> float:
    return _BATCH * length * (length + _TOKEN_WORK)


def _step_work(length: int) -> float:
    return _STEP_WORK + 3 * _pass_work(length)


def _waited(model: LimitTransformer, tokens: Tensor) -> Tensor:
    """The model's output, once a GPU has finished it."""
    return model(tokens).cpu()


def _loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """The mean squared error over the targets that are defined."""
    defined = ~targets.isnan()
    return ((outputs - targets.nan_to_num()) * defined).square().sum() / defined.sum().clamp(min=1)
