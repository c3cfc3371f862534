"""A cube whose dimension, regularity and independence of draws can each be changed alone."""

import math
from typing import Any

import torch
from scipy import signal
from torch import Tensor

from sizegen._checks import require_count
from sizegen.domains._base import Domain, Tokens, lift

_MOST_DIMENSIONS = 1024


class Cube(Domain):
    """The cube of `dimension` dimensions that just fits in the unit ball.

    Args:
        thinning: The density is in proportion to u^thinning, where u runs from 0 to 1 along the first axis.
            A ball of radius r at u = 0 then has mass of order r^(dimension + thinning).
        correlation: Above 0, tokens are successive states of a stationary Markov chain with the same
            density: an autoregressive Gaussian sequence with this correlation, mapped into the cube.
    """

    def __init__(self, dimension: int = 2, *, thinning: int = 0, correlation: float = 0.0) -> None:
        self._axes = require_count("dimension", dimension, 1, _MOST_DIMENSIONS)
        self._thinning = require_count("thinning", thinning, 0)
        if not 0 <= correlation < 1:
            raise ValueError(f"correlation must lie in [0, 1), got {correlation}")
        self.name, self.num_features, self._correlation = "cube", self._axes + 1, float(correlation)
        # The bound holds with the exponent of the thinnest ball, and for independent draws only.
        self.dimension = None if correlation else self._axes + self._thinning

    def sample(self, n: int, generator: torch.Generator) -> Tokens:
        normal = torch.randn(n, self._axes, generator=generator, device=generator.device, dtype=torch.float64)
        if self._correlation:
            normal[1:] *= math.sqrt(1 - self._correlation**2)
            chain = signal.lfilter([1], [1, -self._correlation], normal.cpu().numpy(), axis=0)
            normal = torch.from_numpy(chain).to(generator.device)
        unit = torch.special.ndtr(normal)
        unit[:, 0] **= 1 / (1 + self._thinning)
        return self._tokens(unit)

    def quadrature(self, size: int) -> Tokens:
        """Sobol' points, weighted by the density, so that they also cover where it is thin."""
        engine = torch.quasirandom.SobolEngine(self._axes, scramble=True, seed=0)
        unit = engine.draw_base2(max(size, 2).bit_length() - 1).double()
        masses = (unit[:, 0] / unit[:, 0].max()) ** self._thinning
        return self._tokens(unit, (masses / masses.sum()).float())

    def settings(self) -> dict[str, Any]:
        shape = {"dimension": self._axes, "thinning": self._thinning, "correlation": self._correlation}
        return {"name": self.name, **shape}

    def _tokens(self, unit: Tensor, weights: Tensor | None = None) -> Tokens:
        points = ((2 * unit - 1) / math.sqrt(self._axes)).float()
        return Tokens(lift(points), points, weights=weights)
