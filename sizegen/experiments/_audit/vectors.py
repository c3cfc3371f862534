"""Outputs as vectors: how records keep them, and 95% intervals for their mean and scatter."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor
from torch.nn import functional

from sizegen.experiments._results.fits import Interval

_FLOAT32_ROUNDING = 4e-6  # of a long sum, as a share of its result


def rounding_share(dtype: torch.dtype) -> float:
    """Tokens are float32, so no model of them is more exact than that."""
    return max(_FLOAT32_ROUNDING, torch.finfo(dtype).eps) if dtype.is_floating_point else 0.0


def sketched(vector: Tensor, length: int) -> list[float]:
    """At most `length` numbers: a fixed CountSketch, which keeps distances to about 1 / sqrt(2 length)."""
    if len(vector) > length:
        generator = torch.Generator().manual_seed(0)
        signs = 2 * torch.randint(2, vector.shape, generator=generator) - 1
        shuffled = (signs * vector)[torch.randperm(len(vector), generator=generator)]
        vector = functional.pad(shuffled, (0, -len(vector) % length)).view(-1, length).sum(0)
    return vector.tolist()


class Estimate(NamedTuple):
    value: float
    interval: Interval

    def __str__(self) -> str:
        return "{:.3g} [{:.3g}, {:.3g}]".format(self.value, *self.interval)


class Vectors:
    """Independent draws of one vector, at least two.

    Attributes:
        variance: The expected squared distance from the mean.
        axes: Among how many directions that is shared, in effect. Few draws understate it, which widens intervals.
        freedom: Of `variance`, as a chi-square variable. Heavy tails lower it.
    """

    def __init__(self, draws: Sequence[Sequence[float]]) -> None:
        values = np.array(draws, dtype=np.float64)
        self.count, self.mean = len(values), values.mean(0)
        squares = np.square(values - self.mean).sum(1)
        self.variance = float(squares.sum()) / (self.count - 1)
        self.axes, self.freedom = 1.0, self.count - 1.0
        if self.variance:
            spectrum = np.linalg.svd((values - self.mean) / math.sqrt(self.variance), compute_uv=False) ** 2
            self.axes = float(spectrum.sum() ** 2 / np.square(spectrum).sum())
            self.freedom = (self.count - 1) / max(
                1 / self.axes, float(np.var(squares / squares.mean(), ddof=1)) / 2
            )

    @property
    def scatter(self) -> Estimate:
        """The RMS distance from the mean."""
        low, high = np.sqrt(self.variance * self.freedom / stats.chi2.ppf([0.975, 0.025], self.freedom))
        return Estimate(math.sqrt(self.variance), (float(low), float(high)))


def mean_shift(first: Vectors, second: Vectors | None = None) -> Estimate:
    """The distance between two means, or of one from zero.

    The measured difference is within the length of its own noise of the true one. That length's quantile is
    Satterthwaite's, and the estimate has its square taken out.
    """
    groups = [first] if second is None else [first, second]
    measured = float(np.linalg.norm(first.mean - (0 if second is None else second.mean)))
    noise = sum(group.variance / group.count for group in groups)
    if not noise:
        return Estimate(measured, (measured, measured))
    shares = [(group.variance / group.count / noise, group) for group in groups]
    axes = 1 / sum(share / math.sqrt(group.axes) for share, group in shares) ** 2
    freedom = 1 / sum(share**2 / group.freedom for share, group in shares)
    reach = math.sqrt(noise * stats.f.ppf(0.95, axes, freedom))
    return Estimate(math.sqrt(max(0, measured**2 - noise)), (max(0, measured - reach), measured + reach))


def scatter_grows(first: Vectors, second: Vectors, rounding: float) -> bool | None:
    """None if the interval of the scatters' ratio holds 1."""
    if second.variance <= rounding**2:
        return False
    low, high = stats.f.ppf([0.025, 0.975], second.freedom, first.freedom) * max(first.variance, rounding**2)
    return None if low < second.variance <= high else bool(second.variance > high)
