"""Encodings of the Euclidean distance between points."""

import torch
from torch import Tensor

from sizegen._checks import require_positive, require_tensor
from sizegen.rpe._base import BuiltIn, Layout


class OfDistance(BuiltIn):
    """An encoding that is a function of the distance between a query's point and a key's."""

    def __init__(self, points: Tensor, key_points: Tensor | None) -> None:
        self.points = points
        self.key_points = points if key_points is None else key_points
        require_tensor("points", self.points, "(n, c) or (*batch, n, c)", 2)
        require_tensor("key_points", self.key_points, "(S, c) or (*batch, S, c)", 2)
        if points.shape[-1] == 0 or points.shape[-1] != self.key_points.shape[-1]:
            raise ValueError(
                "points and key_points must have the same number of coordinates, at least 1, "
                f"not {points.shape[-1]} and {self.key_points.shape[-1]}"
            )

    def _check(self, layout: Layout) -> None:
        self._check_tokens("points", self.points, layout.queries, layout.batch)
        self._check_tokens("key_points (by default, points)", self.key_points, layout.keys, layout.batch)

    def _distances(self, rows: slice, cols: slice, dtype: torch.dtype) -> Tensor:
        """`(*batch, rows, cols)`, from differences: torch.cdist's products cancel far from the origin."""
        difference = self.points[..., rows, None, :].to(dtype) - self.key_points[..., None, cols, :].to(dtype)
        squared = difference.square().sum(-1)
        coincident = squared == 0
        return squared.masked_fill(coincident, 1).sqrt().masked_fill(coincident, 0)

    def _real_points(self, real_queries: Tensor | None, real_keys: Tensor) -> tuple[Tensor, Tensor]:
        points = self.points if real_queries is None else self.points.where(real_queries[..., None], 0)
        return points, self.key_points.where(real_keys[..., None], 0)


class Distance(OfDistance):
    """`weight[h] * norm(x_i - x_j)`. With one coordinate and negative weights, this is ALiBi.

    Args:
        points: `(n, c)` or `(*batch, n, c)`.
        weight: `(H,)`.
        key_points: The keys' points, for cross attention; by default `points`.
    """

    def __init__(self, points: Tensor, weight: Tensor, *, key_points: Tensor | None = None) -> None:
        super().__init__(points, key_points)
        require_tensor("weight", weight, "(H,)", 1, 1)
        self.weight = weight

    def _tensors(self) -> dict[str, Tensor]:
        return {"points": self.points, "key_points": self.key_points, "weight": self.weight}

    def _check(self, layout: Layout) -> None:
        super()._check(layout)
        self._check_heads("weight", self.weight, layout)

    def _block(self, rows: slice, cols: slice, dtype: torch.dtype) -> Tensor:
        return self.weight.to(dtype)[:, None, None] * self._distances(rows, cols, dtype).unsqueeze(-3)

    def _without_padding(self, real_queries: Tensor | None, real_keys: Tensor) -> "Distance":
        points, key_points = self._real_points(real_queries, real_keys)
        return Distance(points, self.weight, key_points=key_points)


class Radial(OfDistance):
    """`table[h]`, interpolated linearly at `norm(x_i - x_j)`.

    Args:
        points: `(n, c)` or `(*batch, n, c)`.
        table: `(H, T)`, the values at T >= 2 evenly spaced knots on `[0, cutoff]`. The last one holds beyond.
            A knot of -inf hides every distance that would read it.
        cutoff: The distance of the last knot.
        key_points: The keys' points, for cross attention; by default `points`.
    """

    def __init__(
        self, points: Tensor, table: Tensor, cutoff: float, *, key_points: Tensor | None = None
    ) -> None:
        super().__init__(points, key_points)
        require_tensor("table", table, "(H, T)", 2, 2)
        if table.shape[1] < 2:
            raise ValueError(f"table must have at least 2 knots, not {table.shape[1]}")
        if isinstance(cutoff, Tensor):
            raise TypeError("cutoff must be a number, not a tensor: it gets no gradient")
        self.table = table
        self.cutoff = require_positive("cutoff", cutoff)

    def _tensors(self) -> dict[str, Tensor]:
        return {"points": self.points, "key_points": self.key_points, "table": self.table}

    def _check(self, layout: Layout) -> None:
        super()._check(layout)
        self._check_heads("table", self.table, layout)

    def _block(self, rows: slice, cols: slice, dtype: torch.dtype) -> Tensor:
        table, last = self.table.to(dtype), self.table.shape[1] - 1
        position = (self._distances(rows, cols, dtype) * (last / self.cutoff)).clamp(max=last)
        knot = position.detach().nan_to_num().long()
        # Interpolating would turn -inf into NaN, so it stays out of the arithmetic.
        hides = table == -torch.inf
        table = table.masked_fill(hides, 0)
        next_hides, next_values = (torch.cat([x[:, 1:], x[:, -1:]], 1) for x in (hides, table))
        next_values = torch.where(next_hides, table, next_values)
        bias = torch.lerp(table[:, knot], next_values[:, knot], position - knot)
        hidden = hides[:, knot] | (next_hides[:, knot] & (position > knot))
        return bias.masked_fill(hidden, -torch.inf).movedim(0, -3)

    def _without_padding(self, real_queries: Tensor | None, real_keys: Tensor) -> "Radial":
        points, key_points = self._real_points(real_queries, real_keys)
        return Radial(points, self.table, self.cutoff, key_points=key_points)
