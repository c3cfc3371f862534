"""Distances and walk powers against SciPy, igraph and NetworKit, and the panels that attention reads.

The cases on real graphs need SIZEGEN_DATA.
"""

import os
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import torch
from scipy.sparse import csgraph

from sizegen._graph import Graph
from sizegen._graph.memory import recycling
from sizegen._graph.panels import hop_panel, walk_panel

N = 100_000


def undirected(n, tails, heads):
    matrix = sp.csr_array((np.ones(len(tails)), (tails, heads)), shape=(n, n))
    return sp.csr_array(matrix + matrix.T > 0).astype(np.float64)


def random_matrix(n=N, degree=16):
    return undirected(n, *np.random.default_rng(0).integers(0, n, (2, n * degree // 2)))


def grid(side=316):
    nodes = np.arange(side * side).reshape(side, side)
    return undirected(
        side**2, np.r_[nodes[:-1].flat, nodes[:, :-1].flat], np.r_[nodes[1:].flat, nodes[:, 1:].flat]
    )


def real_file(name):
    if "SIZEGEN_DATA" not in os.environ:
        pytest.skip("SIZEGEN_DATA is not set")
    return Path(os.environ["SIZEGEN_DATA"], "graphs", name)


def wiki_vote():
    ids, pairs = np.unique(np.loadtxt(real_file("wiki-Vote.txt")), return_inverse=True)
    return undirected(len(ids), *pairs.T)


MATRICES = {
    "random": random_matrix,
    "wave": lambda: sp.csr_array(scipy.io.mmread(real_file("wave.mtx.gz"))).astype(np.float64),
    "wiki-Vote": wiki_vote,
    "path": lambda: undirected(N, np.arange(N - 1), np.arange(1, N)),
    "grid": grid,
}


def random_graph(n, degree, device="cpu"):
    generator = torch.Generator(device).manual_seed(0)
    return Graph(torch.randint(n, (2, n * degree // 2), generator=generator, device=device), n)


@pytest.mark.parametrize(
    ("name", "target"), [("random", 50), ("wave", 10), ("wiki-Vote", 10), ("path", 1), ("grid", 1)]
)
def test_shortest_paths_from_512_sources(name, target, race, best_time):
    igraph, networkit = pytest.importorskip("igraph"), pytest.importorskip("networkit")
    matrix = MATRICES[name]()
    n, edges = matrix.shape[0], sp.triu(matrix).tocoo()
    sources = np.random.default_rng(1).choice(n, 512, replace=False).tolist()
    in_igraph = igraph.Graph(n, np.stack([edges.row, edges.col], axis=1))
    in_networkit = networkit.Graph(n)
    in_networkit.addEdges((edges.row.astype(np.uint64), edges.col.astype(np.uint64)))
    expected = []
    peers = {
        "SciPy": lambda: expected.append(csgraph.dijkstra(matrix, unweighted=True, indices=sources)),
        "igraph": lambda: in_igraph.distances(sources),
        # Its threaded search alone, without the copy of the distances to Python.
        "NetworKit": lambda: networkit.distance.SPSP(in_networkit, sources).run(),
    }
    graph = Graph.from_scipy(matrix)
    race(
        lambda: graph.shortest_paths(sources),
        {peer: best_time(run, 1) for peer, run in peers.items()},
        target,
    )
    assert np.array_equal(graph.shortest_paths(sources), np.nan_to_num(expected[0], posinf=-1))


def test_walk_power_of_8192_rows(race, best_time):
    matrix = random_matrix()
    transition = sp.csr_array(sp.diags_array(1 / matrix.sum(axis=1).clip(1)) @ matrix).astype(np.float32)
    graph, rows = Graph.from_scipy(matrix), torch.arange(8192)
    seconds = best_time(lambda: transition[:8192] @ transition @ transition, 2)
    race(lambda: graph.walk_power(3, rows), {"SciPy": seconds}, 4)
    expected = (transition[:64] @ transition @ transition).toarray()
    np.testing.assert_allclose(graph.walk_power(3, rows[:64]).to_dense(), expected, rtol=1e-5)


@pytest.mark.parametrize("weighted", [False, True])
def test_building_ten_million_edges(weighted, timed, report):
    edge_index = torch.randint(10**6, (2, 10**7), generator=torch.Generator().manual_seed(0))
    weight = edge_index.sum(0).float() if weighted else None
    report("seconds", timed(lambda: Graph(edge_index, weight=weight), 2))


@pytest.mark.parametrize("name", ["random", "wave", "grid"])
def test_hop_panel_of_512_rows(name, timed, report):
    adjacency = Graph.from_scipy(MATRICES[name]())._adjacency
    report("ms", 1e3 * timed(lambda: hop_panel(adjacency, range(512), 16, None)))


@pytest.mark.parametrize(("degree", "k"), [(16, 3), (50, 2), (50, 3), (400, 2)])
def test_walk_panel_of_512_rows(degree, k, timed, report):
    adjacency = random_graph(131_072, degree)._adjacency
    report("ms", 1e3 * timed(lambda: walk_panel(adjacency, range(512), (k,), None), 3))


@pytest.mark.parametrize(
    ("panel", "argument"), [(hop_panel, 8), (walk_panel, (1, 2, 3))], ids=["hops", "walks"]
)
def test_panel_of_500_small_graphs(panel, argument, timed, report):
    adjacency = Graph.from_scipy(sp.block_diag([random_matrix(40, 4)] * 500))._adjacency
    segments = torch.arange(501) * 40
    report("ms", 1e3 * timed(lambda: panel(adjacency, range(20_000), argument, segments)))


@pytest.mark.parametrize(("panel", "argument"), [(hop_panel, 16), (walk_panel, (3,))], ids=["hops", "walks"])
def test_all_panels_on_the_cpu(panel, argument, timed, report):
    adjacency, rows = random_graph(N, 16)._adjacency, 2560  # as attention cuts them

    def all_panels():
        with recycling():
            for start in range(0, N, rows):
                panel(adjacency, range(start, min(start + rows, N)), argument, None)

    report("seconds", timed(all_panels, 2))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(
    ("panel", "argument", "rows", "target"),
    [(hop_panel, 8, 16_384, 15), (walk_panel, (3,), 8192, None)],
    ids=["hops", "walks"],
)
def test_all_panels_on_the_gpu(panel, argument, rows, target, timed, report):
    n = 65_536
    adjacency = random_graph(n, 16, "cuda")._adjacency

    def all_panels():
        for start in range(0, n, rows):
            panel(adjacency, range(start, start + rows), argument, None)
        torch.cuda.synchronize()

    report("ms", 1e3 * timed(all_panels), at_most=target)
