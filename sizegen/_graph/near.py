"""The nodes within a few hops of each tile of sources, at a cost that does not depend on the graph's size."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sizegen._graph import cpu
from sizegen._graph.adjacency import Adjacency
from sizegen._graph.block import Block

TILE_SOURCES = 64


class NearNodes(NamedTuple):
    """Tile t's nodes are entries `starts[t]` to `starts[t + 1]`."""

    starts: Tensor  # int64
    nodes: Tensor  # int32
    hops: Tensor  # (entries, TILE_SOURCES) uint8: from each source, or reach + 1 if that is farther

    def tensors(self) -> list[Tensor]:
        return list(self)


def cluster_order(adjacency: Adjacency, bounds: Tensor) -> Tensor:
    """The nodes, in int32, such that each tile of a segment is a cluster. Growing those is serial work, for the CPU."""
    nodes = torch.arange(adjacency.num_nodes, dtype=torch.int32, device="cpu")
    return cpu.cluster_order(Block(adjacency.to(nodes.device), nodes, bounds, 0)).to(adjacency.device)


def near_nodes(
    adjacency: Adjacency,
    order: Tensor,
    bounds: Tensor,
    firsts: np.ndarray,
    reach: int,
    most: int,
    on_host: bool,
) -> NearNodes:
    """For the leading ones of the tiles that start at the places `firsts` of `order`.

    There is at least one, and as many as list about `most` nodes.
    """
    if on_host:
        return NearNodes(*cpu.near_nodes(Block(adjacency, order, bounds, 0), firsts, reach, most))
    places = firsts[:, None] + np.arange(TILE_SOURCES)
    real = places < bounds.numpy()[bounds.numpy().searchsorted(firsts, "right"), None]
    while (found := _by_sorting(adjacency, order, places, real, reach, most)) is None:
        places, real = (own[: -(-len(own) // 4)] for own in (places, real))
    return found


def _by_sorting(
    adjacency: Adjacency, order: Tensor, places: np.ndarray, real: np.ndarray, reach: int, most: int
) -> NearNodes | None:
    """In plain torch, or None if several tiles need too much memory. A pair is `source * n + node`."""
    size, device, tiles = adjacency.num_nodes, adjacency.device, len(places)
    sources, positions = torch.from_numpy(np.stack([np.flatnonzero(real), places[real]])).to(device)
    levels = [sources * size + order[positions]]
    while len(levels) <= reach and len(levels[-1]):
        frontier = levels[-1] % size
        first = adjacency.out_starts[frontier]
        degrees = adjacency.out_starts[frontier + 1] - first
        if tiles > 1 and int(degrees.sum()) + sum(map(len, levels)) > most:
            return None
        parent = torch.repeat_interleave(degrees)
        edges = torch.arange(len(parent), device=device) + (first + degrees - degrees.cumsum(0))[parent]
        reached = ((levels[-1] - frontier)[parent] + adjacency.out_nodes[edges]).unique()
        levels.append(reached[~torch.isin(reached, torch.cat(levels), assume_unique=True)])

    pairs = torch.cat(levels)
    entries, entry = (pairs // (size * TILE_SOURCES) * size + pairs % size).unique(return_inverse=True)
    hops = torch.full((len(entries), TILE_SOURCES), reach + 1, dtype=torch.uint8, device=device)
    for hop, (own, level) in enumerate(
        zip(entry.split([len(level) for level in levels]), levels, strict=True)
    ):
        hops[own, level // size % TILE_SOURCES] = hop
    starts = torch.searchsorted(entries, torch.arange(tiles + 1, device=device) * size)
    return NearNodes(starts, (entries % size).int(), hops)
