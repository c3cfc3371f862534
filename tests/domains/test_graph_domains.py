import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from sizegen import domains
from sizegen._graph import Graph
from sizegen.domains import BlockModel, Graphon, LargeGraph, _graphons


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def adjacency(tokens):
    return tokens.graph.walk_power(1).to_dense() > 0


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 60))
def test_probability_one_gives_each_pair_exactly_once(n):
    pairs = [
        tuple(sorted(p)) for chunk in _graphons._pairs_within(n, 1.0, seeded()) for p in chunk.T.tolist()
    ]
    assert sorted(pairs) == [(i, j) for i in range(n) for j in range(i + 1, n)]


def test_successes_are_independent_across_chunks(monkeypatch):
    monkeypatch.setattr(_graphons, "_CHUNK", 7)
    hits = torch.cat(list(_graphons._successes(20_000, 0.3, seeded())))
    gaps = np.bincount(hits.diff().clamp(max=10))[1:]
    expected = np.append(stats.geom(0.3).pmf(range(1, 10)), stats.geom(0.3).sf(9))
    assert hits.min() >= 0 and hits.max() < 20_000
    assert stats.chisquare(gaps, expected * gaps.sum()).pvalue > 1e-3


@pytest.mark.parametrize("alpha", [1.0, 0.7])
@pytest.mark.parametrize("name", ["smooth", "blocks", "constant"])
def test_edges_appear_with_their_probability(name, alpha):
    n = 700
    tokens = domains.load(name, alpha=alpha).sample(n, seeded())
    x = tokens.points[:, 0].double().numpy()
    block = (x >= 0.3).astype(int)
    affinity = {
        "smooth": 0.1 + 0.8 * np.exp(-(np.subtract.outer(x, x) ** 2) / 0.08),
        "blocks": np.array([[0.8, 0.1], [0.1, 0.4]])[block][:, block],
        "constant": np.full((n, n), 0.5),
    }[name]
    edges = adjacency(tokens).numpy()
    assert (edges == edges.T).all() and not edges.diagonal().any()

    # Pairs are binned by where their ends lie, and each bin's count is compared with its expectation.
    i, j = np.triu_indices(n, 1)
    probability = n ** (alpha - 1) * affinity[i, j]
    bins = 5 * (5 * x[i]).astype(int) + (5 * x[j]).astype(int)
    excess = np.bincount(bins, edges[i, j] - probability)
    variance = np.bincount(bins, probability * (1 - probability))
    assert stats.chi2(25).sf((excess**2 / variance).sum()) > 1e-3


@pytest.mark.parametrize("name", ["smooth", "blocks"])
def test_a_sparse_sample_of_a_million_nodes_has_the_expected_edges(name):
    domain = domains.load(name, alpha=0.05)
    graph = domain.sample(10**6, seeded()).graph  # 5 x 10^11 pairs, so none can be visited
    assert graph.num_nodes == 10**6
    assert 2 * graph.num_edges == pytest.approx(domain._expected_edges(10**6), rel=0.01)


def test_block_features_are_one_hot_in_proportion():
    counts = BlockModel(np.zeros((3, 3)), [1, 2, 7]).sample(5000, seeded()).features.sum(0)
    assert stats.chisquare(counts, [500, 1000, 3500]).pvalue > 1e-3


def test_one_node_and_no_edges():
    assert domains.load("smooth").sample(1, seeded()).graph.num_edges == 0
    assert Graphon(lambda x, y: 0.0).sample(9, seeded()).graph.num_edges == 0


def test_a_users_function_is_told_apart_by_its_values():
    product, again, mean = map(Graphon, (lambda x, y: x * y, lambda a, b: b * a, lambda x, y: (x + y) / 2))
    assert product.settings() == again.settings() != mean.settings()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Graphon(lambda x, y: x), "symmetric"),
        (lambda: Graphon(lambda x, y: x + y), r"must lie in \[0, 1\]"),
        (lambda: Graphon(lambda x, y: x * y, peak=0.5), r"must lie in \[0, 0.5\]"),
        (lambda: Graphon(lambda x, y: x * y * torch.nan), "must lie in"),
        (lambda: domains.load("smooth", alpha=1.5), "alpha"),
        (lambda: BlockModel([[0.1, 0.2]]), "square"),
        (lambda: BlockModel([[0.1, 0.2], [0.3, 0.1]]), "symmetric"),
        (lambda: BlockModel([[0.1]], [0]), "proportions"),
        (lambda: LargeGraph(Graph(torch.tensor([[0], [1]])), torch.ones(3, 1)), "features"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("directed", [False, True])
def test_a_large_graphs_sample_is_the_subgraph_on_its_drawn_nodes(directed):
    rng = np.random.default_rng(0)
    weights = rng.uniform(1, 2, (30, 30)) * (rng.random((30, 30)) < 0.3)
    weights = weights if directed else np.triu(weights) + np.triu(weights, 1).T
    edges = torch.from_numpy(np.stack(weights.nonzero()))
    graph = Graph(edges, 30, weight=torch.from_numpy(weights[weights > 0]).float(), directed=directed)

    tokens = LargeGraph(graph, torch.eye(30)).sample(45, seeded())
    nodes = tokens.features.argmax(1).numpy()
    induced = weights[nodes][:, nodes]
    assert np.allclose(
        tokens.graph.walk_power(1).to_dense(), induced / induced.sum(1, keepdims=True), atol=1e-6
    )
