"""The encoding that hides the points beyond a radius."""

import math
import numbers
from typing import Any, ClassVar

import torch
from torch import Tensor

from sizegen._bias import (
    POINT_ROLES,
    ROUNDING,
    Encoding,
    Interval,
    Layout,
    Term,
    distances,
    least_distance,
    validate_points,
)

_SMOOTH_FLOAT32_RADII = (1e-15, 1e15)  # the kernels divide by the square


class Within(Encoding, name="within"):
    """0 where `norm(x_i - x_j) <= radius`, and -inf elsewhere. The time follows the number of neighbours.

    Args:
        points: `(n, c)` or `(*batch, n, c)`, in any order.
        radius: From 0, where a point sees those that coincide with it, to infinity.
        key_points: The keys' points, for cross attention; by default `points`.
        smooth: Gives `2 log cos(pi r / (2 radius))` at a distance r inside the radius. A pair's weight then
            fades to 0, so the output is continuous in the points, and they get a gradient.
    """

    _roles: ClassVar = POINT_ROLES
    _number_types: ClassVar = {"radius": float, "smooth": bool}
    _typical_numbers: ClassVar = {"radius": 1.25}

    def __init__(
        self, points: Tensor, radius: float, *, key_points: Tensor | None = None, smooth: bool = False
    ) -> None:
        self.points = points
        self.key_points = points if key_points is None else key_points
        self.radius = radius
        self.smooth = smooth
        Within._validate(self)

    def _validate(self) -> None:
        super()._validate()
        validate_points(self.points, self.key_points)
        if isinstance(self.radius, Tensor):
            raise TypeError("radius must be a number, not a tensor: it gets no gradient")
        if not isinstance(self.radius, (numbers.Real, torch.SymFloat, torch.SymInt)):
            raise TypeError(f"radius must be a number, not {type(self.radius).__name__}")
        if not self.radius >= 0:
            raise ValueError(f"radius must be at least 0, not {self.radius}")

    def _fades(self) -> bool:
        return bool(self.smooth) and 0 < self.radius < math.inf

    def _check(self, layout: Layout) -> None:
        least, most = _SMOOTH_FLOAT32_RADII
        if layout.dtype == torch.float32 and self._fades() and not least <= self.radius <= most:
            raise ValueError(
                f"in float32, a smooth radius must be from {least} to {most:.0e}, not {self.radius}; "
                "scale the points and the radius alike"
            )

    def _operands(self) -> dict[str, Tensor]:
        return {name: x if self.smooth else x.detach() for name, x in super()._operands().items()}

    def _numbers(self) -> dict[str, Any]:
        return {"radius": float(self.radius), "smooth": self._fades()}

    @staticmethod
    def _formula(
        rows: slice, cols: slice, points: Tensor, key_points: Tensor, radius: float, smooth: bool
    ) -> Tensor:
        lengths = distances(points, key_points, points.dtype)
        inside = lengths < radius if smooth else lengths <= radius
        if smooth:  # the sine of what is left keeps its digits near the edge, and its sign
            bias = 2 * (math.pi / 2 * (1 - lengths.where(inside, 0) / radius)).sin().log()
        else:  # zeros that stay in the graph, for a smooth radius of 0 or infinity
            bias = lengths.masked_fill(inside, 0)
        return bias.masked_fill(~inside, -torch.inf)

    @staticmethod
    def _bound(
        offsets: Interval, points: Interval, key_points: Interval, radius: float, smooth: bool
    ) -> Tensor:
        return torch.where(least_distance(points, key_points) > radius * (1 + ROUNDING), -torch.inf, 0)

    @classmethod
    def _cutoff(cls, term: Term) -> Term | None:
        radius = term.numbers["radius"] * (1 + ROUNDING * term.numbers["smooth"])
        return None if radius == math.inf else cls._hard(term, radius)

    @classmethod
    def _hard(cls, term: Term, radius: float) -> Term:
        """On the points of another term."""
        return Term(
            cls, {name: term.operands[name] for name in cls._roles}, {"radius": radius, "smooth": False}
        )
