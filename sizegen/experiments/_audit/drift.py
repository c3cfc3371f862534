"""How the mean output moves with n, from paired steps: f(sample) less the mean of f over its two halves.

A step's expectation is the move of the mean output from n / 2 to n, and the first-order noise of the sample
cancels in it. Any smooth function of means has steps of a / n. The steps are fitted with a / n + c n^s, for
vectors a and c. The second term is a drift, and its sum over all doublings is finite only if s < 0.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from sizegen.experiments._audit.vectors import Vectors, mean_shift
from sizegen.experiments._results.curves import SLOWEST_FALL

_SIZES_FITTED = 5  # the largest; smaller ones have terms in 1 / n^2 too
_EXPONENTS = np.arange(-600, 401) / 200
# In squared standard errors, as if all noise lay along one direction, which is the cautious case.
_EVIDENT, _PLAUSIBLE = 3.0**2, 2.0**2


class Drift:
    """Takes each size's steps, at least two sizes of two, and each size's rounding.

    Attributes:
        size, last_step: The largest size, and the length of the mean step there.
        exponent, interval: Of s; None unless the steps evidently fall more slowly than 1 / n.
    """

    def __init__(self, steps: Mapping[int, Sequence[Sequence[float]]], rounding: Mapping[int, float]) -> None:
        sizes = sorted(steps)[-_SIZES_FITTED:]
        groups = [Vectors(steps[n]) for n in sizes]
        self.size, self.last_step = sizes[-1], mean_shift(groups[-1])
        self._x = np.array(sizes) / self.size
        floors = np.array([rounding[n] for n in sizes])
        self._errors = np.hypot(_standard_errors(self._x, groups), floors)
        self._errors = self._errors.clip(min=1e-6 * self._errors.max() or 1.0)
        self._means = np.array([group.mean for group in groups]) / self._errors[:, None]

        bases = np.stack([self._basis(self._powers(s)) for s in _EXPONENTS])
        short = np.linalg.qr(self._means.T).R.T  # the same lengths and angles, in five columns at most
        misfits = np.square(short - bases @ np.linalg.pinv(bases) @ short).sum((1, 2))
        # Where no exponent fits, the misfit itself is the scale of what is unknown.
        self._scale = max(1.0, misfits.min() / max(1, len(sizes) - 2))
        excess = (misfits - misfits.min()) / self._scale
        self.exponent: float | None = None
        self.interval: tuple[float, float] | None = None
        if excess[_EXPONENTS <= -1].min() > _EVIDENT:
            inside = np.flatnonzero(excess <= _PLAUSIBLE)
            self.exponent = float(_EXPONENTS[excess.argmin()])
            self.interval = tuple(_EXPONENTS.take([inside[0] - 1, inside[-1] + 1], mode="clip").tolist())

    @property
    def settles(self) -> bool | None:
        """True also when no drift is evident. None if the exponent's interval does not decide."""
        if self.interval is None or self.interval[1] < SLOWEST_FALL:
            return True
        return False if self.interval[0] > SLOWEST_FALL else None

    def bias(self, n: float) -> tuple[float, float, float]:
        """The mean output's distance from its limit, as the sum of all later steps: least, likely and most."""
        x, found = n / self.size, []
        for s in (self.exponent, *self.interval) if self.interval else (None,):
            powers = self._powers(s)
            solver, sums = np.linalg.pinv(self._basis(powers)), x**powers / (2**-powers - 1)
            lengths = sums * np.linalg.norm(solver @ self._means, axis=1)
            reach = math.sqrt(_PLAUSIBLE * self._scale) * sums @ np.linalg.norm(solver, axis=1)
            found.append(
                (lengths[-1] - lengths[:-1].sum() - reach, math.hypot(*lengths), lengths.sum() + reach)
            )
        least, likely, most = zip(*found, strict=True)
        return max(0, min(least)), likely[0], max(most)

    def _powers(self, s: float | None) -> np.ndarray:
        """Two sizes can fit only one term."""
        return np.array([-1.0] if s is None else [-1.0, s] if len(self._x) > 2 else [s])

    def _basis(self, powers: np.ndarray) -> np.ndarray:
        """Of weighted least squares, whose solution is the terms at the largest size."""
        return self._x[:, None] ** powers / self._errors[:, None]


def _standard_errors(sizes: np.ndarray, groups: list[Vectors]) -> np.ndarray:
    """Steps are skewed, so a size whose few runs happen to agree takes the power law through all sizes."""
    spreads = np.sqrt([group.variance for group in groups])
    if spreads.all():
        spreads = spreads.clip(
            min=np.exp(np.polyval(np.polyfit(np.log(sizes), np.log(spreads), 1), np.log(sizes)))
        )
    return spreads / np.sqrt([group.count for group in groups])
