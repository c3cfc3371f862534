"""Allocates results and calls the kernels in csrc/cpu/graph."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sizegen import _native
from sizegen._graph.block import MAX_BYTE_HOPS, Block, SparseWalks
from sizegen._graph.memory import empty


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


def sparse_walks(
    block: Block, steps: tuple[int, ...], *, for_attention: bool, max_fill: float
) -> SparseWalks | None:
    """The same in compressed rows; None if `dense_walks` is faster or over `max_fill` of it is non-zero.

    Rows `for_attention` are scaled, and may end in padding: entries whose column is past every key.
    """

    def count(part: Block) -> np.ndarray | None:
        counts = np.empty((len(steps), len(part.sources)), np.int64)
        budget = int(max_fill * counts.size * block.width)
        return counts if _job(part).count_walks(steps, for_attention, budget, counts) else None

    rows = len(block.sources)
    # A sample rules out most blocks that have filled in, at a small part of the cost.
    if rows >= 128 and count(block._replace(sources=block.sources[::64].clone())) is None:
        return None
    counts = count(block)
    if counts is None:
        return None
    starts = np.pad(counts, ((0, 0), (1, 0))).cumsum().reshape(len(steps), rows + 1)
    entries = (int(starts[-1, -1]),)
    walks = SparseWalks(torch.from_numpy(starts), empty(entries, torch.int32), empty(entries, torch.float32))
    _job(block).sparse_walks(steps, for_attention, *(tensor.numpy() for tensor in walks))
    return walks


def _job(block: Block) -> Any:
    arrays = tuple(tensor.numpy() for tensor in block.adjacency)
    return _native.load("_graph_cpu").Job(
        out_edges=arrays[:3],
        in_edges=arrays[3:6],
        component=block.adjacency.component.numpy(),
        sources=block.sources.numpy(),
        bounds=block.bounds.numpy(),
        pool=_native.thread_pool(),
        instruction_set=_native.instruction_set(),
    )


def _panel(depth: int, block: Block, dtype: torch.dtype) -> Tensor:
    """(depth, rows, width), with the rows of a column adjacent."""
    return empty((depth, block.width, len(block.sources)), dtype).mT
