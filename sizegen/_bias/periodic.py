"""Distances between points that repeat with a cell, whose rows are the lattice vectors.

A pair's difference is `x_i - x_j - round(f_i - f_j) @ cell`, with f the fractional coordinates. Only that
rounding reads f. So a pair inside the cell is as exact as without one, and no gradient passes through an inverse.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from sizegen._bias.intervals import Interval
from sizegen._bias.points import ROUNDING, greatest_distance, least_distance, near_the_origin
from sizegen._bias.roles import Layout, per_key, per_query
from sizegen._checks import require_broadcast, require_device, require_tensor
from sizegen._modes import OP_TAGS

PERIODIC_ROLES = {
    # Moved by whole lattice vectors to within one cell of the origin.
    "points": per_query(),
    "key_points": per_key(),
    "fractions": per_query(),
    "key_fractions": per_key(),
    # The distances from the cell's faces. They order the tokens, and bound a tile.
    "places": per_query(coordinates=True),
    "key_places": per_key(coordinates=True),
    "cell": per_query(),  # flattened
    "measures": per_query(),  # the last result of `measured_cell`
}
_MOST_KERNEL_AXES = 3  # as in csrc/cpu/attention/lattice.h
_FLATTEST = 1e-6  # a height over its vector's length
_FLOAT32_SIZES = (1e-15, 1e15)  # the kernels square distances
_SLACK = 2.0**-19  # what float32 may lose of a distance, over the cell's longest

torch.library.define(
    "sizegen::measured_cell",
    "(Tensor cell, float radius, ScalarType dtype) -> (Tensor inverse, Tensor measures)",
    tags=OP_TAGS,
)
measured_cell = torch.ops.sizegen.measured_cell.default


def validate_cell(cell: Tensor, points: Tensor) -> None:
    require_tensor("cell", cell, "(c, c), (*batch, c, c) or, with ptr, (G, c, c)", 2)
    axes = points.shape[-1]
    if cell.shape[-2] != axes or cell.shape[-1] != axes:
        raise ValueError(
            f"cell must end in the shape ({axes}, {axes}), with a lattice vector in each row, "
            f"not {tuple(cell.shape)}"
        )


def check_cell(owner: str, cell: Tensor, layout: Layout) -> None:
    require_device(f"{owner}'s cell", cell, layout)
    if layout.segments is None:
        require_broadcast(f"{owner}'s cell", cell.shape[:-2], layout.batch, "the query's batch dimensions")
    else:
        require_broadcast(f"{owner}'s cell", cell.shape[:-2], (len(layout.segments) - 1,), "the segments")


def periodic_operands(
    clouds: tuple[Tensor, Tensor],
    segments: tuple[Tensor | None, Tensor | None],
    cell: Tensor,
    dtype: torch.dtype,
    radius: float = 0.0,
) -> dict[str, Tensor]:
    """Each `(..., n, columns)`, from the queries' and the keys' points. No neighbour in `radius` may be lost."""
    cell = cell.double()
    inverse, measures = measured_cell(cell.detach(), radius, dtype)
    of_cell = cell, inverse, measures[..., None, :]
    same = clouds[1] is clouds[0] and segments[1] is segments[0]  # then both sides share one ordering
    moved = _moved_together([clouds[1]] if same else list(clouds), segments)
    queries = _of_one_side(moved[0], segments[0], of_cell, dtype)
    keys = queries if same else _of_one_side(moved[1], segments[1], of_cell, dtype)
    return {
        name: (keys if role.per == "key" else queries)[name.removeprefix("key_")]
        for name, role in PERIODIC_ROLES.items()
    }


def _moved_together(clouds: list[Tensor], segments: tuple[Tensor | None, Tensor | None]) -> list[Tensor]:
    """In float64. A shift of many cells that all points share would drown the cell's gradient in rounding."""
    clouds = [cloud[None, None] for cloud in clouds]
    moved = near_the_origin(clouds, clouds[-1].isfinite(), segments[1], segments[0])
    return [cloud[0, 0] for cloud in moved]


def _of_one_side(
    points: Tensor, segments: Tensor | None, of_cell: tuple[Tensor, ...], dtype: torch.dtype
) -> dict[str, Tensor]:
    cell, inverse, measures = (_of_each_token(x, segments, points.shape[-2]) for x in of_cell)
    fractions = _times(points.detach(), inverse)
    shifts = fractions.trunc().nan_to_num(0, 0, 0)  # NaN in padding must not reach the cell's gradient
    operands = {
        "points": points - _times(shifts, cell),
        "fractions": fractions - shifts,
        "places": (fractions - fractions.floor()) * measures[..., 0, :-2],
        "cell": cell.flatten(-2),
        "measures": measures[..., 0, :],
    }
    return {name: x.to(dtype).expand(*fractions.shape[:-1], -1) for name, x in operands.items()}


