"""The result of any experiment whose records say how an `error` falls with `n`."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from sizegen.experiments._model.rpe_choices import Encoding, is_short_walk, named
from sizegen.experiments._results import figures
from sizegen.experiments._results.curves import Curve
from sizegen.experiments._results.fits import Interval
from sizegen.experiments._results.result import Report, Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COARSE_REFERENCE = 0.25  # as a share of the smallest mean error


class CurveResult(Result):
    """A result whose records say how an `error` falls with the number of tokens `n`."""

    @functools.cached_property
    def _curve(self) -> Curve:
        return Curve(self._by("n", "error"))

    @property
    def sizes(self) -> list[int]:
        """The numbers of tokens, in rising order."""
        return self._curve.sizes

    @property
    def mean_error(self) -> list[float]:
        """The mean over runs, at each size."""
        return self._curve.means

    @property
    def slope(self) -> float | None:
        """Of log mean error against log n. None with one size, or a mean of zero."""
        return self._curve.slope

    @property
    def slope_interval(self) -> Interval | None:
        """The slope's 95% interval. None also when some size has one run."""
        return self._curve.slope_interval


class ConvergenceResult(CurveResult):
    """Reads `n`, `error`, `reference_error`, `bound_exponent` and `backend` from the records.

    The settings must hold `domain`, and those of the `Encoding` and the `Reference`.
    """

    _quantity = "error"

    @property
    def _encoding(self) -> Encoding:
        return named(self.settings["rpe"], self.settings.get("steps"), self.settings.get("radius"))

    @property
    def _walk_is_short(self) -> bool:
        return is_short_walk(self.settings.get("steps"))

    def _summarise(self) -> dict[str, Any]:
        reference_errors = self._by("n", "reference_error")[self.sizes[-1]]
        summary = {
            "backend": self._backends,
            **self._curve.summary(),
            "bound_exponent": None if self._walk_is_short else self.records[0]["bound_exponent"],
            "reference": self.settings["reference"],
            "reference_error": float(np.mean(reference_errors)),
        }
        return summary | {"warnings": self._warnings(summary)}

    def _report(self) -> Report:
        summary = self.summary
        exponent = summary["bound_exponent"]
        bound = "gives no rate here" if exponent is None else f"has slope {figures.exponent_text(exponent)}"
        own_error = (
            f"about {summary['reference_error']:.1e}" if summary["reference_error"] else "only rounding"
        )
        findings = [
            f"Slope: {self._curve.fit or 'not fitted'}. The paper's bound {bound}.",
            f"Reference: {_describe_reference(self.settings)}; its own error is {own_error}.",
            f"Back end: {summary['backend']}.",
        ]
        return Report(
            self._title(),
            ["n", "runs", f"mean {self._quantity}", "95% interval"],
            self._curve.rows(),
            findings,
        )

    def _draw(self, figure: "Figure") -> None:
        axes = figure.subplots()
        figures.draw_curve(axes, self._curve.samples, self._curve.fit, f"mean {self._quantity}")
        if self._curve.fit and (exponent := self.summary["bound_exponent"]) is not None:
            figures.draw_guide(axes, self._curve.fit, exponent, "(the bound's slope)")
        if self._curve.fit and not self._walk_is_short:
            figures.draw_guide(axes, self._curve.fit, -0.5, linestyle=":")
        if (floor := self.summary["reference_error"]) > min(self.mean_error) / 10:
            axes.axhline(floor, color="C1", linewidth=1, label="the reference's own error")
        axes.set(
            title=figures.plain(self._title()), xlabel="tokens $n$", ylabel="distance from the reference"
        )
        axes.legend()

    def _title(self) -> str:
        domain = self.settings["domain"]
        sparsity = [f"alpha = {domain['alpha']:g}"] if "alpha" in domain else []
        return ", ".join([domain["name"], *sparsity, self._encoding.title])

    def _warnings(self, summary: dict[str, Any]) -> list[str]:
        warnings = self._curve.warnings()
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
        if not self._encoding.has_limit and sampled:
            warnings.append(
                "shortest paths have no pointwise limit, so the reference is only a larger sample"
            )
        if self._walk_is_short:
            warnings.append("one-step walks, and the diagonal of two-step walks, do not tend to the limit")
        return warnings


def _describe_reference(settings: dict[str, Any]) -> str:
    size = f"{settings['reference_size']:,}"
    return {
        "quadrature": "the continuous model, by quadrature",
        "whole": f"the model on all {size} tokens",
        "sample": f"the model on an independent sample of {size} tokens",
    }[settings["reference"]]
