import math

import numpy as np
import pytest
import torch
from scipy import stats

from sizegen import Graph, domains
from sizegen._graph_matrices import to_matrix
from sizegen.domains import Cube
from sizegen.experiments._transfer.tasks import join_samples


def unit_points(cube, n, seed=0):
    points = cube.sample(n, torch.Generator().manual_seed(seed)).points.double().numpy()
    return (points * math.sqrt(points.shape[1]) + 1) / 2


@pytest.mark.parametrize("thinning", [0, 3])
def test_samples_have_the_stated_density(thinning):
    first, second = unit_points(Cube(thinning=thinning), 5000).T
    assert stats.kstest(first, stats.powerlaw(thinning + 1).cdf).pvalue > 1e-3
    assert stats.kstest(second, "uniform").pvalue > 1e-3


def test_the_chain_is_stationary_from_its_first_state():
    states = np.array(
        [unit_points(Cube(1, thinning=2, correlation=0.9), 5, seed)[:, 0] for seed in range(500)]
    )
    for step in (0, 4):
        assert stats.kstest(states[:, step], stats.powerlaw(3).cdf).pvalue > 1e-3


@pytest.mark.parametrize("correlation", [0, 0.8])
def test_the_chain_has_the_correlation_of_a_gaussian_copula(correlation):
    chain = unit_points(Cube(1, correlation=correlation), 100_000)[:, 0]
    expected = 6 / math.pi * math.asin(correlation / 2)
    assert np.corrcoef(chain[1:], chain[:-1])[0, 1] == pytest.approx(expected, abs=4 / math.sqrt(len(chain)))


@pytest.mark.parametrize(("dimension", "thinning"), [(1, 0), (8, 0), (2, 8)])
def test_the_rule_integrates_the_density(dimension, thinning):
    rule = Cube(dimension, thinning=thinning).quadrature(4096)
    means = (rule.weights @ rule.points * math.sqrt(dimension) + 1) / 2
    assert means.tolist() == pytest.approx(
        [(thinning + 1) / (thinning + 2)] + [0.5] * (dimension - 1), abs=1e-3
    )
    assert rule.features.norm(dim=1).max() <= 1


def test_geometry_can_keep_its_own_coordinates():
    corners = np.array([[10.0, 0, 5], [14, 0, 5], [10, 3, 5]])
    for make in (
        lambda **k: domains.MeshSurface(corners, [[0, 1, 2]], **k),
        lambda **k: domains.PointSet(corners, **k),
    ):
        kept, scaled = make(normalise=False), make()
        points = kept.sample(100, torch.Generator().manual_seed(0)).points
        assert (points[:, 0] >= 10).all() and torch.allclose(points[:, 2], torch.tensor(5.0))
        assert kept.settings() != scaled.settings()


def test_joined_samples_keep_their_edges_weights_and_directions():
    graphs = [Graph([[0, 1], [1, 2]], 4, weight=[2.0, 3.0], directed=True), Graph([[0], [1]]), Graph([], 1)]
    joined = join_samples([domains.Tokens(torch.zeros(graph.num_nodes, 1), graph=graph) for graph in graphs])
    expected = np.zeros((7, 7))
    expected[[0, 1, 4, 5], [1, 2, 5, 4]] = [2, 3, 1, 1]
    assert np.array_equal(to_matrix(joined.graph).toarray(), expected)
