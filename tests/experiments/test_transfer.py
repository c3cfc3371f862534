import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sizegen import domains
from sizegen.experiments import transfer
from sizegen.experiments._model.rpe_choices import named
from sizegen.experiments._runner import display
from sizegen.experiments._runner.experiment import Context
from sizegen.experiments._transfer import tasks
from sizegen.experiments._transfer.classifier import Classifier, scores
from sizegen.experiments._transfer.result import verdict
from sizegen.experiments._transfer.tasks import join_samples

CONTEXT = Context(0, torch.device("cpu"))
QUICK = {"sizes": [8, 16], "train_steps": 3, "test_samples": 6}


def write_tu(folder, sizes, labels, marked=True):
    """Paths. If `marked`, most nodes of a graph carry its class as their label."""
    folder.mkdir()
    starts = np.cumsum([0, *sizes])
    edges = [
        (u, u + 1) for start, n in zip(starts[:-1], sizes, strict=True) for u in range(start + 1, start + n)
    ]
    parts = {
        "A": [f"{u}, {v}" for edge in edges for u, v in (edge, edge[::-1])],
        "graph_indicator": np.repeat(np.arange(len(sizes)) + 1, sizes),
        "graph_labels": labels,
    }
    if marked:
        parts["node_labels"] = [
            label if i else 9 for n, label in zip(sizes, labels, strict=True) for i in range(n)
        ]
    for name, lines in parts.items():
        (folder / f"TOY_{name}.txt").write_text("".join(f"{line}\n" for line in lines))
    return folder


@pytest.mark.parametrize("rpe", ["none", "walk", "shortest-path"])
def test_a_ragged_batch_gives_each_graph_its_own_output(rpe):
    torch.manual_seed(0)
    model, generator = Classifier(2, 3, named(rpe)), torch.Generator().manual_seed(0)
    samples = [domains.load("blocks").sample(n, generator) for n in (9, 1, 30)]
    together = model(tasks.Batch(join_samples(samples), torch.tensor([0, 9, 10, 40]), None))
    alone = [model(tasks.Batch(tokens, torch.tensor([0, len(tokens)]), None)) for tokens in samples]
    assert torch.allclose(together, torch.cat(alone), atol=1e-6)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(-3, 3), st.integers(0, 1)), min_size=2).filter(
        lambda rows: len({y for _, y in rows}) == 2
    )
)
def test_scores_match_their_definitions(rows):
    margins, labels = np.array(rows).T
    found = scores(torch.tensor(np.stack([0 * margins, 100.0 * margins], 1)), torch.tensor(labels))
    negative, positive = margins[labels == 0], margins[labels == 1]
    assert found["accuracy"] == pytest.approx(((negative <= 0).mean() + (positive > 0).mean()) / 2)
    assert found["loss"] == pytest.approx(
        (np.logaddexp(0, 100 * negative).mean() + np.logaddexp(0, -100 * positive).mean()) / 2
    )
    assert found["auc"] == pytest.approx((np.sign(positive[:, None] - negative).mean() + 1) / 2)


def test_guessing_the_common_class_scores_chance():
    found = scores(torch.tensor([[1.0, 0]]).expand(100, 2), (torch.arange(100) >= 90).long())
    assert (found["accuracy"], found["auc"]) == (0.5, 0.5)
    assert scores(torch.zeros(3, 2), torch.zeros(3, dtype=torch.long))["auc"] is None


def record(*recalls, counts=(50, 50)):
    return {"accuracy": np.mean(recalls), "class_recalls": list(recalls), "class_counts": list(counts)}


@pytest.mark.parametrize(
    ("small", "large", "expected"),
    [
        (record(0.5, 0.56), record(1, 0), "never trained"),
        (record(0.5, 0.56), record(1, 1), "never trained"),
        (record(1, 1), record(1, 0), "did not transfer"),
        (record(1, 1), record(1, 0.6), "did not transfer"),
        (record(1, 1), record(1, 0.96), "transferred"),
        (record(0.7, 0.7), record(0.6, 0.6, counts=(5, 5)), "unclear"),
    ],
)
def test_verdicts(small, large, expected):
    assert verdict(small, large, classes=2) == expected


def test_a_model_at_chance_is_rarely_called_trained():
    recalls = np.random.default_rng(0).binomial(50, 0.5, (2000, 2)) / 50
    assert np.mean([verdict(record(*pair), record(1, 1), 2) != "never trained" for pair in recalls]) < 0.02


def test_classes_that_differ_only_in_edges_need_an_encoding():
    """Without one the classes look alike. The walk's limits differ, so its model must train and transfer."""
    classes = [domains.BlockModel([[0.9, 0.1], [0.1, 0.9]]), domains.BlockModel([[0.5, 0.5], [0.5, 0.5]])]
    result = transfer(classes, sizes=[24, 64], rpe=["none", "walk"], runs=1, train_steps=200, test_samples=60)
    assert result.verdicts == {"none": {0: "never trained"}, "walk": {0: "transferred"}}
    assert result.summary["accuracy_when_trained"] == {"none": {}, "walk": result.summary["accuracy"]["walk"]}
    assert result.loss["none"][64] == pytest.approx(math.log(2), abs=0.1)


