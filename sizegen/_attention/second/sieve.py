"""Packs each row's visible pairs to its left. A tile lists about ten keys for each one that a cutoff lets a row see.

Matrix products still take whole tiles, but the terms and the softmax, which cost far more a pair, take only these.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sizegen._attention.second.tiles import Tiles

_MOST_KEPT = 0.7  # of a row: packing a fuller one would not repay itself


class Sieve(NamedTuple):
    """Without `columns`, it lets every pair through."""

    columns: Tensor | None = None  # (N, 1, height, packed width): where in its tile each packed pair lies
    counts: Tensor | None = None  # (N, height, 1): those beyond are padding
    width: int = 0  # of the tiles

    @classmethod
    def of(cls, tiles: Tiles, biases: Sequence[Tensor]) -> "Sieve":
        """`biases` are those of the cutoffs."""
        if not biases:
            return cls()
        visible = tiles.real[:, 0]
        for bias in biases:
            seen = bias if bias.dtype == torch.bool else bias != -torch.inf
            seen = seen[(None,) * (4 - seen.ndim)]
            visible = visible & (seen.any(1) if seen.shape[1] > 1 else seen[:, 0])
        ranks = visible.cumsum(2)
        counts, width = ranks[..., -1:].clone(), visible.shape[2]
        if (most := max(1, int(counts.max()))) > _MOST_KEPT * width:
            return cls()
        every = torch.arange(width, device=ranks.device).expand_as(ranks)
        columns = ranks.new_zeros(*ranks.shape[:2], 1 + most).scatter_(2, ranks.mul_(visible), every)
        return cls(columns[:, None, :, 1:].contiguous(), counts, width)

    def packed(self, pairs: Tensor) -> Tensor:
        return (
            pairs
            if self.columns is None
            else pairs.gather(3, self.columns.expand(-1, pairs.shape[1], -1, -1))
        )

    def spread(self, packed: Tensor) -> Tensor:
        """The inverse of `packed`, whose padding must hold 0."""
        if self.columns is None:
            return packed
        return packed.new_zeros(*packed.shape[:3], self.width).scatter_add_(
            3, self.columns.expand_as(packed), packed
        )

    def tiles(self, tiles: Tiles) -> Tiles:
        """Those of the packed pairs: each row is a tile of its own."""
        if self.columns is None or self.counts is None:
            return tiles
        count, _, height, width = self.columns.shape
        keys, places = (
            x.gather(1, self.columns.view(count, -1)).view(-1, width) for x in (tiles.keys, tiles.places)
        )
        return Tiles(
            batch=tiles.batch.repeat_interleave(height),
            rows=tiles.rows.reshape(-1, 1),
            keys=keys,
            real=(torch.arange(width, device=keys.device) < self.counts).view(-1, 1, 1, width),
            origin=tiles.origin.repeat_interleave(height, 0),
            lanes=tiles.lanes.reshape(-1, 1),
            places=places,
        )

    def by_row(self, packed: Tensor) -> Tensor:
        """With the axes of `tiles`."""
        return packed if self.columns is None else packed.transpose(1, 2).flatten(0, 1).unsqueeze(2)

    def by_tile(self, rows: Tensor) -> Tensor:
        """The inverse of `by_row`."""
        return (
            rows
            if self.columns is None
            else rows.squeeze(2).unflatten(0, (len(self.columns), -1)).transpose(1, 2)
        )
