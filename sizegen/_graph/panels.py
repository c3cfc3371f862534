"""Blocks of rows of a graph's encodings, as the attention kernels read them.

`segments` is a CPU int64 tensor of G + 1 bounds. Without it a panel's width is n. With it, columns count
from the start of the row's segment, the width is the longest segment that the rows touch, and entries past
a row's own segment are undefined. Results are the same, bit for bit, from run to run.
"""

import numpy as np
import torch
from torch import Tensor

from sizegen._graph import cpu
from sizegen._graph.adjacency import Adjacency
from sizegen._graph.block import MAX_BYTE_HOPS, Block, TiledWalks
from sizegen._graph.devices import kernels_for

# An entry of a list takes eight bytes, and costs about as much to make and read as eight of a dense panel.
MAX_TILED_BYTES = 1  # for each pair and step
_MIN_TILED_WIDTH = 256


def hop_panel(adjacency: Adjacency, rows: range, cap: int, segments: Tensor | None) -> Tensor:
    """min(distance, cap), and cap + 1 where unreachable: (len(rows), width), uint8 if that fits, or int32."""
    if not 0 <= cap < 2**31 - 1:
        raise ValueError(f"cap must be from 0 to 2^31 - 2, not {cap}")
    block = _block(adjacency, rows, segments)
    if not rows:
        dtype = torch.uint8 if cap <= MAX_BYTE_HOPS else torch.int32
        return block.sources.new_empty((0, block.width), dtype=dtype)
    return kernels_for(adjacency.device).capped_hops(block, cap)


def walk_panel(
    adjacency: Adjacency, rows: range, steps: tuple[int, ...], segments: Tensor | None, *, tiled: bool = True
) -> Tensor | TiledWalks:
    """n P^k for each k in `steps`, n being the segment's size: float32 (len(steps), len(rows), width).

    On the CPU, if it may be `tiled`, the result is compressed where that is faster, and is then also smaller.
    """
    block = _walk_block(adjacency, rows, steps, segments)
    if not rows or not steps:
        return block.sources.new_empty((len(steps), len(rows), block.width), dtype=torch.float32)
    lists = _tiled(block, steps) if tiled else None
    return lists or kernels_for(adjacency.device).dense_walks(block, steps, scaled=True)


def tiled_walk_panel(
    adjacency: Adjacency, rows: range, steps: tuple[int, ...], segments: Tensor | None
) -> TiledWalks | None:
    """`walk_panel` if that is compressed. There must be a row and a step."""
    return _tiled(_walk_block(adjacency, rows, steps, segments), steps)


def check_segments(adjacency: Adjacency, segments: Tensor) -> None:
    """Raises ValueError unless the segments cover the nodes and no edge joins two of them."""
    bounds = _checked_bounds(adjacency, segments)
    _check_closed(adjacency, bounds)


def _tiled(block: Block, steps: tuple[int, ...]) -> TiledWalks | None:
    if kernels_for(block.adjacency.device) is not cpu or block.width < _MIN_TILED_WIDTH:
        return None
    return cpu.tiled_walks(block, steps, MAX_TILED_BYTES)


def _walk_block(adjacency: Adjacency, rows: range, steps: tuple[int, ...], segments: Tensor | None) -> Block:
    if not all(0 <= step < 2**31 for step in steps):
        raise ValueError(f"steps must be from 0 to 2^31 - 1, not {steps}")
    return _block(adjacency, rows, segments)


def _block(adjacency: Adjacency, rows: range, segments: Tensor | None) -> Block:
    if rows.step != 1 or not 0 <= rows.start <= rows.stop <= adjacency.num_nodes:
        raise ValueError(f"{rows} is not a run of rows of a graph with {adjacency.num_nodes} nodes")
    bounds = np.array([0, adjacency.num_nodes])
    if segments is not None:
        bounds = _checked_bounds(adjacency, segments)
        first, last = bounds.searchsorted([rows.start, rows.stop - 1], side="right")
        bounds = bounds[first - 1 : last + 1] if rows else bounds[:1]
        # The C++ kernels would write out of bounds. The CUDA ones stay inside, which spares a wait.
        if kernels_for(adjacency.device) is cpu:
            _check_closed(adjacency, bounds)
    sources = torch.arange(rows.start, rows.stop, dtype=torch.int32, device=adjacency.device)
    return Block(
        adjacency, sources, torch.from_numpy(bounds), int(np.diff(bounds).max(initial=0)), rows.start
    )


def _checked_bounds(adjacency: Adjacency, segments: Tensor) -> np.ndarray:
    bounds = np.ascontiguousarray(segments.numpy(), np.int64)
    covers = bounds.ndim == 1 and len(bounds) and bounds[0] == 0 and bounds[-1] == adjacency.num_nodes
    if not covers or (np.diff(bounds) < 0).any():
        raise ValueError(f"segment bounds must rise from 0 to the graph's {adjacency.num_nodes} nodes")
    return bounds


def _check_closed(adjacency: Adjacency, bounds: np.ndarray) -> None:
    """Neighbours are sorted, so only each node's first and last need a look."""
    if not len(adjacency.out_nodes):
        return
    begin, end = int(bounds[0]), int(bounds[-1])
    limits = torch.from_numpy(np.stack([bounds[:-1], bounds[1:]]).repeat(np.diff(bounds), axis=1))
    low, high = limits.to(adjacency.device)
    directions = [
        (adjacency.out_starts, adjacency.out_nodes, 1),
        (adjacency.in_starts, adjacency.in_nodes, -1),
    ]
    for starts, nodes, order in directions[: 1 if len(adjacency.component) else 2]:
        first, stop = starts[begin:end], starts[begin + 1 : end + 1]
        neighbours = nodes[torch.stack([first.clamp(max=len(nodes) - 1), stop - 1])]
        crossing = ((first < stop) & ((neighbours < low) | (neighbours >= high))).nonzero()
        if len(crossing):
            side, node = crossing[0].tolist()
            edge = (begin + node, int(neighbours[side, node]))[::order]
            raise ValueError(
                f"edge {edge} crosses segments: node {begin + node} is in the one that holds nodes "
                f"{int(low[node])} to {int(high[node]) - 1}. With ptr, each graph must lie in one segment"
            )
