"""The sweep's control and sigma, and the experiments in which attention makes the difference."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from scipy.stats import pearsonr, sem

from sizegen import domains
from sizegen.experiments import gap, probe, stability, sweep, vary
from sizegen.experiments._model import influence
from sizegen.experiments._model.rpe_choices import named
from sizegen.experiments._model.transformer import CappedTransformer
from sizegen.experiments._vary.sharpness import Neighbourhoods, worst_pair

CLOUD = domains.PointSet(np.random.default_rng(0).normal(size=(60, 3)))


def model_of(encoding, **shape):
    return CappedTransformer(4, encoding, torch.Generator().manual_seed(0), cap=2.0, **shape)


def dense(model, tokens, masses, radius=math.inf):
    """The model by its definition, in float64."""
    state, distances = tokens.features.double(), torch.cdist(*[tokens.points.double()] * 2)
    for layer in zip(model.queries, model.keys, model.values, model.biases, strict=True):
        query, key, value, slope = (weight.detach().double() for weight in layer)
        odds = masses * (state @ query.T @ key @ state.T + slope * distances).exp() * (distances <= radius)
        update = odds / odds.sum(1, keepdim=True) @ state @ value.T
        state = update + state @ torch.eye(state.shape[1], 16).double() if model.residual else update
    return model.output.double() @ (model.hidden.double() @ (masses @ state / masses.sum())).relu()


@pytest.mark.parametrize("residual", [False, True])
def test_the_model_and_its_control_follow_their_definitions(residual):
    model, rule = model_of(named("distance"), depth=3, residual=residual), domains.Torus().quadrature(64)
    torch.testing.assert_close(model(rule), dense(model, rule, rule.weights.double()).float())
    control = model.control(rule)
    for weight in (*model.queries, *model.biases):
        weight.data.zero_()
    torch.testing.assert_close(control, dense(model, rule, rule.weights.double()).float())


@pytest.mark.parametrize("radius", [None, 0.63])
def test_sigma_is_the_spread_of_the_outputs_derivative_by_mass(radius):
    model, rule = model_of(named("distance", radius=radius)), domains.Torus().quadrature(64)
    masses, radius = rule.weights.double(), radius or math.inf
    torch.testing.assert_close(model(rule), dense(model, rule, masses, radius).float())
    derivative = torch.autograd.functional.jacobian(lambda w: dense(model, rule, w, radius), masses)
    assert influence.sigma(model, rule) == pytest.approx(
        float(derivative.square().sum(0) @ masses) ** 0.5, rel=1e-5
    )


def test_sigma_predicts_the_error_and_the_control_shares_its_samples():
    result = sweep(CLOUD, sizes=[256], runs=100, cap=3)
    squares = 256 * np.square([record["error"] for record in result.records])
    assert abs(squares.mean() - result.summary["sigma"] ** 2) < 4 * sem(squares)
    assert result.tokens_for(result.sigma / 8) == 64 and "sigma" in str(result)
    controls = [record["control_error"] for record in result.records]
    assert result.summary["control_mean_error"] == [np.mean(controls)] != result.mean_error
    assert pearsonr(controls, squares).pvalue < 1e-4  # they are of the same samples


@pytest.mark.parametrize("rpe", ["distance", "none"])
def test_a_radius_runs_from_the_mean_token_to_the_whole_model(rpe):
    whole, wide, narrow = (sweep(CLOUD, rpe=rpe, radius=r, sizes=[16, 64], runs=2) for r in (None, 2.5, 1e-4))
    assert wide.mean_error == pytest.approx(whole.mean_error, rel=1e-4)
    assert narrow.mean_error == pytest.approx(whole.summary["control_mean_error"], rel=1e-4)
    assert (
        "radius" not in whole.settings
        and "radius 2.5" in str(wide)
        and wide.summary["bound_exponent"] is None
    )


@pytest.mark.parametrize("source", ["blocks", domains.Cube(correlation=0.5)], ids=["graph", "chain"])
def test_only_independent_points_have_a_sigma(source):
    result = sweep(source, sizes=[8], runs=1, reference_size=32)
    assert "sigma" not in result.summary and result.tokens_for(0.1) is None
    assert len(result.summary["control_mean_error"]) == 1


@pytest.mark.parametrize("steps", [1, 2])
def test_a_short_walk_has_no_bound_and_no_guide_line(steps):
    arguments = {"steps": steps, "sizes": [8, 16], "runs": 1}
    swept, stable = sweep("blocks", **arguments), stability("blocks", **arguments)
    assert swept.records[0]["bound_exponent"] is stable.records[0]["predicted_rho"] is None
    for result, key in ((swept, "bound_exponent"), (stable, "predicted_rho")):
        stored = type(result)([record | {key: 0.5} for record in result.records])  # as the first release did
        assert stored.summary.get("rows", [stored.summary])[0][key] is None
        assert not [line for line in stored.figure().axes[0].lines if line.get_label().startswith("$n^")]


def test_the_probe_converges_on_dense_graphs_only():
    summary = probe(alpha=[0.3, 1], sizes=[64, 256], runs=3).summary
    dense_row, sparse_row = summary["rows"]
    assert summary["limit"] == pytest.approx(expit(2 * 0.6**3))
    assert dense_row["mean_error"][-1] < 0.01 and abs(dense_row["mean_control_output"][-1] - 0.5) < 0.01
    assert sparse_row["mean_error"][-1] > 0.1 and sparse_row["predicted_rho"] is None


def test_the_worst_pair_of_anchors_is_found():
    cube, generator = domains.Cube(), torch.Generator().manual_seed(0)
    anchors, sample, rule = cube.sample(6, generator).points, cube.sample(20, generator), cube.quadrature(64)

    def output(points, pair):
        distances = np.linalg.norm(points.double().numpy()[:, None] - anchors[list(pair)].numpy(), axis=-1)
        return softmax(np.logaddexp(*(-9 * distances.T))) @ points.numpy()

    pairs = itertools.product(range(6), repeat=2)
    worst = max(np.linalg.norm(output(sample.points, pair) - output(rule.points, pair)) for pair in pairs)
    assert worst_pair(*(Neighbourhoods.around(anchors, t, 9) for t in (sample, rule)))[2] == pytest.approx(
        worst
    )


def test_sharper_logits_err_more_and_may_grow_with_n():
    result = vary("sharpness", CLOUD, values=[0.25, 8], growth=1 / 5, sizes=[32], runs=1)
    assert [record["sharpness"] for record in result.records] == pytest.approx([0.5, 16])
    soft, sharp = result.summary["rows"]
    assert sharp["ratio"] > 2 and soft["bound_exponent"] is None
    assert soft["predicted_slope"] == pytest.approx(-1 / 5) and "L / n^0.2" in str(result)


def test_a_residual_path_keeps_tokens_apart():
    arguments = {"values": [1, 4], "sizes": [16], "runs": 1, "ascent_steps": 1, "restarts": 1}
    plain, residual = (
        vary("depth", CLOUD, residual=flag, **arguments).summary["rows"] for flag in (False, True)
    )
    assert 10 * plain[1]["token_spread"] < plain[0]["token_spread"] < 2 * residual[1]["token_spread"]
    assert 10 ** residual[1]["log10_bound_ratio"] == pytest.approx(16**3 * 4 * 2**9)


def test_a_model_that_memorises_few_clouds_has_a_large_gap():
    [row] = gap(sizes=[4], samples=[2], test_size=32, runs=1, train_steps=40).summary["rows"]
    assert row["train_loss"] < 0.05 and row["same_size_loss"] > 0.25
    assert row["gap"] == pytest.approx(row["test_loss"] - row["train_loss"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vary("measure", residual=True), "only to depth"),
        (lambda: vary("depth", growth=0.25), "only to sharpness"),
        (lambda: vary("sharpness", cap=2), "do not apply"),
        (lambda: vary("sharpness", "blocks"), "domain of points"),
        (lambda: vary("sharpness", values=[math.nan]), "must be positive"),
        (lambda: vary("sharpness", growth=2), r"growth must lie in \[0, 1\]"),
        (lambda: sweep(radius=math.nan), "radius must be positive"),
        (lambda: sweep(radius=-1), "radius must be positive"),
        (lambda: sweep("smooth", rpe="none", radius=0.1), "only to points"),
        (lambda: probe(alpha=2), "alpha must lie in"),
        (lambda: gap(test_size=256), "test_size must be at least 257"),
        (lambda: gap(samples=[10**12]), "--samples"),
        (lambda: gap(test_size=10**12), "--test-size"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, MemoryError), match=message):
        call()
