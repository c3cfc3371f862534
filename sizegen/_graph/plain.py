"""Walks and distances in plain torch, on any device: the reference for the kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sizegen._graph.adjacency import Adjacency, edges_from, transition_probabilities

_PRODUCT_ENTRIES_AN_EDGE = 8  # that cost about as much as following one edge from one source


def walk_rows(adjacency: Adjacency, rows: range, steps: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Those rows of P^k for each k in `steps`: (len(steps), len(rows), n). Computed in float64."""
    weight = adjacency.weight if len(adjacency.weight) else torch.ones_like(adjacency.out_nodes).double()
    backward = _transposed(adjacency, transition_probabilities(adjacency.out_starts, weight))
    mass = _starting_points(adjacency, rows).double()
    powers = mass.new_empty((len(steps), len(rows), adjacency.num_nodes), dtype=dtype)
    done = 0
    for slot, step in sorted(enumerate(steps), key=lambda pair: pair[1]):
        for _ in range(step - done):
            mass = backward @ mass
        powers[slot], done = mass.T, step
    return powers


def hop_rows(adjacency: Adjacency, rows: range) -> Tensor:
    """The hops from each of `rows` to every node: int64 (len(rows), n), -1 where unreachable."""
    backward = _transposed(adjacency, torch.ones_like(adjacency.out_nodes).double())
    start = _starting_points(adjacency, rows)
    hops = torch.full_like(start, -1, dtype=torch.int64)
    node, row = start.nonzero(as_tuple=True)
    degrees, level = adjacency.out_starts.diff(), 0
    while len(node):
        hops[node, row] = level
        # A product costs as much as the whole result, which a deep graph could not afford at every level.
        if _PRODUCT_ENTRIES_AN_EDGE * degrees[node].sum() > hops.numel():
            node, row = ((backward @ (hops == level).double() > 0) & (hops < 0)).nonzero(as_tuple=True)
        else:
            place, edge = edges_from(adjacency, node)
            pairs = adjacency.out_nodes[edge].long() * len(rows) + row[place]
            pairs = pairs[hops.view(-1)[pairs] < 0].unique()
            node, row = pairs // len(rows), pairs % len(rows)
        level += 1
    return hops.T


def _starting_points(adjacency: Adjacency, rows: range) -> Tensor:
    """bool (n, len(rows))."""
    nodes = torch.arange(adjacency.num_nodes, device=adjacency.device)
    return nodes[:, None] == nodes[rows.start : rows.stop : rows.step]


def _transposed(adjacency: Adjacency, values: Tensor) -> Tensor:
    """The sparse matrix with the value of each edge from u to v at [v, u]."""
    indices = torch.stack([adjacency.out_nodes.long(), torch.repeat_interleave(adjacency.out_starts.diff())])
    shape = (adjacency.num_nodes, adjacency.num_nodes)
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False).coalesce()
