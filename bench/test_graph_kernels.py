"""Distances and walk powers against SciPy, igraph and NetworKit, and the panels that attention reads.

The cases on real graphs need SIZEGEN_DATA.
"""

import os
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import torch
from scipy.sparse import csgraph

from sizegen._graph import Graph, TiledWalks, hop_panel, recycling, walk_panel
from sizegen._graph_matrices import to_matrix

sys.path.append(str(Path(__file__).parents[1] / "tests" / "graph"))
import graph_cases as cases

N = 100_000
CHECKED_ROWS = 4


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


def check_last_rows(panel, matrix, stop, argument):
    """Against SciPy. They are the rows before `stop`, of hops up to a cap or of walks of a tuple of steps."""
    n, rows = matrix.shape[0], range(stop - CHECKED_ROWS, stop)
    if isinstance(argument, int):
        expected = cases.capped(cases.distances(matrix, rows), argument)
        np.testing.assert_array_equal(panel[-CHECKED_ROWS:].cpu(), expected)
        return
    if isinstance(panel, TiledWalks):  # only the last band of 64 rows is expanded
        band = int(panel.places[-1]) // 64
        last = TiledWalks(
            panel.places[-CHECKED_ROWS:] - 64 * band, panel.starts[:, band : band + 1], panel.entries
        )
    else:
        last = panel[:, -CHECKED_ROWS:]
    for walks, k in zip(cases.as_dense(last, n), argument, strict=True):
        cases.assert_walks_close(walks, n * cases.walks(matrix, rows, k), k)


def all_panels(panel, graph, rows, argument):
    """Returns the last one. Like attention, it drops each before it makes the next."""
    *others, last = (
        range(graph.num_nodes)[start : start + rows] for start in range(0, graph.num_nodes, rows)
    )
    with recycling():
        for block in others:
            panel(graph._adjacency, block, argument, None)
        return panel(graph._adjacency, last, argument, None)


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


@pytest.mark.parametrize("n", [10**5, 10**6])
def test_walk_power_of_a_whole_path(n, measured, best_time, report):
    matrix = cases.path(n)
    transition = sp.csr_array(sp.diags_array(1 / matrix.sum(axis=1)) @ matrix).astype(np.float32)
    graph = Graph.from_scipy(matrix)
    power, seconds, _ = measured(lambda: graph.walk_power(3), 3)
    report("seconds", seconds)
    report("seconds, SciPy", best_time(lambda: transition @ transition @ transition))
    actual = sp.csr_array((power.values().numpy(), power.col_indices().numpy(), power.crow_indices().numpy()))
    assert (actual != transition @ transition @ transition).nnz == 0  # sums of eighths are exact


@pytest.mark.parametrize("weighted", [False, True])
def test_building_ten_million_edges(weighted, measured, report):
    n = 10**6
    edge_index = torch.randint(n, (2, 10**7), generator=torch.Generator().manual_seed(0))
    weight = edge_index.sum(0).float() if weighted else None
    with warnings.catch_warnings(action="ignore"):  # a few edges repeat
        graph, seconds, _ = measured(lambda: Graph(edge_index, n, weight=weight), 2)
    report("seconds", seconds)
    expected = undirected(n, *edge_index.numpy()).tocoo()
    if weighted:
        expected.data = np.add(*expected.coords, dtype=np.float64)
    assert (to_matrix(graph) != expected).nnz == 0


@pytest.mark.parametrize("name", ["random", "wave", "grid"])
def test_hop_panel_of_512_rows(name, measured, report):
    matrix = MATRICES[name]()
    adjacency = Graph.from_scipy(matrix)._adjacency
    panel, seconds, _ = measured(lambda: hop_panel(adjacency, range(512), 16, None))
    report("ms", 1e3 * seconds)
    check_last_rows(panel, matrix, 512, 16)


@pytest.mark.parametrize(("degree", "k"), [(16, 3), (50, 2), (50, 3), (400, 2)])
def test_walk_panel_of_512_rows(degree, k, measured, report):
    graph = random_graph(131_072, degree)
    panel, seconds, _ = measured(lambda: walk_panel(graph._adjacency, range(512), (k,), None), 3)
    report("ms", 1e3 * seconds)
    check_last_rows(panel, to_matrix(graph), 512, (k,))


@pytest.mark.parametrize(
    ("panel", "argument"), [(hop_panel, 8), (walk_panel, (1, 2, 3))], ids=["hops", "walks"]
)
def test_panel_of_500_small_graphs(panel, argument, measured, report):
    matrix = random_matrix(40, 4)
    adjacency = Graph.from_scipy(sp.block_diag([matrix] * 500))._adjacency
    segments = torch.arange(501) * 40
    result, seconds, _ = measured(lambda: panel(adjacency, range(20_000), argument, segments))
    report("ms", 1e3 * seconds)
    check_last_rows(result, matrix, 40, argument)


@pytest.mark.parametrize(("panel", "argument"), [(hop_panel, 16), (walk_panel, (3,))], ids=["hops", "walks"])
def test_all_panels_on_the_cpu(panel, argument, measured, report):
    graph, rows = random_graph(N, 16), 2048  # as attention cuts them
    last, seconds, _ = measured(lambda: all_panels(panel, graph, rows, argument), 2)
    report("seconds", seconds)
    check_last_rows(last, to_matrix(graph), N, argument)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(
    ("panel", "argument", "rows", "target"),
    [(hop_panel, 8, 16_384, 15), (walk_panel, (3,), 8192, None)],
    ids=["hops", "walks"],
)
def test_all_panels_on_the_gpu(panel, argument, rows, target, measured, report):
    graph = random_graph(65_536, 16, "cuda")

    def run():
        last = all_panels(panel, graph, rows, argument)
        torch.cuda.synchronize()
        return last

    last, seconds, _ = measured(run)
    report("ms", 1e3 * seconds, at_most=target)
    check_last_rows(last, to_matrix(graph), graph.num_nodes, argument)
