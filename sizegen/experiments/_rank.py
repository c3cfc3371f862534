"""`rank`: a Rademacher bound, beside an estimate of the same complexity and a measured generalisation gap."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import torch
from torch import nn

from sizegen._checks import require_count, require_positive
from sizegen.experiments._model.low_rank import HIDDEN, NORMS, LowRankAttention, extreme_weights
from sizegen.experiments._results.fits import fit_power_law
from sizegen.experiments._results.result import Report, Result
from sizegen.experiments._runner import (
    Cause,
    Cell,
    Context,
    Experiment,
    RunOptions,
    run,
    run_numbers,
    sorted_counts,
)
from sizegen.experiments._runner.experiment import timed
from sizegen.theory.rank import rademacher_bounds

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WIDEST = 1024
_HELD_OUT = 16384
_SIZES, _LENGTHS = (64, 256, 1024, 4096), (4, 16, 64)
_AXES = {"rank": "query-key rank", "samples": "training sequences", "length": "sequence length"}
_CURVES = {"bound": "bound", "rademacher": "Rademacher estimate", "gap": "generalisation gap"}


class RankResult(Result, name="rank"):
    """`summary["rows"]` has the means for each rank, sample count and sequence length."""

    def _summarise(self) -> dict[str, Any]:
        rows = []
        for place, group in itertools.groupby(self.records, lambda record: [record[axis] for axis in _AXES]):
            runs = list(group)
            row: dict[str, Any] = dict(zip(_AXES, place, strict=True))
            row |= {key: float(np.mean([record[key] for record in runs])) for key in _CURVES}
            trained = [record["trained_bounds"] for record in runs]
            row["trained_bounds"] = {norm: float(np.mean([b[norm] for b in trained])) for norm in trained[0]}
            rows.append(row | {"vacuous": runs[0]["vacuous"], "runs": len(runs)})
        vacuous = sum(row["vacuous"] for row in rows)
        warning = f"the bound is vacuous in {vacuous} of {len(rows)} rows: no output exceeds 1 anyway"
        return {"rows": rows, "sources": self.records[0]["sources"], "warnings": [warning] if vacuous else []}

    def _report(self) -> Report:
        rows = [
            [f"{row[axis]:,}" for axis in _AXES]
            + [f"{row['bound']:.3f}" + " (vacuous)" * row["vacuous"], f"{row['rademacher']:.4f}"]
            + [f"{row['gap']:.4f}"]
            for row in self.summary["rows"]
        ]
        last = self.summary["rows"][-1]
        findings = ["Bounds from the trained models' own ranks and norms, in the last row:"]
        findings += [
            f"  {norm}: {bound:.3f} ({self.summary['sources'][norm]})"
            for norm, bound in last["trained_bounds"].items()
        ]
        if fit := fit_power_law(self._by("samples", "rademacher", rank=last["rank"], length=last["length"])):
            findings.append(f"Slope of the estimate against samples, at that rank and length: {fit}")
        settings = self.settings
        limits = f"width {settings['width']}, {settings.get('norm', 'spectral')} norm {settings['cap']:g}"
        title = f"Rademacher complexity of one attention layer, {limits}"
        return Report(title, [*_AXES, *_CURVES], rows, findings)

    def _draw(self, figure: "Figure") -> None:
        figure.set_size_inches(10, 3.8)
        levels = {axis: list(self._by(axis, axis)) for axis in _AXES}
        centre = {axis: values[len(values) // 2] for axis, values in levels.items()}
        for axes, (axis, label) in zip(figure.subplots(1, 3, sharey=True), _AXES.items(), strict=True):
            fixed = {other: value for other, value in centre.items() if other != axis}
            for index, (key, name) in enumerate(_CURVES.items()):
                runs = self._by(axis, key, **fixed)
                axes.plot(list(runs), list(map(np.mean, runs.values())), "o-", color=f"C{index}", label=name)
                for place, values in runs.items():
                    axes.plot([place] * len(values), values, ".", color=f"C{index}", alpha=0.3)
            axes.axhline(1, color="0.35", linestyle="--", linewidth=1, label="vacuous above this")
            axes.set_yscale("symlog", linthresh=1e-3, linscale=0.4)  # a gap can be negative
            axes.set(xscale="log", xlabel=label, title=", ".join(f"{k} = {v:,}" for k, v in fixed.items()))
            axes.set_xticks(levels[axis], [f"{value:,}" for value in levels[axis]])
            axes.minorticks_off()
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)


def rank(
    *,
    ranks: Iterable[int] | None = None,
    sizes: Iterable[int] | None = None,
    lengths: Iterable[int] | None = None,
    runs: int = 3,
    rpe: str = "none",
    cap: float = 8.0,
    train_steps: int = 60,
    norm: str = "spectral",
    width: int = 8,
    **options: Unpack[RunOptions],
) -> Result:
    """Measures the bound, the estimate and the gap for every rank, sample count and sequence length.

    The result's `summary["rows"]` has their means over runs.

    Args:
        ranks: Limits on the rank of the query-key matrix, by default 1, 2 and `width`.
        sizes: Numbers of training sequences, by default 64, 256, 1,024 and 4,096.
        lengths: Tokens in a sequence, by default 4, 16 and 64.
        runs: Independent draws of the sequences and the signs.
        rpe: "none", or "distance" for the fixed bias -|i - j|.
        cap: The largest `norm` of the query-key matrix. The other weights have spectral norms of at most 1.
        train_steps: Projected steps of Adam in each fit.
        norm: "spectral", "frobenius", "2,1" or "1,1". It limits the class, and picks the bound.
        width: Of a token.
        **options: `seed`, `device`, `out`, `workers`, `scheduler` and `progress`; see `RunOptions`.
    """
    if rpe not in ("none", "distance"):
        raise ValueError(f"sequences take the rpe 'none' or 'distance', not {rpe!r}")
    if norm not in NORMS:
        raise ValueError(f"norm must be one of {', '.join(map(repr, NORMS))}, got {norm!r}")
    width = require_count("width", width, maximum=_WIDEST)
    grid = [
        sorted_counts("ranks", (1, min(2, width), width) if ranks is None else ranks),
        sorted_counts("sizes", _SIZES if sizes is None else sizes),
        sorted_counts("lengths", _LENGTHS if lengths is None else lengths),
    ]
    if grid[0][-1] > width:
        raise ValueError(f"a rank must be at most the width, {width}, got {grid[0][-1]}")
    cells = [
        {**dict(zip(_AXES, place, strict=True)), "run": index}
        for index in run_numbers(runs)
        for place in itertools.product(*grid)
    ]
    cap, train_steps = require_positive("cap", cap), require_count("train_steps", train_steps)
    return run(Rank(rpe, cap, train_steps, norm, width), cells, **options)


@dataclass
class Rank(Experiment[RankResult]):
    result = RankResult

    rpe: str
    cap: float
    train_steps: int
    norm: str
    width: int

    def settings(self) -> dict[str, Any]:
        sizes = {"width": self.width, "hidden": HIDDEN, "held_out": _HELD_OUT}
        norm = {} if self.norm == "spectral" else {"norm": self.norm}
        return {"rpe": self.rpe, "cap": self.cap, "train_steps": self.train_steps, **sizes, **norm}

    def measure(self, cell: Cell, context: Context) -> dict[str, Any]:
        samples = cell["samples"]
        # All ranks of a run meet the same sequences, signs and teacher.
        data = context.generator("data", samples, cell["length"], cell["run"])
        tokens = torch.randn(
            samples + _HELD_OUT, cell["length"], self.width, generator=data, device=data.device
        )
        tokens = nn.functional.normalize(tokens, dim=-1)
        signs = 2.0 * torch.randint(2, (samples,), generator=data, device=data.device) - 1
        teacher = self._model(1, context.generator("teacher", cell["run"]))
        starts = context.generator("start", cell["run"])
        noise_fitter, student = (self._model(cell["rank"], starts) for _ in range(2))
        with torch.no_grad():
            scores = teacher(tokens)
        labels = torch.where(scores > scores[samples:].mean(), 1.0, -1.0)

        rademacher = noise_fitter.fit(tokens[:samples], signs, self.train_steps)
        train_loss = (1 - student.fit(tokens[:samples], labels[:samples], self.train_steps)) / 2
        with torch.no_grad():
            test_loss = (1 - float((labels[samples:] * student(tokens[samples:])).mean())) / 2
        extreme = extreme_weights(cell["rank"], self.cap, self.width, self.norm)
        bound = rademacher_bounds(*extreme, samples)[self.norm]
        trained = rademacher_bounds(*student.weights(), samples)
        return {
            "bound": bound.value,
            "vacuous": bound.vacuous,
            "rademacher": abs(rademacher),  # the class is closed under negation
            "train_loss": train_loss,
            "gap": test_loss - train_loss,
            "trained_bounds": {norm: found.value for norm, found in trained.items()},
            "sources": {norm: found.source for norm, found in trained.items()},
        }

    def _model(self, rank: int, generator: torch.Generator) -> LowRankAttention:
        return LowRankAttention(rank, self.cap, self.rpe, generator, self.width, self.norm)

    def seconds(self, cells: Sequence[Cell], context: Context) -> float:
        """From a fit of a few steps on the largest cell."""
        short, largest = replace(self, train_steps=min(self.train_steps, 4)), max(cells, key=self.work)
        short.rehearse(
            {**largest, "samples": 1, "length": 1}, context
        )  # the first optimiser loads much of torch
        done, seconds = timed(short.rehearse, largest, context)
        return seconds * sum(map(self.work, cells)) / done

    def memory(self, cell: Cell) -> float:
        return (cell["samples"] + _HELD_OUT) * cell["length"] * self.width * 4 * 8

    def memory_cause(self, cell: Cell) -> Cause:
        if cell["length"] / _LENGTHS[-1] > cell["samples"] / _SIZES[-1]:
            return Cause(f"length = {cell['length']}", "use smaller lengths (--lengths)")
        return Cause(f"samples = {cell['samples']}", "use smaller sizes (--sizes)")

    def work(self, cell: Cell) -> float:
        sequences = 6 * self.train_steps * cell["samples"] + 2 * _HELD_OUT
        pairs = 32**2 + cell["length"] ** 2  # a short sequence still fills a tile
        return sequences * pairs * max(1, self.width / 16)
