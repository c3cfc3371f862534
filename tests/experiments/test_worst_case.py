import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from sizegen import domains
from sizegen.experiments import sweep, vary, worst_case
from sizegen.experiments._model.ascent import Ascent
from sizegen.experiments._model.reference import Reference
from sizegen.experiments._model.rpe_choices import named
from sizegen.experiments._model.transformer import CappedTransformer
from sizegen.experiments._runner.execute import repeatable_gradients
from sizegen.experiments._runner.experiment import Context
from sizegen.experiments._vary.experiment import wasserstein
from sizegen.experiments._vary.result import log10_depth_factor
from sizegen.experiments._worst_case import WorstCase

CONTEXT = Context(0, torch.device("cpu"))
QUICK = {"runs": 1, "ascent_steps": 3}


def case(source, rpe, cap=1.0, steps=30, depth=1):
    domain, encoding = domains.load(source), named(rpe)
    reference = Reference.choose(domain, encoding, rule_size=256)
    return WorstCase(reference, encoding, "auto", Ascent(cap, 3, steps), depth)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize(
    ("source", "rpe"),
    [("torus", "distance"), ("torus", "none"), ("smooth", "walk"), ("blocks", "shortest-path")],
)
def test_copies_are_independent_models(source, rpe, depth):
    domain, encoding, generator = domains.load(source), named(rpe), torch.Generator().manual_seed(0)
    together = CappedTransformer(domain.num_features, encoding, generator, cap=2, depth=depth, copies=3)
    alone = CappedTransformer(domain.num_features, encoding, generator, cap=2, depth=depth)
    for tokens in [domain.sample(40, generator)] + [domain.quadrature(64)] * encoding.has_limit:
        for index, output in enumerate(together(tokens)):
            alone.load_state_dict({name: value[index] for name, value in together.state_dict().items()})
            assert torch.allclose(alone(tokens), output, atol=1e-5)


@pytest.mark.parametrize("run", range(3))
def test_the_ascent_reaches_the_known_maximum_for_two_token_types(run):
    """Attention to types a and b, with logit margins s and t, pools to a curve that a grid can maximise."""
    experiment, cell = case("blocks", "none"), {"n": 24, "run": run}
    shares = float(experiment.sample(cell, CONTEXT).features[:, 0].mean()), 0.3
    # The margins are M (e_a - e_b) for a matrix M of norm at most 1, so they fill a disc of radius sqrt 2.
    radius, angle = np.meshgrid(np.linspace(0, math.sqrt(2), 200), np.linspace(0, 2 * math.pi, 2000))
    s, t = np.exp(radius * np.cos(angle)), np.exp(radius * np.sin(angle))
    on_a = [p * p * s / (p * s + 1 - p) + (1 - p) * p * t / (p * t + 1 - p) for p in shares]
    maximum = math.sqrt(2) * np.abs(on_a[0] - on_a[1]).max()  # the rest of the model is 1-Lipschitz
    assert 0.99 * maximum < experiment.measure(cell, CONTEXT)["error"] < maximum + 1e-6


@pytest.mark.parametrize("cap", [0.5, 6.0])
def test_the_worst_model_is_within_the_cap_and_its_error_is_right_in_float64(cap):
    experiment, cell = case("torus", "distance", cap, steps=5), {"n": 20, "run": 0}
    sample = experiment.sample(cell, CONTEXT)
    weights = {
        k: v[0].double().numpy()
        for k, v in experiment.worst_model(sample, cell, CONTEXT)[0].state_dict().items()
    }
    assert max(np.linalg.norm(matrix, 2) for matrix in weights.values()) < cap * (1 + 1e-6)

    def output(tokens, masses):
        x, points = tokens.features.double().numpy(), tokens.points.double().numpy()
        logits = x @ weights["queries.0"].T @ weights["keys.0"] @ x.T
        odds = masses * np.exp(
            logits + weights["biases.0"] * np.linalg.norm(points[:, None] - points, axis=-1)
        )
        pooled = weights["values.0"] @ (masses @ (odds / odds.sum(1, keepdims=True)) @ x)
        return weights["output"] @ np.maximum(weights["hidden"] @ pooled, 0)

    rule = experiment.reference.tokens(CONTEXT)
    gap = np.linalg.norm(output(sample, np.full(20, 1 / 20)) - output(rule, rule.weights.double().numpy()))
    assert experiment.measure(cell, CONTEXT)["error"] == pytest.approx(gap, rel=1e-4)


def test_a_warm_start_never_loses_to_the_smaller_cap():
    cell = {"n": 16, "run": 0}
    small, large = (case("blocks", "walk", cap, steps=4).measure(cell, CONTEXT)["error"] for cap in (1, 1.01))
    assert large >= small
    assert [Ascent(cap, 1, 1).caps for cap in (0.5, 1, 4, 5, 16)] == [
        [0.5],
        [1],
        [1, 4],
        [1, 4, 5],
        [1, 4, 16],
    ]


