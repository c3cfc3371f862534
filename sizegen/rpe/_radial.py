"""The encoding that is any piecewise linear function of the distance between points."""

from typing import ClassVar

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
    greatest_distance,
    least_distance,
    look_up,
    per_head,
    table_bound,
    validate_points,
    visible_columns,
)
from sizegen._checks import require_positive
from sizegen.rpe._within import Within

_LEAST_FLOAT32_CUTOFF = 1e-30


class Radial(Encoding, name="radial"):
    """`table[h]`, interpolated linearly at `norm(x_i - x_j)`.

    Args:
        points: `(n, c)` or `(*batch, n, c)`.
        table: `(H, T)`, the values at T >= 2 evenly spaced knots on `[0, cutoff]`. The last one holds beyond.
            A knot of -inf hides every distance that would read it.
        cutoff: The distance of the last knot.
        key_points: The keys' points, for cross attention; by default `points`.
    """

    _roles: ClassVar = {**POINT_ROLES, "table": per_head("(H, T)")}
    _number_types: ClassVar = {"cutoff": float}
    _decays = True

    def __init__(
        self, points: Tensor, table: Tensor, cutoff: float, *, key_points: Tensor | None = None
    ) -> None:
        self.points = points
        self.key_points = points if key_points is None else key_points
        self.table = table
        self.cutoff = cutoff
        Radial._validate(self)
        self.cutoff = float(cutoff)

    def _validate(self) -> None:
        super()._validate()
        validate_points(self.points, self.key_points)
        if self.table.shape[1] < 2:
            raise ValueError(f"table must have at least 2 knots, not {self.table.shape[1]}")
        if isinstance(self.cutoff, Tensor):
            raise TypeError("cutoff must be a number, not a tensor: it gets no gradient")
        require_positive("cutoff", self.cutoff)

    def _check(self, layout: Layout) -> None:
        if layout.dtype == torch.float32 and self.cutoff < _LEAST_FLOAT32_CUTOFF:
            raise ValueError(
                f"Radial's cutoff, {self.cutoff}, is too small for float32 distances; "
                "scale the points and the cutoff up alike"
            )

    @staticmethod
    def _formula(
        rows: slice, cols: slice, points: Tensor, key_points: Tensor, table: Tensor, cutoff: float
    ) -> Tensor:
        position = _among_knots(distances(points, key_points, table.dtype).squeeze(-3), table, cutoff)
        knot = position.detach().nan_to_num().long()
        # Interpolating would turn -inf into NaN, so it stays out of the arithmetic.
        hides = table == -torch.inf
        table = table.masked_fill(hides, 0)
        next_hides, next_values = (torch.cat([x[:, 1:], x[:, -1:]], 1) for x in (hides, table))
        next_values = torch.where(next_hides, table, next_values)
        bias = torch.lerp(look_up(table, knot), look_up(next_values, knot), position - knot)
        hidden = hides[:, knot] | (next_hides[:, knot] & (position > knot))
        return bias.masked_fill(hidden, -torch.inf).movedim(0, -3)

    @staticmethod
    def _bound(
        offsets: Interval, points: Interval, key_points: Interval, table: Tensor, cutoff: float
    ) -> Tensor:
        nearest = _among_knots(least_distance(points, key_points) * (1 - ROUNDING), table, cutoff)
        farthest = _among_knots(greatest_distance(points, key_points) * (1 + ROUNDING), table, cutoff)
        return table_bound(table, Interval(nearest.floor(), farthest.ceil()))

    @classmethod
    def _cutoff(cls, term: Term) -> Term | None:
        table = term.operands["table"]
        last_visible, last = visible_columns(table)[1], table.shape[1] - 1
        radius = term.numbers["cutoff"] * last_visible / last * (1 + ROUNDING)
        return None if last_visible == last else Within._hard(term, radius)


def _among_knots(lengths: Tensor, table: Tensor, cutoff: float) -> Tensor:
    last = table.shape[1] - 1
    # Finite, so that distance 0 falls on the first knot however small the cutoff is.
    per_unit = torch.sym_min(last / cutoff, torch.finfo(lengths.dtype).max)
    return (lengths * per_unit).clamp(max=last)
