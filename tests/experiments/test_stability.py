import math

import networkx as nx
import numpy as np
import pytest
import torch

from sizegen import Graph, attention, domains, rpe
from sizegen._graph_matrices import to_matrix
from sizegen.experiments import stability
from sizegen.experiments._stability import errors as bias_errors
from sizegen.experiments._stability.biases import GraphonLimits, Hops, Resistance, Spectral, Walks

ALL = slice(None)
SIZES = {"sizes": [64, 256], "runs": 12}


def sample(domain, n):
    return domains.load(domain).sample(n, torch.Generator().manual_seed(0))


def dense(bias):
    return bias.block(ALL, ALL).double().numpy()


def two_blocks(p=0.4, contrast=0.5):
    graphon = domains.BlockModel(p * (1 + contrast * (2 * np.eye(2) - 1)))
    tokens = sample(graphon, 30)
    signs = (tokens.features[:, 0] - tokens.features[:, 1]).numpy()
    return GraphonLimits(graphon, tokens), np.outer(signs, signs)


@pytest.mark.parametrize("steps", [1, 2, 3, 5])
def test_walk_limits_match_their_closed_forms(steps):
    limits, signs = two_blocks()
    assert np.allclose(dense(limits.walks(steps)), 1 + 0.5**steps * signs)
    assert np.allclose(dense(GraphonLimits(domains.load("constant"), sample("constant", 9)).walks(steps)), 1)
    product = domains.Graphon(lambda x, y: x * y)  # every step lands at y with density 2 y
    tokens = sample(product, 20)
    assert np.allclose(dense(GraphonLimits(product, tokens).walks(steps)), 2 * tokens.points.T, atol=1e-5)


def test_the_other_limits_match_their_closed_forms():
    limits, signs = two_blocks()
    assert np.allclose(dense(limits.spectral()), 1 + 0.5 * signs)
    assert np.allclose(dense(limits.resistance()), 2 * (1 - np.eye(30)))


@pytest.mark.parametrize("n", [30, 100])
def test_the_encodings_match_networkx_and_numpy(n):
    graph = sample("smooth", n).graph
    adjacency = to_matrix(graph).toarray().astype(float)
    degrees, network = adjacency.sum(1), nx.from_numpy_array(adjacency)
    resistance = nx.resistance_distance(network)
    values, vectors = np.linalg.eigh(adjacency / np.sqrt(np.outer(degrees, degrees)))
    assert np.allclose(
        dense(Walks(graph, 3)), n * np.linalg.matrix_power(adjacency / degrees[:, None], 3), atol=1e-5
    )
    assert np.array_equal(dense(Hops(graph)), nx.floyd_warshall_numpy(network))
    assert np.allclose(
        dense(Resistance(graph)) / degrees.mean(), [[resistance[i][j] for j in range(n)] for i in range(n)]
    )
    assert np.allclose(
        dense(Spectral(graph)), n * vectors[:, -3:] * values[-3:] @ vectors[:, -3:].T, atol=1e-5
    )


def test_resistance_is_finite_across_components():
    adjacency = to_matrix(graph := Graph([[0, 1, 3, 3], [1, 2, 4, 3]], 6)).toarray()
    inverse = np.linalg.pinv(np.diag(adjacency.sum(1)) - adjacency)
    expected = np.add.outer(inverse.diagonal(), inverse.diagonal()) - 2 * inverse
    assert np.allclose(dense(Resistance(graph)), adjacency.sum() / 6 * expected)


@pytest.mark.parametrize("encoding", [Resistance, Spectral])
def test_the_candidates_are_biases_that_attention_takes(encoding):
    tokens = sample("smooth", 70)
    x, bias = tokens.features[None], encoding(tokens.graph)
    expected = (x.double() @ x.double().mT / math.sqrt(2) + bias.block(ALL, ALL)).softmax(-1) @ x.double()
    assert torch.allclose(attention(x, x, x, bias=bias).double(), expected, atol=1e-5)


