"""What the records of `stability` say: for each sparsity and walk length, three slopes and a verdict."""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sizegen.experiments._model.rpe_choices import FARTHEST_HOP, is_short_walk
from sizegen.experiments._results import figures
from sizegen.experiments._results.curves import SLOWEST_FALL, Curve, listed
from sizegen.experiments._results.fits import Interval
from sizegen.experiments._results.result import Report, Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROUNDING = 1e-6  # as a share of the encoding's values
# What each graph encoding is, off the diagonal, on a sample with no edges.
_WITHOUT_EDGES = {"walk": 0, "spectral": 0, "resistance": 0, "shortest-path": FARTHEST_HOP + 1}


class _Case(NamedTuple):
    alpha: float | None
    steps: int | None
    predicted_rho: float | None
    whole_numbers: bool
    edgeless: list[int]  # the sizes at which no sample had an edge
    rms: Curve
    sup: Curve
    diagonal: Curve
    spread: Curve

    @property
    def name(self) -> str:
        parts = {"alpha": self.alpha, "k": self.steps}
        return ", ".join(f"{name} = {value:g}" for name, value in parts.items() if value is not None)

    @property
    def flattens(self) -> bool:
        vanishes = not any(self.spread.means) or (self.spread.falls and self.spread.tail().falls)
        return bool(self.rms.falls and vanishes)

    @property
    def verdict(self) -> str:
        """The paper's definition bounds every entry, so all three errors must fall or be zero."""
        falls = [curve.falls if any(curve.means) else True for curve in (self.rms, self.sup, self.diagonal)]
        if self.edgeless == self.rms.sizes:
            return "inconclusive"
        if not any(self.sup.means + self.diagonal.means):
            return "exact"
        if self.whole_numbers and self.sup.means[-1]:
            falls[1] = False  # however it has shrunk, it cannot go on below 1
        if falls[0] is False:
            return "unstable"
        if all(falls):
            return "stable"
        if falls[0] and falls[1] is False:
            return "RMS only"
        return "off-diagonal only" if falls == [True, True, False] else "inconclusive"


class StabilityResult(Result, name="stability"):
    """What `stability` returns. `summary["rows"]` has an entry for each pair of alpha and walk length."""

    @property
    def slope(self) -> float | None:
        """Of the off-diagonal RMS error, which is minus rho. None if there are several pairs."""
        return self._cases[0].rms.slope if len(self._cases) == 1 else None

    @property
    def slope_interval(self) -> Interval | None:
        """The slope's 95% interval. None also when some size has one run."""
        return self._cases[0].rms.slope_interval if len(self._cases) == 1 else None

    @functools.cached_property
    def _cases(self) -> list[_Case]:
        predictions = {(r["alpha"], r["steps"]): r["predicted_rho"] for r in self.records}
        cases = []
        for alpha, steps in sorted(predictions, key=lambda case: (-(case[0] or 0), case[1] or 0)):
            names = ("error", "sup_error", "diagonal_error", "spread")
            curves = (self._curve(name, alpha=alpha, steps=steps) for name in names)
            rpe, magnitudes = self.settings["rpe"], self._by("n", "magnitude", alpha=alpha, steps=steps)
            edgeless = [n for n, values in magnitudes.items() if set(values) == {_WITHOUT_EDGES.get(rpe)}]
            rho = None if is_short_walk(steps) else predictions[alpha, steps]
            cases.append(_Case(alpha, steps, rho, rpe == "shortest-path", edgeless, *curves))
        return cases

    def _curve(self, name: str, **case: Any) -> Curve:
        """Errors that are rounding at every size count as zero: their slope would mean nothing."""
        samples, magnitudes = self._by("n", name, **case), self._by("n", "magnitude", **case)
        rounding = all(np.mean(samples[n]) <= _ROUNDING * np.mean(magnitudes[n]) for n in samples)
        return Curve({n: [0.0] * len(values) for n, values in samples.items()} if rounding else samples)

    def _summarise(self) -> dict[str, Any]:
        rows, warnings = [], []
        for case in self._cases:
            row = {"alpha": case.alpha, "steps": case.steps, **case.rms.summary()}
            for name, curve in (("sup", case.sup), ("diagonal", case.diagonal)):
                row[f"mean_{name}_error"] = curve.means
                row[f"{name}_slope"] = curve.slope
                row[f"{name}_slope_interval"] = listed(curve.slope_interval)
            rho = None if case.rms.slope is None else -case.rms.slope
            rows.append(row | {"rho": rho, "predicted_rho": case.predicted_rho, "verdict": case.verdict})
            warnings += [] if case.verdict == "exact" else case.rms.warnings()
            if case.edgeless:
                warnings.append(
                    f"samples of {case.edgeless[-1]:,} nodes have too few edges to show the encoding; use larger sizes"
                )
            if case.flattens:
                where = f"at {case.name}, " if case.name else ""
                warnings.append(f"{where}the encoding tends to a constant, which has no effect on attention")
        return {
            "slope": self.slope,
            "slope_interval": listed(self.slope_interval),
            "reference": self.settings["reference"],
            "rows": rows,
            "warnings": list(dict.fromkeys(warnings)),
        }

    def _title(self) -> str:
        settings = self.settings
        return (
            f"{settings['domain']['name']}: stability of the encoding {settings.get('name', settings['rpe'])}"
        )

    def _report(self) -> Report:
        rows = [
            [
                *("-" if value is None else f"{value:g}" for value in (case.alpha, case.steps)),
                str(case.rms),
                *(
                    "-" if curve.slope is None else f"{curve.slope:.2f}"
                    for curve in (case.sup, case.diagonal)
                ),
                "-" if case.predicted_rho is None else f"{-case.predicted_rho:.2f}",
                case.verdict,
            ]
            for case in self._cases
        ]
        target = "the limit" if self.settings["reference"] == "limit" else "a sample twice the size"
        findings = [
            f"Slopes are of the distance from {target}; rho is minus the slope.",
            f"RMS and sup leave out the diagonal. An error counts as falling if its slope is below {SLOWEST_FALL}.",
        ]
        return Report(
            self._title(), ["alpha", "k", "RMS slope", "sup", "diag.", "paper", "verdict"], rows, findings
        )

    def _draw(self, figure: "Figure") -> None:
        lengths = len({case.steps for case in self._cases})
        columns = lengths if lengths > 1 else min(len(self._cases), 3)
        rows = -(-len(self._cases) // columns)
        if len(self._cases) > 1:
            figure.set_size_inches(3.6 * columns, 0.6 + 3.0 * rows)
        for index, case in enumerate(self._cases, 1):
            axes = figure.add_subplot(rows, columns, index)
            curves = {"sup": case.sup, "diagonal": case.diagonal, "RMS": case.rms}
            for (name, curve), color in zip(curves.items(), ("C1", "C2", "C0"), strict=True):
                if any(curve.means) or case.verdict == "exact":
                    figures.draw_curve(axes, curve.samples, curve.fit, name, color)
            if case.rms.fit and case.predicted_rho is not None:
                figures.draw_guide(axes, case.rms.fit, -case.predicted_rho, "(the paper's rho)")
            axes.set(
                title=": ".join(filter(None, [case.name, case.verdict])), xlabel="tokens $n$", ylabel="error"
            )
            if axes.get_yscale() == "log":  # room for the legend
                low, high = axes.get_ylim()
                axes.set_ylim(low * (low / high) ** (0.45 if len(self._cases) > 1 else 0.15), high)
            axes.legend(loc="lower left", fontsize="x-small" if len(self._cases) > 1 else "small")
        figure.suptitle(figures.plain(self._title()), fontsize="medium")
