import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

from sizegen import domains
from sizegen._graph import Graph
from sizegen.experiments import load, plot, sweep
from sizegen.experiments._model.reference import Reference
from sizegen.experiments._model.rpe_choices import named
from sizegen.experiments._model.transformer import CappedTransformer
from sizegen.experiments._runner.experiment import Context
from sizegen.experiments._sweep import _default_sizes

SAMPLES = sorted((Path(__file__).parent / "samples").iterdir())


def cloud(count=500):
    return domains.PointSet(np.random.default_rng(0).normal(size=(count, 3)))


def community_graph(n=300):
    graph = domains.load("blocks").sample(n, torch.Generator().manual_seed(0)).graph
    return domains.LargeGraph(graph)


@pytest.mark.parametrize(
    ("make", "reference"),
    [
        (lambda: "torus", "quadrature"),
        (lambda: "smooth", "quadrature"),
        (lambda: "blocks", "quadrature"),
        (cloud, "whole"),
        (community_graph, "whole"),
    ],
    ids=["torus", "smooth", "blocks", "cloud", "graph"],
)
def test_a_fixed_model_converges_at_the_central_limit_rate(make, reference):
    result = sweep(make(), sizes=[16, 256], runs=48)
    low, high = result.slope_interval
    assert abs(result.slope + 0.5) < high - low < 0.35  # within two half-widths, about four standard errors
    assert result.summary["reference"] == reference
    assert result.summary["reference_error"] < result.mean_error[-1] / 20
    assert not result.summary["warnings"]


def test_an_encoding_outside_the_theorem_gets_no_bound_and_a_warning():
    result = sweep(domains.load("blocks", alpha=0.3), steps=2, sizes=[16, 32], runs=2)
    assert result.summary["bound_exponent"] is None
    assert any("do not tend to the limit" in warning for warning in result.summary["warnings"])


def test_shortest_paths_use_a_sampled_reference_and_say_so():
    summary = sweep("blocks", rpe="shortest-path", sizes=[16, 128], runs=2, reference_size=256).summary
    assert (summary["reference"], summary["bound_exponent"]) == ("sample", None)
    assert summary["reference_error"] > 0
    for phrase in ("no pointwise limit", "too coarse", "fewer than 8 runs"):
        assert any(phrase in warning for warning in summary["warnings"])


def test_a_cell_does_not_depend_on_the_others_or_on_threads():
    together = sweep("smooth", sizes=[20, 300], runs=3, seed=5)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        alone = sweep("smooth", sizes=[300], runs=2, seed=5)
    finally:
        torch.set_num_threads(threads)
    assert alone.records == together.records[3:5]
    assert len({record["error"] for record in together.records}) == 6
    assert sweep("smooth", sizes=[300], runs=2, seed=6).mean_error != alone.mean_error


def test_back_ends_agree():
    fast, plain = (sweep(cloud(), sizes=[50, 200], runs=2, backend=name) for name in ("cpu", "reference"))
    assert (fast.summary["backend"], plain.summary["backend"]) == ("cpu", "reference")
    assert fast.mean_error == pytest.approx(plain.mean_error, abs=1e-6)


def test_one_run_has_null_intervals_and_one_size_no_slope(tmp_path):
    summary = sweep(cloud(), sizes=[8, 16], runs=1, out=tmp_path / "a").summary
    assert summary == json.loads((tmp_path / "a" / "summary.json").read_text())
    assert summary["slope"] is not None and summary["slope_interval"] is None
    assert summary["mean_error_interval"] == [None, None]
    assert sweep(cloud(), sizes=[1], runs=2, out=tmp_path / "b").slope is None


def test_an_error_of_zero_is_drawn_and_not_fitted(tmp_path):
    featureless = domains.LargeGraph(Graph(torch.tensor([[0], [1]])), torch.zeros(2, 1))
    result = sweep(featureless, sizes=[4, 8], runs=3, out=tmp_path)
    assert result.mean_error == [0, 0] and result.slope is None
    assert "exactly zero" in result.summary["warnings"][0]


def test_the_figure_has_log_axes_and_both_guides():
    [axes] = sweep(cloud(), sizes=[16, 64], runs=3).figure().axes
    guides = [np.log(line.get_xydata()) for line in axes.lines if line.get_label().startswith("$n^")]
    assert (axes.get_xscale(), axes.get_yscale()) == ("log", "log")
    assert [np.polyfit(*guide.T, 1)[0] for guide in guides] == pytest.approx([-1 / 5, -1 / 2])


