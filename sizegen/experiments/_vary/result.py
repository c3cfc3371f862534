"""What the records of `vary` say: a curve for each of the factor's values, and its ratio to the first."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from sizegen.experiments._model.rpe_choices import is_short_walk
from sizegen.experiments._results import figures
from sizegen.experiments._results.convergence import COARSE_REFERENCE
from sizegen.experiments._results.curves import Curve, listed
from sizegen.experiments._results.result import Report, Result
from sizegen.experiments._worst_case import ascent_warnings

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SYMBOLS = {"depth": "K", "dimension": "D", "measure": "thinning", "sampler": "correlation", "sharpness": "L"}


def log10_depth_factor(depth: int, cap: float, residual: bool = False) -> float:
    """Of the bound's 16^(K+1) K L_pool L_v^(K(K+1)/2) L_logit^K, with L_v = cap and the other two cap^2.

    A residual path adds 1 to L_v.
    """
    values = depth * (depth + 1) / 2 * math.log10(cap + residual)
    return (depth + 1) * math.log10(16) + math.log10(depth) + (2 + 2 * depth) * math.log10(cap) + values


class VaryResult(Result, name="vary"):
    """`summary["rows"]` has one curve for each of the factor's values."""

    @property
    def _factor(self) -> str:
        return self.settings["factor"]

    def _curves(self, quantity: str) -> dict[float, Curve]:
        found = {}
        for value in self._by("value", "n"):
            measured = self._by("n", quantity, value=value)
            found[value] = Curve({n: values for n, values in measured.items() if None not in values})
        return found

    def _summarise(self) -> dict[str, Any]:
        curves, rows = self._curves("error"), []
        short_walk = is_short_walk(self.settings.get("steps"))
        warnings = [warning for curve in curves.values() for warning in curve.warnings()]
        for value, curve in curves.items():
            reference_error = self._size_means("reference_error", value=value)[-1]
            if reference_error > COARSE_REFERENCE * min(curve.means):
                warnings.append(
                    f"the reference is too coarse at {self._label(value)}, and may flatten its slope"
                )
            row = {
                "value": value,
                **curve.summary(),
                "bound_exponent": None if short_walk else self._by("value", "bound_exponent")[value][0],
                "reference_error": reference_error,
                "ratio": _ratio(curve, curves[min(curves)]),
            }
            rows.append(row | self._own_keys(value, min(curves)))
        summary: dict[str, Any] = {"rows": rows, "warnings": list(dict.fromkeys(warnings))}
        if self._factor == "sharpness":
            return summary
        summary["warnings"] += ascent_warnings(self.records)
        return {"backend": self._backends, **summary}

    def _own_keys(self, value: float, first: float) -> dict[str, Any]:
        """Those of a row that only this factor has."""
        settings = self.settings
        if self._factor == "sharpness":
            growth, dimension = settings["growth"], settings["dimension"]
            return {"predicted_slope": None if dimension is None else min(0.0, (growth * dimension - 1) / 2)}
        if self._factor != "depth":
            matching = self._curves("wasserstein")[value]
            interval = listed(matching.slope_interval)
            return {"wasserstein_slope": matching.slope, "wasserstein_slope_interval": interval}
        own, base = (
            log10_depth_factor(int(k), settings["cap"], "residual" in settings) for k in (value, first)
        )
        keys = {"log10_bound_ratio": own - base}
        if self._all_have("token_spread"):
            keys["token_spread"] = float(np.mean(self._by("value", "token_spread")[value]))
        return keys

    def _label(self, value: float) -> str:
        growth = self.settings.get("growth")
        return f"{_SYMBOLS[self._factor]} = {value:g}" + (f" n^{growth:.3g}" if growth else "")

    def _title(self) -> str:
        settings = self.settings
        cap = f", at cap {settings['cap']:g}" if "cap" in settings else ""
        residual = ", with a residual path" if "residual" in settings else ""
        return f"{settings['domain']['name']}: worst case by {self._factor}{cap}{residual}"

    def _report(self) -> Report:
        rows, curves = self.summary["rows"], self._curves("error")
        growth = self.settings.get("growth")
        columns = {
            f"L / n^{growth:.3g}" if growth else _SYMBOLS[self._factor]: [
                f"{row['value']:g}" for row in rows
            ],
            "slope": list(map(str, curves.values())),
            "bound": [_exponent(row["bound_exponent"]) for row in rows],
            "ratio": ["-" if row["ratio"] is None else f"{row['ratio']:.2f}" for row in rows],
        }
        findings = ["Ratio: the worst error over that of the first row, as a geometric mean over sizes."]
        if self._factor == "sharpness":
            columns["predicted slope"] = [_exponent(row["predicted_slope"]) for row in rows]
            findings.append("Predicted: that of sqrt(L^D / n), which the error follows once that is small.")
        elif self._factor == "depth":
            columns["bound's ratio"] = [_power_of_ten(row["log10_bound_ratio"]) for row in rows]
            if "token_spread" in rows[0]:
                columns["spread"] = [f"{row['token_spread']:.3g}" for row in rows]
                findings.append(
                    "Spread: the tokens' RMS distance from their mean as they enter the last layer."
                )
        else:
            columns["W1 slope"] = list(map(str, self._curves("wasserstein").values()))
            findings.append(
                "W1: the Wasserstein-1 distance, or worst case over all 1-Lipschitz values, to a second sample."
            )
        return Report(
            self._title(), list(columns), list(map(list, zip(*columns.values(), strict=True))), findings
        )

    def _draw(self, figure: "Figure") -> None:
        figure.set_size_inches(9.6, 4.0)
        figure.suptitle(figures.plain(self._title()), fontsize="medium")
        left, right = figure.subplots(1, 2)
        self._draw_curves(left, "error", "worst distance from the reference")
        if self._factor == "depth":
            self._draw_ratios(right)
        elif self._factor == "sharpness":
            self._draw_collapse(right)
        else:
            self._draw_curves(right, "wasserstein", "Wasserstein-1 distance to a second sample")

    def _draw_curves(self, axes: "Axes", quantity: str, label: str) -> None:
        curves = {value: curve for value, curve in self._curves(quantity).items() if curve.sizes}
        for (value, curve), color in zip(curves.items(), figures.colors(), strict=False):
            figures.draw_curve(axes, curve.samples, curve.fit, self._label(value), color)
        axes.set(xlabel="tokens $n$", ylabel=label)
        if curves:
            axes.legend(loc="lower left")

    def _draw_ratios(self, axes: "Axes") -> None:
        rows = self.summary["rows"]
        depths = [row["value"] for row in rows]
        axes.plot(depths, [row["log10_bound_ratio"] for row in rows], "s--", color="0.35", label="the bound")
        measured = [math.log10(row["ratio"]) if row["ratio"] else math.nan for row in rows]
        axes.plot(depths, measured, "o-", label="measured")
        axes.set(
            xlabel="layers $K$", xticks=depths, ylabel=f"$\\log_{{10}}$ of the ratio to $K = {depths[0]}$"
        )
        axes.legend()

    def _draw_collapse(self, axes: "Axes") -> None:
        """Against n / L^D, which is about the number of tokens that an anchor sees, the rows fall on one curve."""
        dimension = self.settings["dimension"] or 0
        for row, color in zip(self.summary["rows"], figures.colors(), strict=False):
            seen = np.log10(row["sizes"]) - dimension * np.log10(
                self._size_means("sharpness", value=row["value"])
            )
            axes.semilogy(seen, row["mean_error"], "o-", color=color, markersize=4.5)
        axes.set(xlabel=f"$\\log_{{10}}(n / L^{{{dimension}}})$", ylabel="the same error")


def _ratio(curve: Curve, base: Curve) -> float | None:
    base_means = dict(zip(base.sizes, base.means, strict=True))
    ratios = [
        mean / base_means[n] for n, mean in zip(curve.sizes, curve.means, strict=True) if base_means.get(n)
    ]
    return math.prod(ratios) ** (1 / len(ratios)) if ratios else None


def _exponent(exponent: float | None) -> str:
    return "-" if exponent is None else figures.exponent_text(exponent)


def _power_of_ten(exponent: float) -> str:
    return f"{10**exponent:,.0f}" if 0 <= exponent < 7 else f"10^{exponent:.1f}"
