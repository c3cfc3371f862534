"""The k-d order of points, in which each run of consecutive tiles fills a compact box.

A run is sorted along its longest axis, and cut after the largest power of two of tiles that leaves any over. Each
part is ordered likewise, and within a tile the tokens rise. Points that are not finite come last.
"""

import numpy as np
import torch
from torch import Tensor

from sizegen import _native
from sizegen._attention.plan import LEAF

_MOST_AXES = 7  # boxes in more dimensions are too loose to skip anything


def kd_order(points: Tensor, bounds: np.ndarray, on_host: bool) -> Tensor:
    """`(samples, n)` int32, of float32 `(samples, n, c)` points. Each run between two `bounds` stays together."""
    if points.shape[2] > _MOST_AXES:
        spreads = (points - points.nanmean(1, keepdim=True)).abs().nanmean((0, 1))
        points = points[..., spreads.nan_to_num(0).topk(_MOST_AXES).indices]
    if not on_host:
        return _by_sorting(points, bounds)
    order = torch.empty(points.shape[:2], dtype=torch.int32, device="cpu")
    _native.load("_attention_cpu").order_points(
        points.numpy(), bounds.tolist(), order.numpy(), _native.thread_pool()
    )
    return order


def _by_sorting(points: Tensor, bounds: np.ndarray) -> Tensor:
    """In plain torch, with one sort of all points for each level of the tree."""
    samples, tokens, axes = points.shape
    device = points.device
    points = points.where(points.isfinite().all(2, keepdim=True), torch.inf).reshape(-1, axes)
    firsts, lengths = torch.from_numpy(np.stack([bounds[:-1], np.diff(bounds)])).to(device)
    rank = torch.arange(tokens, device=device) - firsts.repeat_interleave(lengths, output_size=tokens)
    rank, order = rank.repeat(samples), torch.arange(samples * tokens, device=device)
    leaves = (rank % LEAF == 0).nonzero()[:, 0]
    ends = torch.cat([leaves[1:], leaves.new_tensor([len(order)])])
    places = (leaves[:, None] + torch.arange(LEAF, device=device)).minimum(ends[:, None] - 1)

    def sorted_within(size: int, values: Tensor) -> Tensor:
        """`values` fit 32 bits."""
        return order[(((rank % size == 0).cumsum(0) << 32) + values).argsort(stable=True)]

    for level in range((max(int(np.diff(bounds).max()), 1) - 1).bit_length(), LEAF.bit_length() - 1, -1):
        own = points[order]
        boxes = torch.cat([own, -own.where(own < torch.inf, -torch.inf)], 1)[places].amin(1)
        node = (rank % 2**level == 0).cumsum(0) - 1
        parents = node[leaves, None].expand_as(boxes)
        boxes = torch.full_like(boxes, torch.inf).scatter_reduce(0, parents, boxes, "amin")
        longest = (boxes[:, :axes] + boxes[:, axes:]).argmin(1)
        bits = own.gather(1, longest[node, None])[:, 0].view(torch.int32)
        order = sorted_within(2**level, bits ^ (bits >> 31 & 0x7FFFFFFF))  # in the order of the floats
    return (sorted_within(LEAF, order % tokens) % tokens).int().view(samples, tokens)