@pytest.mark.parametrize(
    ("source", "rpe", "device", "largest"),
    [
        ("torus", "distance", "cpu", 131_072),
        ("torus", "distance", "cuda", 1_048_576),
        ("smooth", "walk", "cpu", 4096),
        ("smooth", "shortest-path", "cpu", 1024),
    ],
)
def test_default_sizes(source, rpe, device, largest):
    reference = Reference.choose(domains.load(source), named(rpe))
    sizes = _default_sizes(named(rpe), reference, torch.device(device))
    assert (sizes[0], sizes[-1]) == (256, largest)


def test_what_cannot_fit_is_refused_before_anything_is_made(tmp_path):
    with pytest.raises(MemoryError, match=r"n = 10000000 needs about [\d,.]+ GB"):
        sweep("smooth", sizes=[64, 10**7], out=tmp_path / "new")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sizes": []}, "sizes is empty"),
        ({"sizes": [0]}, "each of sizes must be at least 1"),
        ({"sizes": [2.5]}, "each of sizes must be an integer"),
        ({"runs": 0}, "runs must be at least 1"),
        ({"rpe": "walk"}, "rpe must be one of distance, none for torus"),
        ({"steps": 2}, "only to the walk"),
        ({"cap": float("nan")}, "cap must be positive"),
        ({"backend": "fast"}, "backend must be"),
        ({"device": "gpu"}, "device must be"),
        ({"device": "cuda:99"}, "cuda:99 is not available"),
        ({"workers": 0}, "workers must be at least 1"),
        ({"workers": 2, "scheduler": "tcp://127.0.0.1:1"}, "not both"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sweep(**arguments)


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, (*path, key))
    else:
        yield path, value


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_folders_of_earlier_releases_still_open(sample, tmp_path):
    folder = shutil.copytree(sample, tmp_path / "copy")
    stored, summary = json.loads((sample / "summary.json").read_text()), plot(folder).summary
    found = dict(leaves(summary))
    for path, value in leaves(stored):
        # Wording may change, and SciPy's bootstrap may draw other resamples.
        if not any("warnings" in str(key) or "interval" in str(key) for key in path):
            assert found[path] == pytest.approx(value), path
    assert (folder / "figure.png").read_bytes().startswith(b"\x89PNG")


def test_a_folder_of_format_1_can_be_extended_and_its_records_reproduced(tmp_path):
    sample = Path(__file__).parent / "samples" / "sweep-format-1"
    extended = sweep(sizes=[16, 64], runs=4, out=shutil.copytree(sample, tmp_path / "copy"))
    assert extended.summary["runs"] == [4, 4]
    assert sweep(sizes=[16, 64], runs=3).mean_error == pytest.approx(load(sample).mean_error, abs=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("make", "rpe"),
    [
        (lambda: "torus", "distance"),
        (lambda: "smooth", "walk"),
        (lambda: "blocks", "walk"),
        (cloud, "distance"),
        (community_graph, "walk"),
    ],
    ids=["torus", "smooth", "blocks", "cloud", "graph"],
)
def test_a_cuda_sweep_converges_and_repeats(make, rpe):
    result = sweep(make(), rpe=rpe, sizes=[64, 2048], runs=48, device="cuda")
    assert not result.failures
    assert result.summary["backend"] == "triton" and result.records[0]["hardware"]["gpu"]
    low, high = result.slope_interval
    assert abs(result.slope + 0.5) < high - low < 0.35
    assert sweep(make(), rpe=rpe, sizes=[64], runs=8, device="cuda").records == result.records[:8]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("source", "rpe"), [("sphere", "distance"), ("smooth", "walk"), ("blocks", "shortest-path")]
)
def test_a_cuda_sample_stays_there_and_gives_the_cpu_output(source, rpe):
    domain = domains.load(source, alpha=None if source == "sphere" else 0.7)
    tokens = domain.sample(600, Context(0, torch.device("cuda")).generator())
    model = CappedTransformer(domain.num_features, named(rpe), torch.Generator().manual_seed(0))
    expected = model(tokens.to("cpu"))
    assert tokens.features.is_cuda and (tokens.graph is None or tokens.graph.device.type == "cuda")
    assert torch.allclose(model.cuda()(tokens).cpu(), expected, atol=1e-5)


@pytest.mark.gpu
def test_a_cuda_graphon_has_the_expected_number_of_edges():
    tokens = domains.load("constant", alpha=0.4).sample(100_000, Context(0, torch.device("cuda")).generator())
    assert stats.binomtest(tokens.graph.num_edges, 100_000 * 99_999 // 2, 0.5 * 100_000**-0.6).pvalue > 1e-4


@pytest.mark.gpu
def test_a_cuda_sweep_reaches_a_million_tokens(tmp_path):
    result = sweep(sizes=[1000, 10**6], runs=2, device="cuda", out=tmp_path, progress=True)
    assert not result.failures
    assert result.mean_error[1] < result.mean_error[0] / 3