def test_errors_are_those_of_the_dense_matrices_across_blocks_and_heads(monkeypatch):
    monkeypatch.setattr(bias_errors, "_BLOCK_PAIRS", 60)
    left, right = torch.randn(2, 2, 17, 3, generator=torch.Generator().manual_seed(0))
    bias, target = rpe.LowRank(left, right), rpe.LowRank(left[0] + 1, right[0])
    values, errors, off = dense(bias), dense(bias) - dense(target), ~np.eye(17, dtype=bool)
    expected = {
        "error": np.sqrt(np.mean(errors[:, off] ** 2)),
        "sup_error": np.abs(errors[:, off]).max(),
        "diagonal_error": np.sqrt(np.mean(errors[:, ~off] ** 2)),
        "spread": np.sqrt(np.cov(values[:, off].ravel(), (values - errors)[:, off].ravel(), ddof=0)[0, 1]),
        "magnitude": np.sqrt(np.mean(values[:, off] ** 2)),
    }
    assert bias_errors.compare(bias, target, 17) == pytest.approx(expected)


def test_one_step_and_the_two_step_diagonal_stay_at_their_known_errors():
    """On W = 1/2, n P is 0 or about 2, and a walk returns in two steps twice as often as its limit of 1 says."""
    result = stability("constant", steps=[1, 2, 3], **SIZES)
    one, two, three = result.summary["rows"]
    assert one["mean_error"] == pytest.approx([1, 1], abs=0.05) and one["verdict"] == "unstable"
    assert (
        two["mean_diagonal_error"] == pytest.approx([1, 1], abs=0.1) and two["verdict"] == "off-diagonal only"
    )
    assert three["verdict"] == "stable" and three["predicted_rho"] == 0.5
    assert result.slope is None and "tends to a constant" in result.summary["warnings"][0]


def test_hops_are_not_called_stable_while_a_sparse_graph_merely_joins_up():
    [row] = stability(rpe="shortest-path", alpha=0.5, **SIZES).summary["rows"]
    assert row["sup_slope"] < -0.1 and row["mean_sup_error"][-1] >= 1
    assert row["verdict"] == "RMS only"


def test_the_prediction_follows_alpha():
    rows = stability(alpha=[0.5, 0.75, 0.9], sizes=[8], runs=1).summary["rows"]
    assert [(row["alpha"], row["predicted_rho"]) for row in rows] == [(0.9, 0.4), (0.75, 0.25), (0.5, None)]


def noisy(rho):
    """Its limit is the product of the positions, and its error exactly n^-rho at every pair."""

    def encoding(tokens):
        noise = torch.full_like(tokens.points[:, :1], len(tokens) ** (-rho / 2))
        return product(tokens) + rpe.LowRank(noise, noise)

    return encoding


def product(tokens):
    return rpe.LowRank(tokens.points, tokens.points)


@pytest.mark.parametrize("source", ["smooth", "sphere"])
@pytest.mark.parametrize("limit", [product, None])
@pytest.mark.parametrize(("rho", "verdict"), [(0.3, "stable"), (-0.5, "unstable")])
def test_a_users_rho_is_recovered_with_or_without_the_limit(source, limit, rho, verdict):
    result = stability(source, rpe=noisy(rho), limit=limit, sizes=[16, 32, 64], runs=2)
    assert result.slope == pytest.approx(-rho, abs=1e-4)
    assert result.summary["rows"][0]["verdict"] == verdict


def test_without_a_limit_shared_edges_do_not_hide_instability():
    assert (
        stability(rpe=lambda tokens: Walks(tokens.graph, 1), **SIZES).summary["rows"][0]["verdict"]
        == "unstable"
    )
    assert stability(rpe="shortest-path", **SIZES).summary["rows"][0]["verdict"] == "unstable"


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("walk", lambda g: Walks(g, 3)), ("resistance", Resistance), ("spectral", Spectral)],
)
def test_the_derived_limit_and_the_larger_sample_give_the_same_rate(name, encoding):
    known, unknown = (
        stability(rpe=name, **SIZES),
        stability(rpe=lambda tokens: encoding(tokens.graph), **SIZES),
    )
    widths = [high - low for low, high in (known.slope_interval, unknown.slope_interval)]
    assert abs(known.slope - unknown.slope) < math.hypot(*widths)  # about four standard errors
    assert known.slope_interval[1] < 0
    assert not known.summary["warnings"] and not unknown.summary["warnings"]


