"""`vary`: the worst-case error as one thing that the theorem depends on changes."""

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from sizegen import domains
from sizegen._checks import require_count
from sizegen.domains import Cube
from sizegen.experiments._model import rpe_choices
from sizegen.experiments._model.ascent import Ascent
from sizegen.experiments._model.reference import Reference
from sizegen.experiments._results import figures
from sizegen.experiments._results.convergence import COARSE_REFERENCE
from sizegen.experiments._results.curves import Curve, listed
from sizegen.experiments._results.result import Report, Result
from sizegen.experiments._runner import Cause, Cell, Context, Experiment, RunOptions, run, size_cells
from sizegen.experiments._worst_case import ASCENT_STEPS, RESTARTS, RULE_SIZE, WorstCase, ascent_warnings

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DEFAULT_SIZES = (32, 128, 512)
_LARGEST_MATCHING = 4096  # it needs all n^2 distances


class _Factor(NamedTuple):
    symbol: str
    values: tuple[float, ...]
    cube: Callable[[Any], Cube] | None  # None where the model changes, and the domain does not


_FACTORS = {
    "depth": _Factor("K", (1, 2, 3, 4), None),
    "dimension": _Factor("D", (1, 2, 4, 8), Cube),
    "measure": _Factor("thinning", (0, 2, 8), lambda value: Cube(thinning=value)),
    "sampler": _Factor("correlation", (0.0, 0.5, 0.9), lambda value: Cube(correlation=value)),
}


def vary(
    factor: str,
    source: domains.Domain | str | os.PathLike[str] | None = None,
    *,
    values: Iterable[float] | None = None,
    sizes: Iterable[int] | None = None,
    runs: int = 12,
    rpe: str | None = None,
    steps: int | None = None,
    cap: float = 1.0,
    restarts: int = RESTARTS,
    ascent_steps: int = ASCENT_STEPS,
    **options: Unpack[RunOptions],
) -> Result:
    """Runs `worst_case` at each of a factor's values, on samples that share their random numbers.

    Args:
        factor: "depth" is the number of layers, on `source`. The others are on a `domains.Cube`: "dimension"
            is its dimension, "measure" its thinning, and "sampler" the correlation of its Markov chain.
        source: For depth alone; a torus by default.
        values: By default 1, 2, 3, 4 for depth; 1, 2, 4, 8 for dimension; 0, 2, 8 for measure; and 0, 0.5,
            0.9 for sampler.
        sizes: Numbers of tokens, by default 32, 128 and 512.

    The other arguments are those of `worst_case`. The result's `summary["rows"]` has a curve for each value.
    """
    if factor not in _FACTORS:
        raise ValueError(f"factor must be one of {', '.join(_FACTORS)}, got {factor!r}")
    _, defaults, cube = _FACTORS[factor]
    if cube and source is not None:
        raise ValueError(f"only depth takes a source; {factor} is varied on a cube")
    given = defaults if values is None else values
    distinct = sorted(
        {float(v) if factor == "sampler" else require_count(factor, v, minimum=0) for v in given}
    )
    if not distinct:
        raise ValueError("values is empty")
    ascent, cases = Ascent(cap, restarts, ascent_steps), {}
    domain = Cube() if cube else domains.load("torus" if source is None else source)
    encoding = rpe_choices.choose(domain, rpe, steps)
    for value in distinct:
        own = cube(value) if cube else domain
        reference = Reference.choose(own, encoding, rule_size=RULE_SIZE)
        cases[value] = WorstCase(reference, encoding, "auto", ascent, depth=1 if cube else int(value))
    cells = size_cells(_DEFAULT_SIZES if sizes is None else sizes, runs)
    return run(
        Vary(factor, cases), [{"value": value, **cell} for cell in cells for value in distinct], **options
    )


def log10_depth_factor(depth: int, cap: float) -> float:
    """Of the bound's 16^(K+1) K L_pool L_v^(K(K+1)/2) L_logit^K, with L_v = cap and the other two cap^2."""
    caps = 2 + depth * (depth + 1) / 2 + 2 * depth
    return (depth + 1) * math.log10(16) + math.log10(depth) + caps * math.log10(cap)


def wasserstein(points: np.ndarray, others: np.ndarray) -> float:
    """The Wasserstein-1 distance between two equally large sets: the mean length of their best matching."""
    lengths = cdist(points, others)
    return float(lengths[linear_sum_assignment(lengths)].mean())


