"""The result of any experiment whose records say how an `error` falls with `n`."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from sizegen.experiments import _figures, _reference
from sizegen.experiments._curves import Curve
from sizegen.experiments._fits import Interval, PowerLaw
from sizegen.experiments._result import Report, Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COARSE_REFERENCE = 0.25  # as a share of the smallest mean error


class CurveResult(Result):
    """Reads `n` and `error` from the records."""

    @functools.cached_property
    def curve(self) -> Curve:
        return Curve(self.by("n", "error"))

    @property
    def fit(self) -> PowerLaw | None:
        return self.curve.fit

    @property
    def sizes(self) -> list[int]:
        return self.curve.sizes

    @property
    def mean_error(self) -> list[float]:
        return self.curve.means

    @property
    def slope(self) -> float | None:
        return self.curve.slope

    @property
    def slope_interval(self) -> Interval | None:
        return self.curve.slope_interval


class ConvergenceResult(CurveResult):
    """Reads `n`, `error`, `reference_error`, `bound_exponent` and `backend` from the records.

    The settings must hold `domain`, and those of the `Encoding` and the `Reference`.
    """

    quantity = "error"

    def summarise(self) -> dict[str, Any]:
        reference_errors = self.by("n", "reference_error")[self.sizes[-1]]
        summary = {
            "backend": "+".join(sorted({record["backend"] for record in self.records})),
            **self.curve.summary(),
            "bound_exponent": self.records[0]["bound_exponent"],
            "reference": self.settings["reference"],
            "reference_error": float(np.mean(reference_errors)),
        }
        return summary | {"warnings": self._warnings(summary)}

    def report(self) -> Report:
        summary = self.summary
        exponent = summary["bound_exponent"]
        bound = "gives no rate here" if exponent is None else f"has slope {_figures.exponent_text(exponent)}"
        findings = [
            f"Slope: {self.fit or 'not fitted'}. The paper's bound {bound}.",
            f"Reference: {_reference.describe(self.settings)}; its own error is "
            + (
                f"about {summary['reference_error']:.1e}." if summary["reference_error"] else "only rounding."
            ),
            f"Back end: {summary['backend']}.",
        ]
        return Report(
            self.title(), ["n", "runs", f"mean {self.quantity}", "95% interval"], self.curve.rows(), findings
        )

    def draw(self, figure: "Figure") -> None:
        axes = figure.subplots()
        _figures.draw_curve(axes, self.by("n", "error"), self.fit, f"mean {self.quantity}")
        if self.fit and (exponent := self.summary["bound_exponent"]) is not None:
            _figures.draw_guide(axes, self.fit, exponent, "(the bound's slope)")
        if self.fit:
            _figures.draw_guide(axes, self.fit, -0.5, linestyle=":")
        if (floor := self.summary["reference_error"]) > min(self.mean_error) / 10:
            axes.axhline(floor, color="C1", linewidth=1, label="the reference's own error")
        axes.set(
            title=_figures.plain(self.title()), xlabel="tokens $n$", ylabel="distance from the reference"
        )
        axes.legend()

    def title(self) -> str:
        settings, domain = self.settings, self.settings["domain"]
        encoding = {"none": "no", "walk": f"{settings.get('steps')}-step walk"}.get(
            settings["rpe"], settings["rpe"]
        )
        sparsity = [f"alpha = {domain['alpha']:g}"] if "alpha" in domain else []
        return ", ".join([domain["name"], *sparsity, f"{encoding} encoding"])

    def _warnings(self, summary: dict[str, Any]) -> list[str]:
        warnings = self.curve.warnings()
        if self.slope_interval and self.slope_interval[1] >= 0:
            warnings.append("these runs do not show that the error falls with n")
        sampled = self.settings["reference"] == "sample"
        if summary["reference_error"] > COARSE_REFERENCE * min(self.mean_error) or (
            sampled and 4 * self.sizes[-1] > self.settings["reference_size"]
        ):
            warnings.append(
                "the reference is too coarse for the largest sizes, and may flatten the slope"
                + ("; raise --reference-size" if sampled else "")
            )
        if self.settings["rpe"] == "shortest-path" and sampled:
            warnings.append(
                "shortest paths have no pointwise limit, so the reference is only a larger sample"
            )
        if self.settings.get("steps", 3) < 3:
            warnings.append("one-step walks, and the diagonal of two-step walks, do not tend to the limit")
        return warnings