def test_an_encoding_that_vanishes_is_warned_of():
    def shrinking(tokens):
        return rpe.LowRank(tokens.points / len(tokens), tokens.points)

    [warning] = stability("sphere", rpe=shrinking, sizes=[16, 32, 64], runs=8).summary["warnings"]
    assert "tends to a constant" in warning


@pytest.mark.parametrize("name", ["distance", "none"])
def test_an_exact_encoding_has_no_slope(name, tmp_path):
    summary = stability("torus", rpe=name, sizes=[8, 16], runs=2, out=tmp_path).summary
    assert (summary["slope"], summary["rows"][0]["verdict"], summary["warnings"]) == (None, "exact", [])


@pytest.mark.parametrize("name", ["walk", "shortest-path", "resistance", "spectral"])
def test_samples_of_a_sparse_graph_may_have_no_edges(name):
    path = domains.LargeGraph(Graph([list(range(999)), list(range(1, 1000))]))
    result = stability(path, rpe=name, sizes=[2, 100], runs=2)
    assert len(result.records) == 4 and result.summary["reference"] == "larger sample"
    assert stability(path, rpe=name, sizes=[2, 100], runs=2).records == result.records


def test_a_changed_encoding_does_not_resume_a_folder(tmp_path):
    stability(rpe=noisy(0.3), sizes=[8], runs=1, out=tmp_path)
    assert len(stability(rpe=noisy(0.3), sizes=[8], runs=2, out=tmp_path).records) == 2
    with pytest.raises(ValueError, match="fingerprint"):
        stability(rpe=noisy(0.5), sizes=[8], runs=3, out=tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rpe": "rope"}, "rpe must be one of walk, shortest-path, none, resistance, spectral"),
        ({"limit": product}, "goes with such a function"),
        ({"rpe": "spectral", "steps": 2}, "only to the walk"),
        ({"source": "torus", "alpha": 1}, "only to graphons"),
        ({"alpha": [1, 2]}, r"alpha must lie in \[0, 1\]"),
        ({"steps": []}, "steps is empty"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"sizes": [1]}, "each of sizes must be at least 2"),
        ({"rpe": "resistance", "sizes": [10**5]}, "sizes up to 8,192"),
        ({"rpe": lambda tokens: tokens.points}, "must return a sizegen.rpe.Bias"),
        ({"rpe": lambda tokens: rpe.LowRank(tokens.points[:5], tokens.points)}, "does not broadcast"),
        ({"rpe": lambda tokens: rpe.LowRank(tokens.points / 0, tokens.points)}, "must be finite"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        stability(**arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["walk", "shortest-path", "resistance", "spectral", noisy(0.3)])
def test_cuda_agrees_with_the_cpu(name):
    cpu, cuda = (stability(rpe=name, sizes=[128], runs=8, device=device) for device in ("cpu", "cuda"))
    assert not cuda.failures
    # The devices draw different samples.
    assert cuda.summary["rows"][0]["mean_error"] == pytest.approx(
        cpu.summary["rows"][0]["mean_error"], rel=0.4
    )


@pytest.mark.parametrize("name", ["walk", "shortest-path", "resistance", "spectral"])
def test_samples_without_edges_do_not_make_an_encoding_exact(name):
    sparse = domains.LargeGraph(Graph(torch.tensor([[0], [1]]), 10**5))
    summary = stability(sparse, rpe=name, sizes=[4, 8], runs=2).summary
    assert summary["rows"][0]["verdict"] == "inconclusive"
    assert any("samples of 8 nodes have too few edges" in warning for warning in summary["warnings"])


@pytest.mark.parametrize("name", ["resistance", "spectral"])
def test_a_directed_graph_is_refused_before_any_cell(tmp_path, name):
    directed = domains.LargeGraph(Graph(torch.tensor([[0], [1]]), directed=True))
    with pytest.raises(ValueError, match="need an undirected graph"):
        stability(directed, rpe=name, out=tmp_path / "new")
    assert not (tmp_path / "new").exists()
    both_ways = domains.LargeGraph(Graph(torch.tensor([[0, 1], [1, 0]]), directed=True))
    assert len(stability(both_ways, rpe=name, sizes=[4], runs=1).records) == 1
