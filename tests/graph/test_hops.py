import graph_cases as cases
import numpy as np
import pytest
import torch

from sizegen._graph import Graph, plain
from sizegen._graph.panels import hop_panel


@pytest.mark.parametrize("name", cases.NAMES)
def test_distances_equal_scipy(name, device):
    matrix = cases.case(name)
    hops = Graph.from_scipy(matrix).to(device).shortest_paths()
    assert (hops.dtype, hops.device.type, hops.is_contiguous()) == (torch.int32, device, True)
    np.testing.assert_array_equal(hops.cpu(), cases.distances(matrix, range(matrix.shape[0])))


@pytest.mark.parametrize("count", [1, 3, 63, 65, 129, 257, 700])
@pytest.mark.parametrize("name", ["random", "directed", "broom"])
def test_sources_may_be_scattered_and_repeated(name, count, device):
    matrix = cases.case(name)
    sources = np.random.default_rng(count).integers(0, matrix.shape[0], count)
    hops = Graph.from_scipy(matrix).to(device).shortest_paths(torch.tensor(sources))
    np.testing.assert_array_equal(hops.cpu(), cases.distances(matrix, sources))


def test_a_shallow_first_source_does_not_cap_the_others(device):
    matrix = cases.beside(cases.path(3), cases.path(600))
    hops = Graph.from_scipy(matrix).to(device).shortest_paths(torch.arange(40))
    np.testing.assert_array_equal(hops.cpu(), cases.distances(matrix, range(40)))


@pytest.mark.parametrize("name", cases.NAMES)
def test_panels_cap_distances_and_mark_the_unreachable(name, device):
    matrix = cases.case(name)
    adjacency = Graph.from_scipy(matrix).to(device)._adjacency
    rows = range(matrix.shape[0] // 7, matrix.shape[0])
    expected = cases.distances(matrix, rows)
    for cap in [0, 1, 2, 5, 20, 127, 254, 255, 510]:
        panel = hop_panel(adjacency, rows, cap, None)
        assert panel.dtype == (torch.uint8 if cap < 255 else torch.int32)
        np.testing.assert_array_equal(panel.cpu(), cases.capped(expected, cap), err_msg=f"cap {cap}")


@pytest.mark.parametrize("cap", [3, 40, 300])
@pytest.mark.parametrize("both_ways", [True, False])
@pytest.mark.parametrize(
    "sizes", [[5, 0, 1, 40, 0, 0, 64, 65, 300, 2, 33, 0], [9, 2500, 31]], ids=["small", "mixed"]
)
def test_panels_count_columns_from_the_segment(sizes, both_ways, cap, device):
    matrix, segments = cases.small_graphs(sizes, both_ways=both_ways)
    adjacency = Graph.from_scipy(matrix).to(device)._adjacency
    n = matrix.shape[0]
    for rows in [range(3, 400), range(6, 8), range(n - 70, n)]:
        expected, defined, _ = cases.within_segments(cases.distances(matrix, rows), rows, segments)
        panel = hop_panel(adjacency, rows, cap, segments).cpu().numpy()
        assert panel.shape == expected.shape
        np.testing.assert_array_equal(panel[defined], cases.capped(expected, cap)[defined])


@pytest.mark.parametrize(("edges_a_node", "both_ways"), [(2, True), (2, False), (8, True)])
def test_a_panel_that_outgrows_the_cache(edges_a_node, both_ways):
    """With more edges, the search ends before the cap, on a few scattered nodes."""
    n, rows = 16_000, range(50, 50 + 1024 + 64 + 5)
    matrix = cases.random_graph(n, edges_a_node * n, both_ways=both_ways)
    panel = hop_panel(Graph.from_scipy(matrix)._adjacency, rows, 9, None)
    np.testing.assert_array_equal(panel[::7], cases.capped(cases.distances(matrix, rows[::7]), 9))


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64])
def test_far_and_unreachable_stay_distinct(dtype, device):
    hops = Graph.from_scipy(cases.case("long-path")).to(device).shortest_paths([0], dtype=dtype)
    assert hops.dtype == dtype
    assert hops[0].tolist() == [*range(600), *[-1] * 5]


def test_a_value_that_does_not_fit_is_an_error(device):
    assert Graph.from_scipy(cases.path(128)).to(device).shortest_paths(dtype=torch.int8).max() == 127
    with pytest.raises(ValueError, match=r"128 does not fit in torch\.int8"):
        Graph.from_scipy(cases.path(129)).to(device).shortest_paths(dtype=torch.int8)
    with pytest.raises(ValueError, match="unreachable"):
        Graph([[0], [1]], 3).to(device).shortest_paths(dtype=torch.uint8)
    with pytest.raises(TypeError, match="float32"):
        Graph([[0], [1]]).to(device).shortest_paths(dtype=torch.float32)


@pytest.mark.parametrize("name", ["one-node", "no-edges", "directed", "scattered", "cycles"])
def test_plain_rows_equal_scipy(name, device):
    matrix = cases.case(name)
    rows = range(min(matrix.shape[0], 30))
    hops = plain.hop_rows(Graph.from_scipy(matrix).to(device)._adjacency, rows)
    assert hops.dtype == torch.int64
    np.testing.assert_array_equal(hops.cpu(), cases.distances(matrix, rows))
