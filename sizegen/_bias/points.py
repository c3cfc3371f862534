"""What the encodings of a Euclidean distance share."""

import torch
from torch import Tensor

from sizegen._bias.intervals import Interval
from sizegen._bias.roles import per_key, per_query

ROUNDING = 2.0**-16  # far more than the relative error of a float32 distance

POINT_ROLES = {
    "points": per_query("(n, c) or (*batch, n, c)", coordinates=True),
    "key_points": per_key("(S, c) or (*batch, S, c)", coordinates=True),
}


def validate_points(points: Tensor, key_points: Tensor) -> None:
    if points.shape[-1] == 0 or points.shape[-1] != key_points.shape[-1]:
        raise ValueError(
            "points and key_points must have the same number of coordinates, at least 1, "
            f"not {points.shape[-1]} and {key_points.shape[-1]}"
        )


def near_the_origin(
    clouds: list[Tensor], real_keys: Tensor | None, segments: Tensor | None, row_segments: Tensor | None
) -> list[Tensor]:
    """The queries' and the keys' points, `(..., n, c)`, in float64, and moved alike in each sequence or segment.

    Two float32 numbers hold 48 bits of a coordinate, and timestamps have more. So an axis along which the real keys
    lie within a factor of 2 of each other starts from the least of them, a subtraction that is exact.
    """
    dtype = torch.float64 if any(cloud.is_floating_point() for cloud in clouds) else torch.int64
    clouds, keys = [cloud.to(dtype) for cloud in clouds], clouds[-1].detach().double()
    if keys.numel() == 0:
        return [cloud.double() for cloud in clouds]
    ends = torch.stack([keys, -keys], -1)
    ends = ends if real_keys is None else ends.where(real_keys[..., None], torch.inf)
    if segments is None:
        least = ends.amin(-3, keepdim=True)
    else:
        index = _segment_of_each(keys, segments)[:, None, None].expand_as(ends)
        start = ends.new_full((1, 1, segments.shape[0], *ends.shape[3:]), torch.inf)
        least = start.scatter_reduce(2, index, ends, "amin")
    low, high = least[..., 0], -least[..., 1]
    close = (low <= high) & (high - low <= torch.minimum(low.abs(), high.abs())) & (low.abs() != 2.0**63)
    origin = low.where(close, 0).to(dtype)
    if segments is None:
        return [(cloud - origin).double() for cloud in clouds]
    bounds = [segments if row_segments is None else row_segments] * (len(clouds) - 1) + [segments]
    return [
        (cloud - origin[:, :, _segment_of_each(cloud, own)]).double()
        for cloud, own in zip(clouds, bounds, strict=True)
    ]


def _segment_of_each(cloud: Tensor, segments: Tensor) -> Tensor:
    return torch.repeat_interleave(segments.diff(), output_size=cloud.shape[2]).to(cloud.device)


def distances(points: Tensor, key_points: Tensor, dtype: torch.dtype) -> Tensor:
    """`(..., rows, cols)`, from differences: torch.cdist's products cancel far from the origin."""
    # With the coordinates outermost, torch's inner loops run along the keys, and not along three numbers.
    difference = (points.mT.contiguous()[..., None] - key_points.mT.contiguous()[..., None, :]).to(dtype)
    # In a unit that is a power of two, no square leaves the dtype's range and no bit changes.
    huge, tiny = (2.0**70, 2.0**-80) if dtype == torch.float32 else (2.0**600, 2.0**-600)
    longest = difference.detach().abs().amax(-3)
    unit = (
        torch.ones_like(longest)
        .masked_fill(longest > 2.0**-20 * huge, huge)
        .masked_fill(longest < tiny**0.5, tiny)
    )
    squared = (difference / unit.unsqueeze(-3)).square().sum(-3)
    coincident = squared == 0
    return squared.masked_fill(coincident, 1).sqrt().masked_fill(coincident, 0) * unit


def least_distance(points: Interval, key_points: Interval) -> Tensor:
    """Between two boxes. They are float64, so no square leaves the range."""
    gaps = torch.maximum(points.low - key_points.high, key_points.low - points.high).clamp_(min=0)
    return gaps.square_().sum(-1).sqrt_()


def greatest_distance(points: Interval, key_points: Interval) -> Tensor:
    spans = torch.maximum(points.high - key_points.low, key_points.high - points.low)
    return spans.square_().sum(-1).sqrt_()
