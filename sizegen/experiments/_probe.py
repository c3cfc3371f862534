"""`probe`: the error of an output that only attention can give, as graphs get sparser.

Two equal blocks are joined four times as often inside as between. With no queries and the bias n P^k, the
output is the share of attention that a node gives to its own block. Uniform attention gives about 1/2.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import torch
from scipy.special import expit

from sizegen._attention import attention
from sizegen.domains import BlockModel
from sizegen.experiments._model.rpe_choices import Walk
from sizegen.experiments._results import figures
from sizegen.experiments._results.curves import Curve
from sizegen.experiments._results.result import Report, Result
from sizegen.experiments._runner import Cell, Context, Experiment, RunOptions, run, size_cells, sorted_alphas

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_INSIDE, _BETWEEN = 0.8, 0.2
_ALPHAS, _SIZES = (1.0, 0.75, 0.6, 0.5, 0.4), (256, 512, 1024, 2048)


def probe(
    *,
    alpha: float | Iterable[float] | None = None,
    steps: int | None = None,
    sizes: Iterable[int] | None = None,
    runs: int = 12,
    **options: Unpack[RunOptions],
) -> Result:
    """Measures how far the share of attention on a node's own block is from its limit, at each sparsity.

    The result's `summary["rows"]` has a curve for each alpha.

    Args:
        alpha: Mean degrees grow as n^alpha. By default 1, 0.75, 0.6, 0.5 and 0.4.
        steps: The length of the walk, 3 by default.
        sizes: Numbers of nodes. By default they double from 256 to 2,048.
        runs: Independent graphs of each size.
        **options: `seed`, `device`, `out`, `workers`, `scheduler` and `progress`; see `RunOptions`.
    """
    alphas = sorted_alphas(_ALPHAS if alpha is None else alpha)
    cells = size_cells(_SIZES if sizes is None else sizes, runs)
    return run(Probe(Walk(steps)), [{"alpha": a, **cell} for cell in cells for a in alphas], **options)


class ProbeResult(Result, name="probe"):
    """`summary["rows"]` has a curve for each alpha, densest first."""

    @functools.cached_property
    def _curves(self) -> dict[float, Curve]:
        return {a: Curve(self._by("n", "error", alpha=a)) for a in reversed(self._by("alpha", "n"))}

    def _summarise(self) -> dict[str, Any]:
        rows = [
            {"alpha": alpha, **curve.summary(), "falls": curve.falls}
            | {"predicted_rho": self._by("alpha", "predicted_rho")[alpha][0]}
            | {f"mean_{key}": self._size_means(key, alpha=alpha) for key in ("output", "control_output")}
            for alpha, curve in self._curves.items()
        ]
        warnings = dict.fromkeys(warning for curve in self._curves.values() for warning in curve.warnings())
        return {"limit": self.records[0]["limit"], "rows": rows, "warnings": list(warnings)}

    def _title(self) -> str:
        return f"Share of attention on a node's own block, {self.settings['steps']}-step walk"

    def _report(self) -> Report:
        rows = [
            [
                f"{row['alpha']:g}",
                f"{row['mean_output'][-1]:.4f}",
                f"{row['mean_control_output'][-1]:.4f}",
                str(self._curves[row["alpha"]]),
                "-" if row["predicted_rho"] is None else f"{-row['predicted_rho']:.2f}",
                {True: "yes", False: "no", None: "unclear"}[row["falls"]],
            ]
            for row in self.summary["rows"]
        ]
        findings = [
            f"The limit is {self.summary['limit']:.4f}. Outputs are means at the largest size.",
            "The paper guarantees that the error falls for alpha above 1/2, at the slope shown or faster.",
        ]
        columns = ["alpha", "output", "uniform attention", "slope of the error", "paper", "falls"]
        return Report(self._title(), columns, rows, findings)

    def _draw(self, figure: "Figure") -> None:
        figure.set_size_inches(9.6, 4.0)
        figure.suptitle(self._title(), fontsize="medium")
        outputs, errors = figure.subplots(1, 2)
        for row, color in zip(self.summary["rows"], figures.colors(), strict=False):
            curve, label = self._curves[row["alpha"]], f"alpha = {row['alpha']:g}"
            outputs.semilogx(row["sizes"], row["mean_output"], "o-", color=color, markersize=4.5)
            figures.draw_curve(errors, curve.samples, curve.fit, label, color)
        control = self._by("n", "control_output")
        outputs.axhline(self.summary["limit"], color="0.35", linestyle="--", linewidth=1, label="the limit")
        outputs.plot(list(control), list(map(np.mean, control.values())), ":k", label="uniform attention")
        figures.mark_sizes(outputs, list(control))
        outputs.set(xlabel="nodes $n$", ylabel="output")
        errors.set(xlabel="nodes $n$", ylabel="distance from the limit")
        figure.legend(loc="outside lower center", ncols=3)


@dataclass
class Probe(Experiment[ProbeResult]):
    result = ProbeResult

    walk: Walk

    def settings(self) -> dict[str, Any]:
        return {"inside": _INSIDE, "between": _BETWEEN, "steps": self.walk.steps}

    @torch.no_grad()
    def measure(self, cell: Cell, context: Context) -> dict[str, Any]:
        domain = _blocks(cell)
        tokens = domain.sample(cell["n"], context.generator("tokens", cell["n"], cell["run"]))
        blocks = tokens.features[None]
        attended = attention(0 * blocks, blocks, blocks, bias=self.walk.bias(tokens, blocks.new_ones(1, 1)))
        output = float((blocks * attended).double().sum(-1).mean())
        # The bias tends to 1 + c^k inside a block, and to 1 - c^k between, for the contrast c.
        limit = float(expit(2 * ((_INSIDE - _BETWEEN) / (_INSIDE + _BETWEEN)) ** self.walk.steps))
        return {
            "output": output,
            "control_output": float(tokens.features.double().mean(0).square().sum()),
            "limit": limit,
            "error": abs(output - limit),
            "predicted_rho": self.walk.stability(domain),
        }

    def memory(self, cell: Cell) -> float:
        return self.walk.memory(_blocks(cell), cell["n"])

    def work(self, cell: Cell) -> float:
        return self.walk.work(_blocks(cell), cell["n"])


def _blocks(cell: Cell) -> BlockModel:
    return BlockModel([[_INSIDE, _BETWEEN], [_BETWEEN, _INSIDE]], alpha=cell["alpha"])
