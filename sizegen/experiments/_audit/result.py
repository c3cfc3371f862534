"""What the records of `audit` say: whether the model converges, and at what size it meets a tolerance."""

import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sizegen._checks import require_positive
from sizegen.experiments._results import figures
from sizegen.experiments._results.convergence import COARSE_REFERENCE, CurveResult
from sizegen.experiments._results.curves import Curve, listed
from sizegen.experiments._results.fits import PowerLaw
from sizegen.experiments._results.result import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROUNDING = 1e-6  # as a share of the output
_LARGEST_SIZE = 1e18


class SizeEstimate(NamedTuple):
    """Where the fitted mean error meets a tolerance.

    Attributes:
        n: The number of tokens.
        interval: Its 95% interval, or None.
        extrapolated: Whether n is outside the sizes tried.
    """

    n: int
    interval: tuple[int, int] | None
    extrapolated: bool


def size_at(fit: PowerLaw, tolerance: float) -> SizeEstimate:
    def log_size(slope: Any, intercept: Any) -> Any:
        return (math.log(tolerance) - intercept) / slope

    def size(logarithm: float) -> int:
        return max(1, math.ceil(math.exp(min(logarithm, math.log(_LARGEST_SIZE)))))

    n, bounds = size(log_size(fit.slope, fit.intercept)), fit.interval(log_size)
    interval = (size(bounds[0]), size(bounds[1])) if bounds else None
    return SizeEstimate(n, interval, not fit.sizes[0] <= n <= fit.sizes[-1])


