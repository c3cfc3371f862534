"""The encoding that hides the points beyond a radius."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from sizegen._bias import (
    PERIODIC_ROLES,
    POINT_ROLES,
    ROUNDING,
    Encoding,
    Interval,
    Layout,
    OfPoints,
    Part,
    Term,
    distance_range,
    distances,
    fits_cpu_kernels,
    least_distance,
    pair_distance,
)

_SMOOTH_FLOAT32_RADII = (1e-15, 1e15)  # the kernels divide by the square


class _Ball(Encoding):
    """What `Within` is with a cell and without."""

    _number_types: ClassVar = {"radius": float, "smooth": bool}
    _typical_numbers: ClassVar = {"radius": 1.25}
    _is_of_distance = True

    @staticmethod
    def _at_distance(lengths: Tensor, radius: Any, smooth: bool) -> Tensor:
        inside = lengths < radius if smooth else lengths <= radius
        if smooth:  # the sine of what is left keeps its digits near the edge, and its sign
            bias = 2 * (math.pi / 2 * (1 - torch.where(inside, lengths, 0) / radius)).sin().log()
        else:  # zeros that stay in the graph, for a smooth radius of 0 or infinity
            bias = torch.where(inside, 0, lengths)
        return torch.where(inside, bias, -torch.inf)

    @classmethod
    def _cutoff(cls, term: Term) -> Term | None:
        radius = term.numbers["radius"] * (1 + ROUNDING * term.numbers["smooth"])
        return None if radius == math.inf else hard_radius(term.operands, radius)


class _PeriodicWithin(_Ball, name="periodic_within"):
    _roles: ClassVar = PERIODIC_ROLES

    @staticmethod
    def _pair(radius: Tensor, smooth: bool, **geometry: Tensor) -> Tensor:
        return _Ball._at_distance(pair_distance(geometry), radius, smooth)

    @staticmethod
    def _bound(offsets: Interval, radius: float, smooth: bool, **geometry: Interval) -> Tensor:
        return torch.where(distance_range(geometry).low > radius, -torch.inf, 0)

    @classmethod
    def _cpu_kernel(cls, term: Term) -> str | None:
        return "within" if fits_cpu_kernels(term.operands) else None


class Within(OfPoints, _Ball, name="within"):
    """0 where `norm(x_i - x_j) <= radius`, and -inf elsewhere. The time follows the number of neighbours.

    Args:
        points: `(n, c)` or `(*batch, n, c)`, in any order.
        radius: From 0, where a point sees those that coincide with it, to infinity.
        key_points: The keys' points, for cross attention; by default `points`.
        smooth: Gives `2 log cos(pi r / (2 radius))` at a distance r inside the radius. A pair's weight then
            fades to 0, so the output is continuous in the points, and they get a gradient.
        cell: Makes space periodic, as in `Distance`. The radius may be at most half the cell's least height.
    """

    _roles: ClassVar = POINT_ROLES

    def __init__(
        self,
        points: Tensor,
        radius: float,
        *,
        key_points: Tensor | None = None,
        smooth: bool = False,
        cell: Tensor | None = None,
    ) -> None:
        self._keep(points, key_points, cell=cell)
        self.radius = radius
        self.smooth = smooth
        Within._validate(self)

    def _validate(self) -> None:
        super()._validate()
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

    def _with_options(self, part: Part) -> Term:
        operands = self._geometry(part, float(self.radius))
        operands = {name: x if self.smooth else x.detach() for name, x in operands.items()}
        return Term(_PeriodicWithin, operands, Within._numbers(self))

    @staticmethod
    def _formula(
        rows: slice, cols: slice, points: Tensor, key_points: Tensor, radius: float, smooth: bool
    ) -> Tensor:
        return _Ball._at_distance(distances(points, key_points, points.dtype), radius, smooth)

    @staticmethod
    def _bound(
        offsets: Interval, points: Interval, key_points: Interval, radius: float, smooth: bool
    ) -> Tensor:
        return torch.where(least_distance(points, key_points) > radius * (1 + ROUNDING), -torch.inf, 0)


def hard_radius(operands: Mapping[str, Tensor], radius: float) -> Term:
    """`Within`, on the points and any cell among another term's operands."""
    kind = _PeriodicWithin if "cell" in operands else Within
    return Term(kind, {name: operands[name] for name in kind._roles}, {"radius": radius, "smooth": False})
