"""The audit's answer to "will it work at this size?", and its test for slow drift."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import sizegen
from sizegen import domains, experiments
from sizegen._graph_matrices import to_matrix
from sizegen.experiments._audit.sampling import Sampler
from sizegen.experiments._audit.vectors import Vectors, mean_shift, sketched
from sizegen.experiments._runner import Context

CONTEXT = Context(0, torch.device("cpu"))
TRANSFER = {"train_size": 32, "target_size": 512, "sizes": [16], "runs": 8}
BRIEF = TRANSFER | {"runs": 2, "target_size": 64}


def mean_point(tokens):
    return tokens.points.mean(0)


def nearest(points):
    return torch.cdist(points, points).fill_diagonal_(math.inf).amin(1, keepdim=True)


@pytest.mark.parametrize(
    ("model", "tolerance", "expected"),
    [
        (mean_point, None, "transfers"),
        (lambda t: t.points.norm(dim=1).mean(), None, "transfers"),
        (lambda t: t.points.sum(0), 1e3, "does not transfer"),
        (lambda t: nearest(t.points).mean(), None, "does not transfer"),
        (lambda t: nearest(t.points).mean(), 1.0, "transfers"),
        (lambda t: mean_point(t) + (len(t) > 100), math.sqrt(3), "inconclusive"),
        (lambda t: mean_point(t) / (len(t) < 100), None, "does not transfer"),
    ],
    ids=["mean", "rounding", "scatter grows", "mean moves", "tolerated", "on the threshold", "not finite"],
)
def test_verdicts(model, tolerance, expected):
    result = sizegen.audit(model, "sphere", tolerance=tolerance, **TRANSFER)
    assert result.transfer == result.summary["transfer"] == expected and not result.failures
    assert expected in str(result).splitlines()[0]


@pytest.mark.parametrize(("runs", "axes"), [(3, 1), (16, 1), (16, 40)])
def test_intervals_cover_the_true_shift_and_scatter(runs, axes):
    random, trials, covered = np.random.default_rng(runs), 150, np.zeros(2, dtype=int)
    for _ in range(trials):
        small, large = (
            Vectors(random.normal(0, 1, (4 * runs, axes))),
            Vectors(random.normal(1, 0.3, (runs, axes))),
        )
        for index, (_, (low, high)) in enumerate((mean_shift(small, large), small.scatter)):
            covered[index] += low <= math.sqrt(axes) <= high
    assert stats.binom.cdf(covered.min(), trials, 0.95) > 1e-3


def test_a_sketch_is_linear_and_keeps_lengths():
    ones, other = torch.ones(50_000, dtype=torch.float64), torch.randn(50_000, dtype=torch.float64)
    first, second, total = (np.array(sketched(vector, 1024)) for vector in (ones, other, ones + other))
    assert np.allclose(first + second, total) and len(total) == 1024
    assert np.linalg.norm(first) == pytest.approx(math.sqrt(50_000), rel=4 / math.sqrt(2048))


def test_a_drift_far_below_the_noise_is_found():
    result = sizegen.audit(lambda t: mean_point(t).tanh() + 1e-3 * math.log(len(t)), "sphere")
    low, high = result.summary["drift_interval"]
    assert low < 1e-3 * math.log(2) * math.sqrt(3) < high < result.mean_error[-1] / 10
    assert result.verdict == "does not converge" and result.size_for(0.01) is None


@pytest.mark.parametrize(("exponent", "noise"), [(1 / 3, 0), (0.4, 0.5), (1, 0)])
def test_the_size_for_a_tolerance_is_measured_from_the_limit(exponent, noise):
    result = sizegen.audit(lambda t: len(t) ** -exponent + noise * t.points[:, 0].mean(), "sphere")
    true_size = 100_000
    bias, spread = true_size**-exponent, noise / math.sqrt(3 * true_size)
    tolerance = stats.foldnorm(bias / spread, scale=spread).mean() if noise else bias
    low, high = result.size_for(tolerance).interval
    assert low <= true_size <= high < 3 * low


def test_a_model_may_change_its_input_in_place():
    cloud, arguments = torch.randn(40, 3), {"sizes": [8, 16], "runs": 2, "replacement": False}
    plain, in_place = (
        sizegen.audit(lambda t, add=add: add(t.points, 1).mean(0), cloud, **arguments)
        for add in (torch.add, torch.Tensor.add_)
    )
    assert plain.records == in_place.records


class Offsets(nn.Module):
    """From each point to its nearest neighbour. Their mean is zero at every size."""

    def forward(self, points):
        return points[torch.cdist(points, points).fill_diagonal_(math.inf).argmin(1)] - points


def test_the_first_submodule_that_shifts_is_named_and_a_folder_keeps_it(tmp_path):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Sequential(Offsets()), nn.ReLU())
    arguments = {"inputs": lambda t: t.points, "probes": 4, "tolerance": 1e-3, **TRANSFER}
    result = sizegen.audit(model, "sphere", out=tmp_path, **arguments)
    assert (result.transfer, result.first_shift) == ("does not transfer", "2.0") and "is 2.0:" in str(result)
    assert not any(module._forward_hooks for module in model.modules())
    assert experiments.load(tmp_path).summary == result.summary
    for record in (result.records[0], result.records[-1]):  # as after an interruption
        partial = type(result)([record])
        assert partial.transfer == partial.verdict == "inconclusive" and partial._to_json() and str(partial)


def test_probes_are_compared_along_the_token_axis():
    def channels_first(tokens):
        return (tokens.points + len(tokens) / 32).T[None]

    summary = sizegen.audit(channels_first, "sphere", probes=3, **BRIEF).summary
    assert summary["shift"] == pytest.approx(math.sqrt(3)) and summary["train_scatter"] < 1e-12


def ring(n):
    return sizegen.Graph(torch.stack([torch.arange(n), torch.arange(1, n + 1) % n]))


@pytest.mark.parametrize("replacement", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        domains.Torus,
        lambda: domains.load("smooth", alpha=0.7),
        lambda: domains.PointSet(torch.randn(50, 3)),
        lambda: domains.LargeGraph(ring(50), torch.arange(50.0)[:, None]),
    ],
    ids=["surface", "graphon", "cloud", "graph"],
)
def test_every_sample_and_half_starts_with_the_probes(make, replacement):
    sampler, generator = Sampler(make(), 0, 4, replacement, 50, True), torch.Generator().manual_seed(0)
    first, second = (sampler.sample(n, generator, CONTEXT) for n in (40, 41))
    halves, finite = sampler.halves(first, generator, CONTEXT), hasattr(sampler.domain, "__len__")
    for tokens in (second, *halves, *([sampler.everything(CONTEXT)] if finite else [])):
        torch.testing.assert_close(tokens.features[:4], first.features[:4])
    torch.testing.assert_close(torch.cat([half.features[4:] for half in halves]), first.features[4:])
    assert (len(second.features.unique(dim=0)) == 41) == (not finite or not replacement)
    if isinstance(sampler.domain, domains.LargeGraph):
        for tokens in (first, *halves):
            neighbours = (tokens.features - tokens.features.T).abs() % 48 == 1
            assert torch.equal(tokens.graph.walk_power(1).to_dense() > 0, neighbours)


@pytest.mark.parametrize(("alpha", "probes"), [(0, 0), (0.6, 2)])
def test_halves_of_a_sparse_graphon_have_independent_edges_at_their_own_rate(alpha, probes):
    def affinity(x, y):
        return (x + y) / 2

    graphon, generator = domains.Graphon(affinity, alpha=alpha), torch.Generator().manual_seed(0)
    sampler, trials = Sampler(graphon, 0, probes, True, 50, False), 300
    latent, size = torch.rand(11, generator=generator).double(), (11 + probes) // 2
    rows, columns = np.triu_indices(size, 1)
    drawn = []
    for _ in range(trials):
        halves = sampler.halves(graphon._sample_at(latent, generator), generator, CONTEXT)
        drawn.append([to_matrix(half.graph).toarray()[rows, columns] for half in halves])
    for half, edges in zip(halves, np.array(drawn).swapaxes(0, 1), strict=True):
        rates = size ** (alpha - 1) * affinity(half.points[rows, 0], half.points[columns, 0]).numpy()
        scores = (edges - rates) / np.sqrt(rates * (1 - rates))
        products = (scores.T @ scores)[np.triu_indices(len(rates), 1)]
        for sums in (scores.sum(0), products):
            assert stats.chi2.sf(np.square(sums).sum() / trials, len(sums)) > 1e-3


def test_halves_of_a_sparse_graphon_share_the_noise_of_its_edges():
    sampler = Sampler(domains.load("smooth", alpha=0), 0, 0, True, 50, False)
    generator, counts = torch.Generator().manual_seed(0), []
    for _ in range(20):
        whole = sampler.sample(2048, generator, CONTEXT)
        halves = sampler.halves(whole, generator, CONTEXT)
        counts.append([whole.graph.num_edges, sum(half.graph.num_edges for half in halves)])
    assert np.corrcoef(np.transpose(counts))[0, 1] > 0.9


def test_a_verdict_that_could_mislead_is_explained():
    def limited(tokens):
        if len(tokens) > 100:
            raise MemoryError
        return mean_point(tokens)

    assert "no sample of the target size" in str(
        sizegen.audit(limited, "sphere", **BRIEF | {"target_size": 128})
    )
    for count, repeats in ((63, True), (64, False)):
        result = sizegen.audit(mean_point, torch.randn(count, 3), **BRIEF)
        assert ("64 tokens repeat the domain's" in str(result)) == repeats
    for squash, suspect in ((torch.sigmoid, True), (torch.exp, False)):
        arguments = {"metric": "predictions", "probes": 3, **BRIEF}
        result = sizegen.audit(lambda t, squash=squash: squash(t.features[:, 3]), "sphere", **arguments)
        assert ("audit the logit" in str(result)) == suspect


def test_halves_of_a_graph_that_depends_on_its_size_are_drawn_anew():
    class Rings(domains.Domain):
        name, num_features = "rings", 1

        def sample(self, n, generator):
            return domains.Tokens(torch.ones(n, 1), graph=ring(n))

    result = sizegen.audit(lambda t: torch.tensor(t.graph.num_edges / len(t)), Rings(), sizes=[8, 16], runs=2)
    assert result.summary["drift"] == 0
    with pytest.raises(ValueError, match="probes cannot be joined"):
        sizegen.audit(lambda t: t.features, Rings(), probes=2)


def test_the_share_of_predictions_that_change_over_a_list_of_shapes():
    def scores(tokens):
        return torch.tensor([tokens.points.mean(), float(len(tokens) > 40)]) * len(tokens)

    clouds = [level + torch.rand(100, 2) / 100 for level in (0.2, 0.4, 0.6, 2.0)]
    arguments = {"metric": "predictions", "replacement": False, **BRIEF}
    result = sizegen.audit(scores, clouds, **arguments)
    assert (result.transfer, result.summary["shift"], result.summary["train_changed"]) == (
        "does not transfer",
        0.75,
        0,
    )
    assert result.summary["mean_changed"] == [0.75]
    assert sizegen.audit(scores, clouds[-1:], **arguments).transfer == "transfers"


@pytest.mark.parametrize(
    ("source", "width", "encoding", "inputs"),
    [
        ("torus", 4, "Distance", lambda t: {"x": t.features, "points": t.points}),
        ("torus", 3, "Distance", lambda t: {"x": t.points, "points": t.points}),
        ("blocks", 2, "RandomWalk", lambda t: {"x": t.features, "graph": t.graph}),
    ],
)
def test_a_transformer_needs_no_inputs(source, width, encoding, inputs):
    model = sizegen.nn.Transformer(
        width, 4, 2, depth=1, num_heads=1, encodings=getattr(sizegen.nn, encoding)(1)
    )
    plain, told = (sizegen.audit(model, source, inputs=own, sizes=[8], runs=1) for own in (None, inputs))
    assert plain.records == told.records


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"model": sizegen.nn.Transformer(7, 8, 2)},
            r'takes 7 features.*features \(n, 4\).*inputs=lambda t: \{"x"',
        ),
        ({"model": sizegen.nn.Transformer(4, 8, 2, encodings=sizegen.nn.RandomWalk(1))}, "needs graph="),
        ({"model": sizegen.nn.Transformer(4, 8, 2, pool=None)}, "pass probes="),
        ({"model": nn.Linear(4, 2)}, "inputs=lambda t: t.features"),
        ({"model": nn.Linear(3, 2)}, "inputs=lambda t: t.points"),
        ({"model": nn.Conv1d(3, 2, 1)}, r"inputs=lambda t: t.points.T\[None\]"),
        ({"model": lambda x, pos: x}, r'\{"x": t.features, "pos": t.points\}'),
        ({"probes": 2}, "one output a token"),
        ({"probes": 8, "sizes": [8]}, "sizes must be at least 10"),
        ({"train_size": 8}, "both train_size and target_size"),
        ({"train_size": 8, "target_size": 8}, "must differ"),
        ({"train_size": 8, "target_size": 10**13}, "target_size = 10+ needs about"),
        ({"metric": "cosine"}, "metric must be"),
        ({"metric": "predictions", "tolerance": 5}, "below 1"),
        ({"metric": "predictions", "model": lambda t: mean_point(t).argmax()}, "must return scores"),
        ({"domain": []}, "empty list"),
        ({"domain": torch.eye(9), "probes": 10}, "at most the domain's 9"),
        ({"domain": torch.eye(9), "replacement": False, "sizes": [9]}, "below the domain's 9"),
        (
            {"domain": torch.eye(9), "replacement": False, "train_size": 4, "target_size": 10},
            "target_size must be",
        ),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        sizegen.audit(**{"model": mean_point, "domain": "sphere", "sizes": [4]} | arguments)