class AuditResult(CurveResult, name="audit"):
    """What `audit` returns: the curve of the error, a `verdict`, and the size for a tolerance."""

    @functools.cached_property
    def _change(self) -> Curve:
        return Curve(self._by("n", "change"))

    @functools.cached_property
    def verdict(self) -> str:
        """One of "converges", "does not converge", "inconclusive" and "constant".

        An output that drifts for ever, as a sum does, still nears a finite reference as n nears its size. So
        the change from n / 2 to n tokens, which needs no reference, must fall too.
        """
        if max(self.mean_error + self._change.means) <= _ROUNDING * self.records[0]["reference_norm"]:
            return "constant"
        curves = (self._curve, self._change)
        if any(part.falls is False for curve in curves for part in (curve, curve.tail())):
            return "does not converge"
        evidence = (*curves, self._change.tail()) if self._drifts else curves
        return "converges" if all(curve.falls for curve in evidence) else "inconclusive"

    @property
    def _drifts(self) -> bool:
        """Whether a sampled reference may itself be far from the limit, by more than its noise shows.

        Noise alone makes the change sqrt(3) times the error. An error above the change is mostly a slow drift.
        """
        sampled = self.settings["reference"] != "whole"
        return sampled and sum(self.mean_error[-2:]) > sum(self._change.means[-2:])

    def size_for(self, tolerance: float | None = None) -> SizeEstimate | None:
        """The n at which the mean error is `tolerance`, by default the audit's.

        None unless the model converges, and gets there within 10^18 tokens.
        """
        tolerance = (
            self.settings["tolerance"] if tolerance is None else require_positive("tolerance", tolerance)
        )
        if tolerance is None or self._curve.fit is None or self.verdict != "converges":
            return None
        return size_at(self._curve.fit, tolerance) if self._curve.fit(_LARGEST_SIZE) <= tolerance else None

    def _summarise(self) -> dict[str, Any]:
        estimate = self.size_for()
        return {
            "verdict": self.verdict,
            **self._curve.summary(),
            "mean_change": self._change.means,
            "change_slope": self._change.slope,
            "change_slope_interval": listed(self._change.slope_interval),
            "size_for_tolerance": estimate
            and estimate._asdict() | {"interval": list(estimate.interval) if estimate.interval else None},
            **{name: self.records[0][name] for name in ("reference_error", "reference_norm")},
            "warnings": self._warnings(),
        }

    def _warnings(self) -> list[str]:
        warnings = []
        if self.failures:
            warnings.append(f"{len(self.failures)} cells failed; the first with {self.failures[0].reason}")
        if self.verdict == "constant":
            return warnings
        warnings += self._curve.warnings()
        if self.verdict != "does not converge":
            if self.records[0]["reference_error"] > 2 * COARSE_REFERENCE * min(self.mean_error):
                warnings.append("the reference is too noisy for the largest sizes; raise reference_size")
            if self._drifts:
                warnings.append(
                    "the output drifts with n, so the reference is not yet its limit and the error is understated; "
                    "look for an unstable encoding"
                )
            whole, tail = self.slope_interval, self._curve.tail().slope_interval
            if whole and tail and (tail[0] > whole[1] or tail[1] < whole[0]):
                warnings.append(
                    f"the curve bends: its larger sizes have slope {self._curve.tail()}, so trust no extrapolation"
                )
        return warnings

    def _findings(self) -> list[str]:
        settings, summary = self.settings, self.summary
        findings = [
            {
                "converges": "The model converges.",
                "constant": "The output does not depend on the sample, but for rounding.",
                "inconclusive": "These runs do not show whether the error falls; try more runs or sizes.",
                "does not converge": "The model does not converge over these sizes: its error or its change does "
                "not fall. Look for a sum over tokens, an unstable encoding, or samples too small to show the "
                "structure.",
            }[self.verdict],
            f"Slope of the error: {self._curve}; of the change from n / 2 to n: {self._change}.",
        ]
        if estimate := self.size_for():
            interval = " (95% interval {:,} to {:,})".format(*estimate.interval) if estimate.interval else ""
            tried = f"; this is an extrapolation from n = {self.sizes[0]:,} to {self.sizes[-1]:,}"
            findings.append(
                f"The mean error falls to {settings['tolerance']:g} at n = {estimate.n:,}{interval}"
                f"{tried if estimate.extrapolated else ''}."
            )
        elif settings["tolerance"] is not None and self.verdict != "constant":
            why = ": the fit needs over 10^18 tokens" if self.verdict == "converges" else ""
            findings.append(f"No size is estimated for the tolerance of {settings['tolerance']:g}{why}.")
        size, norm = f"{settings['reference_size']:,} tokens", f"of norm {summary['reference_norm']:.3g}"
        if settings["reference"] == "whole":
            return [*findings, f"Reference: the output on all {size}, {norm}."]
        noise = f"{summary['reference_error']:.1e}"
        return [*findings, f"Reference: the mean output on samples of {size}, {norm}, with noise {noise}."]

    def _title(self) -> str:
        return f"{self.settings['model']['name']} on {self.settings['domain']['name']}: {self.verdict}"

    def _report(self) -> Report:
        rows = [
            [*row, f"{change:.2e}"]
            for row, change in zip(self._curve.rows(), self._change.means, strict=True)
        ]
        return Report(
            self._title(), ["n", "runs", "mean error", "95% interval", "change"], rows, self._findings()
        )

    def _draw(self, figure: "Figure") -> None:
        axes = figure.subplots()
        figures.draw_curve(axes, self._change.samples, self._change.fit, "change from $n/2$", "C2")
        figures.draw_curve(axes, self._curve.samples, self._curve.fit, "error")
        if (tolerance := self.settings["tolerance"]) is not None:
            axes.axhline(tolerance, color="0.35", linewidth=0.8, linestyle=":", label="tolerance")
        if self._curve.fit and (estimate := self.size_for()):
            label = f"n = {estimate.n:,}" + (", extrapolated" if estimate.extrapolated else "")
            if estimate.extrapolated:
                ends = np.array([np.clip(estimate.n, self.sizes[0], self.sizes[-1]), estimate.n], dtype=float)
                axes.plot(ends, self._curve.fit(ends), "--", color="C0", linewidth=1)
                figures.mark_sizes(axes, sorted([*self.sizes, estimate.n]))
            axes.plot(estimate.interval or [], [tolerance] * len(estimate.interval or []), color="C1")
            axes.plot(estimate.n, tolerance, "D", color="C1", markersize=5, label=label)
        axes.set(title=figures.plain(self._title()), xlabel="tokens $n$", ylabel="distance between outputs")
        axes.legend()
