"""Distances between query and key points, and the gradients of their coordinates."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sizegen.kernels.structs import Tile, View, view
from sizegen.kernels.tiles import add_vector, load_quad


class Cloud(NamedTuple):
    points: View  # padded with zeros to whole fours of coordinates
    rests: View | None  # what rounding them to float32 lost
    extent: Any  # the largest magnitude of a coordinate
    end: int = 1


class Points(NamedTuple):
    rows: Cloud
    keys: Cloud
    end: int = 1


def pack_points(operands: dict[str, Tensor]) -> Points:
    def in_fours(points: Tensor) -> Tensor:
        return torch.constant_pad_nd(points, (0, -points.shape[3] % 4)).contiguous()

    def cloud(name: str) -> Cloud:
        points, rests = in_fours(operands[name]), operands.get(f"{name}_rest")
        extent = torch.linalg.vector_norm(points, torch.inf)
        return Cloud(view(points), None if rests is None else view(in_fours(rests)), extent)

    rows, keys = operands["points"], operands["key_points"]
    same = "points_rest" not in operands and (rows.data_ptr(), rows.shape, rows.stride()) == (
        keys.data_ptr(),
        keys.shape,
        keys.stride(),
    )
    of_queries = cloud("points")
    return Points(of_queries, of_queries if same else cloud("key_points"))


@triton.jit
def _exponent(number: tl.tensor) -> tl.tensor:
    return (number.to(tl.int32, bitcast=True) >> 23 & 255) - 127


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((127 + exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def extent_exponent(points: Points) -> tl.tensor:
    return _exponent(tl.maximum(tl.load(points.rows.extent), tl.load(points.keys.extent)))


@triton.jit
def magnification(points: Points, steepness: tl.tensor) -> tl.tuple:
    """A power of two to scale the points by, and its reciprocal. `steepness` is how fast the term changes.

    It is 1, unless squared distances would overflow, or those that the term can tell apart would underflow.
    """
    extent = extent_exponent(points)
    least = tl.where(steepness == 0, 0, _exponent(steepness)) - 33
    power = tl.minimum(tl.maximum(tl.minimum(56 - extent, 0), least), 125 - extent)
    return power_of_two(power), power_of_two(-power)


@triton.jit
def _differences(
    rows: View, keys: View, factor: tl.tensor, tile: Tile, axis: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tuple:
    of_query = load_quad(rows, tile.place.batch, 0, tile.rows, axis)
    of_key = load_quad(keys, tile.place.batch, 0, tile.keys, axis)
    outer, inner = (of_key, of_query) if TRANSPOSED else (of_query, of_key)
    result = ()
    for index in tl.static_range(4):
        result = result + (tl.fma(inner[index][None, :], -factor, (outer[index] * factor)[:, None]),)  # type: ignore[assignment]
    return result


@triton.jit
def _displacements(
    points: Points, factor: tl.tensor, tile: Tile, axis: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tuple:
    """The outer points minus the inner ones, times `factor`, along four axes from `axis`."""
    along = _differences(points.rows.points, points.keys.points, factor, tile, axis, TRANSPOSED)
    if points.rows.rests is None:
        return along
    else:
        rests = _differences(points.rows.rests, points.keys.rests, factor, tile, axis, TRANSPOSED)
        return along[0] + rests[0], along[1] + rests[1], along[2] + rests[2], along[3] + rests[3]


@triton.jit
def squares(
    points: Points, factor: tl.tensor, tile: Tile, AXES: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """Of the distances times `factor`."""
    along = _displacements(points, factor, tile, 0, TRANSPOSED)
    squared = along[0] * along[0]
    for index in tl.static_range(1, min(AXES, 4)):
        squared = tl.fma(along[index], along[index], squared)
    if AXES > 4:
        for axis in range(4, AXES, 4):
            further = _displacements(points, factor, tile, axis, TRANSPOSED)
            for index in tl.static_range(4):
                squared = tl.fma(further[index], further[index], squared)
    return squared


@triton.jit
def distances(
    points: Points, factor: tl.tensor, tile: Tile, AXES: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """Times `factor`."""
    return tl.sqrt(squares(points, factor, tile, AXES, TRANSPOSED))


@triton.jit
def add_forces(
    into: View,
    points: Points,
    factor: tl.tensor,
    tile: Tile,
    by_distance: tl.tensor,
    lengths: tl.tensor,
    AXES: tl.constexpr,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """The gradient of the outer points, which is 0 at distance 0.

    `by_distance` is that of the true distances, in the logits' unit, and `lengths` are those times `factor`.
    """
    pull = tl.where(lengths > 0, by_distance / tl.where(lengths > 0, lengths, 1.0), 0.0)
    add_pulls(into, points, factor, tile, pull, AXES, V, TRANSPOSED)


@triton.jit
def add_pulls(
    into: View,
    points: Points,
    factor: tl.tensor,
    tile: Tile,
    pull: tl.tensor,
    AXES: tl.constexpr,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """The gradient of each outer point is the sum of `pull` times its displacements, which `factor` has scaled."""
    for axis in range(0, AXES, 4):
        along = _displacements(points, factor, tile, axis, TRANSPOSED)
        for index in tl.static_range(min(AXES, 4)):
            if AXES <= 4 or axis + index < AXES:
                total = tl.sum(pull * along[index], 1) * (1 / V.unit)
                add_vector(into, tile.place, tile.outer, axis + index, total)
