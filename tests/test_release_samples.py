"""What release c6c0650 stored still loads, and gives the results that it gave there."""

import pickle
from pathlib import Path

import pytest
import release_samples as samples
import torch

from sizegen import Graph, rpe

FOLDER = Path(__file__).with_name("samples") / "c6c0650"


def assert_as_released(sample, name):
    torch.testing.assert_close(samples.results(sample), torch.load(FOLDER / "expected.pt")[name])


@pytest.mark.parametrize("name", samples.MAKERS)
def test_pickles(name):
    assert_as_released(pickle.loads((FOLDER / f"{name}.pickle").read_bytes()), name)


@pytest.mark.parametrize("name", samples.MAKERS)
def test_saved_objects(name):
    assert_as_released(torch.load(FOLDER / f"{name}.pt", weights_only=False), name)


@pytest.mark.parametrize("name", samples.BIASES | samples.GRAPHS)
def test_saved_objects_need_only_public_classes_allowed(name):
    with torch.serialization.safe_globals([Graph, *(getattr(rpe, public) for public in rpe.__all__)]):
        assert_as_released(torch.load(FOLDER / f"{name}.pt", weights_only=True), name)


@pytest.mark.parametrize("name", samples.MODULES)
def test_state_dicts(name):
    module = samples.MODULES[name]()
    module.load_state_dict(torch.load(FOLDER / f"{name}.state.pt"))
    assert_as_released(module, name)


def test_every_released_encoding_has_a_sample():
    released = {"Distance", "LowRank", "Offset", "Radial", "RandomWalk", "ShortestPath"}
    assert {type(make()).__name__ for make in samples.BIASES.values()} == released
