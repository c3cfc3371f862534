"""Allocates results and calls the kernels in csrc/cpu/graph."""

from collections.abc import Callable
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
        count = _job(part).tiled_walks(steps, places.numpy(), starts.numpy(), room.numpy())
        return None if count < 0 else TiledWalks(places, starts, room[:count])

    return None if _fails_on_a_sample(attempt, block) else attempt(block)


def sparse_walks(block: Block, k: int) -> SparseRows | None:
    """Rows of P^k; None if `dense_walks` is faster."""

    def count(part: Block) -> np.ndarray | None:
        counts = np.zeros(len(part.sources) + 1, np.int64)
        return counts if _job(part).count_walks(k, counts[1:]) else None

    if _fails_on_a_sample(count, block) or (counts := count(block)) is None:
        return None
    starts = counts.cumsum()
    entries = (int(starts[-1]),)
    rows = SparseRows(torch.from_numpy(starts), empty(entries, torch.int32), empty(entries, torch.float32))
    _job(block).sparse_walks(k, *(tensor.numpy() for tensor in rows))
    return rows


def _fails_on_a_sample(attempt: Callable[[Block], object], block: Block) -> bool:
    """This rules out most blocks that have filled in, at a small part of the cost."""
    return len(block.sources) >= 128 and attempt(block._replace(sources=block.sources[::64].clone())) is None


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
