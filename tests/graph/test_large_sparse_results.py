"""Results with few entries on graphs with many nodes: their cost must follow the entries, not the pairs."""

import graph_cases as cases
import numpy as np
import pytest
import scipy.sparse as sp
import torch

from sizegen._graph import Graph, all_pairs, checks, plain


def star(n, hub):
    leaves = np.delete(np.arange(n), hub)
    return cases.from_edges(n, np.full(n - 1, hub), leaves)


def band_under_a_hub(n):
    """Node 0 leads to all the others, so that its walk alone follows every edge."""
    tails = np.r_[np.zeros(n, int), np.arange(1, n).repeat(3)]
    heads = np.r_[np.arange(n), (tails[n:] + np.tile([0, 1, 2], n - 1)) % (n - 1) + 1]
    return cases.from_edges(n, tails, heads, both_ways=False)


def assert_is_power(power, matrix, k):
    expected = step = sp.csr_array(sp.diags_array(1 / matrix.sum(axis=1).clip(1)) @ matrix)
    for _ in range(k - 1):
        expected = expected @ step
    expected.sort_indices()
    np.testing.assert_array_equal(power.crow_indices().cpu(), expected.indptr)
    np.testing.assert_array_equal(power.col_indices().cpu(), expected.indices)
    cases.assert_walks_close(power.values().cpu(), expected.data, k)


@pytest.fixture
def memory(monkeypatch):
    def limit(size):
        for module in (all_pairs, checks):
            monkeypatch.setattr(module, "memory_of", lambda device: size)

    return limit


@pytest.fixture
def no_dense_rows(monkeypatch):
    """But for a sample, whose size follows the machine's memory."""
    monkeypatch.setattr(all_pairs, "_estimated_entries", lambda *_: 0)
    monkeypatch.setattr(all_pairs, "_panels", lambda *_: pytest.fail("the rows were made dense"))


@pytest.mark.parametrize("hub", [0, 77_777])
def test_a_hub_does_not_stand_for_all_rows(hub, memory):
    memory(2 * 10**9)
    matrix = star(200_000, hub)
    assert_is_power(Graph.from_scipy(matrix).walk_power(1), matrix, 1)


def test_full_rows_are_found_wherever_they_lie(memory):
    """Evenly spaced rows would all be among the isolated nodes."""
    memory(10**8)
    n = 16_384
    leaves = np.arange(1, n, 2)
    graph = Graph.from_scipy(cases.from_edges(n, np.ones_like(leaves), leaves))
    with pytest.raises(MemoryError, match=r"16,384 rows of P\^2 would take about 0\.[456] GB"):
        graph.walk_power(2)


@pytest.mark.parametrize(("name", "k"), [("random", 2), ("dense", 3)])
def test_without_an_estimate_the_exact_size_decides(name, k, memory, monkeypatch):
    graph = Graph.from_scipy(cases.case(name))
    size = 8 * len(graph.walk_power(k).values())
    monkeypatch.setattr(all_pairs, "_estimated_entries", lambda *_: 0)
    memory(size)
    graph.walk_power(k)
    memory(size - 1)
    with pytest.raises(MemoryError, match="row blocks"):
        graph.walk_power(k)


@pytest.mark.parametrize("shuffle", [lambda matrix: matrix, cases.shuffled], ids=["in-order", "shuffled"])
def test_a_long_path(shuffle, device, no_dense_rows):
    matrix = shuffle(cases.path(150_000))
    power = Graph.from_scipy(matrix).to(device).walk_power(3)
    assert power.device.type == device
    assert_is_power(power, matrix, 3)


def test_one_full_row_leaves_the_others_sparse(device, no_dense_rows):
    matrix = band_under_a_hub(30_000)
    assert_is_power(Graph.from_scipy(matrix).to(device).walk_power(2), matrix, 2)


def test_a_walk_that_has_ended_takes_no_more_steps():
    assert not len(Graph.from_scipy(cases.path(50, both_ways=False)).walk_power(2 * 10**9).values())


def test_the_plain_search_makes_no_product_for_a_thin_level(monkeypatch):
    monkeypatch.setattr(
        torch.Tensor, "__matmul__", lambda *_: pytest.fail("a level took a pass over all nodes")
    )
    matrix = cases.path(500)
    hops = plain.hop_rows(Graph.from_scipy(matrix)._adjacency, range(200, 260))
    np.testing.assert_array_equal(hops, cases.distances(matrix, range(200, 260)))
