import copy
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import sizegen
from sizegen import domains, experiments
from sizegen.experiments._audit.convergence import size_at
from sizegen.experiments._results.fits import fit_power_law

SMALL = {"sizes": [16, 64, 256], "runs": 24}


class PointModel(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))

    def forward(self, points):
        x = self.embed(points)[None]
        return sizegen.attention(x, x, x, bias=sizegen.rpe.Distance(points, -x.new_ones(1)), pool="mean")


def points(tokens):
    return tokens.points


def mean_point(tokens):
    return tokens.points.mean(0)


def test_the_mean_of_a_sphere_follows_its_closed_form():
    """It is nearly Gaussian, with variance 1 / (3 n) on each axis."""
    result = sizegen.audit(
        mean_point, "sphere", tolerance=0.01, reference_size=16384, **SMALL | {"runs": 100}
    )
    constant = stats.chi(3).mean() / math.sqrt(3)
    assert result.verdict == "converges"
    assert result.mean_error == pytest.approx([constant / math.sqrt(n) for n in result.sizes], rel=0.15)
    n, (low, high), extrapolated = result.size_for()
    assert abs(math.log(n * 0.01**2 / constant**2)) < math.log(high / low) < 1.5  # four standard errors
    assert extrapolated and "extrapolation" in str(result)
    assert not result.size_for(0.1).extrapolated
    assert result.size_for(result._curve.fit(1e17)).n == pytest.approx(1e17)
    assert result.size_for(result._curve.fit(1e19)) is None


@pytest.mark.parametrize("runs", [4, 16])
def test_the_interval_of_the_size_covers_the_truth(runs):
    rng, trials, covered = np.random.default_rng(runs), 200, 0
    for _ in range(trials):
        samples = {
            n: np.linalg.norm(rng.normal(size=(runs, 3)), axis=1) * n**-0.4 for n in (32, 128, 512, 2048)
        }
        low, high = size_at(fit_power_law(samples), stats.chi(3).mean() * 20_000**-0.4).interval
        covered += low <= 20_000 <= high
    assert stats.binomtest(covered, trials, 0.95).pvalue > 1e-3


@pytest.mark.parametrize(
    "model",
    [
        lambda tokens: tokens.features.sum(0),
        lambda tokens: tokens.points.sum(0),
        lambda tokens: tokens.features.logsumexp(0),
        lambda tokens: tokens.points[0],
    ],
    ids=["sum", "centred sum", "logsumexp", "first token"],
)
def test_pooling_that_does_not_converge_is_called_out(model):
    result = sizegen.audit(model, "torus", tolerance=0.01, **SMALL | {"runs": 100})
    assert result.verdict == "does not converge" and "does not fall" in str(result)
    assert result.size_for() is None and result.summary["size_for_tolerance"] is None


def test_an_unstable_encoding_is_called_out_although_its_error_seems_to_fall():
    """As a sparse graph grows, hops stop telling blocks apart. The output nears the reference by passing it."""

    def own_block_share(tokens):
        x, bias = tokens.features[None], sizegen.rpe.ShortestPath(tokens.graph, -torch.arange(10.0)[None])
        return (x * sizegen.attention(0 * x, x, x, bias=bias)).sum(-1).mean()

    result = sizegen.audit(own_block_share, domains.load("blocks", alpha=0.3), tolerance=0.01)
    assert result.slope_interval[1] < -0.1
    assert result.verdict == "does not converge" and result.size_for() is None


def test_a_slow_drift_is_warned_of_and_noise_is_not():
    def drifting(tokens):
        return len(tokens) ** -0.25 + mean_point(tokens) / 100

    assert "drifts" in sizegen.audit(drifting, "sphere", **SMALL).summary["warnings"][0]
    assert not sizegen.audit(mean_point, "sphere", **SMALL).summary["warnings"]


def test_an_error_that_levels_off_is_not_extrapolated():
    def floored(tokens):
        return 2000 / len(tokens) ** 2 + (len(tokens) < 2000) + tokens.points.mean() / 100

    result = sizegen.audit(floored, "sphere", tolerance=0.01)
    assert result.slope_interval[1] < -0.1
    assert result.verdict == "does not converge" and result.size_for() is None


def test_one_run_is_inconclusive_and_rounding_is_constant():
    assert sizegen.audit(mean_point, "sphere", sizes=[16, 64], runs=1).verdict == "inconclusive"
    assert (
        sizegen.audit(lambda tokens: tokens.points.norm(dim=1).mean(), "sphere", **SMALL).verdict
        == "constant"
    )


