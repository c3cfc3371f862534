"""Built-in surfaces of revolution, sampled by area and integrated by product rules."""

import math
from typing import Any

import torch
from scipy.special import roots_legendre
from torch import Tensor

from sizegen.domains._base import Domain, Tokens, lift, uniform


def _revolve(radius: Tensor, height: Tensor, turn: Tensor, masses: Tensor | None = None) -> Tokens:
    angle = 2 * math.pi * turn
    points = torch.stack([radius * angle.cos(), radius * angle.sin(), height], -1).float()
    return Tokens(lift(points), points, weights=None if masses is None else (masses / masses.sum()).float())


def _product_rule(radius: Tensor, height: Tensor, masses: Tensor) -> Tokens:
    """Turns a rule for the profile curve about the axis, in twice as many even steps as it has nodes."""
    steps = 2 * len(radius)
    turn = (torch.arange(steps, dtype=torch.float64) / steps).repeat(len(radius))
    radius, height, masses = (values.repeat_interleave(steps) for values in (radius, height, masses))
    return _revolve(radius, height, turn, masses)


def _profile_nodes(size: int) -> int:
    return max(2, math.isqrt(size // 2))


class Sphere(Domain):
    """The unit sphere in three dimensions."""

    name = "sphere"
    num_features = 4
    dimension = 2

    def sample(self, n: int, generator: torch.Generator) -> Tokens:
        height = 2 * uniform(generator, n) - 1
        return _revolve((1 - height**2).sqrt(), height, uniform(generator, n))

    def quadrature(self, size: int) -> Tokens:
        height, masses = map(torch.from_numpy, roots_legendre(_profile_nodes(size)))
        return _product_rule((1 - height**2).sqrt(), height, masses)


class Torus(Domain):
    """The torus with a tube of radius `tube` that just fits in the unit ball."""

    name = "torus"
    num_features = 4
    dimension = 2

    def __init__(self, tube: float = 0.3) -> None:
        if not 0 < tube < 0.5:
            raise ValueError(f"tube must lie between 0 and 0.5, got {tube}")
        self._tube = float(tube)

    def sample(self, n: int, generator: torch.Generator) -> Tokens:
        # Area is in proportion to the distance from the axis. Moving a rejected draw to the opposite side
        # of the tube gives that density exactly, and wastes no draws.
        angle = 2 * math.pi * uniform(generator, n)
        rejected = 2 * (1 - self._tube) * uniform(generator, n) > self._profile(angle)[0]
        return _revolve(*self._profile(torch.where(rejected, angle + math.pi, angle)), uniform(generator, n))

    def quadrature(self, size: int) -> Tokens:
        nodes = _profile_nodes(size)
        radius, height = self._profile(2 * math.pi * torch.arange(nodes, dtype=torch.float64) / nodes)
        return _product_rule(radius, height, masses=radius)

    def settings(self) -> dict[str, Any]:
        return {"name": self.name, "tube": self._tube}

    def _profile(self, angle: Tensor) -> tuple[Tensor, Tensor]:
        return 1 - self._tube + self._tube * angle.cos(), self._tube * angle.sin()
