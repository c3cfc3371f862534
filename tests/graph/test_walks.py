import graph_cases as cases
import numpy as np
import pytest
import torch

from sizegen._graph import Graph, plain, products
from sizegen._graph.block import Block, TiledWalks
from sizegen._graph.panels import walk_panel


@pytest.mark.parametrize("name", cases.NAMES)
def test_powers_match_float64(name, device):
    matrix = cases.case(name)
    graph = Graph.from_scipy(matrix).to(device)
    rows = np.random.default_rng(0).integers(0, graph.num_nodes, 150)
    for k in [0, 1, 2, 3, 9]:
        power = graph.walk_power(k, torch.tensor(rows))
        assert (power.layout, power.dtype, power.device.type) == (torch.sparse_csr, torch.float32, device)
        parts = power.crow_indices(), power.col_indices(), power.values()
        torch.sparse_csr_tensor(*parts, power.shape, check_invariants=True)
        expected = cases.walks(matrix, rows, k)
        assert len(power.values()) == np.count_nonzero(expected)
        cases.assert_walks_close(power.to_dense().cpu(), expected, k)


@pytest.mark.parametrize("steps", [(2,), (3, 0, 1, 3), (12, 5)], ids=str)
@pytest.mark.parametrize("name", cases.NAMES)
def test_panels_hold_scaled_powers(name, steps, device):
    matrix = cases.case(name)
    n = matrix.shape[0]
    rows = range(n // 7, min(n, n // 7 + 141))
    panel = cases.as_dense(walk_panel(Graph.from_scipy(matrix).to(device)._adjacency, rows, steps, None), n)
    assert panel.dtype == np.float32
    for slot, k in zip(panel, steps, strict=True):
        cases.assert_walks_close(slot, n * cases.walks(matrix, rows, k), k)


@pytest.mark.parametrize("steps", [(1, 2), (6, 0, 3)], ids=str)
@pytest.mark.parametrize("both_ways", [True, False])
@pytest.mark.parametrize(
    "sizes", [[5, 0, 1, 40, 0, 0, 64, 65, 300, 2, 33, 0], [9, 9000, 31]], ids=["small", "mixed"]
)
def test_panels_are_scaled_by_the_segment(sizes, both_ways, steps, device):
    matrix, segments = cases.small_graphs(sizes, both_ways=both_ways, seed_of_weights=0)
    adjacency = Graph.from_scipy(matrix).to(device)._adjacency
    n = matrix.shape[0]
    for rows in [range(3, 200), range(6, 8), range(n - 70, n)]:
        panel = walk_panel(adjacency, rows, steps, segments)
        for slot, k in enumerate(steps):
            expected, defined, size = cases.within_segments(cases.walks(matrix, rows, k), rows, segments)
            actual = cases.as_dense(panel, size)[slot]
            cases.assert_walks_close(actual[defined], (size * expected)[defined], k)


@pytest.mark.parametrize(("degree", "k"), [(4, 3), (60, 2), (20, 3), (60, 3), (6, 9)])
def test_panels_of_a_larger_graph_as_it_fills_in(degree, k, device):
    n, rows = 20_000, range(100, 148)
    matrix = cases.random_graph(n, n * degree // 2)
    adjacency = Graph.from_scipy(matrix).to(device)._adjacency
    first, second = (cases.as_dense(walk_panel(adjacency, rows, (k,), None), n)[0] for _ in range(2))
    cases.assert_walks_close(first, n * cases.walks(matrix, rows, k), k)
    np.testing.assert_array_equal(first, second)


def test_hubs_that_span_a_wide_panel(device):
    matrix, rows = cases.hubs(30_000, 45_000), range(29_980, 30_000)
    panel = walk_panel(Graph.from_scipy(matrix).to(device)._adjacency, rows, (3, 4), None)
    for slot, k in zip(cases.as_dense(panel, 30_000), (3, 4), strict=True):
        cases.assert_walks_close(slot, 30_000 * cases.walks(matrix, rows, k), k)


def test_products_in_several_slabs(monkeypatch):
    monkeypatch.setattr(products, "_MIN_ROWS", 70)
    monkeypatch.setattr(products, "_MIN_ENTRIES", 0)
    matrix, sources = cases.case("dense"), torch.arange(299, 100, -1).int()
    block = Block(Graph.from_scipy(matrix)._adjacency, sources, torch.tensor([0, 300]), 300)
    out = torch.full((1, len(sources), 300), torch.nan)
    products.fill_walks(block, (3,), False, out)
    cases.assert_walks_close(out[0], cases.walks(matrix, sources, 3), 3)


def test_panels_are_sparse_only_while_that_is_smaller():
    adjacency = Graph.from_scipy(cases.case("random"))._adjacency
    sparse = walk_panel(adjacency, range(200), (2,), None)
    assert isinstance(sparse, TiledWalks)
    assert sum(tensor.nbytes for tensor in sparse) < 200 * 1500 * 4
    assert walk_panel(adjacency, range(200), (8,), None).stride(1) == 1


def test_a_weight_of_minus_zero_lists_its_column_once():
    edges = torch.cartesian_prod(torch.arange(30), torch.arange(30)).T
    graph = Graph(edges, 2000, weight=torch.where(edges[1] == 7, -0.0, 1.0), directed=True)
    assert len(walk_panel(graph._adjacency, range(1), (3,), None).entries) == 30


def test_a_hub_sums_its_terms_accurately(device):
    leaves = 50_000
    star = Graph(torch.stack([torch.zeros(leaves).long(), torch.arange(1, leaves + 1)])).to(device)
    for k in (2, 4):
        assert star.walk_power(k, [0]).values().tolist() == pytest.approx([1], rel=1e-5)


def test_weights_are_normalised_once(device):
    graph = Graph([[0, 0, 1, 1], [0, 1, 0, 1]], weight=[0.5] * 4, directed=True).to(device)
    for k in (1, 2, 3):
        assert graph.walk_power(k).to_dense().tolist() == [[0.5, 0.5], [0.5, 0.5]]


@pytest.mark.parametrize("scale", [1e-300, 1, 5e307])
def test_only_the_ratios_of_weights_matter(scale, device):
    graph = Graph([[0, 0], [1, 2]], weight=[scale, 3 * scale], directed=True).to(device)
    assert graph.walk_power(1, [0]).to_dense().tolist() == [[0, 0.25, 0.75]]


def test_an_edge_of_weight_zero_is_a_hop_but_no_step(device):
    graph = Graph([[0, 0, 1], [1, 2, 2]], weight=[0, 2, 0], directed=True).to(device)
    assert graph.walk_power(1).to_dense().tolist() == [[0, 0, 1], [0, 0, 0], [0, 0, 0]]
    assert graph.shortest_paths([0]).tolist() == [[0, 1, 1]]


@pytest.mark.parametrize("n", [2, 3000])
def test_a_repeated_edge_is_one_edge(n, device):
    graph = Graph([[0, 0, 1], [1, 1, 0]], n, directed=True).to(device)
    assert graph.walk_power(2, [0, 1]).to_dense()[:, :2].tolist() == [[1, 0], [0, 1]]


def test_sinks_and_isolated_nodes_have_zero_rows(device):
    graph = Graph([[0, 1], [1, 2]], 4, directed=True).to(device)
    assert graph.walk_power(1).to_dense().sum(1).tolist() == [1, 1, 0, 0]
    assert not graph.walk_power(3).to_dense().any()


def test_autocast_and_matmul_precision_change_nothing(device):
    adjacency = Graph.from_scipy(cases.case("dense")).to(device)._adjacency
    expected = walk_panel(adjacency, range(300), (4,), None)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device, torch.bfloat16):
            assert torch.equal(walk_panel(adjacency, range(300), (4,), None), expected)
    finally:
        torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize("name", ["one-node", "no-edges", "directed", "weighted", "weighted-directed"])
def test_plain_rows_are_exact_in_float64(name, device):
    matrix = cases.case(name)
    rows, steps = range(min(matrix.shape[0], 30)), (3, 0, 5, 3)
    powers = plain.walk_rows(Graph.from_scipy(matrix).to(device)._adjacency, rows, steps, torch.float64)
    np.testing.assert_allclose(powers.cpu(), [cases.walks(matrix, rows, k) for k in steps], rtol=1e-13)
