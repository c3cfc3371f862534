"""The terms that `Radial` stands for when it has a cell, types or cubic pieces.

A piece lies between two knots, and a cubic one also reads the knot on either side. Each row of the table is
padded once, so that the knots of every piece follow each other, and all rows are then joined.
"""

import itertools
from types import new_class
from typing import Any, ClassVar

import torch
from torch import Tensor

from sizegen._bias import (
    PERIODIC_ROLES,
    POINT_ROLES,
    ROUNDING,
    Encoding,
    Interval,
    Term,
    distance_range,
    fits_cpu_kernels,
    pair_distance,
    per_head,
    per_key,
    per_query,
    table_bound,
    visible_columns,
)
from sizegen.rpe._within import hard_radius

# A pair's pieces start at the key's less the query's: kernels subtract two such numbers in one step.
_TYPE_ROLES = {"start": per_query(integer=True), "key_start": per_key(integer=True)}


class _Spline(Encoding):
    """`peaks` is `(H, T)`. No type's piece rises above the greater of the peaks at its two ends."""

    # The knots in a unit of length, the last knot, and whether the pieces are cubic.
    _number_types: ClassVar = {"per_unit": float, "last": float, "cubic": bool}
    _decays = _is_of_distance = True

    @staticmethod
    def _pair(knots: Tensor, per_unit: Tensor, last: Tensor, cubic: bool, **own: Tensor) -> Tensor:
        position = (pair_distance(own, per_unit.dtype) * per_unit).clamp(max=last)
        piece = position.int()
        share = position - piece.to(position.dtype)
        if "start" in own:
            piece = piece + (own["key_start"][0] - own["start"][0])
        if cubic:
            return _catmull_rom(share, knots[piece], knots[piece + 1], knots[piece + 2], knots[piece + 3])
        low, high = knots[piece], knots[piece + 1]
        falls = high == -torch.inf  # which must stay out of products with 0
        rise = torch.where(falls | (low == -torch.inf), 0, high - low)
        return torch.where(falls & (share > 0), -torch.inf, share * rise + low)

    @staticmethod
    def _bound(offsets: Interval, peaks: Tensor, per_unit: float, **own: Any) -> Tensor:
        nearest, farthest = distance_range(own)
        return table_bound(peaks, Interval((nearest * per_unit).floor(), (farthest * per_unit).ceil()))

    @classmethod
    def _cutoff(cls, term: Term) -> Term | None:
        farthest = visible_columns(term.operands["peaks"])[1]
        radius = farthest / term.numbers["per_unit"] * (1 + ROUNDING)
        return None if farthest == term.numbers["last"] else hard_radius(term.operands, radius)

    @classmethod
    def _cpu_kernel(cls, term: Term) -> str | None:
        return "radial" if fits_cpu_kernels(term.operands) else None


def _catmull_rom(share: Tensor, before: Tensor, low: Tensor, high: Tensor, after: Tensor) -> Tensor:
    rise, slope = high - low, (high - before) * 0.5
    bend = rise - slope
    cubic = (after - low) * 0.5 - rise - bend
    return ((cubic * share + (bend - cubic)) * share + slope) * share + low


def _kind(periodic: bool, typed: bool) -> type[_Spline]:
    """Each form has only the operands that it reads."""
    name = "_".join(["periodic"] * periodic + ["typed"] * typed + ["spline"])
    roles = (PERIODIC_ROLES if periodic else POINT_ROLES) | (_TYPE_ROLES if typed else {})
    roles |= {"knots": per_head("(H, knots)"), "peaks": per_head("(H, T)")}
    return new_class(name, (_Spline,), {"name": name}, lambda body: body.update(_roles=roles))


_KINDS = {form: _kind(*form) for form in itertools.product((False, True), repeat=2)}


def spline_term(
    geometry: dict[str, Tensor],
    types: tuple[Tensor, Tensor] | None,
    table: Tensor,
    cutoff: float,
    cubic: bool,
) -> Term:
    """`types` are `(..., n, 1)`, and checked."""
    last, operands = table.shape[-1] - 1, dict(geometry)
    # A mirrored knot gives each end the slope 0. The piece of the last knot is read only at its start.
    ends = [table[..., 1:2], table, table[..., -2:-1]] if cubic else [table]
    knots = torch.cat([*ends, table[..., -1:]], -1)
    if types is not None:
        row = knots.shape[-1]
        operands |= {"start": types[0] * (-table.shape[2] * row), "key_start": types[1] * row}
    peaks = table.detach()
    if cubic:  # a piece stays below its four Bezier points
        peaks = peaks + (knots[..., 2:-1] - knots[..., :-3]).detach().abs() / 6
    operands |= {"knots": knots.flatten(1), "peaks": peaks if types is None else peaks.amax((1, 2))}
    numbers = {"per_unit": last / cutoff, "last": float(last), "cubic": cubic}
    return Term(_KINDS["cell" in geometry, types is not None], operands, numbers)