def test_a_cell_does_not_depend_on_the_others(tmp_path):
    together = transfer(runs=2, out=tmp_path / "a", **QUICK)
    assert list(together.accuracy) == ["none", "walk", "shortest-path"]
    assert together.summary == json.loads((tmp_path / "a" / "summary.json").read_text())
    lines = (tmp_path / "a" / "results.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "a" / "results.jsonl").write_text("".join(lines[:-3]))  # its next cell has to train again
    with torch.no_grad():
        assert transfer(runs=2, out=tmp_path / "a", **QUICK).records == together.records


def test_an_estimate_comes_first_and_changes_no_record(monkeypatch, capsys):
    monkeypatch.setattr(display, "_LONG_WORK", 0)
    assert transfer(runs=1, progress=True, **QUICK).records == transfer(runs=1, **QUICK).records
    assert capsys.readouterr().err.startswith("Estimate: about ")


def test_point_clouds_are_classes_too():
    result = transfer([domains.Sphere(), domains.Torus()], runs=1, **QUICK | {"train_steps": 100})
    assert result.accuracy == {name: {8: 1, 16: 1} for name in ("none", "distance")}


def test_a_data_set_is_split_by_size_and_nothing_leaks(tmp_path):
    sizes = np.random.default_rng(0).permutation(np.arange(3, 103))
    task = tasks.load(write_tu(tmp_path / "toy", sizes, sizes % 3), None, None)

    def seen(batches):
        found = [
            (n, label)
            for b in batches
            for n, label in zip(b.ptr.diff().tolist(), b.labels.tolist(), strict=True)
        ]
        assert all(n % 3 == label for n, label in found)
        return sorted(n for n, _ in found)

    training, (held_out, large) = (
        seen(task.training(CONTEXT, 0)),
        (seen(task.testing(CONTEXT, 0, n)) for n in task.sizes),
    )
    assert sorted(training + held_out) == list(range(3, 53)) and large == list(range(93, 103))
    assert {n % 3 for n in held_out} == {0, 1, 2} and 8 <= len(held_out) <= 12
    assert held_out != seen(task.testing(CONTEXT, 1, task.sizes[0]))


def test_a_data_set_is_learnt_and_one_without_features_gets_degrees(tmp_path):
    sizes = np.arange(3, 63)
    marked = write_tu(tmp_path / "[b]$\\x$", sizes, sizes % 2)
    result = transfer(marked, rpe="walk", runs=1, train_steps=60, out=tmp_path / "out")
    assert result.accuracy == {"walk": {17: 1, 59: 1}}
    assert any("only 3 test samples" in warning for warning in result.summary["warnings"])
    [batch] = tasks.load(write_tu(tmp_path / "bare", sizes, sizes % 2, marked=False), None, None).testing(
        CONTEXT, 0, 59
    )
    assert batch.tokens.features[:3, 0].tolist() == pytest.approx(np.log([2, 3, 3]))


def test_proteins(data_dir):
    result = transfer(data_dir / "graphs" / "PROTEINS_full", rpe="shortest-path", runs=1, train_steps=5)
    assert result.settings["split"]["smallest_half"]["graphs"] == 556
    assert result.settings["split"]["largest_tenth"]["nodes"][1] == 620
    assert result.records[-1]["class_counts"] == [100, 11]


@pytest.mark.parametrize(
    ("sizes", "labels", "message"),
    [
        ([3] * 5, [0, 1, 0, 1, 0], "at least 10 graphs"),
        ([3] * 20, [0, 1] * 10, "no larger"),
        (range(2, 22), [0] * 10 + [1] * 10, "two classes"),
    ],
)
def test_a_data_set_that_cannot_be_split_is_refused(tmp_path, sizes, labels, message):
    with pytest.raises(ValueError, match=message):
        transfer(write_tu(tmp_path / "toy", list(sizes), labels))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": "torus"}, "not a TU data set folder, an OGB one or a built-in task"),
        ({"source": domains.Torus()}, "a list of domains"),
        ({"source": [domains.Torus()]}, "needs 2 to 64 domains"),
        ({"source": ".", "sizes": [8]}, "a data set fixes the sizes"),
        ({"rpe": "distance"}, "rpe must be among none, walk, shortest-path"),
        ({"rpe": "none", "steps": 2}, "only to the walk"),
        ({"test_samples": 1}, "test_samples must be at least 2"),
        ({"sizes": [64, 10**7]}, "needs about"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        transfer(**arguments)


@pytest.mark.gpu
def test_cuda_trains_and_repeats(tmp_path):
    first, second = (transfer(runs=1, device="cuda", **QUICK) for _ in range(2))
    assert not first.failures and first.summary["backend"] == "triton"
    assert first.records == second.records
    sizes = np.arange(3, 63)
    result = transfer(
        write_tu(tmp_path / "toy", sizes, sizes % 2), rpe="walk", runs=1, train_steps=60, device="cuda"
    )
    assert result.accuracy == {"walk": {17: 1, 59: 1}}
