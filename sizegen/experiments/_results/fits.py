"""Power laws fitted to repeated measurements, with 95% intervals that hold for few runs too."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import stats

Interval = tuple[float, float]

_RESAMPLES = 2000


@dataclass(frozen=True, eq=False)
class PowerLaw:
    """mean(n) = exp(intercept) * n^slope."""

    sizes: tuple[int, ...]
    slope: float
    intercept: float
    _resampled: np.ndarray | None = field(repr=False)  # (2, resamples): slopes and intercepts
    _standard_errors: float = field(repr=False)  # in half an interval

    def __call__(self, n: Any) -> Any:
        return np.exp(self.intercept + self.slope * np.log(n))

    def interval(self, statistic: Callable[[Any, Any], Any]) -> Interval | None:
        """The interval of an elementwise `statistic(slope, intercept)`; None if some size has one run."""
        if self._resampled is None:
            return None
        centre = float(statistic(self.slope, self.intercept))
        reach = self._standard_errors * float(np.std(statistic(*self._resampled), ddof=1))
        return centre - reach, centre + reach

    @property
    def slope_interval(self) -> Interval | None:
        return self.interval(lambda slope, intercept: slope)

    def __str__(self) -> str:
        interval = self.slope_interval
        return f"{self.slope:.2f}" + (f" [{interval[0]:.2f}, {interval[1]:.2f}]" if interval else "")


def fit_power_law(samples: Mapping[int, Sequence[float]]) -> PowerLaw | None:
    """The least-squares line through log mean against log n; None without two sizes, or with a zero mean.

    Runs, which must be independent, are resampled within each size. Percentile intervals are too narrow
    for few runs, so the bootstrap gives only the standard error, which Student's t then widens.
    """
    sizes = tuple(sorted(samples))
    groups = [np.asarray(samples[n], dtype=np.float64) for n in sizes]
    if len(sizes) < 2 or not all(group.mean() > 0 for group in groups):
        return None
    solver = np.linalg.pinv(np.vander(np.log(sizes), 2))

    def line(*groups: np.ndarray, axis: int = -1) -> np.ndarray:
        return solver @ np.log([group.mean(axis) for group in groups])

    slope, intercept = line(*groups).tolist()
    runs = np.array([len(group) for group in groups])
    if runs.min() < 2:
        return PowerLaw(sizes, slope, intercept, None, math.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        resampled = stats.bootstrap(
            groups, line, n_resamples=_RESAMPLES, method="percentile", rng=np.random.default_rng(0)
        ).bootstrap_distribution
    # Each size's share of the slope's variance, when all have the same relative spread.
    shares = solver[0] ** 2 / runs
    freedom = shares.sum() ** 2 / (shares**2 / (runs - 1)).sum()  # Welch and Satterthwaite
    unbiased = math.sqrt(shares.sum() / (shares * (runs - 1) / runs).sum())
    reach = unbiased * float(stats.t.ppf(0.975, freedom))
    return PowerLaw(sizes, slope, intercept, resampled if np.isfinite(resampled).all() else None, reach)


def mean_interval(values: Sequence[float]) -> Interval | None:
    """The interval of the mean of non-negative values, symmetric on a log scale; None for one value."""
    mean = float(np.mean(values))
    if len(values) < 2 or mean <= 0:
        return None
    factor = math.exp(
        stats.t.ppf(0.975, len(values) - 1) * np.std(values, ddof=1) / len(values) ** 0.5 / mean
    )
    return mean / factor, mean * factor
