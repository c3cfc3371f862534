"""A table, interpolated linearly at |x_i - y_j|."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sizegen.kernels.column_sums import add_to_columns
from sizegen.kernels.points import Points, add_forces, distances, magnification, pack_points
from sizegen.kernels.structs import INFINITY, Packing, Place, Tile, View, coded, decoded, view
from sizegen.kernels.tables import INTERPRETED, SHORT, in_unit, look_up_two, row_of, width_of

SUMS_BY_WARP = True
_WHOLE = tl.constexpr(2.0**23)  # from here on, the last bit of a float32 counts 1
_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


class Operands(NamedTuple):
    table: View  # each knot, and beside it the rise to the next, which is 0 for the last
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
    """The constant is four times the number of axes, plus the table's `width_of`."""
    table = in_unit(operands["table"], packing.unit)
    rises = table.diff(append=table[:, -1:]).masked_fill(table == -math.inf, 0)
    last = table.shape[1] - 1
    # Finite, so that distance 0 falls on the first knot however small the cutoff is.
    per_unit = min(last / numbers["cutoff"], _LARGEST.value)
    packed = Operands(
        view(torch.stack([table, rises], 2).flatten(1)), coded(last), per_unit, pack_points(operands)
    )
    return packed, 4 * operands["points"].shape[3] + width_of(last + 1)


@triton.jit
def prepare(term: Operands, place: Place, V: tl.constexpr) -> tl.tuple:
    """The factor that distances are scaled by, and the knots in one unit of those."""
    per_unit = tl.cast(term.knots_per_unit, tl.float32)
    factor, reciprocal = magnification(term.points, per_unit)
    scaled = tl.minimum(per_unit * reciprocal, _LARGEST)
    return factor, scaled


@triton.jit
def _among_knots(
    term: Operands, knots_per_scaled_unit: tl.tensor, lengths: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    """The knot below each length, and how far past it that is. NaN is NaN past some knot."""
    last = decoded(term.last).to(tl.float32)
    position = tl.minimum(lengths * knots_per_scaled_unit, last, propagate_nan=tl.PropagateNan.ALL)
    if INTERPRETED:
        knot = tl.where(position >= 0, position, 0.0).to(tl.int32)
        return knot, position - knot.to(tl.float32)
    elif WIDTH == SHORT:  # the sum's low bits are the knot, which spares two slow conversions
        shifted = tl.inline_asm_elementwise(
            "add.rm.f32 $0, $1, 0f4B000000;", "=f,f", [position], tl.float32, True, 1
        )
        return shifted.to(tl.int32, bitcast=True), position - (shifted - _WHOLE)
    else:  # unlike Triton's own conversion, this one is defined for NaN
        knot = tl.inline_asm_elementwise("cvt.rzi.s32.f32 $0, $1;", "=r,f", [position], tl.int32, True, 1)
        return knot, position - knot.to(tl.float32)


@triton.jit
def bias(
    term: Operands,
    prepared: tl.tuple,
    tile: Tile,
    SIZE: tl.constexpr,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    factor, knots_per_scaled_unit = prepared
    lengths = distances(term.points, factor, tile, SIZE // 4, TRANSPOSED)
    knot, past = _among_knots(term, knots_per_scaled_unit, lengths, SIZE % 4)
    value, rise = look_up_two(row_of(term.table, tile), decoded(term.last), knot, SIZE % 4)
    # A rise of -inf must not be multiplied by 0.
    return tl.where(past == 0, value, tl.fma(past, rise, value)), (lengths, knot, past, rise)


@triton.jit
def differentiate(
    sums: tl.tensor,
    into: Gradients,
    term: Operands,
    prepared: tl.tuple,
    tile: Tile,
    gradient: tl.tensor,
    reused: tl.tuple,
    SIZE: tl.constexpr,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    factor, _ = prepared
    lengths, knot, past, rise = reused
    if into.table is not None:
        add_to_columns(into.table, decoded(term.last), tile, gradient, knot, past, SIZE % 4, V)
    if into.points is not None or into.key_points is not None:
        # The gradient comes first: it is 0 where a slope is so steep that its product would overflow.
        by_distance = gradient * tl.where(rise == -INFINITY, 0.0, rise) * term.knots_per_unit
        add_forces(
            into.key_points if TRANSPOSED else into.points,
            term.points,
            factor,
            tile,
            by_distance,
            lengths,
            SIZE // 4,
            V,
            TRANSPOSED,
        )
    return sums
