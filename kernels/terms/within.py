"""-inf beyond a radius R. Inside it the bias is 0 or, if it is smooth, 2 log cos(pi r / 2R).

Neither needs a square root; csrc/cpu/attention/terms/within.simd.cpp derives the series. Distances are scaled
by the power of two that brings the radius near 1, so a square can only overflow for a hidden pair.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from sizegen.kernels.points import Points, add_pulls, extent_exponent, pack_points, power_of_two, squares
from sizegen.kernels.structs import INFINITY, Packing, Place, Tile, View, coded, decoded

_SERIES = tl.constexpr(
    (-0.4674011, -0.014678032, -9.6471776e-4, -7.7589513e-5, -6.8165452e-6, -6.2861619e-7, -5.9783e-8)
)
_POWERS = tl.constexpr(7)


class Operands(NamedTuple):
    exponent: int  # coded, of the radius
    limit: float  # the largest visible square, in units of 4^exponent
    points: Points
    end: int = 1


class Gradients(NamedTuple):
    points: View | None = None
    key_points: View | None = None
    end: int = 1


def pack(operands: dict[str, Tensor], numbers: dict[str, Any], packing: Packing) -> tuple[Operands, int]:
    """The constant is twice the number of axes, plus 1 if it is smooth."""
    mantissa, exponent = math.frexp(numbers["radius"])
    limit = mantissa**2 if numbers["smooth"] else _largest_square(mantissa)
    exponent = max(-300, min(exponent, 300)) if mantissa else -300
    size = 2 * operands["points"].shape[3] + numbers["smooth"]
    return Operands(coded(exponent), limit, pack_points(operands)), size


def _largest_square(root: float) -> float:
    """The last float32 whose rounded root is at most this one."""
    rounded = np.float32(root)
    halfway = ((float(rounded) + float(np.nextafter(rounded, np.float32(2)))) / 2) ** 2 if root < 1 else root
    square = np.float32(halfway)
    return float(np.nextafter(square, np.float32(0)) if float(square) > halfway else square)


@triton.jit
def prepare(term: Operands, place: Place, V: tl.constexpr) -> tl.tuple:
    """The factor, which must not overflow a coordinate, and the limit in its units."""
    exponent = decoded(term.exponent)
    power = tl.maximum(tl.minimum(tl.minimum(-exponent, 125 - extent_exponent(term.points)), 126), -126)
    rest = power_of_two(tl.minimum(tl.maximum(power + exponent, -126), 126))
    limit = tl.cast(term.limit, tl.float32) * rest * rest
    return power_of_two(power), limit


@triton.jit
def add(
    logits: tl.tensor,
    term: Operands,
    prepared: tl.tuple,
    tile: Tile,
    SIZE: tl.constexpr,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    factor, limit = prepared
    squared = squares(term.points, factor, tile, SIZE // 2, TRANSPOSED)
    if SIZE % 2 == 0:
        return tl.where(squared <= limit, logits, -INFINITY), 0
    else:
        share = tl.fma(squared, tl.div_rn(1.0, limit), 0.0)
        series = tl.full(share.shape, _SERIES[_POWERS - 1], tl.float32)
        for power in tl.static_range(_POWERS - 1, 0, -1):
            series = tl.fma(series, share, _SERIES[power - 1])
        # Only hidden pairs meet the floor. A negative argument would take a divergent branch of the logarithm.
        bias = tl.fma(series, share, 2 * tl.log(tl.maximum(1 - share, 2.0**-24)))
        return tl.where(share < 1, tl.fma(bias, V.unit, logits), -INFINITY), share


@triton.jit
def differentiate(
    sums: tl.tensor,
    into: Gradients,
    term: Operands,
    prepared: tl.tuple,
    tile: Tile,
    gradient: tl.tensor,
    share: tl.tensor,
    SIZE: tl.constexpr,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    if SIZE % 2 == 1 and (into.points is not None or into.key_points is not None):
        factor, limit = prepared
        slope = tl.full(share.shape, _POWERS * _SERIES[_POWERS - 1], tl.float32)
        for power in tl.static_range(_POWERS - 1, 0, -1):
            slope = tl.fma(slope, share, power * _SERIES[power - 1])
        pull = tl.where(share < 1, gradient * (slope - 2 / (1 - share)) * (2 * V.unit * factor / limit), 0.0)
        add_pulls(
            into.key_points if TRANSPOSED else into.points,
            term.points,
            factor,
            tile,
            pull,
            SIZE // 2,
            V,
            TRANSPOSED,
        )
    return sums