def test_the_worst_case_is_far_above_a_random_model():
    worst, fixed = (experiment("blocks", sizes=[16, 64], runs=3) for experiment in (worst_case, sweep))
    assert min(np.divide(worst.mean_error, fixed.mean_error)) > 3
    assert worst.summary["bound_exponent"] == pytest.approx(-1 / 3)
    assert "-1/3" in str(worst) and f"Slope: {worst._curve.fit}" in str(worst)


def test_too_few_runs_a_coarse_reference_and_a_short_ascent_are_warned_of():
    result = worst_case(sizes=[16, 64], runs=3, reference_size=64, ascent_steps=1, depth=3, restarts=2)
    for phrase in ("fewer than 8 runs", "too coarse", "restarts disagree"):
        assert any(phrase in warning for warning in result.summary["warnings"])


def test_a_cell_does_not_depend_on_the_others():
    together = worst_case("smooth", sizes=[8, 300], runs=2, ascent_steps=2, restarts=1, seed=3)
    with torch.no_grad():
        alone = worst_case("smooth", sizes=[300], runs=1, ascent_steps=2, restarts=1, seed=3)
    assert alone.records == together.records[2:3]


def test_deterministic_gradients_are_asked_of_a_gpu_only_while_it_trains():
    with pytest.raises(KeyboardInterrupt), repeatable_gradients(torch.device("cuda")):
        assert torch.are_deterministic_algorithms_enabled()
        raise KeyboardInterrupt
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_real_mesh(data_dir):
    result = worst_case(data_dir / "meshes" / "spot.obj", sizes=[16, 64], **QUICK)
    assert result.summary["bound_exponent"] == -1 / 4
    assert result.summary["reference_error"] < min(result.mean_error) / 20


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: worst_case(restarts=0), "restarts must be at least 1"),
        (lambda: worst_case(ascent_steps=0), "ascent_steps must be at least 1"),
        (lambda: worst_case(cap=-1), "cap must be positive"),
        (lambda: worst_case(depth=1000), "depth must be at most"),
        (lambda: vary("width"), "factor must be one of"),
        (lambda: vary("measure", "torus"), "only depth takes a source"),
        (lambda: vary("depth", values=[0]), "depth must be at least 1"),
        (lambda: vary("dimension", values=[]), "values is empty"),
        (lambda: vary("dimension", values=[1.5]), "dimension must be an integer"),
        (lambda: vary("sampler", values=[1]), r"correlation must lie in \[0, 1\)"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_varying_depth_repeats_worst_case_and_sets_the_bound_beside_it():
    rows = vary("depth", "blocks", values=[1, 3], sizes=[8, 32], **QUICK).summary["rows"]
    shallow, deep = (worst_case("blocks", depth=depth, sizes=[8, 32], **QUICK).mean_error for depth in (1, 3))
    assert [row["mean_error"] for row in rows] == [shallow, deep]
    assert rows[1]["ratio"] == pytest.approx(stats.gmean(np.divide(deep, shallow)))
    assert 10 ** rows[1]["log10_bound_ratio"] == pytest.approx(16**2 * 3)
    assert 10 ** log10_depth_factor(2, 3.0) == pytest.approx(16**3 * 2 * 3**2 * 3**3 * (3**2) ** 2)


@pytest.mark.parametrize(
    ("factor", "values", "exponents"),
    [
        ("dimension", [1, 3], [-1 / 3, -1 / 5]),
        ("measure", [0, 4], [-1 / 4, -1 / 8]),
        ("sampler", [0, 0.5], [-1 / 4, None]),
    ],
)
def test_each_value_gets_its_own_bound_and_a_folder_takes_more_values(factor, values, exponents, tmp_path):
    for value in values:
        result = vary(factor, values=[value], sizes=[8], out=tmp_path, **QUICK)
    assert [row["bound_exponent"] for row in result.summary["rows"]] == pytest.approx(exponents)
    assert all(record["wasserstein"] > 0 for record in result.records)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 12), st.integers(1, 3), st.integers(0, 2**32))
def test_the_matching_is_the_wasserstein_distance(n, dimension, seed):
    points, others = np.random.default_rng(seed).normal(size=(2, n, dimension))
    assert wasserstein(points, others) == pytest.approx(stats.wasserstein_distance_nd(points, others))


@pytest.mark.gpu
@pytest.mark.parametrize("source", ["torus", "smooth"])
def test_a_cuda_ascent_beats_a_random_model_and_repeats(source):
    first, second = (
        worst_case(source, sizes=[32], runs=2, cap=2, ascent_steps=8, device="cuda") for _ in range(2)
    )
    assert not first.failures and first.summary["backend"] == "triton"
    assert first.mean_error[0] > 2 * sweep(source, sizes=[32], runs=4, cap=2, device="cuda").mean_error[0]
    assert first.records == second.records


@pytest.mark.gpu
@pytest.mark.parametrize(("factor", "value"), [("depth", 2), ("sampler", 0.5)])
def test_vary_runs_on_cuda(factor, value):
    result = vary(factor, values=[value], sizes=[16, 64], device="cuda", **QUICK)
    assert not result.failures and min(result.summary["rows"][0]["mean_error"]) > 0