def test_a_module_is_evaluated_and_left_as_it_was():
    model = PointModel()
    model.embed[0].eval()
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = sizegen.audit(model, "torus", inputs=points, **SMALL)
    assert result.verdict == "converges"
    assert [module.training for module in model.modules()] == [True, True, False, True, True]
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    assert torch.equal(random, torch.get_rng_state())
    for inputs in (lambda tokens: (tokens.points,), lambda tokens: {"points": tokens.points}):
        assert sizegen.audit(model.eval(), "torus", inputs=inputs, **SMALL).records == result.records


def test_an_array_keeps_its_coordinates_and_is_its_own_reference():
    cloud = 100 + 5 * torch.randn(300, 3, generator=torch.Generator().manual_seed(0))
    result = sizegen.audit(mean_point, cloud, **SMALL)
    assert (result.settings["reference"], result.summary["reference_error"]) == ("whole", 0)
    assert result.summary["reference_norm"] == pytest.approx(float(cloud.mean(0).norm()))
    assert sizegen.audit(mean_point, cloud.numpy(), sizes=[8], runs=1).settings["reference"] == "samples"


def test_a_graph_is_its_own_reference():
    graph = domains.load("blocks").sample(500, torch.Generator().manual_seed(0)).graph
    result = sizegen.audit(
        lambda tokens: torch.tensor(tokens.graph.num_edges / len(tokens) ** 2), graph, **SMALL
    )
    assert result.verdict == "converges"
    assert result.summary["reference_norm"] == pytest.approx(graph.num_edges / 500**2)


def test_a_folder_is_redrawn_and_refuses_other_weights(tmp_path):
    model = PointModel()
    arguments = {"inputs": points, "tolerance": 1e-4, "out": tmp_path, **SMALL}
    result = sizegen.audit(model, "torus", **arguments)
    assert experiments.plot(tmp_path).summary == result.summary
    model.embed[0].bias.data[0] += 1e-6
    with pytest.raises(ValueError, match=r"model\.digest"):
        sizegen.audit(model, "torus", **arguments)


def test_a_random_model_gives_the_same_records_in_any_order():
    def noisy(tokens):
        return torch.randn(len(tokens)).mean()

    together, alone = (sizegen.audit(noisy, "sphere", sizes=sizes, runs=2) for sizes in ([8, 32], [32]))
    assert together.records[2:] == alone.records


def test_a_reference_that_fails_is_tried_once():
    tried = []

    def limited(tokens):
        if len(tokens) > 100:
            tried.append(len(tokens))
            raise MemoryError
        return mean_point(tokens)

    with pytest.raises(RuntimeError, match=r"reference of 256 tokens .*MemoryError"):
        sizegen.audit(limited, "sphere", sizes=[16, 64])
    assert tried == [256]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": points}, "pool it"),
        ({"model": lambda tokens: (tokens.points,)}, "one real tensor, not tuple"),
        ({"model": lambda tokens: mean_point(tokens) / 0}, "not finite"),
        ({"model": PointModel()}, "pass inputs="),
        ({"model": PointModel(), "device": "cuda"}, "the model is on cpu"),
        ({"model": "model.pt"}, "must be a module or a function"),
        ({"domain": [[0.0], [1.0]]}, "domain must be"),
        ({"tolerance": 0}, "tolerance must be positive"),
        ({"sizes": [1, 8]}, "each of sizes must be at least 2"),
        ({"sizes": [64], "reference_size": 64}, "larger than every size"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError, FloatingPointError), match=message):
        sizegen.audit(**{"model": mean_point, "domain": "sphere"} | arguments)


def test_importing_sizegen_loads_no_experiment_until_one_is_asked_for():
    script = (
        "import sys, sizegen;"
        "assert not {'sizegen.experiments', 'scipy', 'matplotlib', 'rich', 'typer', 'trimesh'} & set(sys.modules);"
        "assert 'audit' in dir(sizegen) and not hasattr(sizegen, 'missing');"
        "print(sizegen.audit is sizegen.experiments.audit, sizegen.domains.Torus.name)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True torus\n"


@pytest.mark.gpu
def test_a_cuda_model_is_audited_on_its_device():
    result = sizegen.audit(PointModel().cuda(), "torus", inputs=points, **SMALL)
    assert not result.failures and result.settings["device"] == "cuda"
    assert result.verdict == "converges"


@pytest.mark.parametrize("options", [{}, {"scheduler": object()}])
@pytest.mark.parametrize(("name", "size"), [("smooth", 10**7), ("torus", 10**12)])
def test_samples_that_cannot_fit_are_refused_before_one_is_drawn(monkeypatch, name, size, options):
    domain = domains.load(name)
    monkeypatch.setattr(domain, "sample", lambda n, generator: pytest.fail(f"it drew {n} tokens"))
    with pytest.raises(MemoryError, match=f"n = {size} needs about"):
        sizegen.audit(lambda tokens: tokens.features.mean(0), domain, sizes=[8, size], **options)
