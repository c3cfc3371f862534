"""The terms that `Radial` stands for when it has a cell, types or cubic pieces.

Each piece between two knots is a polynomial in the share of the way. Plain torch turns the table into their
coefficients once, so a pair reads one number for each power.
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
    pair_distance,
    per_head,
    per_key,
    per_query,
    table_bound,
    visible_columns,
)
from sizegen._modes import is_observed
from sizegen.rpe._within import hard_radius

_POWERS = ("constant", "linear", "quadratic", "cubic")  # each `(H, T)`, or `(H, Z * Z * T)`
# A pair's pieces start at the key's less the query's: kernels subtract two such numbers in one step.
_TYPE_ROLES = {"start": per_query(integer=True), "key_start": per_key(integer=True)}


class _Spline(Encoding):
    """`peaks` is `(H, T)`. No type's piece rises above the greater of the peaks at its two ends."""

    # The knots in a unit of length, the last knot, and whether any may be -inf.
    _number_types: ClassVar = {"per_unit": float, "last": float, "hides": bool}
    _typical_numbers: ClassVar = {"per_unit": 0.75, "last": 1.0}
    _decays = _is_of_distance = True

    @staticmethod
    def _pair(per_unit: Tensor, last: Tensor, hides: bool, **own: Tensor) -> Tensor:
        position = (pair_distance(own, per_unit.dtype) * per_unit).clamp(max=last)
        piece = position.int()
        share = position - piece.to(position.dtype)
        if "start" in own:
            piece = piece + (own["key_start"][0] - own["start"][0])
        constant, slope = own["constant"][piece], own["linear"][piece]
        if "cubic" in own:  # as two lines, since kernels read two tables at once
            return share * share * (share * own["cubic"][piece] + own["quadratic"][piece]) + (
                share * slope + constant
            )
        if not hides:
            return share * slope + constant
        falls = slope == -torch.inf  # which must stay out of products with 0
        return torch.where(falls & (share > 0), -torch.inf, constant + share * torch.where(falls, 0, slope))

    @staticmethod
    def _bound(offsets: Interval, peaks: Tensor, per_unit: float, **own: Any) -> Tensor:
        nearest, farthest = distance_range(own)
        return table_bound(peaks, Interval((nearest * per_unit).floor(), (farthest * per_unit).ceil()))

    @classmethod
    def _cutoff(cls, term: Term) -> Term | None:
        farthest = visible_columns(term.operands["peaks"])[1]
        radius = farthest / term.numbers["per_unit"] * (1 + ROUNDING)
        return None if farthest == term.numbers["last"] else hard_radius(term.operands, radius)


def _kind(periodic: bool, typed: bool, cubic: bool) -> type[_Spline]:
    """Each form has only the operands that it reads."""
    name = "_".join(["periodic"] * periodic + ["typed"] * typed + ["cubic"] * cubic + ["radial"])
    roles = (PERIODIC_ROLES if periodic else POINT_ROLES) | (_TYPE_ROLES if typed else {})
    roles |= dict.fromkeys([*_POWERS[: 4 if cubic else 2], "peaks"], per_head("(H, pieces)"))
    return new_class(name, (_Spline,), {"name": name}, lambda body: body.update(_roles=roles))


_KINDS = {form: _kind(*form) for form in itertools.product((False, True), repeat=3) if any(form)}


def spline_term(
    geometry: dict[str, Tensor],
    types: tuple[Tensor, Tensor] | None,
    table: Tensor,
    cutoff: float,
    cubic: bool,
) -> Term:
    """`types` are `(..., n, 1)`, and checked."""
    knots, operands = table.shape[-1], dict(geometry)
    if types is not None:
        operands |= {"start": types[0] * (-table.shape[2] * knots), "key_start": types[1] * knots}
    coefficients, peaks = _cubic_pieces(table) if cubic else _linear_pieces(table)
    operands |= {name: x.flatten(1) for name, x in zip(_POWERS, coefficients, strict=False)}
    operands["peaks"] = peaks.detach() if types is None else peaks.detach().amax((1, 2))
    # Guarding against -inf costs each pair five steps. Only a plain call on a CPU can look at no cost.
    can_look = table.is_cpu and not torch.compiler.is_compiling() and not is_observed([table])
    hides = not cubic and (not can_look or bool((table == -torch.inf).any()))
    numbers = {"per_unit": (knots - 1) / cutoff, "last": float(knots - 1), "hides": hides}
    return Term(_KINDS["cell" in geometry, types is not None, cubic], operands, numbers)


def _next(knots: Tensor) -> Tensor:
    """The last knot follows itself, so its piece is constant."""
    return torch.cat([knots[..., 1:], knots[..., -1:]], -1)


def _linear_pieces(table: Tensor) -> tuple[list[Tensor], Tensor]:
    hides = table == -torch.inf
    finite = table.masked_fill(hides, 0)
    return [table, (_next(finite) - finite).masked_fill(_next(hides), -torch.inf)], table


def _cubic_pieces(table: Tensor) -> tuple[list[Tensor], Tensor]:
    """Catmull-Rom's slopes in Hermite's basis. A piece stays below its four Bezier points."""
    slope = torch.nn.functional.pad((table[..., 2:] - table[..., :-2]) / 2, (1, 1))
    rise, next_slope = _next(table) - table, _next(slope)
    coefficients = [table, slope, 3 * rise - 2 * slope - next_slope, slope + next_slope - 2 * rise]
    return coefficients, table + slope.abs() / 3
