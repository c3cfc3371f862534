"""The tile plan: which keys each tile of queries visits. Kernels learn of segments from it alone.

The side that is cut into tiles is the outer one, and the side that they visit is the inner one. Where a visited
pair is hidden, as on the causal diagonal, the kernel hides it. A tile is a row of these columns:

    0, 1    the place of its first token, and its end
    2, 3    the first place that it visits, and their end
    4       the key that column 0 of a per-pair operand stands for
    5       its segment, or 0
    6       its first entry in `Plan.visits`

In a plan without lists, a place is a token. Rows count from the call's first row.
"""

import functools
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sizegen._graph import cut_into_tiles

SEGMENT = 5
LEAF = 64  # a plan's lists are made of runs of this many tokens, so no kernel's tile may be longer
Side = Literal["queries", "keys"]


class Plan(NamedTuple):
    tiles: Tensor  # (B|1, H|1, T, 7), contiguous; the first two columns are the same for every batch and head
    outer_order: Tensor | None = None  # (B|1, places) int32: the token at each place
    inner_order: Tensor | None = None  # in which a token may stand many times
    # int32. With these, a tile's place p stands for the place `visits[first + p // width] + p % width`.
    visits: Tensor | None = None
    width: int = 1  # a power of two
    height: int = 0  # of the tallest tile

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self[:4] if isinstance(tensor, Tensor)]

    def pairs(self) -> Tensor:
        """How many are visited, on average over the batch and the heads."""
        start, stop, first, last = self.tiles.unbind(-1)[:4]
        return ((stop - start) * (last - first)).sum(-1).double().mean()

    def cut(self, size: int, dtype: torch.dtype) -> "Plan":
        """With tiles of at most this many tokens."""
        tiles = self.tiles
        if size < self.height:
            counts = (tiles[0, 0, :, 1] - tiles[0, 0, :, 0] + size - 1) // size
            parent = torch.repeat_interleave(counts)
            rank = torch.arange(len(parent), device=tiles.device) - (counts.cumsum(0) - counts)[parent]
            tiles = tiles.index_select(2, parent)
            tiles[..., 0] += size * rank
            tiles[..., 1] = tiles[..., 1].minimum(tiles[..., 0] + size)
        return self._replace(tiles=tiles.to(dtype), height=min(size, self.height))

    def with_lists(self, tokens: Tensor, stops: Tensor) -> "Plan":
        """Each tile visits a list of its own, which ends at its stop in `tokens`."""
        tiles = self.tiles.clone()
        tiles[..., 2] = torch.nn.functional.pad(stops[:-1], (1, 0)).view(tiles.shape[:3])
        tiles[..., 3] = stops.view(tiles.shape[:3])
        return Plan(tiles, self.outer_order, tokens[None], height=self.height)


class Shape(NamedTuple):
    """All that a plan without lists depends on."""

    rows: int
    keys: int
    first_row: int
    least: int | None  # j - i
    greatest: int | None
    segments: bytes | None
    row_segments: bytes | None

    def plan(self, side: Side, size: int, aligned: bool, dtype: torch.dtype, device: torch.device) -> Plan:
        """If it is `aligned`, visits start and end a whole number of tiles from their segment's start."""
        if device.type != "cuda":
            return _remembered(None, self, side, size, aligned, dtype, device)
        if torch.cuda.is_current_stream_capturing():  # a CUDA graph must own what it reads
            return _make(self, side, size, aligned, dtype, device)
        return _remembered(torch.cuda.current_stream(device), self, side, size, aligned, dtype, device)

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the segments' rows, and of their keys."""
        if self.segments is None:
            return np.array([0, self.rows]), np.array([0, self.keys])
        keys = np.frombuffer(self.segments, np.int64)
        rows = keys if self.row_segments is None else np.frombuffer(self.row_segments, np.int64)
        return np.clip(rows - self.first_row, 0, self.rows), keys


@functools.lru_cache(maxsize=32)  # every layer of a model asks for the same few
def _remembered(stream: torch.cuda.Stream | None, *arguments: object) -> Plan:
    return _make(*arguments)  # type: ignore[arg-type]


def _make(
    shape: Shape, side: Side, size: int, aligned: bool, dtype: torch.dtype, device: torch.device
) -> Plan:
    if shape.segments is None:
        start = torch.arange(0, shape.keys if side == "keys" else shape.rows, size, device=device)
        segment = key_start = row_start = torch.zeros_like(start)
        key_stop, row_stop = key_start + shape.keys, row_start + shape.rows
    else:
        row_bounds, key_bounds = shape.bounds()
        own = key_bounds if side == "keys" else row_bounds
        index, rank = cut_into_tiles(np.where(np.diff(row_bounds) > 0, np.diff(own), 0), size)
        ends = [bounds[index + end] for bounds in (key_bounds, row_bounds) for end in (0, 1)]
        columns = torch.from_numpy(np.stack([own[index] + size * rank, index, *ends])).to(device)
        start, segment, key_start, key_stop, row_start, row_stop = columns

    if side == "keys":
        stop, low, high = key_stop.minimum(start + size), row_start, row_stop
        before, after = (None if x is None else -x - shape.first_row for x in (shape.greatest, shape.least))
    else:
        stop, low, high = row_stop.minimum(start + size), key_start, key_stop
        before, after = (None if x is None else x + shape.first_row for x in (shape.least, shape.greatest))
    first = low if before is None else (start + before).clamp(low, high)
    last = high if after is None else (stop + after).clamp(first, high)
    if aligned and (before is not None or after is not None):
        first, last = first - (first - low) % size, high.minimum(last + (low - last) % size)
    tiles = torch.stack([start, stop, first, last, key_start, segment, torch.zeros_like(start)], 1)
    return Plan(tiles.to(dtype)[None, None], height=size)