def _of_each_token(matrices: Tensor, segments: Tensor | None, tokens: int) -> Tensor:
    """`(..., n|1, rows, columns)`"""
    if segments is None or matrices.ndim == 2:
        return matrices.unsqueeze(-3)
    if matrices.shape[0] == 1:
        return matrices
    segment = torch.repeat_interleave(segments.diff(), output_size=tokens)
    return matrices.index_select(0, segment.to(matrices.device))


def _times(vectors: Tensor, matrices: Tensor) -> Tensor:
    """Each token's row vector times its matrix."""
    if matrices.shape[-3] == 1:
        return vectors @ matrices.squeeze(-3)
    return (vectors[..., None] * matrices).sum(-2)


def pair_distance(operands: Mapping[str, Tensor], dtype: torch.dtype | None = None) -> Tensor:
    """For an encoding's `_pair`, from the operands of `PERIODIC_ROLES` or of `POINT_ROLES`.

    Points that are wider than `dtype` are subtracted before they are rounded.
    """
    difference = operands["points"] - operands["key_points"]
    difference = difference if dtype is None else difference.to(dtype)
    if "cell" in operands:
        axes, shifts = len(difference), (operands["key_fractions"] - operands["fractions"]).round()
        for axis in range(axes):
            difference = difference + shifts[axis] * operands["cell"][axis * axes : (axis + 1) * axes]
    return torch.linalg.vector_norm(difference)


def fits_cpu_kernels(operands: Mapping[str, Tensor]) -> bool:
    """Whether the C++ terms of points can read these in place of `pair_distance`."""
    points, key_points = operands["points"], operands["key_points"]
    in_float32 = points.dtype == key_points.dtype == torch.float32
    return in_float32 and ("cell" not in operands or points.shape[-1] <= _MOST_KERNEL_AXES)


def distance_range(boxes: Mapping[str, Interval]) -> Interval:
    """Bounds `pair_distance` between boxes, rounding included."""
    if "cell" in boxes:
        nearest, farthest = _periodic_range(boxes["places"], boxes["key_places"], boxes["measures"])
    else:
        sides = boxes["points"], boxes["key_points"]
        nearest, farthest = least_distance(*sides), greatest_distance(*sides)
    return Interval(nearest * (1 - ROUNDING), farthest * (1 + ROUNDING))


def _periodic_range(places: Interval, key_places: Interval, measures: Interval) -> Interval:
    """Across each pair of faces, no image is nearer than the places' gap to a whole number of heights."""
    heights, skew, longest = measures.high[..., :-2], measures.high[..., -2], measures.high[..., -1]
    low, high = places.low - key_places.high, places.high - key_places.low
    middle = (low + high) / 2
    gaps = ((middle - (middle / heights).round_() * heights).abs_() - (middle - low)).clamp_(min=0)
    nearest = torch.maximum(gaps.amax(-1), gaps.square().sum(-1).sqrt_() / skew)
    return Interval((nearest - _SLACK * longest).clamp_(min=0), longest)


@torch.library.impl("sizegen::measured_cell", "default")
def _measured_cell(cell: Tensor, radius: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Checks float64 cells. As a torch op, it lets `torch.compile` trace past.

    The measures are the heights between opposite faces; the skew, by which a vector's components along the faces'
    normals may be longer than the vector; and a bound on every distance.
    """
    if not cell.isfinite().all():
        raise ValueError("cell must be finite")
    inverse, singular = torch.linalg.inv_ex(cell)
    heights, lengths = 1 / torch.linalg.vector_norm(inverse, dim=-2), torch.linalg.vector_norm(cell, dim=-1)
    if singular.any() or not (heights > _FLATTEST * lengths).all():
        raise ValueError(
            "the rows of cell must be independent lattice vectors. Along an axis that does not repeat, "
            "give one that is more than twice as long as the cloud"
        )
    if cell.numel():
        least, most = float(heights.min()), float(lengths.max())
        if dtype == torch.float32 and (least < _FLOAT32_SIZES[0] or most > _FLOAT32_SIZES[1]):
            raise ValueError(
                f"in float32, a cell's sides must be from {_FLOAT32_SIZES[0]} to {_FLOAT32_SIZES[1]:.0e}; "
                "scale the points and the cell alike"
            )
        if radius > least / 2 * (1 + _SLACK):
            raise ValueError(
                f"the radius, {radius:g}, is above half the cell's least height, {least:g}, so neighbours "
                "would be lost: a key counts only once. Repeat the points to fill a larger cell; or leave out "
                "cell, and pass the points' periodic images as key_points"
            )
    skew = torch.linalg.matrix_norm(inverse * heights[..., None, :], 2)
    measures = torch.cat([heights, skew[..., None], lengths.sum(-1, keepdim=True) / 2], -1)
    return inverse.contiguous(), measures.contiguous()


@torch.library.register_fake("sizegen::measured_cell")
def _measured_cell_shapes(cell: Tensor, radius: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return cell.new_empty(cell.shape), cell.new_empty((*cell.shape[:-2], cell.shape[-1] + 2))
