"""weight * |x_i - y_j|

The weight's gradient is the sum of dS * distance. In exact arithmetic each row's dS sums to zero; what rounding
leaves of that sum, times a typical distance, would be most of a float32 gradient's error. So the programs report
four sums, and `total` centres the distances.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sizegen.kernels.points import Points, add_forces, distances, magnification, pack_points
from sizegen.kernels.structs import Packing, Place, Tile, Tokens, View, view
from sizegen.kernels.tables import load_in_unit
from sizegen.kernels.tiles import add_vector, zero_vector

SUMS_PER_PARAMETER = 4


class Operands(NamedTuple):
    weight: View
    points: Points
    end: int = 1


class Gradients(NamedTuple):
    weight: View | None = None
    points: View | None = None
    key_points: View | None = None
    end: int = 1


def pack(operands: dict[str, Tensor], numbers: dict[str, Any], packing: Packing) -> tuple[Operands, int]:
    return Operands(view(operands["weight"]), pack_points(operands)), operands["points"].shape[3]


def total(sums: Tensor) -> Tensor:
    with_distance, plain, magnitude_with_distance, magnitude = sums.unbind(-1)
    return with_distance - plain * (magnitude_with_distance / magnitude).nan_to_num(0, 0, 0)


@triton.jit
def prepare(term: Operands, place: Place, V: tl.constexpr) -> tl.tuple:
    weight = load_in_unit(term.weight, place, 0, V)
    factor, reciprocal = magnification(term.points, weight)
    return weight, factor, reciprocal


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
    weight, factor, reciprocal = prepared
    lengths = distances(term.points, factor, tile, AXES, TRANSPOSED)
    return tl.fma(lengths, weight * reciprocal, logits), lengths


@triton.jit
def zero_sums(AXES: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    return zero_vector(V.outer), zero_vector(V.outer), zero_vector(V.outer), zero_vector(V.outer)


@triton.jit
def differentiate(
    sums: tl.tuple,
    into: Gradients,
    term: Operands,
    prepared: tl.tuple,
    tile: Tile,
    gradient: tl.tensor,
    lengths: tl.tensor,
    AXES: tl.constexpr,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    weight, factor, _ = prepared
    with_distance, plain, magnitude_with_distance, magnitude = sums
    if into.weight is not None:
        with_distance += tl.sum(gradient * lengths, 1)
        if not V.exact:  # beside the rounding of half precision, centring would gain nothing
            plain += tl.sum(gradient, 1)
            magnitude_with_distance += tl.sum(tl.abs(gradient) * lengths, 1)
            magnitude += tl.sum(tl.abs(gradient), 1)
    if into.points is not None or into.key_points is not None:
        by_distance = gradient * weight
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
    return with_distance, plain, magnitude_with_distance, magnitude


@triton.jit
def store_sums(
    sums: tl.tuple,
    into: Gradients,
    term: Operands,
    prepared: tl.tuple,
    place: Place,
    outer: Tokens,
    TRANSPOSED: tl.constexpr,
) -> None:
    _, _, reciprocal = prepared
    if into.weight is not None:
        for which in tl.static_range(4):
            add_vector(
                into.weight, place, outer, which, sums[which] * reciprocal if which % 2 == 0 else sums[which]
            )
