"""Whether the output settles over the sizes tried, and at what size it meets a tolerance."""

import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import optimize

from sizegen.experiments._audit.drift import Drift
from sizegen.experiments._results import figures
from sizegen.experiments._results.convergence import COARSE_REFERENCE
from sizegen.experiments._results.curves import Curve, listed
from sizegen.experiments._results.fits import PowerLaw
from sizegen.experiments._results.folders import Record

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ROUNDING = 1e-6  # as a share of the output
_LARGEST_SIZE = 1e18
_NEGLIGIBLE_BIAS = 1 / 3  # of an error, to which it adds 5% in quadrature
_RMS_OVER_MEAN = math.sqrt(math.pi / 2)  # at most, for the length of a Gaussian vector
_MEANING = {
    "converges": "The model converges.",
    "constant": "The output does not depend on the sample, but for rounding.",
    "inconclusive": "These runs do not show whether the output settles; try more runs or sizes.",
    "does not converge": "The model does not converge over these sizes: its error, its change or its drift does "
    "not fall. Look for a sum over tokens, an unstable encoding, or samples too small to show the structure.",
}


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

    n, bounds = _size(log_size(fit.slope, fit.intercept)), fit.interval(log_size)
    interval = (_size(bounds[0]), _size(bounds[1])) if bounds else None
    return SizeEstimate(n, interval, not fit.sizes[0] <= n <= fit.sizes[-1])


def _size(logarithm: float) -> int:
    return max(1, math.ceil(math.exp(min(logarithm, math.log(_LARGEST_SIZE)))))


