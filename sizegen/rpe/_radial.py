"""The encoding that is any piecewise linear or cubic function of the distance between points."""

from typing import ClassVar

import torch
from torch import Tensor

from sizegen._bias import (
    POINT_ROLES,
    ROUNDING,
    Interval,
    Layout,
    OfPoints,
    Part,
    Term,
    checked_knots,
    checked_types,
    distances,
    greatest_distance,
    least_distance,
    look_up,
    per_head,
    per_key,
    per_query,
    require_integers,
    require_interpolation,
    table_bound,
    visible_columns,
)
from sizegen._checks import require_positive, require_tensor
from sizegen.rpe._splines import spline_term
from sizegen.rpe._within import hard_radius

_LEAST_FLOAT32_CUTOFF = 1e-30
_SPLINE_FLOAT32_CUTOFFS = (1e-15, 1e15)  # their kernels square distances
_TYPE_ROLES = {"types": per_query(), "key_types": per_key()}


class Radial(OfPoints, name="radial"):
    """`table[h]`, interpolated at `norm(x_i - x_j)`.

    Args:
        points: `(n, c)` or `(*batch, n, c)`.
        table: `(H, T)`, the values at T >= 2 evenly spaced knots on `[0, cutoff]`. The last one holds beyond.
            A knot of -inf hides every distance that would read it.
        cutoff: The distance of the last knot.
        key_points: The keys' points, for cross attention; by default `points`.
        cell: Makes space periodic, as in `Distance`.
        types: `(n,)` or `(*batch, n)` integers z, from 0 to Z - 1. The table is then `(H, Z, Z, T)`, and a pair
            reads `table[h, z_i, z_j]`.
        key_types: The keys' types, for cross attention; by default `types`.
        interpolation: `"linear"`, or `"cubic"` for Catmull-Rom's spline with slope 0 at the first and the last
            knot. Its gradient is continuous in the points, and its knots must be finite.
    """

    _roles: ClassVar = {**POINT_ROLES, "table": per_head("(H, T)")}
    _number_types: ClassVar = {"cutoff": float}
    _decays = True

    def __init__(
        self,
        points: Tensor,
        table: Tensor,
        cutoff: float,
        *,
        key_points: Tensor | None = None,
        cell: Tensor | None = None,
        types: Tensor | None = None,
        key_types: Tensor | None = None,
        interpolation: str = "linear",
    ) -> None:
        self._keep(
            points,
            key_points,
            cell=cell,
            types=types,
            key_types=types if key_types is None else key_types,
            interpolation=None if require_interpolation(interpolation) == "linear" else interpolation,
        )
        self.table = table
        self.cutoff = cutoff
        Radial._validate(self)
        self.cutoff = float(cutoff)

    def _validate(self) -> None:
        self._validate_points()
        if self._option("types") is not None:
            self._validate_types()
        elif self._option("key_types") is not None:
            raise ValueError("key_types needs types, which are those of the queries")
        else:
            require_tensor("table", self.table, "(H, T) or, with types, (H, Z, Z, T)", 2, 2)
        if self.table.shape[-1] < 2:
            raise ValueError(f"table must have at least 2 knots, not {self.table.shape[-1]}")
        if isinstance(self.cutoff, Tensor):
            raise TypeError("cutoff must be a number, not a tensor: it gets no gradient")
        require_positive("cutoff", self.cutoff)

    def _validate_types(self) -> None:
        require_tensor("with types, table", self.table, "(H, Z, Z, T)", 4, 4)
        if self.table.shape[1] == 0 or self.table.shape[2] == 0:
            raise ValueError(f"table must have at least 1 type, not the shape {tuple(self.table.shape)}")
        for name, points in zip(_TYPE_ROLES, (self.points, self.key_points), strict=True):
            types = self._option(name)
            require_tensor(name, types, "(n,) or (*batch, n)", 1)
            require_integers(name, types)
            if types.shape[-1] != points.shape[-2]:
                raise ValueError(
                    f"{name} must have one entry for each of the {points.shape[-2]} points, "
                    f"not the shape {tuple(types.shape)}"
                )

    def _check(self, layout: Layout) -> None:
        if self._option("types") is not None:
            for name, role in _TYPE_ROLES.items():
                role.check("Radial", name, self._option(name)[..., None], layout)
            Radial._roles["table"].check("Radial", "table", self.table.flatten(1), layout)
        least, most = _SPLINE_FLOAT32_CUTOFFS if self._has_options() else (_LEAST_FLOAT32_CUTOFF, torch.inf)
        if layout.dtype == torch.float32 and not least <= self.cutoff <= most:
            small = self.cutoff < least
            raise ValueError(
                f"Radial's cutoff, {self.cutoff}, is too {'small' if small else 'large'} for float32 distances; "
                f"scale the points and the cutoff {'up' if small else 'down'} alike"
            )

    def _with_options(self, part: Part) -> Term:
        table, types = self.table.to(part.dtype), None
        cubic = require_interpolation(self._option("interpolation") or "linear") == "cubic"
        if self._option("types") is not None:
            of_queries, of_keys = part.of(
                self._option("types")[..., None], self._option("key_types")[..., None]
            )
            types = (
                checked_types(of_queries, table.shape[1], "types"),
                checked_types(of_keys, table.shape[2], "key_types"),
            )
        table = table + checked_knots(table.detach()) if cubic else table
        return spline_term(self._geometry(part), types, table, self.cutoff, cubic)

    @staticmethod
    def _formula(
        rows: slice, cols: slice, points: Tensor, key_points: Tensor, table: Tensor, cutoff: float
    ) -> Tensor:
        return Radial._at_distance(distances(points, key_points, table.dtype), table, cutoff)

    @staticmethod
    def _at_distance(lengths: Tensor, table: Tensor, cutoff: float) -> Tensor:
        position = _among_knots(lengths.to(table.dtype).squeeze(-3), table, cutoff)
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
        return None if last_visible == last else hard_radius(term.operands, radius)


def _among_knots(lengths: Tensor, table: Tensor, cutoff: float) -> Tensor:
    last = table.shape[1] - 1
    # Finite, so that distance 0 falls on the first knot however small the cutoff is.
    per_unit = torch.sym_min(last / cutoff, torch.finfo(lengths.dtype).max)
    return (lengths * per_unit).clamp(max=last)
