"""Allocates results and calls the kernels in csrc/cpu/graph."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sizegen import _native
from sizegen._graph.block import MAX_BYTE_HOPS, Block, SparseRows, TiledWalks
from sizegen._graph.memory import current_memory, empty

_TILE = 64
_CACHE_LINE = 64
_FEWEST_PADDED_ROWS = 512
_FEWEST_PADDED_BYTES = 1 << 24
_ROWS_A_SAMPLED_ROW = 64
_ROWS_A_FULL_ROW = 64  # that cost as much in `dense_walks` as one row that has filled in costs as a list
_FEW_PAIRS = 1 << 26  # so few are quickly made dense


def capped_hops(block: Block, cap: int) -> Tensor:
    """min(distance, cap), and cap + 1 where unreachable: (rows, width), bytes if they hold that."""
    if cap <= MAX_BYTE_HOPS:
        panel = _panel(1, block, torch.uint8)[0]
        _job(block).byte_hops(cap, panel.numpy())
    else:
        panel = _panel(1, block, torch.int32)[0]
        _job(block).wide_hops(cap, cap + 1, panel.numpy())
    return panel


def distances(block: Block) -> Tensor:
    """Contiguous int32 (rows, width), -1 where unreachable."""
    result = empty((len(block.sources), block.width), torch.int32)
    _job(block).wide_hops(block.width, -1, result.numpy())
    return result


def dense_walks(block: Block, steps: tuple[int, ...], scaled: bool) -> Tensor:
    """float32 (steps, rows, width) of P^k, times the segment's size if `scaled`."""
    panel = _panel(len(steps), block, torch.float32)
    _job(block).dense_walks(steps, scaled, panel.numpy())
    return panel


def tiled_walks(block: Block, steps: tuple[int, ...], bytes_per_pair: int) -> TiledWalks | None:
    """The same, scaled, as lists; None if `dense_walks` is faster or they need more bytes a pair and step."""

    def attempt(part: Block) -> TiledWalks | None:
        rows = len(part.sources)
        bands = min(rows // _TILE + len(part.bounds), rows)
        places = empty((rows,), torch.int64)
        starts = empty((len(steps), bands, -(-part.width // _TILE) + 1), torch.int64)
        # The pages past the last entry are never touched, and cost nothing.
        room = empty((len(steps) * rows * part.width * bytes_per_pair // 8, 2), torch.int32)
        words = room.numpy().reshape(-1).view(np.uint64)
        count = _job(part).tiled_walks(steps, places.numpy(), starts.numpy(), words)
        return None if count < 0 else TiledWalks(places, starts, room[:count])

    sample = _sample(block)
    return None if sample and attempt(sample) is None else attempt(block)


def count_walks(block: Block, k: int, effort: float = 1.0) -> np.ndarray | None:
    """The number of entries in each row of P^k; None if `dense_walks` is faster than `sparse_walks`.

    With an `effort` of 1/10, None already if dense walks at ten times this speed would be faster.
    """

    def count(part: Block, effort: float, most_skipped: float) -> np.ndarray | None:
        counts = np.empty(len(part.sources), np.int64)
        return counts if _job(part).count_walks(k, effort, int(most_skipped), counts) else None

    # A few rows that fill in, such as a hub's, must not make all the others dense.
    share = effort / _ROWS_A_FULL_ROW if len(block.sources) * block.width > _FEW_PAIRS else 0
    sample = _sample(block)
    if sample and count(sample, effort, 1 + 2 * share * len(sample.sources)) is None:
        return None
    counts = count(block, effort, share * len(block.sources))
    if counts is not None and (skipped := counts < 0).any():
        full_rows = block._replace(sources=block.sources[torch.from_numpy(skipped)])
        counts[skipped] = count(full_rows, math.inf, 0)
    return counts


def sparse_walks(block: Block, k: int, counts: np.ndarray) -> SparseRows:
    """Rows of P^k, whose entries `count_walks` has counted."""
    starts = np.concatenate([[0], counts.cumsum()])
    entries = (int(starts[-1]),)
    rows = SparseRows(torch.from_numpy(starts), empty(entries, torch.int32), empty(entries, torch.float32))
    _job(block).sparse_walks(k, *(tensor.numpy() for tensor in rows))
    return rows


def _sample(block: Block) -> Block | None:
    """Trying this first rules out most blocks that have filled in, at a small part of the cost."""
    if len(block.sources) < 2 * _ROWS_A_SAMPLED_ROW:
        return None
    return block._replace(sources=block.sources[::_ROWS_A_SAMPLED_ROW].clone())


def cluster_order(block: Block) -> Tensor:
    return torch.from_numpy(_job(block).cluster_order())


def near_nodes(block: Block, first_rows: np.ndarray, reach: int, most_nodes: int) -> list[Tensor]:
    return [
        torch.from_numpy(array) for array in _job(block).near_nodes(first_rows.tolist(), reach, most_nodes)
    ]


def _job(block: Block) -> Any:
    arrays = tuple(tensor.numpy() for tensor in block.adjacency)
    return _native.load("_graph_cpu").Job(
        out_edges=arrays[:3],
        in_edges=arrays[3:6],
        component=block.adjacency.component.numpy(),
        weighted=len(block.adjacency.weight) > 0,
        sources=block.sources.numpy(),
        bounds=block.bounds.numpy(),
        pool=_native.thread_pool(),
        instruction_set=_native.instruction_set(),
        memory=current_memory(),
    )


def _panel(depth: int, block: Block, dtype: torch.dtype) -> Tensor:
    """(depth, rows, width), with the rows of a column adjacent."""
    rows = stride = len(block.sources)
    if rows >= _FEWEST_PADDED_ROWS and rows * block.width * dtype.itemsize >= _FEWEST_PADDED_BYTES:
        # An odd number of whole cache lines, so that the columns of a tile fall in different cache sets.
        line = _CACHE_LINE // dtype.itemsize
        stride = (-(-rows // line) | 1) * line
    return empty((depth, block.width, stride), dtype)[..., :rows].mT
