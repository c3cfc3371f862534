"""The encoding that is linear in the distance between points."""

from typing import ClassVar

import torch
from torch import Tensor

from sizegen._bias import (
    POINT_ROLES,
    Encoding,
    Interval,
    distances,
    greatest_distance,
    least_distance,
    per_head,
    validate_points,
)


class Distance(Encoding, name="distance"):
    """`weight[h] * norm(x_i - x_j)`. With one coordinate and negative weights, this is ALiBi.

    Args:
        points: `(n, c)` or `(*batch, n, c)`.
        weight: `(H,)`.
        key_points: The keys' points, for cross attention; by default `points`.
    """

    _roles: ClassVar = {**POINT_ROLES, "weight": per_head("(H,)", dims=1)}
    _decays = True

    def __init__(self, points: Tensor, weight: Tensor, *, key_points: Tensor | None = None) -> None:
        self.points = points
        self.key_points = points if key_points is None else key_points
        self.weight = weight
        Distance._validate(self)

    def _validate(self) -> None:
        super()._validate()
        validate_points(self.points, self.key_points)

    @staticmethod
    def _formula(rows: slice, cols: slice, points: Tensor, key_points: Tensor, weight: Tensor) -> Tensor:
        return weight[..., None] * distances(points, key_points, weight.dtype)

    @staticmethod
    def _bound(offsets: Interval, points: Interval, key_points: Interval, weight: Tensor) -> Tensor:
        nearest, farthest = least_distance(points, key_points), greatest_distance(points, key_points)
        return weight * torch.where(weight < 0, nearest, farthest)
