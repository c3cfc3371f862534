"""Attention within k hops lists each tile's neighbourhood, and makes no panel as wide as the graph."""

import math

import dense_oracle as oracle
import numpy as np
import pytest
import scipy.sparse.csgraph
import torch
from dense_oracle import check, features
from hypothesis import given, settings
from hypothesis import strategies as st

import sizegen
from sizegen import _graph

N = 500


def within_hops(hops, heads=2, bounds=(0, N), both_ways=False):
    edges = oracle.random_edges(bounds, 0.6 if both_ways else 1.2)
    bias = oracle.shortest_path(
        heads, N, N, edges=torch.cat([edges, edges.flip(0)], 1) if both_ways else edges
    )
    bias.tensors["table"][:, hops + 1 :] = bias.tensors["table"][0, hops:] = -math.inf
    return bias


@pytest.mark.parametrize("both_ways", [False, True])
@pytest.mark.parametrize("pool", [None, "mean"])
def test_two_hops(fast, visited, panels_made, both_ways, pool):
    check(fast, *features((2,), 2, N, N), within_hops(2, both_ways=both_ways), pool=pool)
    assert max(visited) < 0.5 and panels_made == []


@pytest.mark.parametrize("pool", [None, "mean"])
def test_in_parts_with_everything_else(fast, visited, panels_made, small_blocks, pool):
    bounds = [0, 3, 3, 400, N]
    biases = within_hops(3, bounds=bounds), oracle.distance(2, N, N)
    weights = torch.rand(N) * (torch.rand(N) < 0.9)
    check(
        fast,
        *features((), 2, N, N, 8),
        *biases,
        ptr=torch.tensor(bounds),
        weights=weights,
        is_causal=True,
        pool=pool,
    )
    assert max(visited) < 0.2 and panels_made == []


def test_tables_that_hide_no_tail_take_whole_panels(native, visited, panels_made):
    for visible in (-1, -2):  # the unreachable pairs, or the far ones
        bias = within_hops(2)
        bias.tensors["table"][1, visible] = 0
        check(native, *features((), 2, N, N), bias)
    assert set(visited) == {1} and panels_made == ["hop_panel"] * 2


def test_a_star_takes_whole_panels(native, visited, panels_made):
    spokes = torch.stack([torch.zeros(N - 1).long(), torch.arange(1, N)])
    bias = oracle.shortest_path(1, N, N, edges=torch.cat([spokes, spokes.flip(0)], 1))
    bias.tensors["table"][:, 3:] = -math.inf
    check(native, *features((), 1, N, N), bias)
    assert panels_made == ["hop_panel"]


def test_an_edge_across_segments_is_refused(native, visited):
    bias = within_hops(2)
    q, k, v = (x.to(native.device) for x in features((), 2, N, N))
    with pytest.raises(ValueError, match="crosses segments"):
        native.attention(
            q, k, v, bias=bias.make(bias.tensors["table"].to(q)), ptr=torch.tensor([0, 250, N]).to(q.device)
        )


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(0, 150), min_size=1, max_size=3).filter(sum),
    st.integers(0, 4),
    st.booleans(),
    st.booleans(),
    st.sampled_from([1, 300, 10**6]),
)
def test_lists_match_scipy(lengths, reach, directed, on_host, most):
    bounds = torch.tensor([0, *lengths]).cumsum(0)
    nodes, edges = sum(lengths), oracle.random_edges(bounds.tolist())
    adjacency = sizegen.Graph(edges, nodes, directed=directed)._adjacency
    matrix = scipy.sparse.coo_array((np.ones(edges.shape[1]), edges.numpy()), (nodes, nodes)).tocsr()
    hops = np.minimum(
        scipy.sparse.csgraph.shortest_path(matrix, directed=directed, unweighted=True), reach + 1
    )
    order = _graph.cluster_order(adjacency, bounds)
    segments = order.split(lengths)
    assert torch.equal(torch.cat([own.sort().values for own in segments]), torch.arange(nodes).int())
    tiles = [tile for own in segments if len(own) for tile in own.split(64)]
    firsts = np.cumsum([0, *map(len, tiles)])[:-1]
    near = _graph.near_nodes(adjacency, order, bounds, firsts, reach, most, on_host)
    assert len(near.starts) - 1 == len(tiles) if most == 10**6 else len(near.starts) > 1
    for tile, start, stop in zip(tiles, near.starts[:-1], near.starts[1:], strict=False):
        listed, own = near.nodes[start:stop].numpy(), hops[tile.numpy()]
        assert sorted(listed) == np.flatnonzero((own <= reach).any(0)).tolist()
        assert (near.hops[start:stop, : len(tile)].numpy() == own[:, listed].T).all()
