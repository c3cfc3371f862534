"""`rank`: a Rademacher bound, beside an estimate of the same complexity and a measured generalisation gap."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import torch
from torch import Tensor, nn

from sizegen._attention import attention
from sizegen._checks import require_count, require_positive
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
from sizegen.rpe import Distance
from sizegen.theory.rank import rademacher_bounds

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WIDTH, _HIDDEN = 8, 4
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
        return Report("Rademacher complexity of one attention layer", [*_AXES, *_CURVES], rows, findings)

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
    **options: Unpack[RunOptions],
) -> Result:
    """Measures the bound, the estimate and the gap for every rank, sample count and sequence length.

    The result's `summary["rows"]` has their means over runs.

    Args:
        ranks: Limits on the rank of the 8 x 8 query-key matrix, by default 1, 2 and 8.
        sizes: Numbers of training sequences, by default 64, 256, 1,024 and 4,096.
        lengths: Tokens in a sequence, by default 4, 16 and 64.
        runs: Independent draws of the sequences and the signs.
        rpe: "none", or "distance" for the fixed bias -|i - j|.
        cap: The largest spectral norm of the query-key matrix. That of the other weights is 1.
        train_steps: Projected steps of Adam in each fit.
        **options: `seed`, `device`, `out`, `workers`, `scheduler` and `progress`; see `RunOptions`.
    """
    if rpe not in ("none", "distance"):
        raise ValueError(f"sequences take the rpe 'none' or 'distance', not {rpe!r}")
    grid = [
        sorted_counts("ranks", (1, 2, 8) if ranks is None else ranks),
        sorted_counts("sizes", _SIZES if sizes is None else sizes),
        sorted_counts("lengths", _LENGTHS if lengths is None else lengths),
    ]
    if grid[0][-1] > _WIDTH:
        raise ValueError(f"a rank must be at most the width, {_WIDTH}, got {grid[0][-1]}")
    cells = [
        {**dict(zip(_AXES, place, strict=True)), "run": index}
        for index in run_numbers(runs)
        for place in itertools.product(*grid)
    ]
    return run(
        Rank(rpe, require_positive("cap", cap), require_count("train_steps", train_steps)), cells, **options
    )


class LowRankAttention(nn.Module):
    """The model of `rademacher_bounds`. All queries are pooled: with one fixed query, rank has no effect."""

    def __init__(self, rank: int, cap: float, rpe: str, generator: torch.Generator) -> None:
        super().__init__()
        self.rank, self.cap, self.rpe = rank, cap, rpe
        self.direction, self.value, self.readout = (
            nn.Parameter(torch.randn(rows, columns, generator=generator, device=generator.device))
            for rows, columns in ((_WIDTH, _WIDTH), (_HIDDEN, _WIDTH), (1, _HIDDEN))
        )
        self.project()

    def weights(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.cap * self.direction, self.value, self.readout[0]

    def forward(self, tokens: Tensor) -> Tensor:
        query_key, value, readout = self.weights()
        tokens, bias = tokens[:, None], None
        if self.rpe == "distance":
            positions = torch.arange(tokens.shape[-2], dtype=tokens.dtype, device=tokens.device)
            bias = Distance(positions[:, None], tokens.new_tensor([-1.0]))
        pooled = attention(tokens @ query_key, tokens, tokens, scale=1.0, bias=bias, pool="mean")
        return (pooled[:, 0] @ value.T).relu() @ readout

    @torch.no_grad()
    def project(self) -> None:
        for parameter in self.parameters():
            left, singular, right = torch.linalg.svd(parameter.cpu().double(), full_matrices=False)
            if parameter is self.direction:
                singular[self.rank :] = 0
            parameter.copy_(left * singular.clamp(max=1) @ right)

    def fit(self, tokens: Tensor, signs: Tensor, steps: int) -> float:
        """Raises the mean of sign times output within the class, and returns its last value."""
        optimiser = torch.optim.Adam(self.parameters(), 0.2, eps=1e-12, maximize=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
        for _ in range(steps):
            optimiser.zero_grad()
            (signs * self(tokens)).mean().backward()
            optimiser.step()
            schedule.step()
            self.project()
        with torch.no_grad():
            return float((signs * self(tokens)).mean())


@dataclass
class Rank(Experiment[RankResult]):
    result = RankResult

    rpe: str
    cap: float
    train_steps: int

    def settings(self) -> dict[str, Any]:
        sizes = {"width": _WIDTH, "hidden": _HIDDEN, "held_out": _HELD_OUT}
        return {"rpe": self.rpe, "cap": self.cap, "train_steps": self.train_steps, **sizes}

    def measure(self, cell: Cell, context: Context) -> dict[str, Any]:
        samples = cell["samples"]
        # All ranks of a run meet the same sequences, signs and teacher.
        data = context.generator("data", samples, cell["length"], cell["run"])
        tokens = torch.randn(samples + _HELD_OUT, cell["length"], _WIDTH, generator=data, device=data.device)
        tokens = nn.functional.normalize(tokens, dim=-1)
        signs = 2.0 * torch.randint(2, (samples,), generator=data, device=data.device) - 1
        teacher = LowRankAttention(1, self.cap, self.rpe, context.generator("teacher", cell["run"]))
        starts = context.generator("start", cell["run"])
        noise_fitter, student = (LowRankAttention(cell["rank"], self.cap, self.rpe, starts) for _ in range(2))
        with torch.no_grad():
            scores = teacher(tokens)
        labels = torch.where(scores > scores[samples:].mean(), 1.0, -1.0)

        rademacher = noise_fitter.fit(tokens[:samples], signs, self.train_steps)
        train_loss = (1 - student.fit(tokens[:samples], labels[:samples], self.train_steps)) / 2
        with torch.no_grad():
            test_loss = (1 - float((labels[samples:] * student(tokens[samples:])).mean())) / 2
        extreme = np.diag(self.cap * (np.arange(_WIDTH) < cell["rank"]))
        bound = rademacher_bounds(extreme, np.eye(_HIDDEN, _WIDTH), np.eye(_HIDDEN)[0], samples)["spectral"]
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

    def seconds(self, cells: Sequence[Cell], context: Context) -> float:
        """From a fit of a few steps on the largest cell."""
        short, largest = replace(self, train_steps=min(self.train_steps, 4)), max(cells, key=self.work)
        done, seconds = timed(short.rehearse, largest, context)
        return seconds * sum(map(self.work, cells)) / done

    def memory(self, cell: Cell) -> float:
        return (cell["samples"] + _HELD_OUT) * cell["length"] * _WIDTH * 4 * 8

    def memory_cause(self, cell: Cell) -> Cause:
        if cell["length"] / _LENGTHS[-1] > cell["samples"] / _SIZES[-1]:
            return Cause(f"length = {cell['length']}", "use smaller lengths (--lengths)")
        return Cause(f"samples = {cell['samples']}", "use smaller sizes (--sizes)")

    def work(self, cell: Cell) -> float:
        sequences = 6 * self.train_steps * cell["samples"] + 2 * _HELD_OUT
        return sequences * (32**2 + cell["length"] ** 2)  # a short sequence still fills a tile
