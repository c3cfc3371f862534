"""The examples run as they stand, and do what they say."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs an example, and returns the figures it printed as `label: number`."""

    def figures(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        lines = re.findall(r"^(.+): ([-+.\de]+)$", capsys.readouterr().out, re.MULTILINE)
        return {label: float(number) for label, number in lines}

    return figures


@pytest.fixture
def transformers(monkeypatch):
    """It imports PyPI's `kernels`, which this repository's folder hides when `python -m` puts the root first."""
    monkeypatch.setattr(sys, "path", sorted(sys.path, key=lambda folder: Path(folder).resolve() == ROOT))
    return pytest.importorskip("transformers")


def test_graph_classification(run):
    pytest.importorskip("torch_geometric")
    assert run("graph_classification")["accuracy on new graphs"] >= 0.9


def test_point_cloud_classification(run):
    figures = run("point_cloud_classification")
    assert figures["accuracy on 128 points"] >= 0.8
    assert figures["accuracy on 2048 points"] >= 0.8


def test_point_cloud_segmentation(run):
    figures = run("point_cloud_segmentation", "2250")
    assert figures["accuracy with neighbours"] >= 0.8
    assert figures["accuracy without neighbours"] <= 0.45  # chance is a third


def test_own_encoding(run):
    assert run("own_encoding") == pytest.approx({"strength": 2, "lag": 3}, abs=0.02)


@pytest.mark.usefixtures("transformers")
def test_t5_encoder(run):
    assert run("t5_encoder")["largest difference"] < 1e-5


def test_t5_has_the_same_states_and_gradients_on_padded_text(transformers):
    encode = runpy.run_path(str(ROOT / "examples" / "t5_encoder.py"))["encode"]
    encoder = transformers.T5EncoderModel.from_pretrained("google-t5/t5-small").encoder
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    ledger = " ".join(f"On day {day} the river rose by {day * day % 17} inches." for day in range(30))
    text = tokenizer(
        ["Yes.", ledger, "translate English to German: The house is old."], padding=True, return_tensors="pt"
    )
    assert text.input_ids.shape[1] > 2 * 128  # past the last bucket on both sides

    theirs = encoder(text.input_ids, text.attention_mask).last_hidden_state
    ours = encode(encoder, text.input_ids, text.attention_mask)
    torch.testing.assert_close(ours, theirs)

    first = encoder.block[0].layer[0].SelfAttention
    leaves = [first.relative_attention_bias.weight, first.q.weight]
    gradients = (torch.autograd.grad(states.square().sum(), leaves) for states in (ours, theirs))
    for gradient, expected in zip(*gradients, strict=True):
        assert (gradient - expected).abs().max() <= 1e-4 * expected.abs().max()
