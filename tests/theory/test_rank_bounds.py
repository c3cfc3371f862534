import math

import numpy as np
import pytest
import torch
from scipy import integrate

from sizegen.experiments._model.low_rank import LowRankAttention, extreme_weights
from sizegen.theory.rank import log_covering_number, rademacher_bounds

NORMS = {
    "spectral": lambda w: np.linalg.norm(w, 2, axis=(-2, -1)),
    "frobenius": lambda w: np.linalg.norm(w, axis=(-2, -1)),
    "2,1": lambda w: np.linalg.norm(w, axis=-2).sum(-1),
    "1,1": lambda w: abs(w).sum((-2, -1)),
}


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("shape", "rank"), [((1, 1), 1), ((1, 6), 1), ((2, 2), 2), ((3, 3), 1)])
def test_a_packing_never_exceeds_the_covering_bound(norm, shape, rank):
    random = np.random.default_rng(0)
    members = random.standard_cauchy((400, shape[0], rank)) @ random.standard_cauchy((400, rank, shape[1]))
    members /= NORMS[norm](members)[:, None, None]
    members[200:] *= random.random((200, 1, 1))
    for radius in (0.15, 0.4, 0.9):
        packing, left = 0, members
        while len(left):  # no centre is within the radius of two of these
            packing, left = packing + 1, left[NORMS["spectral"](left - left[0]) > 2 * radius]
        assert math.log(packing) <= log_covering_number(members[0], radius, norm)
        assert packing > 1 or radius > 0.5


def test_covering_numbers_use_the_actual_rank_and_norms():
    matrix = np.diag([3.0, 4.0] + [0.0] * 48)
    assert log_covering_number(matrix, 0.2, input_norm=2) == pytest.approx(2 * 100 * math.log(1 + 4 * 4 * 10))
    assert log_covering_number(matrix, 3.5, "1,1") == pytest.approx(4 * math.log(2 * 50 * 50 + 1))
    assert log_covering_number(matrix, 4) == log_covering_number(0 * matrix, 1e-9) == 0
    left, right = torch.randn(2, 50, 2, generator=torch.Generator().manual_seed(0))
    rounded = left @ right.T
    assert log_covering_number(rounded / torch.linalg.norm(rounded, 2), 0.5) == pytest.approx(
        200 * math.log(9)
    )


def class_bound(rank, samples):
    return rademacher_bounds(np.diag(8.0 * (np.arange(8) < rank)), np.eye(4, 8), np.eye(4)[0], samples)[
        "spectral"
    ]


def test_the_bound_rises_with_rank_and_falls_as_the_root_of_samples():
    assert class_bound(1, 1000).value < class_bound(2, 1000).value < class_bound(8, 1000).value
    assert class_bound(2, 10**6).value / class_bound(2, 10**8).value == pytest.approx(10, rel=0.01)
    assert class_bound(2, 10).vacuous and not class_bound(2, 10**5).vacuous


@pytest.mark.parametrize("samples", [100, 10**4, 10**7])
def test_the_chain_lies_between_its_first_link_and_dudleys_integral(samples):
    def log_cover(radius):
        logits = log_covering_number(np.diag([8.0, 8] + [0] * 6), radius / 3)
        return logits + log_covering_number(np.eye(4, 8), radius / 3) + 4 * math.log(1 + 6 / radius)

    dudley = 12 * integrate.quad(lambda radius: (log_cover(radius) / samples) ** 0.5, 0, 1)[0]
    assert (2 * log_cover(1) / samples) ** 0.5 < class_bound(2, samples).value < dudley


def test_the_bound_scales_with_the_output():
    weights = [np.diag([2.0, 1, 0]), np.ones((2, 3)), np.ones(2)]
    plain = rademacher_bounds(*weights, 500)
    scaled = rademacher_bounds(weights[0] / 4, 3 * weights[1], 5 * weights[2], 500, input_norm=2)
    assert [bound.value for bound in scaled.values()] == pytest.approx([30 * b.value for b in plain.values()])
    assert rademacher_bounds(weights[0], 0 * weights[1], weights[2], 5)["1,1"].value == 0


@pytest.mark.parametrize("rpe", ["none", "distance"])
@pytest.mark.parametrize("length", [2, 100])
def test_the_model_is_as_defined_and_as_lipschitz_as_the_proof_says(rpe, length):
    generator = torch.Generator().manual_seed(0)
    model, other = (LowRankAttention(2, 8.0, rpe, generator).requires_grad_(False) for _ in range(2))
    tokens = torch.nn.functional.normalize(torch.randn(20, length, 8, generator=generator), dim=-1)
    query_key, value, readout = model.weights()
    positions = torch.arange(length)
    logits = tokens @ query_key @ tokens.mT - (positions[:, None] - positions).abs() * (rpe == "distance")
    torch.testing.assert_close(
        model(tokens), ((logits.softmax(-1) @ tokens).mean(1) @ value.T).relu() @ readout
    )
    assert torch.linalg.matrix_rank(query_key) == 2 and torch.linalg.norm(query_key, 2) < 8.0001
    other.load_state_dict(model.state_dict())
    other.direction += 0.001 * torch.randn(8, 8, generator=generator)
    assert (model(tokens) - other(tokens)).abs().max() <= torch.linalg.norm(query_key - other.weights()[0], 2)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("rank", "width"), [(1, 1), (2, 12), (12, 12)])
def test_a_fit_stays_in_the_class_whose_bound_is_given(norm, rank, width):
    generator = torch.Generator().manual_seed(0)
    model = LowRankAttention(rank, 3.0, "none", generator, width, norm)
    model.fit(torch.randn(6, 2, width, generator=generator), torch.ones(6), 2)
    limits = extreme_weights(rank, 3.0, width, norm)
    assert NORMS[norm](limits[0].numpy()) == pytest.approx(3)
    assert 0 < torch.linalg.matrix_rank(model.weights()[0]) <= rank
    for weight, limit in zip(model.weights()[:2], limits, strict=False):
        assert NORMS[norm](weight.detach().numpy()) <= NORMS[norm](limit.numpy()) * (1 + 1e-5)


def test_bad_weights():
    with pytest.raises(ValueError, match="shapes"):
        rademacher_bounds(np.eye(3), np.eye(2), np.ones(2), 10)
    with pytest.raises(ValueError, match="finite"):
        log_covering_number([[math.nan]], 0.1)
    with pytest.raises(ValueError, match="norm must be"):
        log_covering_number([[1]], 0.1, "nuclear")
