"""`gap`: train on m clouds of n points, and set the training loss beside the loss on far larger clouds.

The task is to read the radius of a torus's tube from its points. The loss is the absolute error, which is
Lipschitz in the output, so a bound on the output's error carries over to it.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np
import torch
from torch import Tensor

from sizegen import nn
from sizegen._checks import require_count, require_positive
from sizegen.domains import Torus
from sizegen.experiments._model.rpe_choices import Distance
from sizegen.experiments._model.transformer import WIDTH
from sizegen.experiments._results import figures
from sizegen.experiments._results.curves import Curve, listed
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
from sizegen.experiments._runner.execute import repeatable_gradients
from sizegen.experiments._runner.experiment import timed

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_THINNEST, _THICKEST = 0.1, 0.45
_CONSTANT_LOSS = 0.5  # labels are uniform on [-1, 1]
_BATCH, _LEARNING_RATE = 32, 0.02
_SMALL_TESTS, _LARGE_TESTS = 512, 64  # clouds of n points, and of `test_size`
_STEP_WORK, _TOKEN_WORK, _TOKEN_BYTES = 5e6, 400.0, 1024
_MEANS = ("train_loss", "same_size_loss", "test_loss", "gap", "sample_gap", "size_gap")


def gap(
    *,
    sizes: Iterable[int] | None = None,
    samples: Iterable[int] | None = None,
    test_size: int = 4096,
    runs: int = 4,
    cap: float = 4.0,
    train_steps: int = 300,
    **options: Unpack[RunOptions],
) -> Result:
    """Measures the generalisation gap of the paper's model, for each training size and number of clouds.

    The result's `summary["rows"]` has the mean losses and gaps.

    Args:
        sizes: Points in a training cloud, by default 16, 64 and 256.
        samples: Numbers of training clouds, by default 8, 64 and 512.
        test_size: Points in a test cloud.
        runs: Independent trainings of each pair.
        cap: The largest spectral norm of a matrix.
        train_steps: Steps of Adam, each on 32 clouds at most.
        **options: `seed`, `device`, `out`, `workers`, `scheduler` and `progress`; see `RunOptions`.
    """
    chosen = sorted_counts("sizes", (16, 64, 256) if sizes is None else sizes)
    counts = sorted_counts("samples", (8, 64, 512) if samples is None else samples)
    test_size = require_count("test_size", test_size, minimum=chosen[-1] + 1)
    experiment = Gap(test_size, require_positive("cap", cap), require_count("train_steps", train_steps))
    return run(experiment, [{"samples": m, **c} for c in size_cells(chosen, runs) for m in counts], **options)


class GapResult(Result, name="gap"):
    """`summary["rows"]` has the means for each number of training clouds and training size."""

    @functools.cached_property
    def _against_n(self) -> dict[int, Curve]:
        return {m: Curve(self._by("n", "gap", samples=m)) for m in self._by("samples", "n")}

    @functools.cached_property
    def _against_samples(self) -> dict[int, Curve]:
        return {n: Curve(self._by("samples", "sample_gap", n=n)) for n in self._by("n", "n")}

    def _summarise(self) -> dict[str, Any]:
        rows = []
        for (m, n), group in itertools.groupby(self.records, lambda record: (record["samples"], record["n"])):
            runs = list(group)
            means = {key: float(np.mean([record[key] for record in runs])) for key in _MEANS}
            rows.append({"samples": m, "n": n, "runs": len(runs), **means})
        untrained = sum(row["train_loss"] > 0.9 * _CONSTANT_LOSS for row in rows)
        warnings = [f"in {untrained} of {len(rows)} rows the model has hardly learnt"] if untrained else []
        warnings += [warning for curve in self._against_n.values() for warning in curve.warnings()]
        return {
            "rows": rows,
            "gap_slopes": _slopes(self._against_n),
            "sample_gap_slopes": _slopes(self._against_samples),
            "bound_exponent": self.records[0]["bound_exponent"],
            "warnings": list(dict.fromkeys(warnings)),
        }

    def _title(self) -> str:
        return f"Generalisation gap, tested on clouds of {self.settings['test_size']:,} points"

    def _report(self) -> Report:
        rows = [
            [f"{row['samples']:,}", f"{row['n']:,}", *(f"{row[key]:.4f}" for key in _MEANS)]
            for row in self.summary["rows"]
        ]
        exponent = figures.exponent_text(self.summary["bound_exponent"])
        findings = [
            f"Losses are absolute errors; a constant answer has {_CONSTANT_LOSS}.",
            *(f"Slope of the gap against n, m = {m:,}: {c}" for m, c in self._against_n.items() if c.fit),
            *(
                f"Slope of the sample gap against m, n = {n:,}: {curve}"
                for n, curve in self._against_samples.items()
                if curve.fit
            ),
            f"The paper's bound has slope {exponent} against n.",
        ]
        columns = [
            "m",
            "n",
            "training loss",
            "unseen, size n",
            "unseen, large",
            "gap",
            "sample gap",
            "size gap",
        ]
        return Report(self._title(), columns, rows, findings)

    def _draw(self, figure: "Figure") -> None:
        figure.set_size_inches(9.6, 4.4)
        figure.suptitle(self._title(), fontsize="medium")
        left, right = figure.subplots(1, 2)
        for axes, symbol, curves in ((left, "m", self._against_n), (right, "n", self._against_samples)):
            for (value, curve), color in zip(curves.items(), figures.colors(), strict=False):
                figures.draw_curve(axes, curve.samples, curve.fit, f"{symbol} = {value:,}", color)
        if fit := self._against_n[max(self._against_n)].fit:
            figures.draw_guide(left, fit, self.summary["bound_exponent"], "(the bound's slope)")
        left.set(xlabel="training points $n$", ylabel="gap: large unseen clouds against training")
        right.set(xlabel="training clouds $m$", ylabel="sample gap: unseen clouds of size $n$")
        for axes in (left, right):
            axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=2, fontsize="x-small")


def _slopes(curves: dict[int, Curve]) -> dict[str, Any]:
    return {str(key): {"slope": c.slope, "interval": listed(c.slope_interval)} for key, c in curves.items()}


class Clouds(NamedTuple):
    features: Tensor
    points: Tensor
    labels: Tensor

    @classmethod
    def draw(cls, count: int, n: int, generator: torch.Generator) -> "Clouds":
        shares = torch.rand(count, generator=generator, device=generator.device)
        tubes = _THINNEST + (_THICKEST - _THINNEST) * shares
        samples = [Torus(tube).sample(n, generator) for tube in tubes.tolist()]
        points = [sample.points for sample in samples if sample.points is not None]
        return cls(torch.stack([sample.features for sample in samples]), torch.stack(points), 2 * shares - 1)

    def errors(self, model: nn.Transformer, rows: Tensor) -> Tensor:
        return (model(self.features[rows], points=self.points[rows])[:, 0] - self.labels[rows]).abs()

    @torch.no_grad()
    def loss(self, model: nn.Transformer) -> float:
        batches = torch.arange(len(self.labels), device=self.labels.device).split(_BATCH)
        return float(torch.cat([self.errors(model, rows) for rows in batches]).mean())


@dataclass
class Gap(Experiment[GapResult]):
    result = GapResult

    test_size: int
    cap: float
    train_steps: int

    def settings(self) -> dict[str, Any]:
        return {
            "tubes": [_THINNEST, _THICKEST],
            "test_size": self.test_size,
            "test_clouds": [_SMALL_TESTS, _LARGE_TESTS],
            "cap": self.cap,
            "width": WIDTH,
            "train_steps": self.train_steps,
            "batch": _BATCH,
            "learning_rate": _LEARNING_RATE,
        }

    def measure(self, cell: Cell, context: Context) -> dict[str, Any]:
        clouds = Clouds.draw(cell["samples"], cell["n"], context.generator("training", cell))
        model = self._trained(clouds, context.generator("batches", cell))
        train = clouds.loss(model)
        small = Clouds.draw(_SMALL_TESTS, cell["n"], context.generator("small", cell)).loss(model)
        large = Clouds.draw(_LARGE_TESTS, self.test_size, context.generator("large", cell)).loss(model)
        losses = (train, small, large, abs(large - train), abs(small - train), abs(large - small))
        return dict(zip(_MEANS, losses, strict=True)) | {"bound_exponent": Distance().bound_exponent(Torus())}

    @torch.enable_grad()
    def _trained(self, clouds: Clouds, generator: torch.Generator) -> nn.Transformer:
        paper = {"depth": 1, "num_heads": 1, "cap": self.cap, "norm": False, "residual": False}
        model = nn.Transformer(Torus.num_features, WIDTH, 1, encodings=nn.Distance(1), **paper)  # type: ignore[arg-type]
        optimiser = torch.optim.Adam(model.to(generator.device).parameters(), _LEARNING_RATE, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, self.train_steps)
        with repeatable_gradients(generator.device):
            for _ in range(self.train_steps):
                rows = torch.randperm(len(clouds.labels), generator=generator, device=generator.device)
                optimiser.zero_grad()
                clouds.errors(model, rows[:_BATCH]).mean().backward()
                optimiser.step()
                schedule.step()
        return model

    def seconds(self, cells: Sequence[Cell], context: Context) -> float:
        """From a few steps of training at each size, and one large cloud."""
        short, generator = replace(self, train_steps=min(self.train_steps, 4)), context.generator("rehearsal")
        model, total = short._trained(Clouds.draw(1, 2, generator), generator), 0.0
        for n in {cell["n"] for cell in cells}:
            tried = {"n": min(n, 1024), "samples": _BATCH}
            seconds = timed(short._trained, Clouds.draw(_BATCH, tried["n"], generator), generator)[1]
            work = sum(self._training_work(cell) for cell in cells if cell["n"] == n)
            total += seconds * work / short._training_work(tried)
        size = min(self.test_size, 8192)
        seconds = timed(Clouds.draw(1, size, generator).loss, model)[1]
        return total + seconds * sum(map(self._testing_work, cells)) / _pass_work(size)

    def work(self, cell: Cell) -> float:
        return self._training_work(cell) + self._testing_work(cell)

    def _training_work(self, cell: Cell) -> float:
        return self.train_steps * (_STEP_WORK + 3.5 * min(_BATCH, cell["samples"]) * _pass_work(cell["n"]))

    def _testing_work(self, cell: Cell) -> float:
        return (cell["samples"] + _SMALL_TESTS) * _pass_work(cell["n"]) + _LARGE_TESTS * _pass_work(
            self.test_size
        )

    def memory(self, cell: Cell) -> float:
        return 64 * (cell["samples"] + _SMALL_TESTS) * cell["n"] + _TOKEN_BYTES * _BATCH * self.test_size

    def memory_cause(self, cell: Cell) -> Cause:
        if 64 * cell["samples"] * cell["n"] > _TOKEN_BYTES * _BATCH * self.test_size:
            return Cause(
                f"samples = {cell['samples']}, n = {cell['n']}", "use fewer --samples or smaller --sizes"
            )
        return Cause(f"test_size = {self.test_size}", "use a smaller one (--test-size)")


def _pass_work(n: int) -> float:
    return n * (n + _TOKEN_WORK)
