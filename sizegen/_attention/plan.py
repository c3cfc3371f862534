"""The tile plan: which keys each tile of queries visits. Kernels learn of segments from it alone.

A plan has one row for each tile, with the columns below. Rows count from the call's first row. Where a tile of
queries and a key that it visits are hidden only in part, as on the causal diagonal, the kernel hides the rest.

    0, 1    the tile's first token, and its end
    2, 3    the first token of the other side that it visits, and their end
    4       the key that column 0 of a per-pair operand stands for
    5       the tile's segment, or 0
"""

import functools
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from sizegen._attention.call import Call
from sizegen._graph import cut_into_tiles

SEGMENT = 5
Side = Literal["queries", "keys"]


def tiles(call: Call, side: Side, size: int, dtype: torch.dtype) -> Tensor:
    """Tiles of `size` queries; or, for a kernel that sums over queries, tiles of keys with the rows that see them."""
    query, bounds = call.query, None if call.segments is None else call.segments.numpy().tobytes()
    shape = (query.shape[2], call.key.shape[2], call.first_row, call.causal, bounds)
    if not query.is_cuda:
        return _remembered(None, *shape, side, size, dtype, query.device)
    if torch.cuda.is_current_stream_capturing():  # a CUDA graph must own what it reads
        return _make(*shape, side, size, dtype, query.device)
    return _remembered(torch.cuda.current_stream(query.device), *shape, side, size, dtype, query.device)


@functools.lru_cache(maxsize=32)  # every layer of a model asks for the same few
def _remembered(stream: torch.cuda.Stream | None, *arguments: object) -> Tensor:
    return _make(*arguments)  # type: ignore[arg-type]


def _make(
    rows: int,
    keys: int,
    first_row: int,
    causal: bool,
    segments: bytes | None,
    side: Side,
    size: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    if segments is None:
        start = torch.arange(0, keys if side == "keys" else rows, size, device=device)
        segment = key_start = row_start = torch.zeros_like(start)
        key_stop, row_stop = key_start + keys, row_start + rows
    else:
        key_bounds = np.frombuffer(segments, np.int64)
        row_bounds = np.clip(key_bounds - first_row, 0, rows)
        own = key_bounds if side == "keys" else row_bounds
        index, rank = cut_into_tiles(np.where(np.diff(row_bounds) > 0, np.diff(own), 0), size)
        ends = [bounds[index + end] for bounds in (key_bounds, row_bounds) for end in (0, 1)]
        columns = torch.from_numpy(np.stack([own[index] + size * rank, index, *ends])).to(device)
        start, segment, key_start, key_stop, row_start, row_stop = columns

    if side == "keys":
        stop = key_stop.minimum(start + size)
        visited = (row_start.maximum(start - first_row) if causal else row_start), row_stop
    else:
        stop = row_stop.minimum(start + size)
        visited = key_start, (key_stop.minimum(first_row + stop) if causal else key_stop)
    return torch.stack([start, stop, *visited, key_start, segment], 1).to(dtype)
