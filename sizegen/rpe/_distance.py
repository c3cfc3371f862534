"""The encoding that is linear in the distance between points."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from sizegen._bias import (
    PERIODIC_ROLES,
    POINT_ROLES,
    Encoding,
    Interval,
    OfPoints,
    Part,
    Term,
    distance_range,
    distances,
    fits_cpu_kernels,
    greatest_distance,
    least_distance,
    pair_distance,
    per_head,
)

_WEIGHT = per_head("(H,)", dims=1)


class _PeriodicDistance(Encoding, name="periodic_distance"):
    _roles: ClassVar = {**PERIODIC_ROLES, "weight": _WEIGHT}
    _decays = _is_of_distance = True

    @staticmethod
    def _pair(weight: Tensor, **geometry: Tensor) -> Tensor:
        return weight[0] * pair_distance(geometry)

    @staticmethod
    def _bound(offsets: Interval, weight: Tensor, **geometry: Any) -> Tensor:
        return weight * torch.where(weight < 0, *distance_range(geometry))

    @classmethod
    def _cpu_kernel(cls, term: Term) -> str | None:
        return "distance" if fits_cpu_kernels(term.operands) else None


class Distance(OfPoints, name="distance"):
    """`weight[h] * norm(x_i - x_j)`. With one coordinate and negative weights, this is ALiBi.

    Args:
        points: `(n, c)` or `(*batch, n, c)`.
        weight: `(H,)`.
        key_points: The keys' points, for cross attention; by default `points`.
        cell: Makes space periodic. Its rows are the lattice vectors: `(c, c)`, `(*batch, c, c)` or, with `ptr`,
            `(G, c, c)`. With `f = (x_i - x_j) @ inv(cell)`, the distance is `norm((f - round(f)) @ cell)`. That
            is the nearest image's, unless the cell is skewed and that image is beyond half its least height.
    """

    _roles: ClassVar = {**POINT_ROLES, "weight": _WEIGHT}
    _decays = True

    def __init__(
        self, points: Tensor, weight: Tensor, *, key_points: Tensor | None = None, cell: Tensor | None = None
    ) -> None:
        self._keep(points, key_points, cell=cell)
        self.weight = weight
        Distance._validate(self)

    def _with_options(self, part: Part) -> Term:
        return Term(_PeriodicDistance, self._geometry(part) | {"weight": self.weight}, {})

    @staticmethod
    def _formula(rows: slice, cols: slice, points: Tensor, key_points: Tensor, weight: Tensor) -> Tensor:
        return Distance._at_distance(distances(points, key_points, weight.dtype), weight)

    @staticmethod
    def _at_distance(lengths: Tensor, weight: Tensor) -> Tensor:
        return weight[..., None] * lengths.to(weight.dtype)

    @staticmethod
    def _bound(offsets: Interval, points: Interval, key_points: Interval, weight: Tensor) -> Tensor:
        nearest, farthest = least_distance(points, key_points), greatest_distance(points, key_points)
        return weight * torch.where(weight < 0, nearest, farthest)
