"""One measured quantity against n, as summaries, tables and warnings give it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sizegen.experiments._results.fits import Interval, PowerLaw, fit_power_law, mean_interval

_FEW_RUNS = 8
SLOWEST_FALL = -0.1  # at this slope, halving an error takes a thousand times the tokens


class Curve:
    """Non-negative values by rising size, one for each run, and the power law fitted to their means."""

    def __init__(self, samples: Mapping[int, Sequence[float]]) -> None:
        self.samples = samples
        self.sizes = list(samples)
        self.means = [float(np.mean(values)) for values in samples.values()]

    @functools.cached_property
    def fit(self) -> PowerLaw | None:
        return fit_power_law(self.samples)

    @property
    def slope(self) -> float | None:
        return self.fit.slope if self.fit else None

    @functools.cached_property
    def slope_interval(self) -> Interval | None:
        return self.fit.slope_interval if self.fit else None

    def __str__(self) -> str:
        return str(self.fit or "-")

    @property
    def falls(self) -> bool | None:
        """Whether the slope is below `SLOWEST_FALL`; None if its interval does not decide that."""
        if self.slope_interval is None or self.slope_interval[0] <= SLOWEST_FALL <= self.slope_interval[1]:
            return None
        return self.slope_interval[1] < SLOWEST_FALL

    def tail(self) -> "Curve":
        """The larger half of the sizes, and at least two."""
        return Curve({n: self.samples[n] for n in self.sizes[-max(2, (len(self.sizes) + 1) // 2) :]})

    def summary(self) -> dict[str, Any]:
        return {
            "sizes": self.sizes,
            "runs": [len(values) for values in self.samples.values()],
            "mean_error": self.means,
            "mean_error_interval": [listed(mean_interval(values)) for values in self.samples.values()],
            "slope": self.slope,
            "slope_interval": listed(self.slope_interval),
        }

    def rows(self) -> list[list[str]]:
        """For each size: n, the runs, the mean and its interval."""
        intervals = map(mean_interval, self.samples.values())
        return [
            [
                f"{n:,}",
                str(len(values)),
                f"{mean:.2e}",
                "{:.2e} to {:.2e}".format(*interval) if interval else "-",
            ]
            for (n, values), mean, interval in zip(self.samples.items(), self.means, intervals, strict=True)
        ]

    def warnings(self) -> list[str]:
        if len(self.sizes) < 2:
            return ["a slope needs at least two sizes"]
        if not self.fit:
            return ["the error is exactly zero at some size, so no slope is fitted"]
        if (runs := min(map(len, self.samples.values()))) < _FEW_RUNS:
            return [f"the slope is rough with fewer than {_FEW_RUNS} runs a size, and some size has {runs}"]
        return []


def listed(interval: Interval | None) -> list[float] | None:
    return list(interval) if interval else None