class VaryResult(Result, name="vary"):
    """`summary["rows"]` has one curve for each of the factor's values."""

    def _curves(self, quantity: str) -> dict[float, Curve]:
        found = {}
        for value in self._by("value", "n"):
            measured = self._by("n", quantity, value=value)
            found[value] = Curve({n: values for n, values in measured.items() if None not in values})
        return found

    def _summarise(self) -> dict[str, Any]:
        curves, matchings, rows = self._curves("error"), self._curves("wasserstein"), []
        first_value, first = next(iter(curves.items()))
        warnings = [warning for curve in curves.values() for warning in curve.warnings()]
        for value, curve in curves.items():
            reference_error = float(np.mean(self._by("n", "reference_error", value=value)[curve.sizes[-1]]))
            if reference_error > COARSE_REFERENCE * min(curve.means):
                warnings.append(
                    f"the reference is too coarse at {self._label(value)}, and may flatten its slope"
                )
            row = {
                "value": value,
                **curve.summary(),
                "bound_exponent": self._by("value", "bound_exponent")[value][0],
                "reference_error": reference_error,
                "ratio": _ratio(curve, first),
            }
            if self.settings["factor"] == "depth":
                own, base = (log10_depth_factor(int(k), self.settings["cap"]) for k in (value, first_value))
                row["log10_bound_ratio"] = own - base
            else:
                row["wasserstein_slope"] = matchings[value].slope
                row["wasserstein_slope_interval"] = listed(matchings[value].slope_interval)
            rows.append(row)
        return {
            "backend": self._backends,
            "rows": rows,
            "warnings": list(dict.fromkeys(warnings)) + ascent_warnings(self.records),
        }

    def _label(self, value: float) -> str:
        return f"{_FACTORS[self.settings['factor']].symbol} = {value:g}"

    def _title(self) -> str:
        settings = self.settings
        return f"{settings['domain']['name']}: worst case by {settings['factor']}, at cap {settings['cap']:g}"

    def _report(self) -> Report:
        by_depth = self.settings["factor"] == "depth"
        curves, matchings, table = self._curves("error"), self._curves("wasserstein"), []
        for row in self.summary["rows"]:
            value, exponent, ratio = row["value"], row["bound_exponent"], row["ratio"]
            bound = "-" if exponent is None else figures.exponent_text(exponent)
            last = _power_of_ten(row["log10_bound_ratio"]) if by_depth else str(matchings[value])
            table.append(
                [f"{value:g}", str(curves[value]), bound, "-" if ratio is None else f"{ratio:.2f}", last]
            )
        symbol = _FACTORS[self.settings["factor"]].symbol
        columns = [symbol, "slope", "bound", "ratio", "bound's ratio" if by_depth else "W1 slope"]
        findings = ["Ratio: the worst error over that of the first row, as a geometric mean over sizes."]
        if not by_depth:
            findings.append(
                "W1: the Wasserstein-1 distance, or worst case over all 1-Lipschitz values, to a second sample."
            )
        return Report(self._title(), columns, table, findings)

    def _draw(self, figure: "Figure") -> None:
        figure.set_size_inches(9.6, 4.0)
        figure.suptitle(figures.plain(self._title()), fontsize="medium")
        left, right = figure.subplots(1, 2)
        panels = [(left, "error", "worst distance from the reference")]
        rows = self.summary["rows"]
        if self.settings["factor"] == "depth":
            depths = [row["value"] for row in rows]
            measured = [math.log10(row["ratio"]) if row["ratio"] else math.nan for row in rows]
            right.plot(
                depths, [row["log10_bound_ratio"] for row in rows], "s--", color="0.35", label="the bound"
            )
            right.plot(depths, measured, "o-", label="measured")
            right.set(
                xlabel="layers $K$", xticks=depths, ylabel=f"$\\log_{{10}}$ of the ratio to $K = {depths[0]}$"
            )
            right.legend()
        else:
            panels.append((right, "wasserstein", "Wasserstein-1 distance to a second sample"))
        for axes, quantity, label in panels:
            curves = {value: curve for value, curve in self._curves(quantity).items() if curve.sizes}
            for (value, curve), color in zip(curves.items(), figures.colors(), strict=False):
                figures.draw_curve(axes, curve.samples, curve.fit, self._label(value), color)
            axes.set(xlabel="tokens $n$", ylabel=label)
            if curves:
                axes.legend(loc="lower left")


def _ratio(curve: Curve, base: Curve) -> float | None:
    base_means = dict(zip(base.sizes, base.means, strict=True))
    ratios = [
        mean / base_means[n] for n, mean in zip(curve.sizes, curve.means, strict=True) if base_means.get(n)
    ]
    return math.prod(ratios) ** (1 / len(ratios)) if ratios else None


def _power_of_ten(exponent: float) -> str:
    return f"{10**exponent:,.0f}" if 0 <= exponent < 7 else f"10^{exponent:.1f}"


@dataclass
class Vary(Experiment[VaryResult]):
    result = VaryResult

    factor: str
    cases: dict[float, WorstCase]

    def settings(self) -> dict[str, Any]:
        shared = next(iter(self.cases.values())).settings()
        del shared["depth"]
        cube = {} if self.factor == "depth" else {"domain": {"name": "cube"}}
        return shared | {"factor": self.factor} | cube

    def measure(self, cell: Cell, context: Context) -> dict[str, Any]:
        matched = self.factor != "depth" and cell["n"] <= _LARGEST_MATCHING
        measured = self.cases[cell["value"]].measure(cell, context)
        return measured | {"wasserstein": self._wasserstein(cell, context) if matched else None}

    def _wasserstein(self, cell: Cell, context: Context) -> float:
        """From the cell's sample to an independent one of the same measure."""
        case = self.cases[cell["value"]]
        measure = Cube() if self.factor == "sampler" else case.domain
        generator = context.generator("second sample", cell["n"], cell["run"])
        first, second = case.sample(cell, context).points, measure.sample(cell["n"], generator).points
        assert first is not None and second is not None
        return wasserstein(first.cpu().numpy(), second.cpu().numpy())

    def check(self, device: torch.device) -> None:
        next(iter(self.cases.values())).check(device)

    def rehearse(self, cell: Cell, context: Context) -> float:
        return self.cases[cell["value"]].rehearse(cell, context)

    def memory(self, cell: Cell) -> float:
        return self.cases[cell["value"]].memory(cell)

    def memory_cause(self, cell: Cell) -> Cause:
        return self.cases[cell["value"]].memory_cause(cell)

    def work(self, cell: Cell) -> float:
        return self.cases[cell["value"]].work(cell)
