"""A binary tree over one side's tokens. A node is a run of places in their order, within one sequence.

A sequence is one segment of one sample of the batch. Leaves have up to `LEAF` tokens, a node of level l has up to
2^l leaves, and the top level has one node for each sequence. Each sample has the same nodes.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sizegen._attention import cache
from sizegen._attention.call import Call, Kernels
from sizegen._attention.plan import LEAF
from sizegen._attention.skipping.orders import kd_order
from sizegen._bias import Interval
from sizegen._graph import cut_into_tiles


class Level(NamedTuple):
    start: Tensor
    stop: Tensor
    segment: Tensor
    left: Tensor  # its children, in the level below; they are the same if it has only one
    right: Tensor


class Boxes(NamedTuple):
    """The range of an operand over the real tokens of each node."""

    ends: list[Tensor]  # for each level `(2, H|1, columns, nodes)` float64: the least, and minus the greatest

    def at(self, level: int, nodes: Tensor) -> Interval:
        """`(H|1, nodes, columns)`"""
        ends = self.ends[level]
        low, high = ends.gather(3, nodes.expand(*ends.shape[:3], -1)).mT
        return Interval(low, high.neg_())

    def low(self, level: int, nodes: Tensor) -> Tensor:
        """`(H|1, nodes)`, of an operand with one column."""
        ends = self.ends[level][0, :, 0]
        return ends.gather(1, nodes.expand(len(ends), -1))


class Tree:
    def __init__(
        self,
        bounds: np.ndarray,
        segments: np.ndarray,
        samples: int,
        depth: int,
        points: Tensor | None,
        real: Tensor | None,
        device: torch.device,
        on_host: bool,
    ) -> None:
        """Of those `segments`. `points` is `(B|1, 1, n, c)`, and `real` flags, as `(B|1, n)`, what is no padding."""
        self.samples, self.tokens = samples, int(bounds[-1])
        self.levels = _levels(bounds, segments, samples, depth, device)
        self.order = torch.arange(self.tokens, dtype=torch.int32, device=device)[None]
        self.is_reordered = False
        if points is not None:
            own = (
                points[:, 0].float()
                if real is None
                else points[:, 0].float().where(real[..., None], torch.nan)
            )
            order = kd_order(own, bounds, on_host)
            self.order, self.is_reordered = order, not bool((order == self.order).all())
        tokens = self._leaf_tokens()
        self.real = None if real is None else self._gathered(real[:, None, :, None], tokens)[0, 0]
        self.positions = self._boxes(tokens[None, None])  # of a node without real tokens, from +inf to -inf
        self.points = None if points is None else self._boxes(self._gathered(points, tokens))

    def tensors(self) -> list[Tensor]:
        boxes = self.positions.ends + ([] if self.points is None else self.points.ends)
        real = [] if self.real is None else [self.real]
        return [self.order, *boxes, *real, *(column for level in self.levels for column in level)]

    def boxes(self, operand: Tensor) -> Boxes:
        """Of a per-token operand, `(B|1, H|1, n, columns)`."""
        return self._boxes(self._gathered(operand, self._leaf_tokens()))

    def _leaf_tokens(self) -> Tensor:
        """`(leaves, LEAF)`. A short leaf repeats its last."""
        start, stop = (column.view(self.samples, -1, 1)[0].int() for column in self.levels[0][:2])
        places = (
            (start + torch.arange(LEAF, dtype=torch.int32, device=start.device))
            .minimum(stop - 1)
            .clamp_(min=0)
        )
        return self.order.index_select(1, places.view(-1)).expand(self.samples, -1).reshape(-1, LEAF)

    def _gathered(self, operand: Tensor, tokens: Tensor) -> Tensor:
        """`(H|1, columns, leaves, LEAF)`"""
        batch, heads, count, columns = operand.shape
        if batch > 1:
            tokens = tokens.view(batch, -1) + count * torch.arange(batch, device=tokens.device)[:, None]
        rows = operand.transpose(1, 2).reshape(batch * count, -1).index_select(0, tokens.flatten())
        return rows.T.contiguous().view(heads, columns, -1, LEAF)

    def _boxes(self, values: Tensor) -> Boxes:
        if self.real is None:
            low, high = values.amin(3).double(), values.amax(3).double()
        else:
            values = values if values.is_floating_point() else values.double()
            low, high = (
                values.where(self.real, torch.inf).amin(3),
                values.where(self.real, -torch.inf).amax(3),
            )
        ends = [torch.stack([low, -high]).double()]
        for level in self.levels[1:]:
            ends.append(torch.minimum(ends[-1][..., level.left], ends[-1][..., level.right]))
        return Boxes(ends)


def _levels(
    bounds: np.ndarray, segments: np.ndarray, samples: int, depth: int, device: torch.device
) -> list[Level]:
    segments = np.tile(segments, samples)
    starts, stops = bounds[segments], bounds[segments + 1]
    lengths = np.maximum(stops - starts, 1)  # an empty sequence has an empty node
    levels = []
    for level in range(depth + 1):
        size = LEAF << level
        sequence, rank = cut_into_tiles(lengths, size)
        start = starts[sequence] + size * rank
        below = -(-lengths // (size // 2))
        left = (below.cumsum() - below)[sequence] + 2 * rank
        right = np.minimum(left + 1, below.cumsum()[sequence] - 1)
        columns = np.stack(
            [start, np.minimum(start + size, stops[sequence]), segments[sequence], left, right]
        )
        levels.append(Level(*torch.from_numpy(columns).to(device)))
    return levels


def is_same(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None:
        return one is other
    return (one.data_ptr(), one.shape, one.dtype) == (other.data_ptr(), other.shape, other.dtype) and all(
        size == 1 or ours == theirs
        for size, ours, theirs in zip(one.shape, one.stride(), other.stride(), strict=True)
    )


def trees_of(
    kernels: Kernels, call: Call, points: tuple[Tensor, Tensor] | None, samples: int
) -> tuple[Tree, Tree]:
    """Of the queries and of the keys. Each is kept for as long as the same points and padding come again."""
    bounds, device = call.shape().bounds(), call.query.device
    segments = np.flatnonzero(np.diff(bounds[0]))
    longest = max(int(np.diff(own)[segments].max()) for own in bounds)
    depth = ((longest - 1) // LEAF).bit_length()
    real_rows = None if call.row_weight is None else call.row_weight > 0
    real_keys = None if call.log_mass is None else call.log_mass > -torch.inf

    def tree(bounds: np.ndarray, points: Tensor | None, real: Tensor | None) -> Tree:
        on_host = kernels.PLANS_ON_HOST
        return cache.recall(
            (Tree, bounds.tobytes(), segments.tobytes(), samples, depth, on_host),
            [tensor for tensor in (points, real) if tensor is not None],
            device,
            lambda: Tree(bounds, segments, samples, depth, points, real, device, on_host),
        )

    of_rows, of_keys = points or (None, None)
    rows = tree(bounds[0], of_rows, real_rows)
    if real_rows is None and real_keys is None and is_same(of_rows, of_keys) and np.array_equal(*bounds):
        return rows, rows
    return rows, tree(bounds[1], of_keys, real_keys)
