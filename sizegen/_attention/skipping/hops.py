"""Plans for attention within a few hops: each tile of a graph's nodes lists the nodes that its searches reach."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sizegen._attention import blocks, cache
from sizegen._attention.call import Call, Kernels
from sizegen._attention.plan import Plan, Side
from sizegen._attention.skipping import limits
from sizegen._attention.skipping.sample import visited_pairs
from sizegen._bias import Panels, Term
from sizegen._graph import TILE_SOURCES, Adjacency, NearNodes, cluster_order, near_nodes

_PROBED_TILES = 8


class _Order(NamedTuple):
    nodes: Tensor
    keys_per_row: float  # estimated

    def tensors(self) -> list[Tensor]:
        return [self.nodes]


def neighbourhoods(
    kernels: Kernels, call: Call, source: Panels, sides: tuple[Side, ...]
) -> Iterator[tuple[dict[Side, Plan], Term]] | None:
    """Plans that cover each of `sides` in parts, with their panels; or None if panels of all pairs are better."""
    rows, nodes, device = call.query.shape[2], call.key.shape[2], call.query.device
    if rows != nodes or not limits.is_large(call, rows * nodes):
        return None
    shape = call.shape()._replace(least=None, greatest=None)
    pairs = visited_pairs(shape)
    if not limits.is_large(call, pairs) or (reach := source.reach()) is None:
        return None
    graph, on_host, bounds = (
        source.adjacency,
        kernels.PLANS_ON_HOST,
        torch.tensor(shape.bounds()[1], device="cpu"),
    )
    tiles = shape.plan("queries", TILE_SOURCES, False, torch.int64, device).tiles
    firsts = shape.plan("queries", TILE_SOURCES, False, torch.int64, bounds.device).tiles[0, 0, :, 0].numpy()
    most = blocks.byte_budget(call) // TILE_SOURCES

    def probe() -> _Order:
        source.check()
        order = cluster_order(graph, bounds)
        spread = firsts[np.linspace(0, len(firsts), _PROBED_TILES, endpoint=False).astype(int)]
        near = near_nodes(graph, order, bounds, spread, reach, most, on_host)
        return _Order(order, len(near.nodes) / (len(near.starts) - 1))

    order = cache.fetch(graph, (_Order, reach, shape.segments), 0, probe)
    if order.keys_per_row * rows > (1 - limits.LEAST_SAVING) * pairs:
        return None

    def parts(own_sides: tuple[Side, ...]) -> Iterator[tuple[dict[Side, Plan], Term]]:
        edges = graph if own_sides[0] == "queries" else reversed_edges(graph)

        def search(first: int, count: int) -> NearNodes:
            return near_nodes(edges, order.nodes, bounds, firsts[first : first + count], reach, most, on_host)

        # Only the first part is kept: more would evict each other in turn.
        question = (NearNodes, reach, shape.segments, own_sides[0], on_host, most)
        done, near = 0, cache.fetch(graph, question, 0, lambda: search(0, len(firsts)))
        while True:
            count = len(near.starts) - 1
            plan = Plan(tiles[:, :, done : done + count], order.nodes[None], height=TILE_SOURCES)
            yield (
                dict.fromkeys(own_sides, plan.with_lists(near.nodes, near.starts[1:])),
                source.listed(near.hops),
            )
            done += count
            if done == len(firsts):
                return
            del near
            near = search(done, 2 * count)

    if len(graph.component):  # every edge goes both ways, so both sides have the same lists
        return parts(sides)
    return itertools.chain.from_iterable(parts((side,)) for side in sides)


def reversed_edges(graph: Adjacency) -> Adjacency:
    return Adjacency(*graph[3:6], *graph[:3], *graph[6:])
