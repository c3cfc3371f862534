"""A table, interpolated linearly at |x_i - y_j|."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sizegen.kernels.points import Points, add_forces, distances, magnification, pack_points
from sizegen.kernels.structs import INFINITY, Packing, Place, Tile, View, coded, decoded, view
from sizegen.kernels.tables import add_to_columns, in_unit, look_up, row_of

_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


class Operands(NamedTuple):
    table: View  # the knots, and then the rise from each to the next, which is 0 for the last
    last: int  # coded
    knots_per_unit: float
    points: Points
    end: int = 1


class Gradients(NamedTuple):
    table: View | None = None
    points: View | None = None
    key_points: View | None = None
    end: int = 1


def pack(operands: dict[str, Tensor], numbers: dict[str, Any], packing: Packing) -> tuple[Operands, int]:
    table = in_unit(operands["table"], packing.unit)
    rises = table.diff(append=table[:, -1:]).masked_fill(table == -math.inf, 0)
    last = table.shape[1] - 1
    # Finite, so that distance 0 falls on the first knot however small the cutoff is.
    per_unit = min(last / numbers["cutoff"], _LARGEST.value)
    packed = Operands(view(torch.cat([table, rises], 1)), coded(last), per_unit, pack_points(operands))
    return packed, operands["points"].shape[3]


@triton.jit
def prepare(term: Operands, place: Place, V: tl.constexpr) -> tl.tuple:
    """The factor that distances are scaled by, and the knots in one unit of those."""
    per_unit = tl.cast(term.knots_per_unit, tl.float32)
    factor, reciprocal = magnification(term.points, per_unit)
    scaled = tl.minimum(per_unit * reciprocal, _LARGEST)
    return factor, scaled


@triton.jit
def _among_knots(term: Operands, knots_per_scaled_unit: tl.tensor, lengths: tl.tensor) -> tl.tensor:
    """NaN falls on the last knot, so that it can serve as an index."""
    position, last = lengths * knots_per_scaled_unit, decoded(term.last).to(tl.float32)
    return tl.where(position < last, position, last)


@triton.jit
def _rise(term: Operands, tile: Tile, knot: tl.tensor) -> tl.tensor:
    return look_up(row_of(term.table, tile) + decoded(term.last) + 1, knot)


@triton.jit
def add(
    logits: tl.tensor,
    term: Operands,
    prepared: tl.tuple,
    tile: Tile,
    AXES: tl.constexpr,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    factor, knots_per_scaled_unit = prepared
    lengths = distances(term.points, factor, tile, AXES, TRANSPOSED)
    position = _among_knots(term, knots_per_scaled_unit, lengths)
    knot = position.to(tl.int32)
    past_knot = position - knot.to(tl.float32)
    # A rise of -inf must not be multiplied by 0. On a knot it is 0, or NaN if the distance is.
    on_knot = tl.minimum(lengths, 0.0, propagate_nan=tl.PropagateNan.ALL)
    rise = tl.where(past_knot > 0, _rise(term, tile, knot), on_knot)
    return logits + tl.fma(past_knot, rise, look_up(row_of(term.table, tile), knot)), lengths


@triton.jit
def differentiate(
    sums: tl.tensor,
    into: Gradients,
    term: Operands,
    prepared: tl.tuple,
    tile: Tile,
    gradient: tl.tensor,
    lengths: tl.tensor,
    AXES: tl.constexpr,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    factor, knots_per_scaled_unit = prepared
    position = _among_knots(term, knots_per_scaled_unit, lengths)
    if into.table is not None:
        add_to_columns(into.table, decoded(term.last), tile, gradient, position)
    if into.points is not None or into.key_points is not None:
        rise = _rise(term, tile, position.to(tl.int32))
        # The gradient comes first: it is 0 where a slope is so steep that its product would overflow.
        by_distance = gradient * tl.where(rise == -INFINITY, 0.0, rise) * term.knots_per_unit
        add_forces(
            into.key_points if TRANSPOSED else into.points,
            term.points,
            factor,
            tile,
            by_distance,
            lengths,
            AXES,
            V,
            TRANSPOSED,
        )
    return sums