class Convergence:
    """Reads the records of the rising sizes, of which there is at least one."""

    def __init__(self, records: list[Record], settings: dict[str, Any]) -> None:
        self._records, self._settings = records, settings
        self.error, self._change = Curve(self._by_size("error")), Curve(self._by_size("change"))
        self._of_predictions = settings.get("metric") == "predictions"

    def _by_size(self, key: str) -> dict[int, list[Any]]:
        groups: dict[int, list[Any]] = {}
        for record in self._records:
            groups.setdefault(record["n"], []).append(record[key])
        return dict(sorted(groups.items()))

    @functools.cached_property
    def _drift(self) -> Drift | None:
        """None with too few steps, and in a folder that was begun before steps were measured."""
        if not all("step" in record for record in self._records):
            return None
        steps = self._by_size("step")
        rounding = {n: max(values) for n, values in self._by_size("rounding").items()}
        at_reference = {r["run"]: r["reference_step"] for r in self._records if "reference_step" in r}
        if at_reference:
            size = self._settings["reference_size"]
            steps[size], rounding[size] = list(at_reference.values()), self._records[0]["reference_rounding"]
        steps = {n: values for n, values in steps.items() if len(values) > 1}
        return Drift(steps, rounding) if len(steps) > 1 else None

    @functools.cached_property
    def verdict(self) -> str:
        """An output that drifts for ever, as a sum does, still nears a finite reference as n nears its size.

        So the change from n / 2 to n tokens, which needs no reference, must fall too; and so must the paired
        steps, which show a drift that the noise hides in both.
        """
        if max(self.error.means + self._change.means) <= _ROUNDING * self._records[0]["reference_norm"]:
            return "constant"
        curves, settles = (self.error, self._change), self._drift is None or self._drift.settles
        if settles is False or any(part.falls is False for curve in curves for part in (curve, curve.tail())):
            return "does not converge"
        evidence = (*curves, self._change.tail()) if self._error_exceeds_change else curves
        return "converges" if settles and all(curve.falls for curve in evidence) else "inconclusive"

    @property
    def _error_exceeds_change(self) -> bool:
        """Noise alone makes the change sqrt(3) times the error. An error above the change is mostly a drift."""
        sampled = self._settings["reference"] != "whole"
        return sampled and sum(self.error.means[-2:]) > sum(self._change.means[-2:])

    @property
    def _drift_is_evident(self) -> bool:
        return self._drift is not None and self._drift.exponent is not None

    def size_for(self, tolerance: float) -> SizeEstimate | None:
        if self._of_predictions:
            shares = Curve(self._by_size("changed"))
            too_small = [n for n, share in zip(shares.sizes, shares.means, strict=True) if share > tolerance]
            enough = [n for n in shares.sizes if n > max(too_small, default=0)]
            return (
                SizeEstimate(enough[0], None, False)
                if enough and self.verdict in ("converges", "constant")
                else None
            )
        if self.error.fit is None or self.verdict != "converges":
            return None
        if self._error_exceeds_change and not self._drift_is_evident:
            return None  # the reference is not the limit, and nothing says how far off that is
        if self._drift and self._is_biased:
            return self._size_against_limit(self._drift, tolerance)
        return size_at(self.error.fit, tolerance) if self.error.fit(_LARGEST_SIZE) <= tolerance else None

    @functools.cached_property
    def _is_biased(self) -> bool:
        """Whether the mean output is far enough from its limit that the errors are no power law."""
        if (drift := self._drift) is None or not drift.settles:
            return False
        errors = zip(self.error.sizes, self.error.means, strict=True)
        return self._drift_is_evident or all(
            drift.bias(n)[0] > _NEGLIGIBLE_BIAS * error for n, error in errors
        )

    def _size_against_limit(self, drift: Drift, tolerance: float) -> SizeEstimate | None:
        """From the bias and the noise apart, neither of which needs the reference.

        The mean error is at least the larger of the two, and at most their sum in quadrature.
        """
        probes, rounding = self._settings.get("probes", 0), self._by_size("rounding")
        halves = self._by_size("noise")
        noise = Curve({(n + probes) // 2: values for n, values in halves.items()})
        exact = all(np.mean(values) <= max(rounding[n]) for n, values in halves.items())
        if not exact and not noise.falls:
            return None

        def errors(log_n: float) -> tuple[float, float, float]:
            least = likely = most = 0.0
            if noise.fit and not exact:
                least, most = np.exp(
                    noise.fit.interval(lambda slope, intercept: intercept + slope * log_n) or ()
                )
                likely = noise.fit(math.exp(log_n))
            bias = drift.bias(math.exp(log_n))
            return (
                max(least, bias[0]),
                math.hypot(likely, bias[1]),
                math.hypot(_RMS_OVER_MEAN * most, bias[2]),
            )

        def crossing(which: int) -> int:
            # The least error need not fall at sizes far below those tried, so the search comes from above.
            grid = np.linspace(math.log(_LARGEST_SIZE), 0, 42)
            above = next((i for i, log_n in enumerate(grid) if errors(log_n)[which] > tolerance), None)
            if not above:
                return 1 if above is None else _size(grid[0])
            return _size(
                optimize.brentq(lambda x: errors(x)[which] - tolerance, grid[above], grid[above - 1])
            )

        low, n, high = map(crossing, range(3))
        tried = self.error.sizes[0] <= n <= self.error.sizes[-1]
        return SizeEstimate(n, (low, high), not tried) if n < _size(math.inf) else None

    @functools.cached_property
    def _estimate(self) -> SizeEstimate | None:
        tolerance = self._settings["tolerance"]
        return None if tolerance is None else self.size_for(tolerance)

    def summary(self) -> dict[str, Any]:
        estimate, drift = self._estimate, self._drift
        summary = {
            **self.error.summary(),
            "mean_change": self._change.means,
            "change_slope": self._change.slope,
            "change_slope_interval": listed(self._change.slope_interval),
            "size_for_tolerance": estimate
            and estimate._asdict() | {"interval": list(estimate.interval) if estimate.interval else None},
            **{name: self._records[0][name] for name in ("reference_error", "reference_norm")},
        }
        if drift:
            summary |= {"drift": drift.last_step.value, "drift_interval": list(drift.last_step.interval)}
            summary |= {"drift_exponent": drift.exponent, "drift_exponent_interval": listed(drift.interval)}
        return summary | ({"mean_changed": self._changed} if self._of_predictions else {})

    @property
    def _changed(self) -> list[float]:
        return [float(np.mean(shares)) for shares in self._by_size("changed").values()]

    def warnings(self) -> list[str]:
        if self.verdict == "constant":
            return []
        warnings = self.error.warnings()
        if self.verdict != "does not converge":
            if self._records[0]["reference_error"] > 2 * COARSE_REFERENCE * min(self.error.means):
                warnings.append("the reference is too noisy for the largest sizes; raise reference_size")
            if self._error_exceeds_change or self._drift_is_evident:
                warnings.append(
                    "the output drifts with n, so the reference is not yet its limit and the error is understated; "
                    "look for an unstable encoding"
                )
            whole, tail = self.error.slope_interval, self.error.tail().slope_interval
            if whole and tail and (tail[0] > whole[1] or tail[1] < whole[0]) and not self._is_biased:
                warnings.append(
                    f"the curve bends: its larger sizes have slope {self.error.tail()}, so trust no extrapolation"
                )
        return warnings

    def table(self) -> tuple[list[str], list[list[str]]]:
        extra = {"change": [f"{mean:.2e}" for mean in self._change.means]}
        if self._of_predictions:
            extra["predictions changed"] = [f"{share:.3f}" for share in self._changed]
        rows = [[*row, *more] for row, *more in zip(self.error.rows(), *extra.values(), strict=True)]
        return ["n", "runs", "mean error", "95% interval", *extra], rows

    def findings(self) -> list[str]:
        settings, first = self._settings, self._records[0]
        findings = [
            _MEANING[self.verdict],
            f"Slope of the error: {self.error}; of the change from n / 2 to n: {self._change}.",
        ]
        if (drift := self._drift) and self.verdict != "constant":
            law = "No drift slower than 1 / n shows."
            if drift.exponent is not None and drift.interval:
                exponent = "{:.2f} [{:.2f}, {:.2f}]".format(drift.exponent, *drift.interval)
                law = f"Each doubling's move goes as n^s, with s = {exponent}."
            findings.append(
                f"Doubling to {drift.size:,} tokens moves the mean output by {drift.last_step}. {law}"
            )
        if settings["tolerance"] is not None and self.verdict != "constant":
            findings.append(self._size_finding(settings["tolerance"]))
        size, norm = f"{settings['reference_size']:,} tokens", f"of norm {first['reference_norm']:.3g}"
        if settings["reference"] == "whole":
            whole = "each whole domain" if "shapes" in settings["domain"] else f"all {size}"
            return [*findings, f"Reference: the output on {whole}, {norm}."]
        noise = f"{first['reference_error']:.1e}"
        return [*findings, f"Reference: the mean output on samples of {size}, {norm}, with noise {noise}."]

    def _size_finding(self, tolerance: float) -> str:
        if (estimate := self._estimate) is None:
            return f"No size is estimated for the tolerance of {tolerance:g}."
        if self._of_predictions:
            return f"From n = {estimate.n:,} on, a share of at most {tolerance:g} of the predictions changed."
        interval = " (95% interval {:,} to {:,})".format(*estimate.interval) if estimate.interval else ""
        tried = f"; this is an extrapolation from n = {self.error.sizes[0]:,} to {self.error.sizes[-1]:,}"
        error = "distance from the extrapolated limit" if self._is_biased else "error"
        size = f"{estimate.n:,}{interval}{tried if estimate.extrapolated else ''}"
        return f"The mean {error} falls to {tolerance:g} at n = {size}."

    def draw(self, axes: "Axes") -> None:
        sizes, tolerance = self.error.sizes, None if self._of_predictions else self._settings["tolerance"]
        figures.draw_curve(axes, self._change.samples, self._change.fit, "change from $n/2$", "C2")
        figures.draw_curve(axes, self.error.samples, self.error.fit, "error")
        if self._drift:
            lengths = Curve(
                {n: np.linalg.norm(steps, axis=1).tolist() for n, steps in self._by_size("step").items()}
            )
            if min(lengths.means) > max(record["rounding"] for record in self._records):
                figures.draw_curve(axes, lengths.samples, lengths.fit, "paired step", "C5")
        if tolerance is not None:
            axes.axhline(tolerance, color="0.35", linewidth=0.8, linestyle=":", label="tolerance")
        if tolerance is not None and self.error.fit and (estimate := self._estimate):
            label = f"n = {estimate.n:,}" + (", extrapolated" if estimate.extrapolated else "")
            if estimate.extrapolated:
                ends = np.array([np.clip(estimate.n, sizes[0], sizes[-1]), estimate.n], dtype=float)
                axes.plot(ends, [self.error.fit(ends[0]), tolerance], "--", color="C0", linewidth=1)
                figures.mark_sizes(axes, sorted([*sizes, estimate.n]))
            axes.plot(estimate.interval or [], [tolerance] * len(estimate.interval or []), color="C1")
            axes.plot(estimate.n, tolerance, "D", color="C1", markersize=5, label=label)
        axes.set(xlabel="tokens $n$", ylabel="distance between outputs")
        axes.legend()
