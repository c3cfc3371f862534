"""The model and its quadrature, against closed forms and float64."""

import math

import pytest
import torch

from sizegen import attention, domains
from sizegen.domains import BlockModel, Sphere, Tokens
from sizegen.experiments._model.reference import Reference, distance
from sizegen.experiments._model.rpe_choices import named
from sizegen.experiments._model.transformer import CappedTransformer
from sizegen.experiments._runner.experiment import Context

CONTEXT = Context(0, torch.device("cpu"))


def build(domain, rpe, seed=0, **options):
    return CappedTransformer(domain.num_features, named(rpe), torch.Generator().manual_seed(seed), **options)


@pytest.mark.parametrize("kappa", [0.5, 4.0])
def test_attention_on_the_sphere(kappa):
    rule = Sphere().quadrature(512)
    x = rule.points[None]
    output = attention(x, x, x, scale=kappa, weights=rule.weights)
    assert torch.allclose(output, (1 / math.tanh(kappa) - 1 / kappa) * x, atol=1e-5)


@pytest.mark.parametrize("beta", [-3.0, 5.0])
def test_attention_on_the_interval(beta):
    rule = domains.load("smooth").quadrature(64)
    y = rule.points[None]
    output = attention(torch.ones_like(y), y, y, scale=beta, weights=rule.weights, pool="mean")
    assert float(output) == pytest.approx(1 / (1 - math.exp(-beta)) - 1 / beta, abs=1e-6)


@pytest.mark.parametrize("steps", [1, 2, 3, 6])
def test_walk_limits(steps):
    assert torch.allclose(domains.load("constant").quadrature(64)._walk_limit(steps), torch.tensor(1.0))
    signs = torch.tensor([[1.0, -1], [-1, 1]])
    blocks = BlockModel(0.2 * (1 + 0.6 * signs.numpy())).quadrature(64)
    assert torch.allclose(blocks._walk_limit(steps), 1 + 0.6**steps * signs)
    # W = x y has K(x, y) = 2 y, which composes to itself. It is not symmetric, so a transpose would show.
    product = domains.Graphon(lambda x, y: x * y).quadrature(64)
    assert torch.allclose(product._walk_limit(steps), 2 * product.points.T, atol=1e-5)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize(("source", "rpe"), [("torus", "distance"), ("torus", "none"), ("smooth", "walk")])
def test_model_equals_its_definition_in_float64(source, rpe, depth):
    domain = domains.load(source)
    tokens, model = domain.sample(70, CONTEXT.generator()), build(domain, rpe, cap=2, depth=depth)
    encoding = torch.zeros(70, 70).double()
    if rpe == "distance":
        encoding = torch.cdist(tokens.points.double(), tokens.points.double())
    elif rpe == "walk":
        encoding = 70 * tokens.graph.walk_power(1).to_dense().double().matrix_power(3)
    x = tokens.features.double()
    for q, k, v, weight in zip(model.queries, model.keys, model.values, model.biases, strict=True):
        logits = x @ q.double().T @ k.double() @ x.T + weight.double().sum() * encoding
        x = logits.softmax(1) @ x @ v.double().T
    expected = model.output.double() @ (model.hidden.double() @ x.mean(0)).relu()
    assert torch.allclose(model(tokens).double(), expected, atol=1e-5)


def test_permuting_tokens_or_splitting_one_changes_nothing():
    torus = domains.load("torus")
    rule, model = torus.quadrature(128), build(torus, "distance")
    order = torch.cat([torch.randperm(len(rule), generator=CONTEXT.generator()), torch.tensor([5])])
    weights = rule.weights[order] / torch.where(order == 5, 2, 1)
    assert (
        distance(model(Tokens(rule.features[order], rule.points[order], weights=weights)), model(rule)) < 1e-6
    )


@pytest.mark.parametrize(
    ("source", "rpe"), [("torus", "distance"), ("sphere", "distance"), ("smooth", "walk"), ("blocks", "walk")]
)
def test_the_encoding_changes_the_continuous_output(source, rpe):
    domain = domains.load(source)
    reference = Reference.choose(domain, named(rpe), rule_size=2048)
    with_encoding, own_error = reference.evaluate(build(domain, rpe), CONTEXT)
    without, _ = reference.evaluate(build(domain, "none"), CONTEXT)
    assert distance(with_encoding, without) > max(10 * own_error, 1e-5)


def test_the_reported_reference_error_is_no_smaller_than_the_true_one():
    domain = domains.MeshSurface(
        [[0, 0, 0], [1, 0, 0], [0, 2, 0], [0, 0, 3]], [[0, 1, 2], [0, 1, 3], [1, 2, 3]]
    )
    model = build(domain, "distance", cap=2)
    output, reported = Reference(domain, "quadrature", 256).evaluate(model, CONTEXT)
    assert 0 < distance(output, model(domain.quadrature(4096))) < reported


@pytest.mark.parametrize(("source", "rpe"), [("torus", "distance"), ("blocks", "walk")])
def test_ascent_raises_the_gap_and_keeps_norms_at_the_cap(source, rpe):
    domain = domains.load(source)
    model, rule, sample = (
        build(domain, rpe, cap=1.5),
        domain.quadrature(128),
        domain.sample(32, CONTEXT.generator()),
    )
    matrices = [parameter for parameter in model.parameters() if parameter.dim() == 2]
    assert [torch.linalg.norm(matrix, 2).item() for matrix in matrices] == pytest.approx([1.5] * 5)

    start = distance(model(sample), model(rule))
    for _ in range(10):
        gradients = torch.autograd.grad((model(sample) - model(rule)).norm(), list(model.parameters()))
        with torch.no_grad():
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter += 0.3 * gradient / gradient.norm()
        model.project()
        assert max(torch.linalg.norm(matrix.double(), 2) for matrix in matrices) <= 1.5 * (1 + 1e-6)
        assert model.biases[0].abs().max() <= 1.5
    assert distance(model(sample), model(rule)) > start


@pytest.mark.parametrize(
    ("source", "alpha", "rpe", "expected"),
    [
        ("torus", None, "distance", -1 / 4),
        ("smooth", 1.0, "walk", -1 / 3),
        ("smooth", 0.6, "walk", -0.1),
        ("smooth", 0.5, "walk", None),
        ("smooth", 1.0, "shortest-path", None),
    ],
)
def test_bound_exponents(source, alpha, rpe, expected):
    assert named(rpe).bound_exponent(domains.load(source, alpha=alpha)) == pytest.approx(expected)
